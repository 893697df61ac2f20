"""Connections, credentials and HTTP errors, which both protocols share."""

import asyncio
import copy
import json
import logging
import socket
import subprocess
import sys
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from airflow.providers.microsoft.azure.hooks.base_azure import _AZURE_CLOUD_ENVIRONMENTS
from airflow.sdk._shared.secrets_masker import redact
from azure.core.exceptions import ClientAuthenticationError, HttpResponseError, ServiceRequestError
from azure.core.pipeline.policies import RetryPolicy
from starlette.responses import HTMLResponse, JSONResponse

from airflow_managed_agents import Workflow
from airflow_managed_agents.exceptions import AgentFailed, AgentRejected, Reached, TerminalAgentError
from airflow_managed_agents.toolsets._http import tokens
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.calling import Caller
from airflow_managed_agents.toolsets.failures import Bucket, Failure
from airflow_managed_agents.toolsets.foundry import _responses
from tests.support.foundry import CLIENT_SECRET, TENANT, error_reply
from tests.support.foundry_fixtures import *  # noqa: F403
from tests.support.foundry_fixtures import agent, ask, both_protocols, failure_of, until

NO, MAYBE, YES = Reached.NO, Reached.MAYBE, Reached.YES
CONTAINER = {"x-platform-server": "azure-ai-agentserver-core/2"}
INPUT_STAGE = "The request was blocked at input stage."


@pytest.fixture
def closed_port():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield unheard.getsockname()[1]


@pytest.fixture(params=["service principal", "default credential"])
def authority(request, server, add_connection, monkeypatch):
    """Signs in either way. Returns a function that sets the secret and the token service's port."""
    monkeypatch.setattr(RetryPolicy, "sleep", lambda *args, **kwargs: None)

    def sign_in(secret=CLIENT_SECRET, port=None):
        host = f"https://127.0.0.1:{port}" if port else server.endpoint.partition("/api")[0]
        if request.param == "default credential":
            monkeypatch.setenv("AZURE_CLIENT_SECRET", secret)
            monkeypatch.setenv("AZURE_AUTHORITY_HOST", host)
            return
        monkeypatch.delenv("AZURE_CLIENT_SECRET")
        monkeypatch.setitem(_AZURE_CLOUD_ENVIRONMENTS, "AzurePublicCloud", {"authority": host})
        add_connection(
            "azure_ai_agents_default",
            conn_type="azure_ai_agents",
            host=server.endpoint,
            login="dummy-client",
            password=secret,
            extra={"tenantId": TENANT},
        )

    return sign_in


@both_protocols
@pytest.mark.parametrize(
    ("status", "code", "message", "headers", "raised", "reached", "text"),
    [
        (401, "PermissionDenied", "no", {}, TerminalAgentError, NO, "credentials"),
        (403, "Forbidden", "no", {}, TerminalAgentError, NO, "Foundry Agent Consumer"),
        (403, "Forbidden", "no", CONTAINER, TerminalAgentError, YES, "HTTP 403"),
        (404, "not_found", "no", {}, TerminalAgentError, NO, "agent_name"),
        (400, "content_filter", INPUT_STAGE, {}, AgentRejected, NO, f"content_filter: {INPUT_STAGE}"),
        (400, "content_filter", "At output stage.", {}, AgentRejected, MAYBE, "content_filter: At output"),
        (400, "content_size_exceeded", "big", {}, AgentRejected, NO, "too_long: big"),
        (400, "context_length_exceeded", "big", {}, AgentRejected, MAYBE, "too_long: big"),
        (413, "too_large", "big", {}, AgentRejected, NO, "too_long: big"),
        (400, "invalid_request", "odd", {"Retry-After": "0"}, TerminalAgentError, NO, "odd"),
        (400, "invalid_request", "odd", CONTAINER, TerminalAgentError, YES, "build_payload"),
        (501, "not_implemented", "no", {}, TerminalAgentError, NO, "protocol"),
        (307, "moved", "no", {"Location": "/elsewhere"}, TerminalAgentError, MAYBE, "Redirects"),
        (409, "conversation_fork_not_supported", "no", {}, TerminalAgentError, MAYBE, "restart"),
        (424, "session_not_ready", "cold", {}, HttpResponseError, NO, "cold"),
        (424, "other", "odd", {}, HttpResponseError, MAYBE, "odd"),
        (500, "server_error", "boom", {"x-platform-error-source": "upstream"}, AgentFailed, YES, "crashed: "),
        (
            500,
            "server_error",
            "boom",
            {"x-platform-error-source": "platform"},
            HttpResponseError,
            YES,
            "boom",
        ),
        *[(n, "busy", "later", {}, HttpResponseError, MAYBE, "later") for n in (408, 409, 500, 502, 503, 504)],
    ],
)
def test_an_http_error_is_sorted_and_not_resent(
    server, protocol, status, code, message, headers, raised, reached, text
):
    server.script(error_reply(status, code, message, {**headers, "apim-request-id": "req-1"}))
    call = AgentCall()
    error, failure = failure_of(agent(protocol=protocol), call)
    assert (type(error), failure.reached, failure.throttled) == (raised, reached, False)
    assert failure.is_outage == (raised is HttpResponseError)
    assert text in str(error)
    assert (len(server.requests), call.request_id) == (1, "req-1")


