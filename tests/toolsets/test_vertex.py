"""AgentEngineToolset through the Google hook's credentials, against ADK's runner."""

# ruff: noqa: F811  The fixtures are imported.

import asyncio
import copy
import json
import socket
import sys
from contextlib import contextmanager

import google.auth
import pytest
from airflow.sdk._shared.secrets_masker import redact
from google.adk.agents import LlmAgent, LoopAgent, SequentialAgent
from google.adk.models import LlmResponse
from google.adk.tools import FunctionTool, LongRunningFunctionTool, exit_loop
from google.api_core.exceptions import GoogleAPICallError
from google.genai import types
from google.oauth2.credentials import Credentials
from starlette.responses import JSONResponse

from airflow_managed_agents import Workflow
from airflow_managed_agents.exceptions import Reached, TerminalAgentError
from airflow_managed_agents.testing.conformance import Scenario, ToolsetConformance
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.calling import Caller
from airflow_managed_agents.toolsets.vertex._client import engine_url
from tests.support.scripted import replies
from tests.support.vertex import (
    ENGINE,
    agent_raised,
    calls_tool,
    error_reply,
    execution_failed,
    lines,
    raw_reply,
    says,
)
from tests.support.vertex_fixtures import ask, make, no_default_credentials, outcome, served, server  # noqa: F401

NO, MAYBE, YES = Reached.NO, Reached.MAYBE, Reached.YES
QUERY_QUOTA = "Quota exceeded for quota metric 'Query Reasoning Engine requests' per minute per region."
TEXT = {"author": "a", "content": {"role": "model", "parts": [{"text": "half"}]}}
CALL = {"author": "a", "content": {"parts": [{"function_call": {"id": "1", "name": "look_up"}}]}}


def look_up():
    """Look the claim up."""
    return "paid twice"


def test_a_query_is_one_signed_request(server, make):
    assert ask(make(), "Größe?") == "echo: Größe?"
    token, run = server.requests
    assert token.kind == "token"
    assert run.url.endswith(f"/v1/{ENGINE}:query")
    assert run.body == {"class_method": "query", "input": {"input": "Größe?"}}


def test_an_adk_run_skips_thoughts_and_tool_steps_and_adds_up_usage(server, make):
    server.deploy(LlmAgent(name="analyst", model=server.model, tools=[look_up]))
    thought = types.Part(text="Hmm.", thought=True)
    server.respond = replies(says("Let me look.", calls_tool("look_up")), says(thought, "It is ", "unusual."))
    call = AgentCall()
    assert ask(make(adk=True), call=call) == "It is unusual."
    assert (call.input_tokens, call.output_tokens) == (6, 14)
    assert call.request_id.startswith("e-")
    assert (server.count(), server.count("session")) == (1, 0)


@pytest.mark.filterwarnings("ignore:.*deprecated in favor of Workflow")
def test_the_last_sub_agent_answers_and_an_empty_one_is_not_covered_by_the_first(server, make):
    steps = [LlmAgent(name=name, model=server.model) for name in ("draft", "edit")]
    server.deploy(SequentialAgent(name="team", sub_agents=steps))
    server.respond = replies("draft", "final", "draft", says())
    assert ask(make(adk=True)) == "final"
    assert outcome(make(adk=True))[1:] == ("crashed", YES)


@pytest.mark.filterwarnings("ignore:.*deprecated in favor of Workflow")
def test_a_loop_that_exits_answers_with_its_last_text(server, make):
    writer = LlmAgent(name="writer", model=server.model, tools=[exit_loop])
    server.deploy(LoopAgent(name="loop", sub_agents=[writer]))
    server.respond = replies("good enough", says(calls_tool("exit_loop")))
    assert ask(make(adk=True)) == "good enough"


def test_a_tool_result_that_skips_the_summary_is_the_answer(server, make):
    def total(tool_context):
        """Add up."""
        tool_context.actions.skip_summarization = True
        return {"total": 7}

    server.deploy(LlmAgent(name="analyst", model=server.model, tools=[total]))
    server.respond = replies(says("One moment.", calls_tool("total")))
    assert json.loads(ask(make(adk=True))) == {"total": 7}


