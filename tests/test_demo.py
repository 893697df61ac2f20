import os
import re
import signal
import subprocess
import sys
from contextlib import closing, nullcontext
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
from click.testing import CliRunner

from airflow_managed_agents._rig.airflow_client import AirflowClient, DagRun, LocalAirflowError
from airflow_managed_agents.cli.demo import demo
from airflow_managed_agents.demo.claims import CLAIMS, Analyst
from airflow_managed_agents.demo.stage import SLOW_CLAIMS, Stage
from airflow_managed_agents.demo.tally import Count, Tally
from tests.support.airflow import survivors


@pytest.mark.slow
def test_the_command_loses_a_worker_finishes_and_stays_until_ctrl_c(tmp_path):
    users_own = {
        "AIRFLOW_HOME": str(tmp_path / "airflow"),
        "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{tmp_path}/airflow.db",
        "AIRFLOW_CONN_AWS_DEFAULT": "not a connection",
        "AWS_PROFILE": "no-such-profile",
    }
    command = [Path(sys.executable).with_name("managed-agents"), "demo", "--ui"]
    with subprocess.Popen(
        command,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits "ignore".
        env=os.environ | users_own,
        cwd=tmp_path,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        try:
            output = ""
            while "Ctrl-C" not in output:
                line = process.stdout.readline()
                assert line, output
                output += line
            started = psutil.Process(process.pid).children(recursive=True)
            url = re.search(r"(http://127.0.0.1:\d+)/dags/claims_review/runs/demo/tasks/review/plugin/", output)[1]
            user, password = re.search(r"Log in as (\w+), with the password (\w+)", output).groups()
            with closing(AirflowClient(url, user, password)) as api:
                task = DagRun(api, "claims_review", "demo").task("review").get()
                page = api.send("GET", "/managed-agents/api/dags/claims_review/runs/demo/tasks/review").json()
            process.send_signal(signal.SIGINT)
            process.wait(30)
        finally:
            process.terminate()

    assert process.returncode == 0
    assert (task["state"], task["try_number"]) == ("success", 2)
    in_flight = int(re.search(r"with (\d) calls? in flight\.\nAirflow retries", output)[1])
    assert (page["totals"]["sent"], page["totals"]["reattached"]) == (15, in_flight)
    assert survivors(started) == []
    assert list(tmp_path.iterdir()) == []

    headings = r"\n(?:Try \d|The results|The failed rows|What the agents).*\n"
    introduction, first, second, results, failures, counts = re.split(headings, output)
    assert "local stand-ins" in introduction
    assert "ask_analyst was throttled, so its calls are paced" in first
    assert first.count("throttled after") == 1
    assert "sent, rejected" in first
    assert "Failed row 5 (claims.csv, line 6)" in second
    assert f"Re-attached to {in_flight} call" in second
    assert "12 rows: 11 succeeded, 0 skipped, 1 failed." in second
    assert re.findall(r"(C-\d+) +FRAUD-\d", results) == ["C-103", "C-106", "C-111"]
    assert "$2,950 is 6.7 times the median for windscreen" in results
    assert re.search(r"C-105 +water damage +AgentRejected: needs_input: C-105 has no amount", failures)
    assert re.search(rf"\(Cortex\) +12 +{12 - in_flight} +{in_flight} +0 +0\n", counts)
    assert re.search(r"\(AgentCore\) +([23]) +\1 +0 +[01] +0\n", counts)
    assert re.search("Requests that the quota refused: [1-9]", counts)
    assert not re.search("DagBag|::group::|Warning|Traceback", output)


GOOD = Tally(
    analyst=Count(before=list(CLAIMS), finished_before=["C-103"], after=[]),
    desk=Count(before=["C-103"], finished_before=["C-103"], after=[]),
    refused=1,
    flagged=["C-103"],
    tickets={"T-1": "C-103"},
)
RESULT = [{"claim": claim, "ticket": "T-1" if claim == "C-103" else None} for claim in CLAIMS if claim != "C-105"]
FAILED = [{"claim": "C-105", "_error": "needs_input:"}]


@pytest.mark.parametrize(
    ("tally", "result", "status", "words"),
    [
        (GOOD, RESULT, 0, "each ticket was opened once"),
        (replace(GOOD, analyst=replace(GOOD.analyst, after=["C-103"])), RESULT, 1, "analyst was paid again for 1"),
        (replace(GOOD, analyst=replace(GOOD.analyst, after=["C-112"])), RESULT, 1, "analyst was paid again for 1"),
        (replace(GOOD, tickets={"T-1": "C-103", "T-2": "C-103"}), RESULT, 1, "Tickets for C-103: 2, where 1 was due"),
        (replace(GOOD, flagged=["C-103", "C-106"]), RESULT, 1, "Tickets for C-106: 0, where 1 was due"),
        (replace(GOOD, tickets={"T-9": "C-103"}), RESULT, 1, "do not name the tickets"),
        (GOOD, RESULT[:-1], 1, "one row for each claim"),
        (GOOD, [*RESULT, {"claim": "C-105", "ticket": None}], 1, "one row for each claim"),
    ],
)
def test_the_exit_status_follows_the_counts(monkeypatch, tally, result, status, words):
    stage = Mock(**{"report.return_value": [], "tally.return_value": tally, "rows.side_effect": [result, FAILED]})
    monkeypatch.setattr("airflow_managed_agents.demo.stage.staged", lambda: nullcontext(stage))
    ran = CliRunner().invoke(demo)
    assert ran.exit_code == status
    assert words in ran.output


def test_a_slow_claim_makes_way_if_it_keeps_the_rest_from_starting(monkeypatch):
    monkeypatch.setattr("airflow_managed_agents.demo.stage._PATIENCE", -1)
    analyst = Analyst(held=SLOW_CLAIMS)
    *analyst.started, last = CLAIMS
    analyst.finished = [claim for claim in CLAIMS if claim not in SLOW_CLAIMS]
    stage = Stage(Mock(), Path(), Mock(), analyst, Mock())

    def start_the_last_once_there_is_room():
        if len(analyst.held) < len(SLOW_CLAIMS):
            analyst.started.append(last)

    stage._check_running = start_the_last_once_there_is_room
    stage._let_every_claim_start()
    assert analyst.held == set(SLOW_CLAIMS[1:])


def test_a_first_try_that_never_ran_is_explained():
    stage = Stage(Mock(), Path(), Mock(over_quota=0), Analyst(), Mock())
    stage.task.wait.return_value = stage.task.get.return_value = {"state": "running", "try_number": 2, "pid": 0}
    stage.task.log.side_effect = LocalAirflowError("404")
    with pytest.raises(LocalAirflowError, match="could not start the first try"):
        stage.lose_worker()


def test_a_missing_extra_gets_the_install_line(monkeypatch):
    monkeypatch.setattr(metadata, "distribution", Mock(side_effect=metadata.PackageNotFoundError))
    ran = CliRunner().invoke(demo)
    assert ran.exit_code == 1
    assert "pip install 'airflow-provider-managed-agents[demo]'" in ran.output
