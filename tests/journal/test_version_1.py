"""
A journal that release 0.1 wrote, which every later release must resume. Never write the fixture anew.

Its first try met an outage in a conversation, its second stopped on an unknown outcome, which was settled, and its
third succeeded. Resuming it pins the format, the identities of calls, the order of deliveries, the seed and the clock.
"""

import json
from pathlib import Path

import pytest
from pydantic_ai import FunctionToolset

from airflow_managed_agents import WorkflowTool
from airflow_managed_agents.journal.memory import MemoryStore
from airflow_managed_agents.replay.history import History
from airflow_managed_agents.replay.identity import call_id
from airflow_managed_agents.testing import Fail, FakeAgent
from tests.support.tries import Task

FIXTURE = Path(__file__).parent / "fixtures" / "version-1.json"


def lookup(claim: int, filters: dict) -> dict:
    raise AssertionError("This call is in the journal.")


@pytest.fixture
def saved():
    return json.loads(FIXTURE.read_text())


@pytest.fixture
def task(saved):
    tools = [
        FakeAgent("ask", Fail.TERMINAL, replayable=True),
        FakeAgent("chat", Fail.TERMINAL, replayable=True, conversations=True),
        FakeAgent("ticket", Fail.TERMINAL, at_most_once=True),
        WorkflowTool(FunctionToolset([lookup]), replayable=True),
    ]
    task = Task(saved["script"], tools, MemoryStore(saved["store"]))
    task.try_number, task.max_tries = saved["tries"], saved["max_tries"]
    return task


def test_it_resumes_with_no_call_sent(task, saved):
    assert task.run(saved["inputs"]) == saved["result"]
    assert task.of("call_started") == task.of("slept") == []
    assert len(task.of("call_replayed")) == 12


def test_every_kind_of_event_in_it_is_read(task, saved):
    events = list(task.stored().for_replay())
    assert {event.kind for event in events} == {
        *("run_started", "run_ended", "script_started", "edition_named", "script_ended", "notice", "remembered"),
        *("call_started", "remote_run_started", "call_answered", "call_failed", "call_replayed"),
        *("outcome_unknown", "settled", "delivered", "slept", "conversation_restarted"),
    }
    assert any(part.get("count", 1) > 1 for part in saved["store"].values())
    assert History(events).remembered == {"note": {"kept": [1, 2]}}


def test_an_agent_would_get_the_same_idempotency_key(task):
    history = History(task.stored().for_replay())
    (keyed,) = (call for call, record in history.records.items() if record.start.key)
    assert call_id(history.first_try.journal_id, keyed) == "a89cda1efd43d9d213ff39fedbc8d8d9"
