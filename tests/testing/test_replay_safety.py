"""assert_replay_safe passes what is safe, and says what to change in what is not."""

import uuid

import pytest
from pydantic_ai import FunctionToolset

from airflow_managed_agents import AgentWorkflowOperator, Workflow
from airflow_managed_agents.replay.identity import Identities
from airflow_managed_agents.testing import Fail, FakeAgent, assert_replay_safe

REVIEW = "finding = await ask(f'Check {claim}')\nawait ticket(finding)"
TALK = "first = await ask('a', conversation='c')\nawait ticket(first{})\nawait ask('b', conversation='c')"


def fakes(**options):
    return [FakeAgent("ask", replayable=True, **options), FakeAgent("ticket", ["T-1", "T-2"], at_most_once=True)]


def operator(script=REVIEW, **options):
    options = {"inputs": {"claim": "{{ ti.try_number }}"}, "durable": True, **options}
    return AgentWorkflowOperator(task_id="t", script=script, toolsets=fakes(), **options)


def test_a_safe_script_passes_and_the_fakes_record_one_run():
    ask, ticket = fakes(by_prompt={"1": Fail.REJECTED})
    script = "try: await ask('1')\nexcept AgentRejected: pass\nassert await ticket('a') == 'T-1'\nawait ticket('b')"
    assert assert_replay_safe(script, [ask, ticket]) == "T-2"
    assert (ask.prompts, ticket.prompts) == (["1"], ["a", "b"])


def test_a_workflow_can_be_given_an_at_most_once_fake():
    workflow = Workflow("await ticket('a')", toolsets=[FakeAgent("ticket")])
    with pytest.raises(AssertionError, match=r"ticket is paid again.*at_most_once=True(?s:.*)ticket\('a'\)"):
        assert_replay_safe(workflow)
    assert assert_replay_safe(workflow, [FakeAgent("ticket", "T-1", at_most_once=True)]) == "T-1"


def test_an_unmarked_function_is_reported():
    def lookup(claim: str) -> str:
        return claim

    with pytest.raises(AssertionError, match=r"lookup is paid again.*WorkflowTool"):
        assert_replay_safe(Workflow("await lookup('a')", toolsets=[FunctionToolset([lookup])]))


def test_a_task_must_be_durable():
    with pytest.raises(AssertionError, match="Set durable=True"):
        assert_replay_safe(AgentWorkflowOperator(task_id="t", script="1", toolsets=[]))


def test_an_input_that_differs_between_tries_is_reported():
    with pytest.raises(AssertionError) as raised:
        assert_replay_safe(operator())
    assert "ask('Check 1') became ask('Check 2')" in str(raised.value)
    assert "an at-most-once call changes, so the retry stops" in str(raised.value)
    assert assert_replay_safe(operator(), inputs={"claim": "C-1"}) == "T-1"


def test_a_side_effect_made_of_a_conversation_needs_a_key():
    with pytest.raises(AssertionError, match=r"conversation that starts over.*key="):
        assert_replay_safe(TALK.format(""), fakes(conversations=True))
    assert assert_replay_safe(TALK.format(", key=1"), fakes(conversations=True)) == "ask(b)"


def test_a_key_made_of_a_conversation_is_reported():
    with pytest.raises(AssertionError, match=r"ticket acts twice, because its key changes"):
        assert_replay_safe(TALK.format(", key=first"), fakes(conversations=True))


def test_a_retry_that_fails_is_reported():
    with pytest.raises(AssertionError, match=r"The retry fails with ScriptError(?s:.*)ZeroDivisionError"):
        assert_replay_safe(operator("await ask('a')\n1 / (2 - int(claim))"))


def test_it_would_notice_an_engine_that_forgets(monkeypatch):
    monkeypatch.setattr(Identities, "_next", lambda self, content: f"{uuid.uuid4()}.0")
    with pytest.raises(AssertionError, match="ask is paid again"):
        assert_replay_safe("await ask('a')", fakes())
