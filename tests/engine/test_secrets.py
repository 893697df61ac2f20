"""A script gets exactly what the agent said. Whatever people and models see, or is stored, is masked."""

import html
import json
from urllib.parse import quote, quote_plus

import pytest

from airflow_managed_agents.exceptions import TransientAgentError
from airflow_managed_agents.inspection import settle as settling
from airflow_managed_agents.masking import masked
from airflow_managed_agents.testing.fake_agent import FakeAgent
from airflow_managed_agents.workflow.errors import ScriptError, UnknownOutcome
from tests.engine.cast import agent, desk, fails, reasons, settle
from tests.support.recorded import outage, seen
from tests.support.tries import VirtualTask as Task

ODD = 'pa"ss-wörd'


def stored(task):
    return json.dumps([repr(event) for event in task.stored().for_replay()], ensure_ascii=False)


def test_an_answer_that_happens_to_hold_a_password_is_not_altered(secret):
    secret("12345")
    task = Task("await ticket(await ask('a'))", [FakeAgent("ask", "INC-9123456", replayable=True), tickets := desk()])
    assert (task.run(), tickets.prompts) == ("INC-9123456#1", ["INC-9123456"])
    assert "INC-9123456" not in stored(task) + repr(task.events)
    assert any("The result holds a secret" in notice.text for notice in task.of("notice"))


@pytest.mark.parametrize(
    "spell",
    [
        json.dumps,
        lambda text: json.dumps(text, ensure_ascii=False),
        lambda text: json.dumps(json.dumps(text)),
        lambda text: repr(text.encode()),
        ascii,
        quote,
        quote_plus,
        html.escape,
    ],
)
def test_a_secret_is_masked_however_it_is_escaped(secret, spell):
    task = Task("await ask('a')", [FakeAgent("ask", answer := f"It is {spell(secret(ODD))}.", replayable=True)])
    assert task.run() == answer
    assert "ss-w" not in stored(task) + repr(task.events) + masked(answer)


def test_an_answer_with_a_secret_is_asked_for_again_and_never_replayed_masked(secret):
    leaky = FakeAgent("leaky", f"The key is {secret(ODD)}", replayable=True)
    task = Task("[await leaky('a'), await ask('b')][0]", [leaky, agent(faults={"b": outage()})])
    fails(task, TransientAgentError)
    assert seen(task, "up_for_retry").next_try.summary.count("its answer held a secret") == 1
    assert (task.run(), reasons(task)[0]) == (f"The key is {ODD}", "its answer held a secret")


def test_an_action_whose_answer_held_a_secret_needs_an_answer_and_is_never_sent_again(secret):
    tickets = FakeAgent("ticket", f"T-{secret('12345')}", at_most_once=True)
    task = Task("[await ticket('a'), await ask('b')][0]", [tickets, agent(faults={"b": outage()})])
    fails(task, TransientAgentError)
    assert "--resend" not in str(fails(task, UnknownOutcome, match="held a secret"))
    (row,) = seen(task).unknown
    with pytest.raises(settling.Refused, match="did happen"):
        settling.settlement(seen(task), row.call, "resend", by=None, at=0)
    settle(task, row.call, "answer", "T-12345")
    assert (task.run(), tickets.prompts) == ("T-12345", ["a"])


def test_a_key_gets_its_first_answer_whole_within_a_try(secret):
    tickets = FakeAgent("ticket", f"T-{secret('12345')}", at_most_once=True)
    task = Task("[await ticket('a', key='k'), await ticket('b', key='k')]", [tickets])
    assert (task.run(), tickets.prompts) == (["T-12345"] * 2, ["a"])


def test_what_a_script_prints_or_raises_is_masked(secret):
    task = Task("a = await ask('a')\nprint(a, [a])\nraise ValueError([a])", [FakeAgent("ask", secret(ODD))])
    error = fails(task, ScriptError)
    assert "ss-w" not in str(error) + repr(task.events)
