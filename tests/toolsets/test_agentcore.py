"""AgentCoreToolset through the real hook and botocore, against AWS's own server library."""

import asyncio
import json
import socket
import time
from contextlib import contextmanager
from itertools import repeat

import pytest
from botocore.exceptions import ResponseStreamingError
from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.exceptions import ModelRetry
from pydantic_ai.models.test import TestModel as ToolCallingModel
from starlette.requests import Request

from airflow_managed_agents import Workflow
from airflow_managed_agents._rig.agentcore_server import GatewayError
from airflow_managed_agents.exceptions import AgentFailed, AgentRejected, Reached, ScriptError, TerminalAgentError
from airflow_managed_agents.testing import Scenario, ToolsetConformance
from airflow_managed_agents.toolsets.agentcore import AgentCoreToolset
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.calling import Caller
from tests.support.agentcore import EVENTS, JSON, container, raw, served, sse, strands_agent, toolset
from tests.support.stand_ins import ARN


@pytest.fixture
def server(add_connection):
    with served(add_connection) as server:
        yield server


def ask(agent, prompt="hi", call=None):
    return asyncio.run(Caller(agent).send(prompt, call or AgentCall()))


def record_requests(server):
    requests, inner = [], server.container

    async def recording(scope, receive, send):
        requests.append(Request(scope))
        await inner(scope, receive, send)

    server.container = recording
    return requests


class TestConformance(ToolsetConformance):
    @pytest.fixture(autouse=True)
    def connections(self, add_connection):
        self.add_connection = add_connection

    @contextmanager
    def stage(self, play):
        async def respond(prompt):
            if play.scenario is Scenario.TIMEOUT:
                await asyncio.to_thread(play.over.wait)
            return play.text

        async def break_down(payload):
            yield "So far "
            raise ValueError(play.text)

        with served(self.add_connection, aws_session_token=play.secret) as server:
            server.respond = respond
            match play.scenario:
                case Scenario.SPLIT_TEXT:
                    server.container = raw(EVENTS, play.split(sse(play.text)), pause=0.002)
                case Scenario.REJECTED:
                    refusal = {"result": "Sorry.", "stop_reason": "guardrail_intervened"}
                    server.container = container(lambda payload: refusal)
                case Scenario.BAD_CREDENTIALS:
                    server.errors.append(GatewayError(403, "UnrecognizedClientException"))
                case Scenario.OUTAGE:
                    server.errors.append(GatewayError())
                case Scenario.THROTTLED:
                    server.errors.append(GatewayError(429, "ThrottlingException"))
                case Scenario.ERROR_IN_200:
                    server.container = container(break_down)
                case Scenario.CUT_STREAM:
                    server.container = raw(EVENTS, [sse(play.text)], cut=True)
            yield toolset(**play.options), lambda: server.requests


def test_the_request_names_the_runtime_its_endpoint_and_its_region(server):
    requests = record_requests(server)
    arn = ARN.replace("us-east-1", "eu-west-1")
    more = {"runtimeUserId": "u1"}
    agent = toolset(agent_runtime_arn=arn, qualifier="a&b", invoke_agent_runtime_kwargs=more)
    assert ask(agent, 'é "x"', call := AgentCall()) == 're: é "x"'
    ask(toolset(region_name="us-west-2"))
    first, second = requests
    assert first.scope["raw_path"].decode() == (f"/runtimes/{arn.replace(':', '%3A').replace('/', '%2F')}/invocations")
    assert (dict(first.query_params), dict(second.query_params)) == ({"qualifier": "a&b"}, {})
    assert first.headers["x-amzn-bedrock-agentcore-runtime-user-id"] == "u1"
    assert "/eu-west-1/" in first.headers["authorization"]
    assert "/us-west-2/" in second.headers["authorization"]
    assert (agent.agent_ref.name, agent.agent_ref.version, len(call.request_id)) == (arn, "a&b", 36)