def test_grounding_is_listed_after_the_answer(server, make):
    source = {"web": {"title": "Policy", "uri": "https://example.com/p"}}
    server.respond = replies(says("Covered.", grounding_metadata={"grounding_chunks": [source, source]}))
    assert ask(make(adk=True)) == "Covered.\n\nSources:\n- Policy https://example.com/p"


def approve():
    """Ask a manager."""


@pytest.mark.parametrize(
    ("tool", "named"),
    [
        (LongRunningFunctionTool(approve), "approve"),
        (FunctionTool(approve, require_confirmation=True), "adk_request_confirmation"),
    ],
)
def test_an_agent_that_waits_for_its_caller_is_terminal(server, make, tool, named):
    server.deploy(LlmAgent(name="analyst", model=server.model, tools=[tool]))
    server.respond = replies(says("I will ask.", calls_tool("approve")))
    error, *meaning = outcome(make(adk=True))
    assert meaning == ["terminal", YES]
    assert named in str(error)


@pytest.mark.parametrize(
    ("reply", "meaning"),
    [
        *[
            (LlmResponse(error_code=code, finish_reason=code), "content_filter")
            for code in ("SAFETY", "PROHIBITED_CONTENT", "BLOCKLIST", "SPII", "RECITATION")
        ],
        (says("half", finish_reason="SAFETY"), "content_filter"),
        (says("half", finish_reason="MAX_TOKENS"), "too_long"),
        (ValueError("400 INVALID_ARGUMENT. The input token count (9) exceeds the maximum"), "too_long"),
        (LlmResponse(error_code="MALFORMED_FUNCTION_CALL"), "crashed"),
        (ValueError("claim 404 not found"), "crashed"),
        (ValueError("429 RESOURCE_EXHAUSTED."), "throttle"),
        (ValueError("503 UNAVAILABLE. The model is overloaded."), "transient"),
        (ValueError("403 PERMISSION_DENIED."), "terminal"),
        (ValueError("404 NOT_FOUND. Publisher Model is missing."), "terminal"),
    ],
)
def test_failures_inside_an_adk_run(server, make, reply, meaning):
    server.respond = replies(reply)
    error, *found = outcome(make(adk=True))
    assert found == [meaning, YES]
    assert "half" not in str(error)
    assert server.count() == 1


def test_usage_is_reported_for_a_failed_run(server, make):
    server.respond = replies(says("half", finish_reason="MAX_TOKENS"))
    outcome(make(adk=True), call := AgentCall())
    assert (call.input_tokens, call.output_tokens) == (3, 7)


@pytest.mark.parametrize(
    ("reply", "meaning", "words"),
    [
        (raw_reply(), "transient", "no final answer"),
        (lines(TEXT, CALL), "transient", "no final answer"),
        (lines({**TEXT, "partial": True}), "transient", "no final answer"),
        (lines(TEXT, cut=True), "transient", ""),
        (raw_reply(json.dumps(TEXT).encode() + b'\n{"auth'), "transient", "cut off"),
        (lines(TEXT, {"error": {"code": 500, "message": "429 RESOURCE_EXHAUSTED"}}), "throttle", "429"),
        (lines(TEXT, {"code": 498, "errorCode": "KeyError", "errorMessage": "boom"}), "crashed", "boom"),
        (lines({"code": 403, "errorCode": "", "message": "no entry"}), "terminal", "no entry"),
        (lines({"errorCode": "401", "errorMessage": "who?"}), "terminal", "who?"),
        (raw_reply(b"<html>\n"), "terminal", "not made of JSON"),
    ],
)
def test_streams_that_hold_no_answer(server, make, reply, meaning, words):
    server.script(reply)
    error, *found = outcome(make(adk=True))
    assert found == [meaning, YES]
    assert words in str(error)
    assert server.count() == 1