@both_protocols
@pytest.mark.parametrize(
    ("code", "headers", "reached", "wait"),
    [
        ("session_quota_exceeded", {"Retry-After": "7"}, NO, 7),
        ("regional_session_quota_exceeded", {"retry-after-ms": "1500"}, NO, 1.5),
        ("subnet_exhausted", {}, NO, None),
        ("rate_limit_exceeded", {"Retry-After": "0"}, MAYBE, 0),
        ("session_quota_exceeded", CONTAINER, YES, None),
    ],
)
def test_a_throttle_is_unsent_only_when_no_sandbox_was_found(server, protocol, code, headers, reached, wait):
    server.script(error_reply(429, code, headers=headers))
    error, failure = failure_of(agent(protocol=protocol))
    assert type(error) is HttpResponseError
    assert failure == Failure(Bucket.TRANSIENT, reached, throttled=True, retry_after=wait)
    assert len(server.requests) == 1


@both_protocols
def test_a_workflow_waits_out_a_models_429_only_for_an_agent_that_can_be_asked_twice(server, protocol):
    server.script(*[error_reply(429, "rate_limit_exceeded", headers={"Retry-After": "0"})] * 2)
    with pytest.raises(HttpResponseError, match="rate_limit_exceeded"):
        Workflow("await ask('hi')", toolsets=[agent(protocol=protocol)]).run_sync()
    assert server.count() == 1
    assert Workflow("await ask('hi')", toolsets=[agent(protocol=protocol, replayable=True)]).run_sync() == "echo: hi"
    assert (server.count(), server.prompts) == (3, ["hi"])


def test_a_challenge_for_claims_is_not_answered_with_a_second_request(server):
    server.script(error_reply(401, headers={"WWW-Authenticate": 'Bearer error="insufficient_claims", claims="e30="'}))
    assert isinstance(failure_of(agent())[0], TerminalAgentError)
    assert len(server.requests) == 1


def test_a_proxy_page_is_sorted_by_its_status(server):
    server.script(HTMLResponse(b"<h1>Bad gateway \xff</h1>", 502))
    error, failure = failure_of(agent())
    assert (type(error), failure) == (HttpResponseError, Failure(Bucket.TRANSIENT, MAYBE))


@both_protocols
def test_a_crash_in_the_container_runs_the_agent_once(server, protocol):
    async def crash(prompt):
        raise ValueError("boom")

    server.respond, server.crash_before_first_event = crash, True
    error, failure = failure_of(agent(protocol=protocol))
    assert (type(error), failure.reached) == (AgentFailed, YES)
    assert str(error).startswith("crashed: HTTP 500")
    assert server.prompts == ["hi"]


def test_a_refused_connection_did_not_reach_the_agent(closed_port):
    error, failure = failure_of(agent(endpoint=f"https://127.0.0.1:{closed_port}/api/projects/p"))
    assert isinstance(error, ServiceRequestError)
    assert failure == Failure(Bucket.TRANSIENT, NO)


def test_a_terminal_error_names_the_tool_the_agent_and_the_connection(server):
    error, _ = failure_of(agent(agent_name="../x?y#{z}"))
    conn_id = "azure_ai_agents_default"
    assert str(error).startswith(f"ask (agent {conn_id}/agents/../x?y#{{z}}/responses, connection '{conn_id}')")
    assert server.requests[0].path.startswith("/api/projects/p/agents/..%2Fx%3Fy%23%7Bz%7D/endpoint/")


