"""A throttle that an agent reports after it was reached: how it is told from a crash, and what becomes of its run."""

import asyncio
import json
import logging

import pytest
from a2a.types import Part
from starlette.responses import JSONResponse

from airflow_managed_agents._rig.loopback import serve
from airflow_managed_agents.exceptions import AgentFailed, Reached, RunLost, TransientAgentError
from airflow_managed_agents.toolsets._replies.reader import read_reply
from airflow_managed_agents.toolsets._replies.throttles import is_throttle, stated_wait
from airflow_managed_agents.toolsets.a2a import A2AAgentToolset
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.calling import Caller
from airflow_managed_agents.toolsets.failures import Bucket, Failure, classify_by_type
from airflow_managed_agents.toolsets.vertex import AgentEngineToolset
from tests.support import agentcore, cortex, foundry, vertex
from tests.support.a2a_agent import A2AServer, rpc_error
from tests.support.foundry_fixtures import agent as foundry_agent
from tests.support.foundry_fixtures import server, serving  # noqa: F401
from tests.support.scripted import replies

NAMED = {"tool_name": "ask", "description": "Answers.", "timeout": 30}
OPENAI = "Error code: 429 - Rate limit reached for gpt-5. Please try again in 7s."
PROSE = "A 429 Too Many Requests or a RateLimitError means: rate limit exceeded, try again in 7s."

either_way = pytest.mark.parametrize("durable", [False, True])


def throttle(wait=7.0, reached=Reached.YES):
    return Failure(Bucket.TRANSIENT, reached, throttled=True, retry_after=wait)


def send(toolset, call=None):
    return asyncio.run(Caller(toolset).send("hi", call or AgentCall()))


def failure_of(toolset, call=None):
    with pytest.raises(Exception) as raised:  # noqa: PT011
        send(toolset, call)
    return toolset.classify(raised.value)


def assert_throttled_then_lost(toolset, durable, caplog):
    call = AgentCall(durable=durable)
    assert failure_of(toolset, call) == throttle()
    assert call.run_id
    for _ in range(2):
        with pytest.raises(RunLost):
            send(toolset, AgentCall(durable=durable, run_id=call.run_id))
    assert send(toolset, AgentCall(durable=durable)) == "done"
    ours = [record for record in caplog.records if record.name.startswith("airflow_managed_agents")]
    assert [record.getMessage() for record in ours if record.levelno >= logging.WARNING] == []


@pytest.mark.parametrize(
    "words",
    [
        "An error occurred (ThrottlingException) when calling the ConverseStream operation",
        "An error occurred (throttlingException) when calling the ConverseStream operation",
        "ModelThrottledException",
        "TooManyRequestsException",
        "litellm.RateLimitError: slow down",
        "{'type': 'rate_limit_error'}",
        "(rate_limit_exceeded)",
        "Error code: 429",
        "status_code: 429, model_name: gpt-5",
        "HTTP 429",
        "429 Client Error: Too Many Requests for url",
        "429 RESOURCE_EXHAUSTED.",
        "429 Resource exhausted. Please try again later.",
        "429 Quota exceeded for aiplatform.googleapis.com",
        "_ResourceExhaustedError",
        "Rate limit exceeded - Too many requests",
        "Rate limit is exceeded.",
        "Requests have exceeded token rate limit of your current pricing tier.",
    ],
)
def test_words_that_report_a_throttle(words):
    assert is_throttle(words)


@pytest.mark.parametrize(
    "words",
    [
        "Claim 429 is odd.",
        "KeyError: 'rate_limit'",
        "No rate limit is configured for this customer.",
        "The throttle valve's part number is unknown.",
        "Error code: 4290",
        "Unknown barcode: 429",
        "code 429-17 is no product",
        'File "agent.py", line 429, in run',
        "ServiceUnavailableException",
        "503 UNAVAILABLE. The model is overloaded.",
    ],
)
def test_words_that_do_not(words):
    assert not is_throttle(words)


