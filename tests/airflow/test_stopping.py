"""Each way in which Airflow stops a task, with calls in flight that would never end by themselves."""

import psutil
import pytest

from airflow_managed_agents._rig.airflow_client import wait_until
from airflow_managed_agents.replay import events as ev
from tests.airflow.scene import log, run_again
from tests.support.airflow import mark, survivors

STOPS = {
    "execution_timeout": ("operator_timed_out", lambda task, process: None),
    "marked failed": ("operator_stopped", lambda task, process: mark(task, "failed")),
    "SIGTERM": ("operator_stopped", lambda task, process: process.terminate()),
}


def processes(task):
    """The task's process, and its sandbox's."""
    process = psutil.Process(task.wait("running")["pid"])
    (sandbox,) = process.children(recursive=True)
    return process, sandbox


@pytest.mark.parametrize("how", STOPS)
def test_a_stopped_task_starts_nothing_and_stores_its_at_most_once_call(scene, how):
    dag_id, stop = STOPS[how]
    server, agent = scene.agentcore(hold=lambda prompt: True)
    _, desk = scene.agentcore("ticket", hold=lambda prompt: True)
    task = scene.start(dag_id)
    scene.until(task, lambda: (len(desk.held), len(agent.held)) == (1, 3), "every place was taken")
    process, sandbox = processes(task)

    # Airflow gives a task that was marked failed five seconds, so the desk itself watches the log's file.
    (file,) = scene.airflow.home.glob(f"logs/dag_id={dag_id}/run_id={task.run.run_id}/*/attempt=1.log")
    desk.hold = lambda prompt: "Stopping, once 1 at-most-once call" not in file.read_text()
    stop(task, process)

    wait_until(lambda: not survivors([process]), "the task's process to end")
    assert not survivors([sandbox])
    assert task.wait("failed")["try_number"] == 1
    assert server.requests == 3
    assert "Workflow was stopped" in log(task)
    assert [event.answer for event in task.journal(1) if isinstance(event, ev.CallAnswered)] == desk.answers["t"]

    agent.release()
    run_again(task)
    assert [task.xcom()[0]] == desk.answers["t"]


def test_a_spinning_script_is_stopped(scene):
    scene.cortex()
    task = scene.start("operator_spinning")
    scene.until_stored(task, 1)
    process, sandbox = processes(task)
    process.terminate()
    task.wait("failed")
    assert not survivors([sandbox])
    wait_until(lambda: not survivors([process]), "the task's process to end")
    assert "Workflow was stopped" in log(task)
