"""Which AgentCore sessions a workflow stops, and when, as the server sees it."""

import asyncio
import logging
import os
import threading

import pytest
from botocore.exceptions import ClientError

from airflow_managed_agents import Workflow
from airflow_managed_agents._rig.agentcore_server import GatewayError
from airflow_managed_agents.exceptions import TerminalAgentError
from airflow_managed_agents.toolsets.calling import Caller
from tests.support.agentcore import served, toolset
from tests.support.stand_ins import ARN

FAN_OUT = "import asyncio\nawait asyncio.gather(*[ask(str(n)) for n in range(count)])"
SESSION = "s" * 33


@pytest.fixture
def server(add_connection):
    with served(add_connection) as server:
        yield server


@pytest.fixture
def warnings(caplog):
    caplog.set_level(logging.WARNING)
    return lambda words: [record.getMessage() for record in caplog.records if words in record.getMessage()]


def fan_out(count, agent, **options):
    answers = Workflow(FAN_OUT, toolsets=[agent], max_calls=count, **options).run_sync({"count": count})
    assert answers == [f"re: {n}" for n in range(count)]


@pytest.mark.parametrize(("calls", "at_once"), [(80, 4), (int(os.environ.get("SESSION_CALLS", "200")), 16)])
def test_more_calls_than_the_quota_of_live_sessions_finish_and_leave_none(server, calls, at_once):
    server.session_quota = 50
    fan_out(calls, toolset(replayable=True, qualifier="prod"), max_concurrency=at_once)
    assert (len(server.prompts), server.live_sessions) == (calls, set())
    assert sorted(server.stops) == sorted(server.sessions)


def test_a_full_quota_is_waited_out(server):
    server.session_quota = 2
    fan_out(4, toolset(end_sessions=True), max_concurrency=4)
    assert (len(server.prompts), server.live_sessions) == (4, set())
    assert sorted(server.stops) == sorted(server.sessions)


def test_a_quota_that_stays_full_names_the_option(server):
    server.session_quota = 1
    with pytest.raises(ClientError, match=r"(?s)maxVms.*end_sessions=True") as caught:
        fan_out(2, toolset(), max_concurrency=1, throttle_wait=0)
    assert "end_sessions=True" in str(caught.value)  # The log's lines leave an error's notes out.
    assert "conversation's session stays open until" in str(caught.value)
    assert (server.prompts, server.stops) == (["0"], [])


@pytest.mark.parametrize("options", [{}, {"replayable": True, "end_sessions": False}])
def test_sessions_that_are_left_running_are_warned_of_past_100(server, warnings, options):
    fan_out(100, toolset(**options))
    assert not warnings("sessions running")
    fan_out(102, toolset(**options))
    assert (server.stops, len(server.live_sessions)) == ([], 202)
    (warning,) = warnings("sessions running")
    assert "billed" in warning
    assert "15 minutes" in warning


@pytest.mark.parametrize("reason", ["timeout", "crashed"])
def test_the_session_of_a_call_that_fails_is_stopped(server, reason, timeout_counts_from):
    async def respond(prompt):
        if reason == "timeout":
            await asyncio.to_thread(over.wait)
        raise ValueError

    over, server.respond = threading.Event(), respond
    timeout_counts_from(lambda call: reason == "timeout" and server.prompts)
    script = "try:\n    await ask('hi')\nexcept AgentFailed as error:\n    said = str(error)\nsaid"
    try:
        said = Workflow(script, toolsets=[toolset(replayable=True, timeout=0.2)], max_failures=None).run_sync()
    finally:
        over.set()
    assert said.startswith(reason)
    assert (server.requests, server.stops, server.live_sessions) == (1, server.sessions, set())


def test_a_conversations_session_is_stopped_once_and_after_its_last_turn(server):
    async def respond(prompt):
        stops_seen.append(len(server.stops))
        return prompt

    stops_seen, server.respond = [], respond
    script = "for turn in 'abc':\n    await ask(turn, conversation='one')\n    await ask(turn, conversation='two')"
    Workflow(script, toolsets=[toolset(replayable=True)]).run_sync()
    assert (stops_seen, server.live_sessions) == ([0] * 6, set())
    assert server.sessions == server.sessions[:2] * 3
    assert sorted(server.stops) == sorted(server.sessions[:2])


def test_a_conversation_leaves_no_session_when_its_first_turn_fails_and_then_its_script(server):
    async def respond(prompt):
        return {"two": "fine"}[prompt]

    server.respond = respond
    script = """
        try:
            await ask("one", conversation="c")
        except AgentFailed:
            await ask("two", conversation="c")
        raise ValueError("enough")
    """
    with pytest.raises(Exception, match="enough"):
        Workflow(script, toolsets=[toolset(replayable=True)], max_failures=None).run_sync()
    assert (server.prompts, server.live_sessions) == (["one", "two"], set())


def test_a_refused_stop_warns_once_and_fails_nothing(server, warnings):
    server.stop_errors += [GatewayError(403, "AccessDeniedException", "no")] * 5
    fan_out(5, toolset(replayable=True))
    (warning,) = warnings("could not be stopped")
    assert "bedrock-agentcore:StopRuntimeSession" in warning
    assert (server.requests, len(server.stops), len(server.live_sessions)) == (5, 5, 5)


def test_a_stop_that_meets_a_throttle_or_an_outage_is_sent_again(server, warnings):
    errors = {429: "ThrottlingException", 409: "ConflictException", 424: "RuntimeClientError", 500: "Internal"}
    server.stop_errors += [GatewayError(*error) for error in errors.items()]
    fan_out(4, toolset(replayable=True))
    assert (len(server.stops), server.live_sessions, warnings("could not be stopped")) == (8, set(), [])


def test_a_session_that_is_gone_is_stopped_but_an_unknown_operation_is_not(server):
    asyncio.run(toolset().end_session(SESSION))
    server.stop_errors.append(GatewayError(404, "UnknownOperationException"))
    with pytest.raises(TerminalAgentError, match="UnknownOperationException"):
        asyncio.run(toolset().end_session(SESSION))
    assert server.stops == [SESSION] * 2


def test_a_stops_error_does_not_quote_the_session_token(server):
    server.stop_errors.append(GatewayError(403, "InvalidSignatureException", "x-amz-security-token:hush"))
    with pytest.raises(TerminalAgentError, match="signature") as caught:
        asyncio.run(toolset().end_session(SESSION))
    assert "hush" not in str(caught.value)


def test_the_stand_in_names_the_session_in_its_reply_as_aws_does(server):
    client = toolset()._connected()
    reply = client.invoke_agent_runtime(agentRuntimeArn=ARN, runtimeSessionId=SESSION, payload=b'{"prompt": "hi"}')
    reply["response"].close()
    assert reply["runtimeSessionId"] == SESSION


def test_a_call_outside_a_workflow_stops_its_session_too(server):
    assert asyncio.run(Caller(toolset(replayable=True)).consult("hi", for_a_model=True)) == "re: hi"
    assert (server.stops, server.live_sessions) == (server.sessions, set())
