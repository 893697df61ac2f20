"""Settlements are judged by what the real engine does with them on the next try."""

import random
import time
from typing import Annotated

import pytest
from annotated_types import Predicate
from pydantic_ai.toolsets import FunctionToolset

from airflow_managed_agents import WorkflowTool
from airflow_managed_agents.inspection.settle import Refused, keys_to_reset, parse_json, settlement, what_reset_forgets
from airflow_managed_agents.testing.fake_agent import FakeAgent
from airflow_managed_agents.workflow.errors import ReplayError, UnknownOutcome
from tests.support.recorded import outage, seen, stopped_on_a_ticket
from tests.support.tries import Task


def settle(task, action, answer=None, *, call=None, state="failed"):
    call = call or seen(task).unknown[0].call
    for key, part in settlement(seen(task, state), call, action, answer, by="ada", at=time.time()).items():
        task.store.set(key, part, keep=True)
    return call


@pytest.mark.parametrize("answer", ["T-1", " password=hunter2\n", random.Random(0).randbytes(200_000).hex()], ids=len)
def test_an_answer_reaches_the_script_as_given_and_nothing_is_sent(answer):
    task, tickets = stopped_on_a_ticket()
    settle(task, "answer", answer)
    assert (seen(task).unknown, seen(task).tries[0].calls[1].settled.by) == ([], "ada")
    assert (task.run(), len(tickets.prompts)) == (answer, 1)
    assert seen(task, "success").tries[1].calls[1].answer == answer


def test_a_resend_allows_one_more_send():
    tickets = FakeAgent("open_ticket", [outage(), outage(), "T-3"], at_most_once=True)
    task = Task('await open_ticket("a")', [tickets])
    for sent in (1, 2):
        with pytest.raises(UnknownOutcome):
            task.run()
        assert len(tickets.prompts) == sent
        settle(task, "resend")
    assert task.run() == "T-3"


def test_an_answer_that_only_the_types_validator_refuses_can_be_settled_again():
    task, tickets = stopped_on_a_ticket(output_type=Annotated[int, Predicate(lambda number: number % 2)])
    settle(task, "answer", "8")
    with pytest.raises(UnknownOutcome):
        task.run()
    settle(task, "answer", "7")
    assert (task.run(), len(tickets.prompts)) == (7, 1)


def test_a_release_lets_a_changed_call_go():
    task, _ = stopped_on_a_ticket()
    call = settle(task, "answer", "T-1")
    task.script = 'await open_ticket("in other words")'
    with pytest.raises(ReplayError, match="--release"):
        task.run()
    settle(task, "release", call=call)
    with pytest.raises(Refused, match="already released"):
        settle(task, "release", call=call)
    assert task.run() == "T-2"


def test_a_tool_that_is_no_managed_agent_takes_json():
    def pay(amount: int) -> dict:
        raise ConnectionResetError

    task = Task("await pay(amount=5)", [WorkflowTool(FunctionToolset([pay]), at_most_once=True)])
    with pytest.raises(UnknownOutcome):
        task.run()
    settle(task, "answer", parse_json('{"receipt": [1, null]}'))
    assert task.run() == {"receipt": [1, None]}


@pytest.fixture(scope="module")
def stopped():
    return stopped_on_a_ticket()[0]


@pytest.mark.parametrize(
    ("answer", "why"),
    [("THE ANSWER", "placeholder"), (" \n", "empty"), ({"id": 1}, "answer is text"), ("é" * (2**24 + 1), "32 MB")],
    ids=["placeholder", "blank", "json", "huge"],
)
def test_a_wrong_answer_is_refused(stopped, answer, why):
    with pytest.raises(Refused, match=why):
        settle(stopped, "answer", answer)


@pytest.mark.parametrize("text", ["{'id': 1}", "", "[" * 100_000], ids=len)
def test_what_is_not_json_is_refused(text):
    with pytest.raises(Refused, match="not valid JSON"):
        parse_json(text)


@pytest.mark.parametrize("state", ["running", "queued", "scheduled", "up_for_retry", "restarting", "deferred", None])
def test_a_task_that_runs_or_is_about_to_is_refused(stopped, state):
    with pytest.raises(Refused, match=f"is {state}" if state in ("running", "deferred") else "about to run"):
        settle(stopped, "resend", state=state)


def test_only_an_unknown_outcome_is_settled_and_only_once():
    task, _ = stopped_on_a_ticket()
    answered, unknown = (row.call for row in seen(task).tries[0].calls)
    with pytest.raises(Refused, match=f"no call 'nope'.*unknown for: {unknown}"):
        settle(task, "resend", call="nope")
    with pytest.raises(Refused, match="the next try replays it"):
        settle(task, "resend", call=answered)
    with pytest.raises(Refused, match="holds nothing back"):
        settle(task, "release", call=answered)
    settle(task, "answer", "T-1")
    with pytest.raises(Refused, match="already settled by ada"):
        settle(task, "resend", call=unknown)


def test_a_damaged_journal_is_not_settled():
    task, _ = stopped_on_a_ticket()
    call = seen(task).unknown[0].call
    del task.store.values["managed-agents/try-1/0"]
    with pytest.raises(Refused, match="try-1/0 is missing"):
        settle(task, "resend", call=call)
    assert "may have held" in what_reset_forgets(seen(task))


def test_a_reset_takes_only_the_journal_and_is_never_half_done_unnoticed():
    task, tickets = stopped_on_a_ticket()
    settle(task, "answer", "T-1")
    task.run()
    others = {"cursor": 1, "managed-agents": 2, "managed-agents-x/0": 3}
    task.store.values.update(others)
    assert "2 recorded calls" in what_reset_forgets(seen(task))
    assert "1 at-most-once call," in what_reset_forgets(seen(task))
    *most, last = keys_to_reset(task.store.values)
    for key in most:
        del task.store.values[key]
        assert seen(task).damage
    del task.store.values[last]
    assert task.store.values == others
    assert (task.run(), len(tickets.prompts)) == ("T-2", 2)