def test_it_is_a_tool_for_any_agent(server):
    result = Agent(ToolCallingModel(), toolsets=[toolset()]).run_sync("go")
    assert json.loads(result.output) == {"ask": f"re: {server.prompts[0]}"}


@pytest.mark.parametrize("returned", [{"answer": "7"}, '{"answer": "7"}', {"result": {"answer": "7"}}])
def test_output_type_gets_the_data_in_any_envelope(server, returned):
    class Verdict(BaseModel):
        answer: str

    server.container = container(lambda payload: returned)
    agent = toolset(output_type=Verdict)
    assert Caller(agent).read(ask(agent)) == {"answer": "7"}


def test_a_value_that_the_server_library_cannot_serialise_is_an_error(server):
    def entrypoint(payload):
        yield {"result": {"text": "ok", "sig": b"zz"}}

    server.container = container(entrypoint)
    with pytest.raises(TerminalAgentError, match="sent a Python repr"):
        ask(toolset())


class TestStrands:
    LOOK_THEN_ANSWER = (("Let me look.", "tool_use"), ("Stock is 42", "end_turn"))

    @staticmethod
    def streaming(*turns, **options):
        async def entrypoint(payload):
            async for event in strands_agent(*turns).stream_async(payload["prompt"], **options):
                yield event

        return container(entrypoint)

    def test_a_raw_stream_gives_the_last_message_and_all_usage(self, server):
        server.container = self.streaming(*self.LOOK_THEN_ANSWER)
        assert ask(toolset(), call=(call := AgentCall())) == "Stock is 42"
        assert (call.input_tokens, call.output_tokens, call.warnings) == (6, 2, [])

    @pytest.mark.parametrize("shape", [lambda r: r, lambda r: {"result": r.message}, lambda r: r.to_dict()])
    def test_a_returned_result(self, server, shape):
        server.container = container(lambda payload: shape(strands_agent(*self.LOOK_THEN_ANSWER)("hi")))
        assert ask(toolset()).rstrip("\n") == "Stock is 42"

    @pytest.mark.parametrize(
        ("turn", "options", "error", "text", "tokens"),
        [
            (("Sorry.", "guardrail_intervened"), {}, AgentRejected, "^content_filter:.*Sorry", 3),
            (("The total", "max_tokens"), {}, AgentRejected, "^too_long:", 3),
            (("Let me look.", "tool_use"), {"limits": {"turns": 1}}, AgentRejected, "limit_turns", 3),
            (ValueError("no model"), {}, AgentFailed, "^crashed:.*no model", 0),
        ],
    )
    def test_a_stream_that_ends_badly(self, server, turn, options, error, text, tokens):
        server.container = self.streaming(turn, **options)
        with pytest.raises(error, match=text):
            ask(toolset(), call=(call := AgentCall()))
        assert call.input_tokens == tokens


def test_build_payload_and_read_answer_replace_each_side(server):
    server.container = container(lambda payload: {"echo": payload})
    agent = toolset(
        build_payload=lambda call: {"q": call.prompt, "key": call.key, "id": call.call_id},
        read_answer=lambda reply: reply["echo"],
    )
    answer = ask(agent, call=AgentCall(key="claim-17", call_id="f" * 32))
    assert json.loads(answer) == {"q": "hi", "key": "claim-17", "id": "f" * 32}


@pytest.mark.parametrize("payload", ['{"prompt": "é"}', '{"prompt": "é"}'.encode()])
def test_text_and_bytes_are_sent_as_they_are(server, payload):
    assert ask(toolset(build_payload=lambda call: payload)) == "re: é"


