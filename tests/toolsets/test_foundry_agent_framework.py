"""What Agent Framework's own hosts for Foundry reply. ``tests/frameworks/record_foundry.py`` has recorded it."""

import asyncio
import json
from pathlib import Path

import pytest
from starlette.responses import JSONResponse, Response

from airflow_managed_agents.exceptions import AgentFailed, AgentRejected, Reached, TerminalAgentError
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.calling import Caller
from tests.support.foundry_fixtures import *  # noqa: F403
from tests.support.foundry_fixtures import agent, ask, failure_of

REPLIES = json.loads((Path(__file__).parent.parent / "frameworks" / "foundry_replies.json").read_text())
OUTPUT = {"type": "output", "data": {"total": 5}, "executor_id": "step"}


@pytest.fixture
def hosted(server):
    def toolset(name, **options):
        server.script(Response(**REPLIES[name]))
        return agent(protocol="responses" if name.startswith("responses") else "invocations", **options)

    return toolset


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("responses_answer", "The sum is 5"),
        ("responses_tool", "Let me add.\n\nThe sum is 5"),
        ("invocations_answer", "The sum is 5"),
        ("stream_answer", "The sum is 5"),
    ],
)
def test_an_agents_answer(hosted, name, answer):
    assert ask(hosted(name)) == answer


def test_a_workflows_answer_is_its_list_of_outputs(hosted):
    assert json.loads(ask(hosted("invocations_workflow_answer"))) == [OUTPUT]


def test_cached_tokens_are_counted_once(hosted):
    ask(hosted("responses_answer"), call=(call := AgentCall()))
    assert (call.input_tokens, call.output_tokens) == (12, 4)


def test_an_output_type_reads_the_last_message_and_not_a_guess_before_a_tool(hosted):
    caller = Caller(hosted("responses_typed", output_type=dict[str, int]))
    assert asyncio.run(caller.consult("hi", for_a_model=False)) == {"total": 5}


@pytest.mark.parametrize("name", [name for name in REPLIES if name.endswith(("crash", "bad_output"))])
def test_a_crash_is_the_agents_failure(server, hosted, name):
    error, failure = failure_of(hosted(name))
    assert (type(error), failure.reached, server.count()) == (AgentFailed, Reached.YES, 1)
    assert str(error).startswith("crashed: ")


def test_so_it_is_if_the_gateway_drops_the_containers_headers(server):
    server.script(Response(REPLIES["invocations_crash"]["content"], 500))
    error, failure = failure_of(agent(protocol="invocations"))
    assert (type(error), failure.reached) == (AgentFailed, Reached.YES)


@pytest.mark.parametrize(("status", "words"), [(500, "The model is down."), (503, "Agent invocation failed.")])
def test_any_other_5xx_with_no_error_source_is_an_outage(server, status, words):
    server.script(JSONResponse({"error": words}, status, REPLIES["invocations_crash"]["headers"]))
    _, failure = failure_of(agent(protocol="invocations"))
    assert (failure.is_outage, failure.reached) == (True, Reached.YES)


@pytest.mark.parametrize(
    ("name", "raised", "text"),
    [
        ("responses_length", AgentRejected, "^too_long: "),
        ("responses_filtered", AgentRejected, "^content_filter: "),
        ("responses_interrupt", TerminalAgentError, "approve the tool 'add'"),
    ],
)
def test_an_agent_that_did_not_finish_has_no_answer(hosted, name, raised, text):
    with pytest.raises(raised, match=text):
        ask(hosted(name))


@pytest.mark.parametrize("name", ["invocations_workflow_interrupt", "stream_workflow_interrupt"])
@pytest.mark.parametrize("read_answer", [None, repr])
def test_a_workflow_that_waits_for_its_caller_has_no_answer(hosted, name, read_answer):
    with pytest.raises(TerminalAgentError, match="waits for its caller") as caught:
        ask(hosted(name, read_answer=read_answer))
    assert caught.value.reached is Reached.YES


@pytest.mark.parametrize("form", ["responses", "invocations", "stream"])
def test_the_hosts_report_a_models_throttle_as_they_do_a_crash(hosted, form):
    """The docs state this limit. If a new recording fails here, the throttle can be told and should be."""
    throttle, crash = (str(failure_of(hosted(f"{form}_{cause}"))[0]) for cause in ("throttle", "crash"))
    assert throttle == crash


@pytest.mark.parametrize("cause", ["length", "filtered", "interrupt"])
def test_the_invocations_host_does_not_say_why_an_agent_stopped(cause):
    """The docs state this limit too."""
    assert json.loads(REPLIES[f"invocations_{cause}"]["content"]).keys() == {"response"}
