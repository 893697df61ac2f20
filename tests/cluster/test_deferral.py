"""Tasks that give up their worker, under a scheduler with two slots and a triggerer, on PostgreSQL."""

import json
import threading
from collections import Counter
from datetime import datetime
from pathlib import Path

import pytest
import trustme

from airflow_managed_agents._rig.airflow_client import wait_until
from airflow_managed_agents._rig.local_airflow import PRELOAD, LocalAirflow
from airflow_managed_agents.replay import events as ev
from tests.airflow.scene import Scene, log, warnings
from tests.cluster.services import Postgres
from tests.support.airflow import SharedAirflow, clear, mark

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

PATIENCE = 600


class TwoSlots(LocalAirflow):
    authority = trustme.CA()
    add_connection, add_variable = SharedAirflow.add_connection, SharedAirflow.add_variable


@pytest.fixture(scope="module")
def two_slots():
    with TwoSlots.authority.cert_pem.tempfile() as bundle, Postgres() as postgres:
        env = {
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": postgres.url,
            "AIRFLOW__CORE__PARALLELISM": "2",
            "AIRFLOW__CORE__MAX_ACTIVE_TASKS_PER_DAG": "32",
            "AIRFLOW__CORE__DEFAULT_TASK_RETRY_DELAY": "0",
            # On a busy machine, the API server's first reply to a task takes longer than all of the default attempts.
            "AIRFLOW__WORKERS__EXECUTION_API_TIMEOUT": "120",
            "REQUESTS_CA_BUNDLE": bundle,
        }
        with TwoSlots(Path(__file__).parent / "dags", env=env, preload=PRELOAD, triggerer=True) as airflow:
            yield airflow


@pytest.fixture
def scene(two_slots):
    with Scene(two_slots, threading.Lock(), threading.Event()) as scene:
        yield scene


def always(prompt):
    return True


def count(task, kind, try_number=1):
    return sum(isinstance(event, kind) for event in task.journal(try_number))


def until_deferred(scene, task, times=1):
    scene.until_stored(task, times, ev.Deferred)
    assert task.wait("deferred")["try_number"] == 1, log(task)


def until_watched(scene, task):
    """Only a trigger that has started can be told of a mark or a clear."""
    until_deferred(scene, task)
    scene.until(task, lambda: "Polling " in log(task), "the trigger to start")


def assert_one_try(task):
    assert task.wait("success", timeout=PATIENCE)["try_number"] == 1, log(task)
    assert (count(task, ev.RunStarted), count(task, ev.RunEnded)) == (1, 1)
    assert count(task, ev.Woke) == count(task, ev.Deferred) > 0


@pytest.mark.timeout(2400)
def test_twenty_tasks_of_ten_runs_finish_on_two_slots_through_restarts_of_the_triggerer(scene):
    airflow, (server, agent) = scene.airflow, scene.cortex(hold=always)
    run = scene.start("research").run
    tasks = [run.task("work", index) for index in range(20)]
    for task in tasks:
        task.wait("deferred", timeout=PATIENCE)
    assert len(agent.held) == 200

    # A deployment replaces it. Then some runs of two tasks end, which collect those and defer again.
    airflow.stop_triggerer(gracefully=True)
    airflow.start_triggerer()
    agent.hold = lambda prompt: prompt not in ("0.0", "0.1", "1.5")
    for task, answers in zip(tasks, (2, 1), strict=False):
        wait_until(lambda: count(task, ev.CallAnswered) == answers, "a waking", timeout=PATIENCE)  # noqa: B023
        until_deferred(scene, task, 2)

    # Its machine is lost, and the other runs end before there is a new one.
    airflow.stop_triggerer()
    agent.release()
    airflow.start_triggerer()

    for topic, task in enumerate(tasks):
        assert_one_try(task)
        assert task.xcom() == agent.latest(f"{topic}.{number}" for number in range(10))
        assert (count(task, ev.CallStarted), count(task, ev.CallAnswered)) == (10, 10)
    assert (server.run_requests, Counter(agent.paid.values()), server.cancelled) == (200, {1: 200}, [])
    print(f"Wakings: {[count(task, ev.Woke) for task in tasks]}\n{log(tasks[0])}")