@pytest.mark.parametrize(
    ("arguments", "build_payload", "sent"),
    [
        ("data={'row': {'id': 7}}", None, {"prompt": "hi", "row": {"id": 7}}),
        (
            "data={'id': 7}, files=['s3://b/k.pdf']",
            lambda call: {"q": call.prompt, "row": call.data, "files": call.files},
            {"q": "hi", "row": {"id": 7}, "files": ["s3://b/k.pdf"]},
        ),
    ],
)
def test_data_and_files_go_beside_the_prompt(server, arguments, build_payload, sent):
    server.container = container(lambda payload: {"result": json.dumps(payload)})
    answer = Workflow(f"await ask('hi', {arguments})", toolsets=[toolset(build_payload=build_payload)]).run_sync()
    assert json.loads(answer) == sent


@pytest.mark.parametrize(
    ("arguments", "build_payload", "error", "text"),
    [
        ("files=['s3://b/k']", None, ScriptError, "no place for files"),
        ("files=['s3://b/k']", lambda call: call.prompt, TerminalAgentError, "call.files"),
        ("data={'id': 7}", lambda call: call.prompt, TerminalAgentError, "call.data"),
        ("data={'prompt': 'other'}", None, TerminalAgentError, "where the prompt goes"),
    ],
)
def test_data_and_files_that_the_agent_would_not_see_are_refused(server, arguments, build_payload, error, text):
    agent = toolset(build_payload=build_payload, replayable=True)
    with pytest.raises(error, match=text):
        Workflow(f"await ask('hi', {arguments})", toolsets=[agent]).run_sync()
    assert (server.requests, server.stops) == (0, [])


@pytest.mark.skipif(not hasattr(socket, "TCP_KEEPIDLE"), reason="The platform has no such option.")
@pytest.mark.parametrize(
    ("config", "idle"), [({}, 60), ({"tcp_keepalive_idle": 20}, 20), ({"tcp_keepalive": False}, None)]
)
def test_a_silent_connection_is_probed_before_a_nat_gateway_drops_it(add_connection, monkeypatch, config, idle):
    def connect(sock, address, connect=socket.socket.connect):
        sockets.append(sock)
        connect(sock, address)

    with served(add_connection, config_kwargs=config) as server:
        sockets, agent = [], toolset()
        monkeypatch.setattr(socket.socket, "connect", connect)
        ask(agent)
        (sock,) = sockets
        probes = sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert (sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) if probes else None) == idle
        assert server.requests == 1


def test_read_answer_gets_a_streams_events(server):
    server.container = raw(EVENTS, [sse({"row": 1}, {"row": 2})])
    assert ask(toolset(read_answer=lambda events: sum(event["row"] for event in events))) == "3"


def raiser(error):
    def function(argument):
        raise error

    return function


@pytest.mark.parametrize(
    ("options", "error", "text", "requests"),
    [
        ({"build_payload": lambda call: call["prompt"]}, TerminalAgentError, "build_payload failed", 0),
        ({"build_payload": lambda call: {"a": {1}}}, TerminalAgentError, "build_payload failed", 0),
        ({"build_payload": lambda call: None}, TerminalAgentError, "returned None", 0),
        ({"read_answer": lambda reply: reply["other"]}, TerminalAgentError, "read_answer.*KeyError", 1),
        ({"read_answer": lambda reply: reply.get("other")}, AgentFailed, "empty", 1),
        ({"read_answer": raiser(TerminalAgentError("no"))}, TerminalAgentError, "read_answer failed", 1),
        ({"read_answer": raiser(ModelRetry("vague"))}, AgentRejected, "vague", 1),
        ({"read_answer": raiser(AgentFailed("broke"))}, AgentFailed, "broke", 1),
    ],
)
def test_a_failing_callable_says_whether_the_agent_was_reached(server, options, error, text, requests):
    with pytest.raises(error, match=text) as caught:
        ask(toolset(**options))
    assert (server.requests, caught.value.reached is Reached.NO) == (requests, requests == 0)


def test_each_send_is_a_new_session_whatever_its_key_and_id(server):
    agent, call = toolset(), AgentCall(key="run:2026+é" * 25)
    for _ in range(3):
        ask(agent, call=call)
    assert (len(set(server.sessions)), call.handle) == (3, None)


