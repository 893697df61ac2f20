"""The run page and the commands under the FAB auth manager, for its roles Viewer and Op, who log in at its form."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

from airflow_managed_agents._rig.local_airflow import LocalAirflow
from airflow_managed_agents.cli import main
from tests.cluster.services import Postgres
from tests.plugin.browsing import alone, button, framed, rows
from tests.plugin.conftest import browser, tab  # noqa: F401  # Fixtures.
from tests.support.recorded import copy_to_airflow, stopped_on_a_ticket, stored_in

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

FAB = "airflow.providers.fab.auth_manager.fab_auth_manager.FabAuthManager"
ROLES = {"olga": "Op", "victor": "Viewer"}


class UnderFab(LocalAirflow):
    def _start_api_servers(self):
        for user, role in ROLES.items():
            names = f"--username={user}", f"--firstname={user}", "--lastname=Doe", f"--email={user}@example.com"
            command = self._spawn(["users", "create", *names, f"--role={role}", f"--password={self.passwords[user]}"])
            assert command.wait() == 0, self._output("users")
            del self._processes["users"]
        return super()._start_api_servers()


@pytest.fixture(scope="module")
def fab(tmp_path_factory):
    shutil.copy(Path(__file__).parents[1] / "dags" / "run_page.py", dags := tmp_path_factory.mktemp("dags"))
    with Postgres() as postgres:
        env = {"AIRFLOW__CORE__AUTH_MANAGER": FAB, "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": postgres.url}
        with UnderFab(dags, env=env, users=ROLES) as airflow:
            yield airflow


@pytest.fixture
def stopped(fab):
    """A task that waits for a person to settle its ticket."""
    with ThreadPoolExecutor(1) as thread:  # Playwright has an event loop on this one.
        recorded, _ = thread.submit(stopped_on_a_ticket).result()
    return copy_to_airflow(fab, recorded.store.values)


@pytest.fixture
def log_in(fab, tab):  # noqa: F811
    def log_in(user):
        (page := tab()).goto(f"{fab.url}/auth/login/")
        page.locator("#username").fill(user)
        page.locator("#password").fill(fab.passwords[user])
        page.locator("#password").press("Enter")
        page.wait_for_url(lambda url: "/auth/" not in url)
        return page

    return log_in


def command(fab, user, task, name, *arguments):
    server = f"--url={fab.url}", f"--token={fab.client(user).token}"
    which = f"--dag={task.run.dag_id}", f"--run={task.run.run_id}", f"--task={task.task_id}"
    return CliRunner().invoke(main, [name, *server, *which, *arguments], catch_exceptions=False)


def test_an_op_settles_in_the_tab_under_their_own_name(fab, stopped, log_in):
    run = framed(log_in("olga"), stopped.page)

    button(run, "It happened").click()
    run.get_by_label("The answer that the script gets").fill("T-1")
    button(run, "Record answer").click()

    rows(run).filter(has_text="Settled").click()
    expect(run.locator("#details")).to_contain_text("Answered by olga")


def test_an_op_resets_by_command(fab, stopped):
    outcome = command(fab, "olga", stopped, "reset", "--yes")
    assert (outcome.exit_code, stored_in(stopped)) == (0, {}), outcome.output


def test_a_viewer_has_no_tab_but_reads_the_page_at_its_address(fab, stopped, log_in):
    assert fab.client("victor").send("GET", "/api/v2/plugins").status_code == 403

    page = alone(log_in("victor"), stopped)

    expect(rows(page)).to_have_count(2)
    for name in "It happened", "It did not happen", "Reset journal":
        expect(button(page, name)).to_be_disabled()


def test_a_viewer_can_show_but_neither_settle_nor_reset(fab, stopped):
    before = stored_in(stopped)
    (call,) = json.loads(command(fab, "victor", stopped, "show", "--json").stdout)["unknown"]

    for arguments in ["settle", f"--call={call}", "--resend"], ["reset", "--yes"]:
        outcome = command(fab, "victor", stopped, *arguments)
        assert (outcome.exit_code, "403" in outcome.output) == (1, True), outcome.output

    assert stored_in(stopped) == before
