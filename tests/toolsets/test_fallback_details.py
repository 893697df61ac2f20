"""Whose request id, tokens and output_type count when a fallback has the call."""

import asyncio

import pytest
from pydantic import BaseModel

from airflow_managed_agents import Workflow
from airflow_managed_agents.exceptions import TransientAgentError
from airflow_managed_agents.testing import FakeAgent
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.calling import Caller
from tests.support.agentcore import container, served, toolset


class Halfway(FakeAgent):
    async def invoke(self, prompt):
        call = self.current_call
        call.request_id, call.input_tokens, call.output_tokens = f"{self.tool_name}-1", 7, 1
        raise TransientAgentError("down")


class Spare(FakeAgent):
    async def invoke(self, prompt):
        return "5"


def details(spare, **options):
    return Workflow("await ask('a', details=True)", toolsets=[Halfway("ask", fallback=[spare], **options)]).run_sync()


def test_a_fallbacks_answer_does_not_carry_the_failed_requests_id():
    assert details(Spare("spare"))["request_id"] is None


def test_a_failure_carries_its_own_request_id_and_all_the_tokens():
    with pytest.raises(TransientAgentError):
        asyncio.run(Caller(Halfway("ask", fallback=[Halfway("spare")])).send("a", call := AgentCall()))
    assert (call.served_by, call.request_id, call.input_tokens) == (0, "ask-1", 14)


def test_both_agents_tokens_count(add_connection):
    with served(add_connection) as server:
        server.container = container(lambda _: {"result": "5", "usage": {"inputTokens": 5000, "outputTokens": 900}})
        found = details(toolset())
    assert (found["input_tokens"], found["output_tokens"]) == (5007, 901)


def test_a_fallbacks_reply_is_read_for_the_callers_output_type(add_connection):
    class Reply(BaseModel):
        answer: str

    with served(add_connection) as server:
        server.container = container(lambda _: {"answer": "five"})
        assert details(toolset(), output_type=Reply)["output"] == {"answer": "five"}
