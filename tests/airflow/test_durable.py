"""What a retry or a clear pays for under a real scheduler, counted at the vendors' servers."""

import json
import random

import pytest

from airflow_managed_agents._rig.agentcore_server import GatewayError
from airflow_managed_agents.replay import events as ev
from tests.airflow.scene import log, printed_command, run_again, stored_values, warnings


def questions(count):
    return [f"q{n}" for n in range(count)]


def shuffled(prompt):
    return random.Random(prompt).uniform(0, 0.2)


def refuse_once(server, prompt, error=None):
    errors = {prompt: error or GatewayError()}
    server.refuse = lambda prompt: errors.pop(prompt, None)


def test_one_503_in_200_calls_repays_that_call(scene):
    server, agent = scene.agentcore()
    refuse_once(server, "q77")
    task = scene.start("durable_fan_out", count=200)
    assert task.wait("success")["try_number"] == 2
    assert server.requests == 201
    assert task.xcom() == agent.latest(questions(200))
    assert "Replay saved 199 calls" in log(task, 2)


def test_a_retry_of_30_chains_repays_none(scene):
    server, agent = scene.agentcore(seconds=shuffled)
    _, desk = scene.agentcore("ticket", seconds=shuffled)
    refuse_once(server, "q20")
    task = scene.start("durable_chains", count=30)
    assert task.wait("success")["try_number"] == 2
    assert (agent.paid.total(), desk.paid.total()) == (30, 30)
    assert task.xcom() == desk.latest(agent.latest(questions(30)))
    assert not any(entry["expires_at"] for entry in stored_values(task).values())


def test_a_retry_of_a_worker_pool_repays_none(scene):
    _, agent = scene.agentcore(seconds=shuffled)
    refuse_once(scene.agentcore("last")[0], "report")
    task = scene.start("durable_pool", count=30)
    assert task.wait("success")["try_number"] == 2
    assert agent.paid.total() == 30
    assert sorted(task.xcom()) == sorted(agent.latest(agent.paid))


@pytest.mark.parametrize(("vendor", "dag_id"), [("agentcore", "durable_fan_out"), ("cortex", "durable_fan_out_cortex")])
def test_a_sigkill_repays_only_calls_in_flight_that_cannot_be_collected(scene, vendor, dag_id):
    in_flight = set(questions(36)[20:])
    _, agent = getattr(scene, vendor)(hold=in_flight.__contains__)
    task = scene.start(dag_id, count=50)
    scene.until(task, lambda: len(agent.held) == 16, "every place was taken")
    scene.until_stored(task, 20)
    if vendor == "cortex":
        scene.until_stored(task, 36, ev.RemoteRunStarted)
    scene.kill(task)
    agent.release()
    assert task.wait("success")["try_number"] == 2
    assert agent.paid_again == (in_flight if vendor == "agentcore" else set())
    assert task.xcom() == agent.latest(questions(50))


@pytest.mark.parametrize("happened", [True, False])
def test_a_sigkill_during_an_at_most_once_call_waits_for_the_printed_settle_command(scene, happened):
    _, agent = scene.agentcore()
    server, desk = scene.agentcore("ticket", hold=lambda prompt: "q1" in prompt)
    task = scene.start("durable_chains", count=3)
    scene.until(task, lambda: desk.held, "the ticket was asked for")
    scene.until_stored(task, 5)
    scene.kill(task)
    desk.release()
    assert task.wait("failed")["try_number"] == 2
    assert server.requests == 3

    command = printed_command(task, 2, "If it happened:" if happened else "If it did not:")
    (on_file,) = desk.answers[agent.answers["q1"][0]]
    scene.shell(command.replace("THE ANSWER", on_file))
    run_again(task)
    assert task.xcom() == desk.latest(agent.latest(questions(3)))
    assert (agent.paid.total(), server.requests) == (3, 3 if happened else 4)