@pytest.mark.parametrize("adk", [False, True])
@pytest.mark.parametrize(
    ("reply", "meaning", "reached"),
    [
        (error_reply(401, "UNAUTHENTICATED"), "terminal", NO),
        (error_reply(403, "PERMISSION_DENIED"), "terminal", NO),
        (error_reply(404, "NOT_FOUND"), "terminal", NO),
        (error_reply(400, "INVALID_ARGUMENT"), "terminal", NO),
        (error_reply(307, headers={"location": "/elsewhere"}), "terminal", MAYBE),
        (agent_raised("Default method `query` not found.", {}), "terminal", YES),
        (agent_raised("query() got an unexpected keyword argument 'input'", {}), "terminal", YES),
        (agent_raised("Session not found: s1", {}), "terminal", YES),
        (execution_failed("Service Unavailable"), "transient", MAYBE),
        (agent_raised("429 Resource exhausted.", {}), "throttle", YES),
        (agent_raised("500 INTERNAL", {}), "crashed", YES),
        (error_reply(429, "RESOURCE_EXHAUSTED", QUERY_QUOTA), "throttle", NO),
        (error_reply(429, "RESOURCE_EXHAUSTED", "Resource exhausted."), "throttle", MAYBE),
        (error_reply(500), "transient", MAYBE),
        (error_reply(503), "transient", MAYBE),
        (JSONResponse([1], 504), "transient", MAYBE),
    ],
)
def test_http_errors_are_sorted_and_never_resent(server, make, adk, reply, meaning, reached):
    server.script(reply)
    error, *found = outcome(make(adk=adk))
    assert found == [meaning, reached]
    assert server.count() == 1
    if meaning == "terminal":
        assert f"ask (agent {ENGINE}, connection 'gcp')" in str(error)
    elif meaning != "crashed":
        assert isinstance(error, GoogleAPICallError)


def test_retry_after_is_read(server, make):
    server.script(error_reply(429, message=QUERY_QUOTA, headers={"Retry-After": "7"}))
    assert make().classify(outcome(make())[0]).retry_after == 7


def test_a_prompt_echoed_in_an_error_is_neither_read_nor_shown(server, make):
    server.respond = replies(KeyError("amount"))
    error, *found = outcome(make(), prompt="Explain PERMISSION_DENIED")
    assert found == ["crashed", YES]
    assert "amount" in str(error)
    assert "Explain" not in str(error)


@pytest.mark.parametrize("options", [{"class_method": "answer"}, {"input_key": "question"}])
def test_a_wrong_method_or_key_names_the_arguments(server, make, options):
    error, *found = outcome(make(**options))
    assert found == ["terminal", YES]
    assert "class_method and input_key" in str(error)


def test_a_conversation_keeps_its_session_and_other_calls_get_none(server, make):
    first = AgentCall(in_conversation=True)
    ask(make(adk=True), "one", first)
    ask(make(adk=True), "alone")
    ask(make(adk=True), "two", AgentCall(in_conversation=True, handle=first.handle))
    ask(make(adk=True), "again", AgentCall(in_conversation=True, call_id=first.call_id))
    assert server.histories == [[], [], ["one", "echo: one"], []]
    assert (server.count("session"), server.count("lookup")) == (2, 1)


def test_a_forgotten_session_is_not_replaced_by_an_empty_one(server, make):
    error, *found = outcome(make(adk=True), AgentCall(in_conversation=True, handle="gone"))
    assert found == ["terminal", NO]
    assert 'on_clear="restart"' in str(error)
    assert (server.histories, server.count()) == ([], 0)


@pytest.mark.parametrize(
    ("reply", "meaning"),
    [
        (error_reply(429, message="Session read requests"), "throttle"),
        (error_reply(503), "transient"),
        (agent_raised("Internal Server Error", {}), "transient"),
        (JSONResponse({"output": None}), "terminal"),
        (JSONResponse({"error": {"message": "It went wrong."}}), "transient"),
    ],
)
def test_a_session_that_cannot_be_looked_up_gets_no_prompt(server, make, reply, meaning):
    server.script(reply, kind="lookup")
    assert outcome(make(adk=True), AgentCall(in_conversation=True, handle="s"))[1:] == (meaning, NO)
    assert server.count() == 0


def test_an_agent_that_cannot_look_up_sessions_goes_on_with_a_warning(server, make):
    ask(make(adk=True), "one", first := AgentCall(in_conversation=True))
    server.script(agent_raised("User-specified method `async_get_session` not found.", {}), kind="lookup")
    assert ask(make(adk=True), "two", call := AgentCall(in_conversation=True, handle=first.handle)) == "echo: two"
    assert "no async_get_session" in call.warnings[0]


