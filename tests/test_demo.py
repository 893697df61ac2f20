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

from airflow_managed_agents._rig.airflow_client import AirflowClient, DagRun
from airflow_managed_agents.cli.demo import demo
from airflow_managed_agents.demo.claims import CLAIMS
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
    assert (page["totals"]["sent"], page["totals"]["reattached"]) == (15, 4)
    assert survivors(started) == []
    assert list(tmp_path.iterdir()) == []

    introduction, first, second, result, counts = re.split(r"\n(?:Try \d|The result|What the agents).*\n", output)
    assert "local stand-ins" in introduction
    assert "sent, rejected" in first
    assert "with 4 calls in flight" in first
    assert "Replay saved 10 calls" in second
    assert "Re-attached to 4 calls" in second
    assert re.findall(r"(C-\d+) +FRAUD-\d", result) == ["C-103", "C-106", "C-111"]
    assert "$2,950 is 6.7 times the median for windscreen" in result
    assert re.search(r"\(Cortex\) +12 +8 +4 +0 +0\n.*\(AgentCore\) +2 +2 +0 +1 +0\n", counts)
    assert not re.search("DagBag|::group::|Warning|Traceback", output)


GOOD = Tally(
    analyst=Count(before=list(CLAIMS), finished_before=["C-103"], after=[]),
    desk=Count(before=["C-103"], finished_before=["C-103"], after=[]),
    flagged=["C-103"],
    tickets={"T-1": "C-103"},
)
RESULT = [{"claim": claim, "ticket": "T-1" if claim == "C-103" else None, "note": ""} for claim in CLAIMS]


@pytest.mark.parametrize(
    ("tally", "result", "status", "words"),
    [
        (GOOD, RESULT, 0, "each ticket was opened once"),
        (replace(GOOD, analyst=replace(GOOD.analyst, after=["C-103"])), RESULT, 1, "analyst was paid again for 1"),
        (replace(GOOD, analyst=replace(GOOD.analyst, after=["C-112"])), RESULT, 1, "analyst was paid again for 1"),
        (replace(GOOD, tickets={"T-1": "C-103", "T-2": "C-103"}), RESULT, 1, "Tickets for C-103: 2, where 1 was due"),
        (replace(GOOD, flagged=["C-103", "C-106"]), RESULT, 1, "Tickets for C-106: 0, where 1 was due"),
        (replace(GOOD, tickets={"T-9": "C-103"}), RESULT, 1, "does not name the tickets"),
        (GOOD, RESULT[:-1], 1, "one row for each claim"),
    ],
)
def test_the_exit_status_follows_the_counts(monkeypatch, tally, result, status, words):
    stage = Mock(**{"report.return_value": [], "tally.return_value": tally, "task.xcom.return_value": result})
    monkeypatch.setattr("airflow_managed_agents.demo.stage.staged", lambda: nullcontext(stage))
    ran = CliRunner().invoke(demo)
    assert ran.exit_code == status
    assert words in ran.output


def test_a_missing_extra_gets_the_install_line(monkeypatch):
    monkeypatch.setattr(metadata, "distribution", Mock(side_effect=metadata.PackageNotFoundError))
    ran = CliRunner().invoke(demo)
    assert ran.exit_code == 1
    assert "pip install 'airflow-provider-managed-agents[demo]'" in ran.output
