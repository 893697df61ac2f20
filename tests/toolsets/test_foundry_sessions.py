"""Which of a hosted agent's sandboxes a workflow stops, and when, as the gateway sees it."""

import asyncio
import json
import logging
import os
import threading
from dataclasses import replace

import pytest
from azure.ai.projects.operations._operations import build_agents_stop_session_request
from azure.core.exceptions import HttpResponseError
from starlette.responses import JSONResponse

from airflow_managed_agents import Workflow
from airflow_managed_agents.exceptions import TerminalAgentError
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.calling import Caller
from airflow_managed_agents.toolsets.foundry import _responses
from tests.support.foundry import error_reply
from tests.support.foundry_fixtures import *  # noqa: F403
from tests.support.foundry_fixtures import agent, ask, both_protocols, until

FAN_OUT = "import asyncio\nawait asyncio.gather(*[ask(str(n)) for n in range(count)])"
CATCH = "try:\n    await ask('last')\nexcept AgentFailed as error:\n    said = str(error)\nsaid"

every_way = pytest.mark.parametrize("way", [{}, {"background": True}, {"protocol": "invocations"}], ids=json.dumps)


@pytest.fixture(autouse=True)
def _quick_polls(monkeypatch):
    monkeypatch.setattr(_responses, "_PACE", replace(_responses._PACE, shortest_pause=0.01))


@pytest.fixture
def warnings(caplog):
    caplog.set_level(logging.WARNING)
    return lambda words: [message for message in caplog.messages if words in message]


@pytest.fixture
def gate(server):
    """The agent answers the prompt "last" once this is set."""
    opened = threading.Event()

    async def respond(prompt):
        await until(lambda: prompt != "last" or opened.is_set())
        return prompt

    server.respond = respond
    yield opened
    opened.set()
    asyncio.run(until(lambda: not server.in_flight))


def fan_out(count, toolset, **options):
    answers = Workflow(FAN_OUT, toolsets=[toolset], max_calls=count, **options).run_sync({"count": count})
    assert answers == [f"echo: {n}" for n in range(count)]


@every_way
def test_20_calls_leave_no_sandbox(server, way):
    fan_out(20, agent(replayable=True, **way))
    assert (server.count(), len(set(server.sessions)), server.live_sessions) == (20, 20, set())
    assert sorted(server.stops) == sorted(server.sessions)


@both_protocols
@pytest.mark.parametrize(("calls", "quota"), [(6, 2), (int(os.environ.get("SESSION_CALLS", "200")), 50)])
def test_more_calls_than_the_quota_of_live_sessions_finish_and_leave_none(server, monkeypatch, protocol, calls, quota):
    if calls > 100:  # The quota is the gateway's.
        server.leave_out_the_libraries(monkeypatch.setattr)
    server.session_quota = quota
    fan_out(calls, agent(protocol=protocol, end_sessions=True))
    assert (len(server.prompts), server.count("stop"), server.live_sessions) == (calls, calls, set())


def test_a_quota_that_stays_full_names_the_option(server):
    server.session_quota = 1
    with pytest.raises(HttpResponseError, match=r"(?s)session_quota_exceeded.*end_sessions=True"):
        fan_out(2, agent(), max_concurrency=1, throttle_wait=0)


@both_protocols
@pytest.mark.parametrize("options", [{}, {"replayable": True, "end_sessions": False}])
def test_a_session_that_is_to_stay_is_left_to_foundry(server, protocol, options):
    fan_out(3, agent(protocol=protocol, **options), max_concurrency=1)
    assert (server.count("stop"), len(server.live_sessions)) == (0, 3)
    assert not [seen for seen in server.requests if b"session" in seen.body or "agent_session_id" in seen.query]


def test_past_100_sessions_the_log_says_what_they_cost(server, warnings):
    fan_out(102, agent())
    (warning,) = warnings("sessions running")
    assert "billed" in warning


def test_a_prompt_agent_is_sent_no_session_and_no_stop(server):
    message = {"type": "message", "content": [{"type": "output_text", "text": "42"}]}
    server.script(*[JSONResponse({"id": "r1", "status": "completed", "output": [message]})] * 2)
    assert Workflow("[await ask('a'), await ask('b')]", toolsets=[agent(replayable=True)]).run_sync() == ["42"] * 2
    assert [json.loads(seen.body) for seen in server.requests] == [{"input": "a"}, {"input": "b"}]