@pytest.mark.parametrize(
    ("reply", "meaning"),
    [
        (error_reply(429, message="Session write requests"), "throttle"),
        (agent_raised("Failed to create session.", {}), "transient"),
        (JSONResponse({"output": {}}), "terminal"),
    ],
)
def test_a_session_that_cannot_be_opened_sends_no_prompt(server, make, reply, meaning):
    server.script(reply, kind="session")
    assert outcome(make(adk=True), AgentCall(in_conversation=True))[1:] == (meaning, NO)
    assert server.count() == 0


def test_a_call_abandoned_before_its_prompt_sends_none(server, make):
    call = AgentCall(in_conversation=True)

    async def slow_session(scope, receive, send):
        call.abandoned = True
        await JSONResponse({"output": {"id": "s"}})(scope, receive, send)

    server.script(slow_session, kind="session")
    assert outcome(make(adk=True), call)[1:] == ("transient", NO)
    assert server.count() == 0


@pytest.mark.parametrize("adk", [False, True])
def test_100_calls_are_in_flight_on_one_token(server, make, adk):
    barrier = asyncio.Barrier(100)

    async def respond(prompt):
        await barrier.wait()
        return prompt

    async def fan_out(toolset):
        return await asyncio.gather(*[Caller(toolset).send(str(n), AgentCall()) for n in range(100)])

    server.respond = respond
    assert asyncio.run(fan_out(make(adk=adk, timeout=60))) == [str(n) for n in range(100)]
    assert (server.max_in_flight, server.count(), server.count("token")) == (100, 100, 1)


def test_an_expired_token_is_renewed_and_masked(server, make):
    toolset, server.token_lifetime = make(), 1
    ask(toolset)
    server.token += "-renewed-9f3a"
    assert ask(toolset) == "echo: hi"
    server.token = "dummy-another-token-5c1e"
    server.script(error_reply(403, message=f"{server.token} may not"))
    assert "*** may not" in str(outcome(toolset)[0])
    assert redact(server.token) == "***"


def test_a_refused_token_request_is_terminal(server, make):
    server.script(JSONResponse({"error": "invalid_grant"}, 400), kind="token")
    error, *found = outcome(make())
    assert found == ["terminal", NO]
    assert "invalid_grant" in str(error)


def test_a_token_service_that_is_busy_is_transient(server, make):
    server.script(*[JSONResponse({"error": "busy"}, 503)] * 3, kind="token")
    assert outcome(make())[1:] == ("transient", NO)
    assert server.count() == 0


def test_a_refused_connection_did_not_reach_the_agent(server, make, add_connection):
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        port = unserved.getsockname()[1]
        assert outcome(make(**server.arguments(port)))[1:] == ("transient", NO)
        add_connection("no_tokens", **server.connection(port))
        assert outcome(make(gcp_conn_id="no_tokens"))[1:] == ("transient", NO)


def test_only_none_asks_for_the_machines_credentials(server, make, monkeypatch):
    assert "could not be loaded" in str(outcome(make(gcp_conn_id=None))[0])
    monkeypatch.setattr(google.auth, "default", lambda **kwargs: (Credentials(server.token), None))
    assert ask(make(gcp_conn_id=None)) == "echo: hi"
    with pytest.raises(TerminalAgentError, match="connection does not exist"):
        ask(make(gcp_conn_id="missing"))
    assert server.count() == 1


def test_impersonation_reaches_the_hook(make):
    credentials = make(impersonation_chain="agent@other.iam.invalid")._connected()._credentials
    assert credentials.service_account_email == "agent@other.iam.invalid"


def test_a_broken_key_is_terminal(make, add_connection):
    add_connection("broken", conn_type="google_cloud_platform", extra={"keyfile_dict": "{}x"})
    assert outcome(make(gcp_conn_id="broken"))[1:] == ("terminal", NO)


