import psutil
import pytest

from airflow_managed_agents.demo.airflow_client import LocalAirflowError, wait_until


def test_a_task_runs_and_runs_again_after_a_clear(airflow):
    airflow.add_connection("plumbing", conn_type="generic", extra={"port": 1})
    airflow.add_variable("plumbing", "first")
    run = airflow.api.trigger("plumbing")
    task = run.task("act")
    assert run.wait() == "success"
    assert task.xcom() == ["first", {"port": 1}]
    assert {"first line", "second line"} <= set(task.log(1))

    airflow.add_variable("plumbing", "second")
    task.clear()
    task.wait("success", try_number=2)
    assert task.xcom()[0] == "second"


def test_a_running_task_can_be_read_and_marked_failed(airflow):
    task = airflow.api.trigger("plumbing", {"sleep": 600}).task("act")
    worker = psutil.Process(task.wait("running")["pid"])
    wait_until(lambda: "first line" in task.log(1), "the task's first line", timeout=60)
    task.mark("failed")
    with pytest.raises(LocalAirflowError, match="act ended as failed, not success"):
        task.wait("success")
    worker.wait(60)


def test_a_viewer_cannot_trigger(airflow):
    with pytest.raises(LocalAirflowError, match="403"):
        airflow.client("viewer").trigger("plumbing")
