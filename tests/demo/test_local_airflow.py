import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from airflow_managed_agents._rig.airflow_client import LocalAirflowError, wait_until
from airflow_managed_agents._rig.local_airflow import LocalAirflow
from tests.support.airflow import clear, mark, survivors


def test_a_task_runs_and_runs_again_after_a_clear(airflow):
    airflow.add_connection("plumbing", conn_type="generic", extra={"port": 1})
    airflow.add_variable("plumbing", "first")
    run = airflow.api.trigger("plumbing")
    task = run.task("act")
    task.wait("success")
    assert task.xcom() == ["first", {"port": 1}]
    assert {"first line", "second line"} <= set(task.log(1))

    airflow.add_variable("plumbing", "second")
    clear(task)
    task.wait("success", try_number=2)
    assert task.xcom()[0] == "second"
    assert run.wait() == "success"


def test_a_running_task_can_be_read_and_marked_failed(airflow):
    task = airflow.api.trigger("plumbing", {"sleep": 600}).task("act")
    worker = psutil.Process(task.wait("running")["pid"])
    wait_until(lambda: "first line" in task.log(1), "the task's first line", timeout=60)
    mark(task, "failed")
    with pytest.raises(LocalAirflowError, match="act ended as failed, not success"):
        task.wait("success")
    worker.wait(60)


def test_a_viewer_cannot_trigger(airflow):
    with pytest.raises(LocalAirflowError, match="403"):
        airflow.client("viewer").trigger("plumbing")


def test_kill_refuses_a_process_that_is_not_airflows(airflow):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        with pytest.raises(LocalAirflowError, match="not one of this Airflow's"):
            airflow.kill(bystander.pid)
        bystander.communicate(b"\n")
    assert bystander.returncode == 0


@pytest.mark.slow
def test_a_failed_start_quotes_airflow_and_leaves_no_folder(tmp_path):
    local = LocalAirflow(tmp_path, env={"AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": "nosuchdialect://"})
    with pytest.raises(LocalAirflowError, match=r"(?s)`airflow db` ended unexpectedly.*nosuchdialect"), local:
        pass
    assert not local.home.exists()


OWNER = """
import json, pathlib, sys, time
from airflow_managed_agents._rig.local_airflow import LocalAirflow

with LocalAirflow(pathlib.Path(sys.argv[1]), env={"AIRFLOW__API__BASE_URL": "/under/here"}) as airflow:
    task = airflow.api.trigger("plumbing", {"sleep": 600}).task("act")
    print(json.dumps([airflow.url, str(airflow.home), task.wait("running")["pid"]]), flush=True)
    time.sleep(600)
"""


@pytest.mark.slow
def test_sigterm_stops_everything_while_a_task_runs_under_a_path_prefix(tmp_path):
    os.symlink(Path(__file__).parents[1] / "dags" / "plumbing.py", tmp_path / "plumbing.py")
    with subprocess.Popen([sys.executable, "-c", OWNER, tmp_path], stdout=subprocess.PIPE) as owner:
        try:
            url, home, task_pid = json.loads(owner.stdout.readline())
            started = psutil.Process(owner.pid).children(recursive=True)
        finally:
            owner.terminate()

    assert url.endswith("/under/here")
    assert task_pid in [process.pid for process in started]
    assert survivors(started) == []
    assert not Path(home).exists()