@pytest.mark.parametrize(
    ("on_clear", "after_failure", "after_success"), [("auto", 1, 3), ("resume", 1, 0), ("restart", 3, 3)]
)
def test_what_a_clear_pays_for(scene, on_clear, after_failure, after_success):
    server, agent = scene.agentcore()
    refuse_once(server, "q2")
    task = scene.start(f"durable_on_clear_{on_clear}", count=3)
    task.wait("failed")

    run_again(task)
    assert server.requests == 3 + after_failure
    assert "The task was cleared before it had succeeded" in log(task, 2)

    run_again(task)
    assert server.requests == 3 + after_failure + after_success
    assert "The task was cleared after it succeeded" in log(task, 3)
    assert task.xcom() == agent.latest(questions(3))


def test_a_task_whose_xcom_could_not_be_pushed_has_not_succeeded(scene):
    server, _ = scene.agentcore()
    task = scene.start("durable_unpushable", count=3)
    task.wait("failed")
    assert "Workflow succeeded" in log(task)
    run_again(task, "failed")
    assert ("cleared before it had succeeded" in log(task, 2), server.requests) == (True, 3)


def test_only_the_printed_reset_command_repeats_an_at_most_once_call(scene):
    _, agent = scene.agentcore()
    _, desk = scene.agentcore("ticket")
    task = scene.start("durable_chains", count=2)
    task.wait("success")
    first = task.xcom()

    run_again(task)
    assert (task.xcom(), agent.paid.total(), desk.paid.total()) == (first, 2, 2)

    scene.shell(printed_command(task, 2, "To start afresh"))
    run_again(task)
    assert (agent.paid.total(), desk.paid.total()) == (4, 4)
    assert task.xcom() == desk.latest(agent.latest(questions(2)))


def test_a_map_index_whose_input_changed_never_gets_the_old_answers(scene):
    _, agent = scene.agentcore()
    scene.airflow.add_variable(scene.conf["ask"], json.dumps([["a", "b"], ["c"]]))
    run = scene.start("durable_mapped").run
    assert run.wait() == "success"

    batches = [["c", "b"], ["a"]]
    scene.airflow.add_variable(scene.conf["ask"], json.dumps(batches))
    run.api.call("POST", f"{run.path}/clear", json={"dry_run": False})
    for index, prompts in enumerate(batches):
        run.task("work", index).wait("success", try_number=2)
        assert run.task("work", index).xcom() == agent.latest(prompts)
    # Each map index has a journal of its own, so a prompt that moved to another is new work.
    assert agent.paid == {"a": 2, "b": 1, "c": 2}


PART = "managed-agents/try-1/1"
DAMAGE = {
    "is damaged": lambda value: value | {"data": value["data"][::-1]},
    "is missing": None,
    "has format 99": lambda value: value | {"version": 99},
}


def spoil(task, damage):
    path = f"{task.path}/state-store/{PART}"
    if DAMAGE[damage]:
        task.run.api.call("PUT", path, json={"value": DAMAGE[damage](stored_values(task)[PART]["value"])})
    else:
        task.run.api.call("DELETE", path)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_spoilt_journal_stops_a_run_with_at_most_once_calls(scene, damage):
    servers = [scene.agentcore(name)[0] for name in ("ask", "ticket")]
    task = scene.start("durable_chains", count=1)
    task.wait("success")
    spoil(task, damage)
    run_again(task, "failed")
    assert f"{PART} {damage}" in log(task, 2)
    assert ("upgrade the provider" if "format" in damage else "managed-agents reset ") in log(task, 2)
    assert [server.requests for server in servers] == [1, 1]


def test_a_spoilt_journal_of_replayable_calls_is_paid_again_with_a_warning(scene):
    _, agent = scene.agentcore()
    task = scene.start("durable_on_clear_resume", count=2)
    task.wait("success")
    spoil(task, "is damaged")
    run_again(task)
    assert agent.paid == {"q0": 2, "q1": 2}
    assert task.xcom() == agent.latest(questions(2))
    assert f"{PART} is damaged" in warnings(task, 2)