@both_protocols
def test_the_request_carries_the_isolation_key_and_the_preview_opt_in(server, protocol):
    assert ask(agent(protocol=protocol, user_isolation_key="team-7")) == "echo: hi"
    headers = server.requests[0].headers
    assert headers["x-ms-user-isolation-key"] == "team-7"
    assert "Preview" in headers["foundry-features"]


def test_without_a_connection_the_machines_credentials_are_used(server):
    assert ask(agent(azure_ai_agents_conn_id=None, endpoint=server.endpoint + "/")) == "echo: hi"


@pytest.mark.parametrize(
    ("options", "connection", "text"),
    [
        ({"azure_ai_agents_conn_id": "missing"}, {}, "does not exist"),
        ({"azure_ai_agents_conn_id": ""}, {}, "does not exist"),
        ({}, {"host": None}, "endpoint must be provided"),
        ({}, {"login": "only-an-id"}, "must all be provided"),
        ({"endpoint": "http://127.0.0.1:1/api/projects/p"}, {}, "must look like https://"),
        ({"agent_name": ".."}, {}, "agent_name is '..'"),
        ({"user_isolation_key": "a\r\nx-other: b"}, {}, "one line of ASCII"),
        ({"user_isolation_key": ""}, {}, "one line of ASCII"),
    ],
)
def test_a_bad_setting_is_found_before_any_request(server, add_connection, options, connection, text):
    fields = {"conn_type": "azure_ai_agents", "host": server.endpoint, **connection}
    add_connection("azure_ai_agents_default", **fields)
    with pytest.raises(TerminalAgentError, match=text) as raised:
        agent(**options).prepare()
    assert (raised.value.reached, server.requests, server.token_requests) == (NO, [], 0)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"agent_name": ""}, "agent_name is required"),
        ({"protocol": "a2a"}, "protocol must be"),
        ({"azure_ai_agents_conn_id": None}, "give the project's endpoint"),
        ({"user_identity": "ann", "user_isolation_key": "ann"}, "only one of them"),
        ({"end_sessions": "no"}, "end_sessions must be"),
        ({"background": "no"}, "background must be"),
        ({"protocol": "invocations", "background": True}, "needs protocol='responses'"),
        ({"build_payload": dict}, "build_payload needs protocol='invocations'"),
        ({"protocol": "invocations", "read_answer": "result"}, "read_answer must be a function"),
    ],
)
def test_a_bad_argument_is_refused_at_parse_time(options, text):
    with pytest.raises(ValueError, match=text):
        agent(**options)


def test_whatever_selects_another_agent_or_user_changes_the_identity():
    variants = [
        {},
        {"agent_name": "other"},
        {"protocol": "invocations"},
        {"azure_ai_agents_conn_id": "other"},
        {"endpoint": "https://127.0.0.1/api/projects/q"},
        {"user_isolation_key": "ann"},
        {"user_isolation_key": "bob"},
        {"user_identity": "ann"},
        {"user_identity": "bob"},
    ]
    names = [agent(**options).agent_ref.name for options in variants]
    assert len(set(names)) == len(variants)
    assert "ann" not in "".join(names)
    assert agent(timeout=5, background=True, end_sessions=True).agent_ref == agent().agent_ref


def test_a_rendered_copy_does_not_keep_the_originals_client():
    original = agent()
    original.prepare()
    rendered = copy.copy(original)
    rendered.agent_name = "other"
    assert "No such agent" in str(failure_of(rendered)[0])
    assert ask(original) == "echo: hi"