def test_a_missing_extra_names_the_install_line(make, monkeypatch):
    monkeypatch.delitem(sys.modules, "airflow_managed_agents.toolsets.vertex._client")
    for module in ("airflow.providers.google.common.hooks.base_google", "google.api_core.exceptions"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(TerminalAgentError, match=r"pip install .*\[google\]"):
        make().prepare()


@pytest.mark.parametrize(
    ("location", "endpoint", "base"),
    [
        ("europe-west4", None, "https://europe-west4-aiplatform.googleapis.com"),
        ("us", None, "https://aiplatform.us.rep.googleapis.com"),
        ("eu", None, "https://aiplatform.eu.rep.googleapis.com"),
        ("global", None, "https://aiplatform.googleapis.com"),
        ("us", "aiplatform-mine.p.googleapis.com/", "https://aiplatform-mine.p.googleapis.com"),
    ],
)
def test_the_address(location, endpoint, base):
    assert engine_url("p", location, 42, endpoint) == f"{base}/v1/projects/p/locations/{location}/reasoningEngines/42"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("location", "example.com/"),
        ("project_id", ".."),
        ("project_id", None),
        ("agent_engine_id", ENGINE),
        ("api_endpoint", "http://example.com"),
        ("api_endpoint", "https://user:pw@example.com"),
    ],
)
def test_a_bad_part_of_the_address_is_named(make, name, value):
    with pytest.raises(TerminalAgentError, match=f"{name} must"):
        make(**{name: value}).prepare()


def test_only_an_adk_agent_holds_conversations(make):
    assert (make().holds_conversations, make(adk=True).holds_conversations) == (False, True)
    with pytest.raises(ValueError, match="adk=True"):
        make(shared=True)


def test_identity_follows_the_agent_method_and_user_but_not_the_route(make):
    variants = [{}, {"agent_engine_id": "43"}, {"class_method": "other"}, {"adk": True, "user_id": "u"}]
    assert len({make(**options).agent_ref.name for options in variants}) == 4
    assert make(api_endpoint=None).agent_ref == make().agent_ref


def test_a_rendered_copy_calls_its_own_agent(server, make):
    ask(toolset := make())
    clone = copy.copy(toolset)
    clone.agent_engine_id = "43"
    assert "does not exist" in str(outcome(clone)[0])


class TestAdkConformance(ToolsetConformance):
    adk = True

    @pytest.fixture(autouse=True)
    def _fixtures(self, server, make):
        self.server, self.make = server, make

    def body(self, text):
        event = {"author": "a", "content": {"parts": [{"text": text}]}} if self.adk else {"output": text}
        return json.dumps(event, ensure_ascii=False).encode() + b"\n"

    @contextmanager
    def stage(self, play):
        server = self.server
        server.token, server.respond = play.secret, replies(play.text)
        match play.scenario:
            case Scenario.SPLIT_TEXT:
                server.script(raw_reply(*play.split(self.body(play.text))))
            case Scenario.REJECTED:
                too_long = ValueError("The input token count (9) exceeds the maximum")
                server.respond = replies(LlmResponse(error_code="SAFETY") if self.adk else too_long)
            case Scenario.BAD_CREDENTIALS:
                server.script(error_reply(401, message=f"{play.secret} has expired"))
            case Scenario.OUTAGE:
                server.script(error_reply(503))
            case Scenario.THROTTLED:
                server.script(error_reply(429, message=QUERY_QUOTA))
            case Scenario.ERROR_IN_200:
                server.respond = replies(ValueError(play.text) if self.adk else {"error": play.text})
            case Scenario.CUT_STREAM:
                server.script(raw_reply(self.body(play.text), cut=True))
            case Scenario.OVERSIZE:
                server.script(raw_reply(self.body(play.text)))
            case Scenario.TIMEOUT:
                server.respond = lambda prompt: asyncio.to_thread(play.over.wait)
        yield self.make(adk=self.adk, **play.options), server.count


class TestQueryConformance(TestAdkConformance):
    adk = False


def test_a_workflow_waits_out_the_quota_and_holds_a_conversation(server, make):
    server.script(error_reply(429, message=QUERY_QUOTA, headers={"Retry-After": "0"}))
    script = 'await ask("one")\nawait ask("two")'
    assert Workflow(script, toolsets=[make(adk=True, shared=True)]).run_sync({}) == "echo: two"
    assert server.histories == [[], ["one", "echo: one"]]