@pytest.mark.parametrize(
    ("words", "seconds"),
    [
        ("Please retry after 20 seconds.", 20),
        ("Try again in 1 second", 1),
        ("Please try again in 1.5s.", 1.5),
        ("Please try again in 250ms.", 0.25),
        ("Please try again in 6m30s.", 390),
        ("Try again in 2 minutes.", 120),
        ("Please retry in 26.5s.", 26.5),
        ("{'retryDelay': '26s'}", 26),
        ('{"retry_after": 3}', 3),
        ("Retry-After: 4", 4),
        ('{"retry_after_ms": 3000}', 3),
        ("Please try again later.", None),
        ("Retry after 3 attempts failed.", None),
        ("Retry after 2026-01-02.", None),
        ("Retry-After: 2026-01-02", None),
        ("Try again in 3 months.", None),
        (f"Try again in {'9' * 400}s.", None),
    ],
    ids=lambda value: str(value)[:40],
)
def test_the_wait_that_words_state(words, seconds):
    assert stated_wait(words) == seconds


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("report", "expected"),
    [
        ({"error": "Error code: 429", "error_type": "RateLimitError"}, throttle(None)),
        ({"error": OPENAI}, throttle()),
        ({"error": {"type": "rate_limit_error"}, "retry_after": 2}, throttle(2)),
        ({"statusCode": 429, "body": "slow"}, throttle(None)),
        ({"errorMessage": "slow", "errorType": "ThrottlingException"}, throttle(None)),
        ({"error": "down", "error_type": "ServiceUnavailableException"}, Failure(Bucket.TRANSIENT, Reached.YES)),
        ({"error": "down", "error_type": "ModelNetworkException"}, Failure(Bucket.TRANSIENT, Reached.YES)),
        ({"status": "error", "response": OPENAI}, throttle()),
        *[
            ({"error": "boom", key: PROSE}, Failure(Bucket.TRANSIENT, Reached.YES, agent_failed=True))
            for key in ("prompt", "messages", "response")
        ],
    ],
)
def test_a_report_in_a_reply_of_the_authors_own_shape(report, expected, streamed):
    reply = (agentcore.EVENTS, agentcore.sse(report)) if streamed else (agentcore.JSON, json.dumps(report).encode())
    with pytest.raises((TransientAgentError, AgentFailed)) as raised:
        read_reply(reply[0], [reply[1]], AgentCall())
    assert classify_by_type(raised.value) == expected


class TestAgentCore:
    def test_a_generator_that_raises(self, add_connection):
        async def entrypoint(payload):
            yield "The total"
            raise RuntimeError(OPENAI)

        with agentcore.served(add_connection) as runtime:
            toolset, runtime.respond = agentcore.toolset(), replies(PROSE)
            assert send(toolset) == PROSE
            runtime.container = agentcore.container(entrypoint)
            assert failure_of(toolset) == throttle()


class TestCortex:
    @pytest.fixture
    def account(self, monkeypatch):
        with cortex.served(monkeypatch) as account:
            yield account

    def test_an_error_event(self, account):
        account.respond = replies(PROSE)
        assert send(toolset := account.toolset()) == PROSE
        account.script["run"].append(cortex.stream(cortex.event("error", {"code": "429", "message": "Slow."})))
        assert failure_of(toolset) == throttle(None)

    @either_way
    @pytest.mark.parametrize("stream_lifetime", [300, 0])
    def test_a_throttled_run_is_lost(self, account, durable, stream_lifetime, caplog):
        account.respond, account.stream_lifetime = replies(RuntimeError(OPENAI), "done"), stream_lifetime
        assert_throttled_then_lost(account.toolset(background=True), durable, caplog)
        assert account.run_requests == 2

    def test_a_turn_whose_reply_was_not_saved_is_lost(self, account):
        account.script["attach"].append(cortex.stream(cortex.event("response", cortex.response(cortex.text("42")))))
        with pytest.raises(RunLost, match="did not save"):
            send(account.toolset(), AgentCall(run_id="1-2", in_conversation=True))


class TestFoundry:
    @pytest.fixture
    def project(self, server):  # noqa: F811
        return server

    @staticmethod
    def fails(**error):
        return lambda stream: [stream.emit_failed(**error)]

    @pytest.mark.parametrize(
        ("error", "expected"),
        [
            ({"code": "rate_limit_exceeded", "message": "Please retry after 7 seconds."}, throttle()),
            ({"code": "server_error", "message": OPENAI}, throttle()),
            ({"code": "server_error", "message": "KeyError: 'rate_limit'"}, Failure(Bucket.TRANSIENT, Reached.YES)),
        ],
    )
    def test_a_failed_response(self, project, error, expected):
        project.respond = replies(self.fails(**error), PROSE)
        assert failure_of(toolset := foundry_agent()) == expected
        assert send(toolset) == PROSE

    def test_an_invocation(self, project):
        project.respond = replies(JSONResponse({"invocation_id": "i", "status": "failed", "error": OPENAI}), PROSE)
        assert failure_of(toolset := foundry_agent(protocol="invocations")) == throttle()
        assert send(toolset) == PROSE

    def test_an_http_error_that_says_so_in_words(self, project):
        upstream = {"x-platform-error-source": "upstream"}
        project.script(foundry.error_reply(500, "server_error", OPENAI, upstream))
        project.script(foundry.error_reply(429, "rate_limit_exceeded", OPENAI))
        project.script(foundry.error_reply(429, "rate_limit_exceeded", OPENAI, {"Retry-After": "0"}))
        toolset = foundry_agent()
        found = [failure_of(toolset) for _ in range(3)]
        assert found == [throttle(), throttle(7, Reached.MAYBE), throttle(0, Reached.MAYBE)]

    @either_way
    def test_a_throttled_run_is_lost(self, project, durable, caplog):
        answers = replies(self.fails(code="rate_limit_exceeded", message=OPENAI), "done")

        async def respond(prompt):
            await asyncio.sleep(0.1)
            return await answers(prompt)

        project.respond = respond
        assert_throttled_then_lost(foundry_agent(background=True), durable, caplog)
        assert project.count() == 2

    def test_so_is_one_whose_status_does_not_say_that_it_failed(self, project):
        ended = {"id": "r1", "status": "incomplete", "error": {"code": "rate_limit_exceeded"}}
        project.script(JSONResponse(ended), kind="poll")
        with pytest.raises(RunLost, match="rate_limit_exceeded"):
            send(foundry_agent(), AgentCall(run_id="r1"))

    def test_a_run_that_has_an_answer_is_not_said_to_be_cancelled(self, project):
        project.script(foundry.error_reply(400, "invalid_request", "Cannot cancel."), kind="cancel")
        project.script(JSONResponse({"id": "r1", "status": "completed"}), kind="poll")
        assert asyncio.run(foundry_agent().cancel("r1")) is False