def test_marking_it_failed_cancels_the_replayable_runs_only(scene):
    (reader, _), (actor, actions) = scene.cortex(hold=always), scene.cortex("act", hold=always)
    until_watched(scene, task := scene.start("read_and_act"))

    mark(task, "failed")

    wait_until(lambda: "cancelled 2 of its 3 runs" in log(task), "the trigger's report")
    assert (len(reader.cancelled), actor.cancelled, actions.held) == (2, [], ["c"])
    print(log(task))


def test_after_a_clear_the_next_try_collects_or_resends(scene):
    (reader, readings), (actor, actions) = scene.cortex(hold=always), scene.cortex("act", hold=always)
    until_watched(scene, task := scene.start("read_and_act"))

    clear(task)
    scene.until_stored(task, 1, ev.RunStarted, try_number=2)
    readings.release()
    actions.release()

    assert task.wait("success", try_number=2, timeout=PATIENCE)["try_number"] == 2
    assert task.xcom() == [*readings.latest("ab"), *actions.latest("c")]
    assert (actor.run_requests, actor.cancelled) == (1, [])
    assert reader.run_requests == 2 + len(reader.cancelled)
    print(log(task, 1), log(task, 2), sep="\n")


def test_a_waking_sees_what_the_try_began_with_and_pays_for_nothing_again(scene):
    (_, planner), (_, agent) = scene.agentcore("plan"), scene.cortex(hold=always)
    other, _ = scene.cortex("other")
    scene.airflow.add_variable("word", "old")
    scene.airflow.add_variable("connection", scene.conf["ask"])
    until_deferred(scene, task := scene.start("two_steps"))

    scene.airflow.add_variable("word", "new")
    scene.airflow.add_variable("connection", scene.conf["other"])
    agent.hold = lambda prompt: prompt != "first old"
    until_deferred(scene, task, 2)
    agent.release()

    assert_one_try(task)
    assert task.xcom() == [*planner.latest(["old"]), *agent.latest(["first old", "second old"])]
    assert (planner.paid + agent.paid, other.run_requests) == ({"old": 1, "first old": 1, "second old": 1}, 0)
    assert [line for line in warnings(task).splitlines() if "Skipping masking" not in line] == []
    print(log(task))


def test_execution_timeout_counts_over_the_whole_try(scene):
    _, agent = scene.cortex(hold=always)
    until_deferred(scene, task := scene.start("impatient"))
    began = datetime.fromisoformat(task.get()["start_date"])

    agent.hold = lambda prompt: prompt != "first"

    # No segment comes near the limit, and the second run never ends.
    ended = datetime.fromisoformat(task.wait("failed", timeout=PATIENCE)["end_date"])
    assert (ended - began).total_seconds() >= 150
    assert "execution_timeout" in log(task)
    assert "managed-agents cancel" in log(task)
    assert agent.paid_again == set()
    print(log(task))


def test_a_table_waits_for_its_rows(scene, tmp_path):
    _, agent = scene.cortex(hold=lambda prompt: prompt in ("row 1", "row 4"))
    until_deferred(scene, task := scene.start("rows", result=str(result := tmp_path / "result.jsonl")))

    agent.release()

    assert_one_try(task)
    rows = [{"id": number, "answer": agent.answers[f"row {number}"][0]} for number in range(6)]
    assert (list(map(json.loads, result.read_text().splitlines())), agent.paid_again) == (rows, set())
    assert (task.xcom()["rows"], task.xcom()["succeeded"]) == (6, 6)
    print(log(task))


def test_with_no_triggerer_the_scheduler_wakes_it_and_no_retry_is_used(scene):
    _, agent = scene.cortex(hold=always)
    scene.airflow.stop_triggerer(gracefully=True)
    scene.callback(scene.airflow.start_triggerer)
    until_deferred(scene, task := scene.start("unwatched"))

    agent.release()

    assert_one_try(task)
    assert (task.xcom(), agent.paid) == ([*agent.latest("a"), None], {"a": 1})
    assert [event.why for event in task.journal(1) if isinstance(event, ev.Woke)] == ["unwatched"]
    assert "triggerer" in warnings(task)
    print(log(task))
