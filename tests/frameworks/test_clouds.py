"""Every recording, through the toolsets of the two clouds that pass an agent's own reply on."""

import asyncio
import json

import pytest
from pydantic import BaseModel
from starlette.responses import Response

from airflow_managed_agents import Workflow
from airflow_managed_agents.exceptions import Reached
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.calling import Caller
from tests.support import agentcore
from tests.support.foundry_fixtures import *  # noqa: F403
from tests.support.foundry_fixtures import agent, answering, ask, failure_of
from tests.support.recordings import PATHS, SOURCE, SUM, Fails, outcome_of, recorded

# Only Vertex takes LangChain's {"input": ..., "output": ...} for an envelope.
NAMES = [name for name in PATHS if name != "vertex_templates/langchain_tool"]


class Sum(BaseModel):
    total: int


@pytest.fixture(params=["agentcore", "foundry"])
def host(request, server, add_connection):
    """Returns, for a recording's name, a maker of toolsets whose agent sends that."""

    def reply(name):
        content_type, body = recorded(name)
        if name.startswith("vertex_templates/"):
            body = json.dumps(json.loads(body)["output"]).encode()
        return content_type, body

    def on_foundry(name):
        content_type, body = reply(name)
        server.respond = answering(Response(body, media_type=content_type))
        return lambda **options: agent(protocol="invocations", **options)

    def on_agentcore(name):
        content_type, body = reply(name)
        runtime.container = agentcore.raw(content_type, [body])
        return agentcore.toolset

    if request.param == "foundry":
        yield on_foundry
    else:
        with agentcore.served(add_connection) as runtime:
            yield on_agentcore


@pytest.mark.parametrize("framework", sorted({name.partition("/")[0] for name in NAMES}))
def test_every_recording(host, framework):
    toolset = None
    for name in (name for name in NAMES if name.startswith(f"{framework}/")):
        make = host(name)
        toolset = toolset or make()
        if not isinstance(expected := outcome_of(name), Fails):
            assert ask(toolset) == expected, name
            continue
        error, failure = failure_of(toolset)
        assert (type(error), failure.reached) == (expected.error, Reached.YES), name
        assert (failure.throttled, failure.retry_after) == ((True, 7) if "throttle" in name else (False, None)), name


@pytest.mark.parametrize("name", ["ag_ui/crash", "claude/max_turns", "langgraph/state_interrupt"])
def test_read_answer_never_sees_a_failed_run(host, name):
    seen = []
    error, _ = failure_of(host(name)(read_answer=seen.append))
    assert (type(error), seen) == (outcome_of(name).error, [])


@pytest.mark.parametrize("name", ["adk/cited", "agent_framework/updates_cited", "langgraph/state_cited"])
def test_a_script_gets_the_citations_and_the_tokens(host, name):
    result = Workflow('await ask("hi", details=True)', toolsets=[host(name)()]).run_sync()
    assert result["output"].startswith(SUM)
    assert (result["citations"], result["input_tokens"], result["output_tokens"]) == ([SOURCE], 12, 4)


@pytest.mark.parametrize("name", ["adk/typed", "ag_ui/typed", "langgraph/template_typed", "claude/structured"])
def test_output_type_reads_the_last_message(host, name):
    caller = Caller(host(name)(output_type=Sum))
    assert asyncio.run(caller.consult("hi", for_a_model=False)) == {"total": 5}


def test_output_type_reads_what_read_answer_returns(host):
    caller = Caller(host("adk/branches")(output_type=Sum, read_answer=lambda events: {"total": len(events)}))
    assert asyncio.run(caller.consult("hi", for_a_model=False)) == {"total": 2}


def test_adk_keeps_the_hosts_request_id(host):
    ask(host("adk/answer")(), call=(call := AgentCall()))
    assert call.request_id
    assert not call.request_id.startswith("e-")


def test_foundry_leaves_adks_own_invocation_id_in_its_events(server):
    content_type, body = recorded("adk/tool")
    server.respond = answering(Response(body.replace(b"invocationId", b"invocation_id"), media_type=content_type))
    assert ask(agent(protocol="invocations")) == SUM