def test_the_sdk_is_loaded_on_first_use_and_its_absence_names_the_extra():
    script = """
import sys
from airflow_managed_agents.toolsets.foundry import FoundryAgentToolset
toolset = FoundryAgentToolset(tool_name="ask", description="Answers.", agent_name="analyst")
print(toolset.agent_ref.platform, [name for name in sys.modules if name.startswith("azure.")])
sys.modules["azure"] = None
toolset.prepare()
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert "azure.foundry []" in ended.stdout
    assert "pip install 'airflow-provider-managed-agents[azure]'" in ended.stderr


def test_a_token_is_fetched_once_masked_and_never_logged(server, authority, caplog):
    authority()
    caplog.set_level(logging.DEBUG)
    toolset = agent()
    assert [ask(toolset), ask(toolset)] == ["echo: hi"] * 2
    assert server.token_requests == 1
    assert redact(f"is {server.token}") == "is ***"
    assert caplog.text
    assert server.token not in caplog.text
    assert CLIENT_SECRET not in caplog.text


def test_an_expired_token_is_renewed(server, authority):
    authority()
    server.token_lifetime = 0
    toolset = agent()
    ask(toolset)
    server.token += "-renewed"
    assert ask(toolset) == "echo: hi"


def test_a_refused_secret_is_terminal(server, authority):
    authority(secret="dummy-wrong-secret")
    error, failure = failure_of(agent())
    assert (type(error), failure.reached, server.requests) == (TerminalAgentError, NO, [])
    assert "AADSTS7000215" in str(error)
    assert "dummy-wrong-secret" not in str(error)


@pytest.mark.parametrize("outage", ["refused", "page", "json"])
def test_a_token_service_that_is_down_is_transient(server, authority, closed_port, outage):
    authority(port=closed_port if outage == "refused" else None)
    busy = {"error": "temporarily_unavailable", "error_description": "AADSTS90033: Try again."}
    server.script(*[HTMLResponse("down", 503) if outage == "page" else JSONResponse(busy, 503)] * 20, kind="token")
    error, failure = failure_of(agent())
    assert isinstance(error, ClientAuthenticationError)
    assert (failure, server.requests) == (Failure(Bucket.TRANSIENT, NO), [])


def test_an_untrusted_certificate_is_terminal(server, monkeypatch):
    toolset = agent()
    ask(toolset)
    monkeypatch.delenv("REQUESTS_CA_BUNDLE")
    error, failure = failure_of(toolset)
    assert (type(error), failure.reached, server.prompts) == (TerminalAgentError, NO, ["hi"])
    assert "certificate" in str(error)


def held(reply, gate):
    async def app(scope, receive, send):
        await until(gate.is_set)
        await reply(scope, receive, send)

    return app


def test_a_call_that_timed_out_waiting_for_its_token_is_never_sent(server, timeout_counts_from):
    gate = threading.Event()
    server.script(held(JSONResponse({"access_token": server.token, "expires_in": 3600}), gate), kind="token")
    timeout_counts_from(lambda call: server.token_requests)
    toolset = agent(timeout=0.2)
    toolset.prepare()
    before = set(threading.enumerate())
    assert str(failure_of(toolset)[0]).startswith("timeout:")
    (waiting,) = [thread for thread in set(threading.enumerate()) - before if thread.name == "managed-agents"]
    gate.set()
    waiting.join(30)
    assert (server.token_requests, server.requests) == (1, [])


def test_calls_that_wait_for_one_token_share_its_refusal(server, monkeypatch):
    def monotonic():
        askers.append(now := time.monotonic())
        return now

    askers = []  # Each call reads the clock once before it waits.
    monkeypatch.setattr(tokens, "time", SimpleNamespace(monotonic=monotonic))
    gate = threading.Event()
    server.script(held(JSONResponse({"error": "invalid_client"}, 401), gate), kind="token")
    toolset = agent()
    toolset.prepare()

    async def main():
        calls = asyncio.gather(*[Caller(toolset).send("hi", AgentCall()) for _ in range(8)], return_exceptions=True)
        await until(lambda: server.token_requests and len(askers) == 8)
        gate.set()
        return await calls

    assert [type(error) for error in asyncio.run(main())] == [TerminalAgentError] * 8
    assert server.token_requests == 1


@pytest.mark.parametrize("options", [{}, {"background": True}, {"protocol": "invocations"}], ids=json.dumps)
def test_100_calls_are_in_flight_at_once(server, options, caplog, monkeypatch):
    # The server shares this process's CPU.
    monkeypatch.setattr(_responses, "_PACE", replace(_responses._PACE, shortest_pause=2))
    barrier = asyncio.Barrier(100)

    async def respond(prompt):
        await barrier.wait()
        return prompt

    server.respond = respond
    toolset, prompts = agent(timeout=120, **options), [f"claim {n}" for n in range(100)]

    async def main():
        return await asyncio.gather(*[Caller(toolset).send(prompt, AgentCall()) for prompt in prompts])

    assert asyncio.run(main()) == prompts
    assert (server.max_in_flight, server.count(), server.token_requests) == (100, 100, 1)
    assert "pool is full" not in caplog.text