def test_a_conversation_goes_on_from_its_handle_and_starts_over_without_one(server):
    def remember(payload, context):
        memory.setdefault(context.session_id, []).append(payload["prompt"])
        return " ".join(memory[context.session_id])

    memory, server.container = {}, container(remember)
    ask(toolset(), "one", first := AgentCall(in_conversation=True))
    assert ask(toolset(), "two", AgentCall(in_conversation=True, handle=first.handle)) == "one two"
    assert ask(toolset(), "one", AgentCall(in_conversation=True, call_id=first.call_id)) == "one"


@pytest.mark.parametrize(("content_type", "headers"), [(EVENTS, []), ("text/plain", [(b"content-length", b"999")])])
def test_a_dropped_connection_gives_no_fragment(server, content_type, headers):
    server.container = raw(content_type, [sse("The total is")], headers=headers, cut=True)
    agent = toolset()
    with pytest.raises(ResponseStreamingError) as caught:
        ask(agent)
    failure = agent.classify(caught.value)
    assert (failure.is_outage, failure.reached, server.requests) == (True, Reached.YES, 1)


@pytest.mark.parametrize("content_type", [EVENTS, JSON])
def test_a_timeout_ends_a_trickling_reply_and_hangs_up(add_connection, content_type, timeout_counts_from):
    with served(add_connection, config_kwargs={"retries": {"max_attempts": 5}, "read_timeout": 0.01}) as server:
        server.container = raw(content_type, repeat(b"\n"), pause=0.05)
        timeout_counts_from(lambda call: server.in_flight)
        agent = toolset(timeout=0.5)
        with pytest.raises(AgentFailed, match=r"^timeout:.*may still be running"):
            ask(agent)
        deadline = time.monotonic() + 10
        while server.in_flight and time.monotonic() < deadline:
            time.sleep(0.02)
        assert (server.in_flight, server.requests) == (0, 1)


def test_100_calls_are_in_flight_at_once_and_reuse_their_connections(server):
    async def respond(prompt):
        await barrier.wait()
        return prompt

    async def fan_out():
        return await asyncio.gather(*[Caller(agent).send(prompt, AgentCall()) for prompt in prompts])

    barrier, prompts, agent = asyncio.Barrier(100), [str(n) for n in range(100)], toolset(timeout=60)
    server.respond, requests = respond, record_requests(server)
    assert [asyncio.run(fan_out()) for _ in range(2)] == [prompts, prompts]
    assert (server.max_in_flight, server.requests) == (100, 200)
    assert len({request.client for request in requests}) == 100


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"read_answer": "result"}, "read_answer must be a function"),
        ({"build_payload": {}}, "build_payload must be a function"),
        ({"invoke_agent_runtime_kwargs": {"runtimeSessionId": "x"}}, "cannot set runtimeSessionId"),
        ({"idle_session_timeout": 0}, "idle_session_timeout"),
        ({"end_sessions": "no"}, "end_sessions must be"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, text):
    with pytest.raises(ValueError, match=text):
        toolset(**options)


def test_a_secrets_backend_that_fails_once_is_not_a_missing_connection(add_connection, monkeypatch):
    from airflow.sdk import Connection
    from airflow.sdk.exceptions import AirflowNotFoundException

    working, looks = Connection.get, []

    def get(conn_id):
        looks.append(conn_id)
        if len(looks) == 1:
            raise AirflowNotFoundException(conn_id)
        return working(conn_id)

    add_connection("flaky", conn_type="aws", login="x", password="dummy-secret")
    monkeypatch.setattr(Connection, "get", get)
    arn = "arn:aws:bedrock-agentcore:us-east-1:1:runtime/a"
    AgentCoreToolset(tool_name="ask", description="d", agent_runtime_arn=arn, aws_conn_id="flaky").prepare()
    assert looks[:2] == ["flaky", "flaky"]