class TestVertex:
    @pytest.fixture
    def engine(self, add_connection):
        engine = vertex.VertexServer()
        with serve(engine.app) as port:
            add_connection("gcp", **engine.connection(port))
            engine.toolset = lambda adk: AgentEngineToolset(
                **NAMED, **engine.arguments(port), gcp_conn_id="gcp", adk=adk
            )
            yield engine

    @pytest.mark.parametrize("adk", [False, True])
    def test_an_agent_that_raises(self, engine, adk):
        busy = ValueError("429 RESOURCE_EXHAUSTED. Please retry in 7s.")
        engine.respond = replies(busy, ValueError("503 UNAVAILABLE."), PROSE)
        assert failure_of(toolset := engine.toolset(adk)) == throttle()
        assert failure_of(toolset) == Failure(Bucket.TRANSIENT, Reached.YES)
        assert send(toolset) == PROSE

    @pytest.mark.parametrize(
        ("line", "wait"),
        [
            ({"author": "a", "error_code": "429", "error_message": "Slow."}, None),
            ({"error": {"code": 429, "status": "RESOURCE_EXHAUSTED", "details": [{"retryDelay": "7s"}]}}, 7),
            ({"error": {"code": 429, "message": "Slow.", "details": [{"retryDelay": "7s"}]}}, 7),
        ],
    )
    def test_a_line_of_the_stream(self, engine, line, wait):
        engine.script(vertex.raw_reply(json.dumps(line).encode() + b"\n"))
        assert failure_of(engine.toolset(True)) == throttle(wait)

    def test_the_prompt_in_an_error_decides_nothing(self, engine):
        engine.script(vertex.agent_raised("boom", {"input": PROSE}))
        assert failure_of(engine.toolset(False)).agent_failed


@pytest.mark.parametrize("version", ["1.0", "0.3"])
@pytest.mark.parametrize("background", [False, True])
class TestA2A:
    @pytest.fixture
    def remote(self, add_connection, version, background):
        remote = A2AServer(version=version)
        with serve(remote.app) as port:
            add_connection("agent", **remote.connection(port))
            remote.toolset = A2AAgentToolset(**NAMED, http_conn_id="agent", background=background)
            yield remote

    @either_way
    @pytest.mark.parametrize("binding", ["JSONRPC", "HTTP+JSON"])
    def test_a_throttled_task_is_lost(self, remote, durable, binding, caplog):
        remote.binding = binding
        remote.respond = replies(lambda task: task.failed(task.new_agent_message([Part(text=OPENAI)])), "done")
        assert_throttled_then_lost(remote.toolset, durable, caplog)
        assert remote.count() == 2

    @pytest.mark.parametrize("binding", ["JSONRPC", "HTTP+JSON"])
    def test_so_is_one_that_the_agent_has_forgotten(self, remote, binding):
        remote.binding = binding
        with pytest.raises(RunLost, match="no longer knows"):
            send(remote.toolset, AgentCall(run_id="t1"))

    def test_an_error_of_the_protocol(self, remote):
        remote.script(rpc_error(-32603, OPENAI), rpc_error(-32053, "Rate limit exceeded - Too many requests"))
        assert failure_of(remote.toolset) == throttle(7, Reached.MAYBE)
        assert failure_of(remote.toolset) == throttle(None, Reached.MAYBE)
        remote.respond = replies(PROSE)
        assert send(remote.toolset) == PROSE


@either_way
def test_an_a2a_executor_that_raises_in_mid_stream(add_connection, durable, caplog):
    remote = A2AServer(replies(RuntimeError(OPENAI), "done"))
    with serve(remote.app) as port:
        add_connection("agent", **remote.connection(port))
        assert_throttled_then_lost(A2AAgentToolset(**NAMED, http_conn_id="agent", background=False), durable, caplog)
