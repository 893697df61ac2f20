"""A task whose first try runs on the source of release 0.1.0, and whose retry runs on this source."""

import os
import subprocess
import threading
from pathlib import Path

import pytest

from airflow_managed_agents.replay import events as ev
from tests.airflow.scene import Scene, log, stored_values
from tests.release.cases import RELEASES

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture
def on_the_release(cluster, tmp_path):
    """The variables that make a worker run the release."""
    archive = subprocess.check_output(["git", "archive", RELEASES["0.1.0"], "src"], cwd=Path(__file__).parents[2])
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive, check=True)
    return {
        "PYTHONPATH": f"{tmp_path / 'src'}{os.pathsep}{cluster.env['PYTHONPATH']}",
        "AIRFLOW__CORE__HOSTNAME_CALLABLE": "airflow_managed_agents.demo.local_airflow.hostname",
    }


def test_a_retry_after_an_upgrade_pays_for_no_stored_call_and_repeats_no_side_effect(cluster, on_the_release):
    with Scene(cluster, threading.Lock(), threading.Event()) as scene:
        _, analyst = scene.agentcore(hold=lambda prompt: prompt in "ef")
        _, desk = scene.cortex("ticket", hold=lambda prompt: prompt[1] in "bd")
        old_worker = cluster.add_worker("upgraded", **on_the_release)
        task = scene.start("upgraded")
        # Claims a and c are done, the tickets of b and d are being opened, and e and f are with the analyst.
        scene.until_stored(task, 6)
        scene.until_stored(task, 4, ev.RemoteRunStarted)
        scene.until(task, lambda: len(analyst.held) == 2, "the analyst had the last claims")

        cluster.kill_worker(old_worker)
        analyst.release()
        desk.release()
        cluster.add_worker("upgraded")

        assert task.wait("success", timeout=420)["try_number"] == 2, log(task, 2)
    findings = analyst.latest("abcdef")
    assert task.xcom() == [[finding, *desk.answers[finding]] for finding in findings]
    assert (analyst.paid_again, desk.paid) == ({"e", "f"}, dict.fromkeys(findings, 1))
    usage = task.xcom("managed_agents_usage")["tools"]
    assert (usage["ask"]["replayed"], usage["ticket"]["replayed"], usage["ticket"]["reattached"]) == (4, 2, 2)
    # Both workers were given the keys, of which the release knows nothing.
    first_parts = (stored_values(task)[f"managed-agents/try-{number}/0"]["value"] for number in (1, 2))
    assert [part.get("encrypted", False) for part in first_parts] == [False, True]