@every_way
@pytest.mark.parametrize("early", [False, True])
def test_the_session_of_a_crash_is_stopped(server, way, early):
    async def crash(prompt):
        raise ValueError("boom")

    server.respond, server.crash_before_first_event = crash, early
    said = Workflow(CATCH, toolsets=[agent(replayable=True, **way)], max_failures=None).run_sync()
    assert said.startswith("crashed")
    assert (server.count(), server.stops, server.live_sessions) == (1, server.sessions, set())


@pytest.mark.parametrize(
    ("way", "before"),
    [({}, "await ask('first')\n"), ({"background": True}, ""), ({"protocol": "invocations"}, "")],
    ids=["plain", "background", "invocations"],
)
def test_the_session_of_a_call_that_times_out_is_stopped(server, gate, way, before, timeout_counts_from):
    timeout_counts_from(lambda call: "last" in server.prompts and (call.run_id or "background" not in way))
    toolset = agent(replayable=True, timeout=0.2, **way)
    assert Workflow(before + CATCH, toolsets=[toolset], max_failures=None).run_sync().startswith("timeout")
    assert (server.prompts[-1], server.stops, server.live_sessions) == ("last", server.sessions, set())


@every_way
def test_a_conversations_session_is_stopped_once_and_after_its_last_turn(server, way):
    async def respond(prompt):
        stops_seen.append(server.count("stop"))
        return prompt

    stops_seen, server.respond = [], respond
    script = "for turn in 'abc':\n    await ask(turn, conversation='one')\n    await ask(turn, conversation='two')"
    Workflow(script, toolsets=[agent(replayable=True, **way)]).run_sync()
    assert (stops_seen, server.live_sessions) == ([0] * 6, set())
    assert server.sessions == server.sessions[:2] * 3
    assert sorted(server.stops) == sorted(set(server.sessions))


def test_a_durable_run_keeps_its_session_until_a_later_try_has_collected_it(server, gate):
    caller, first = Caller(agent(replayable=True)), AgentCall(durable=True)

    async def stop_midway():
        task = asyncio.create_task(caller.send("last", first))
        await until(lambda: first.run_id and server.prompts)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(stop_midway())
    gate.set()
    assert ask(agent(replayable=True), call=(later := AgentCall(durable=True, run_id=first.run_id))) == "last"
    assert (first.used, [(session.id, session.ends) for session in later.used]) == ((), [(server.sessions[0], True)])


@both_protocols
def test_a_call_outside_a_workflow_stops_its_session_as_the_same_user(server, protocol):
    toolset = agent(protocol=protocol, replayable=True, user_identity="ann")
    assert asyncio.run(Caller(toolset).consult("hi", for_a_model=True)) == "echo: hi"
    assert server.stops == server.sessions
    assert [seen.headers["x-ms-user-identity"] for seen in server.requests] == ["ann", "ann"]


def test_a_stop_is_the_request_that_azures_sdk_builds(server):
    asyncio.run(agent().end_session(odd := "../a b?c#d"))
    (seen,), expected = server.requests, build_agents_stop_session_request("analyst", odd)
    assert (seen.kind, f"{seen.path}?api-version={seen.query['api-version']}") == (
        "stop",
        f"/api/projects/p{expected.url}",
    )


def test_a_refused_stop_warns_once_and_fails_nothing(server, warnings):
    server.script(*[error_reply(403, "Forbidden", "No.")] * 5, kind="stop")
    fan_out(5, agent(replayable=True))
    (warning,) = warnings("could not be stopped")
    assert "Foundry User" in warning
    assert (server.count(), server.count("stop"), len(server.live_sessions)) == (5, 5, 5)


def test_a_stop_that_meets_a_throttle_or_an_outage_is_sent_again(server, warnings):
    server.script(*map(error_reply, (429, 409, 503)), kind="stop")
    fan_out(3, agent(replayable=True))
    assert (server.count("stop"), server.live_sessions, warnings("could not be stopped")) == (6, set(), [])


def test_a_session_that_is_gone_counts_as_stopped_but_a_proxys_404_does_not(server):
    asyncio.run(agent().end_session("unknown"))
    server.script(error_reply(409, "session_already_stopped"), kind="stop")
    asyncio.run(agent().end_session("idle"))
    server.script(JSONResponse({"statusCode": 404, "message": "Resource not found"}, 404), kind="stop")
    with pytest.raises(TerminalAgentError, match="proxy"):
        asyncio.run(agent().end_session("live"))
    assert server.count("stop") == 3
