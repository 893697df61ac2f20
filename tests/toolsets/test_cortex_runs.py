"""Conversations, background runs, re-attach and cancel."""

import asyncio
import json
from dataclasses import replace

import pytest
import requests
from starlette.responses import JSONResponse

from airflow_managed_agents._rig.cortex_server import NeedsInput
from airflow_managed_agents.exceptions import (
    AgentFailed,
    AgentRejected,
    Reached,
    RunLost,
    TerminalAgentError,
    TransientAgentError,
)
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.calling import Caller
from airflow_managed_agents.toolsets.cortex import _runs
from tests.support.cortex import consult, event, reattach, response, served, stream, text


@pytest.fixture
def cortex(monkeypatch):
    monkeypatch.setattr(_runs, "_PACE", replace(_runs._PACE, shortest_pause=0.01))
    with served(monkeypatch) as server:
        yield server


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(_runs, "_PACE", replace(_runs._PACE, patience=0.2))


def interrupted(cortex, call, **options):
    """Start a run, and stop waiting for it once it has an id. The agent works on until the gate opens."""

    async def main():
        task = asyncio.create_task(Caller(cortex.toolset(**options)).send("hi", call))
        while not call.run_id and not task.done():
            await asyncio.sleep(0.005)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    cortex.gate.clear()
    asyncio.run(main())
    return call.run_id


def finished(cortex, **fields):
    consult(cortex.toolset(), call=(call := AgentCall(durable=True, **fields)))
    return call.run_id


def drop_after_the_id(cortex):
    """Let the next run start, and drop its connection after the first event."""

    async def app(scope, receive, send):
        async def cut(message):
            await send(message)
            if message.get("body"):
                raise OSError

        await cortex.app(scope, receive, cut)

    cortex.script["run"].append(app)


def history(cortex, handle):
    thread_id, message_id = map(int, handle.split("-"))
    messages = {message["message_id"]: message for message in cortex.threads[thread_id]}
    said = []
    while message_id:
        said.insert(0, json.loads(messages[message_id]["message_payload"])["content"][0]["text"])
        message_id = messages[message_id]["parent_id"]
    return said


def turn(cortex, prompt, handle=None, **fields):
    consult(cortex.toolset(), prompt, call := AgentCall(in_conversation=True, handle=handle, **fields))
    return call.handle


@pytest.mark.parametrize("durable", [False, True])
def test_conversation_goes_on_from_its_handle(cortex, durable):
    handle = turn(cortex, "b", turn(cortex, "a", durable=durable), durable=durable)
    assert history(cortex, handle) == ["a", "re: a", "b", "re: b"]
    assert len(cortex.threads) == 1


def test_first_turn_always_opens_a_new_thread(cortex):
    for _ in range(2):
        assert history(cortex, turn(cortex, "a", call_id="same")) == ["a", "re: a"]
    assert len(cortex.threads) == 2


@pytest.mark.parametrize(
    ("error", "raised", "kept"),
    [(RuntimeError("boom"), AgentFailed, []), (NeedsInput("When?"), AgentRejected, ["b", "When?"])],
)
def test_question_stays_in_the_conversation_and_a_crash_does_not(cortex, error, raised, kept):
    async def respond(prompt):
        raise error

    call = AgentCall(in_conversation=True, handle=turn(cortex, "a"))
    cortex.respond = respond
    with pytest.raises(raised):
        consult(cortex.toolset(), "b", call)
    assert history(cortex, call.handle) == ["a", "re: a", *kept]


def test_turn_that_was_not_saved_does_not_lose_history_silently(cortex):
    cortex.script["run"].append(stream(event("response", response(text("42")))))
    with pytest.raises(TransientAgentError, match="did not save"):
        turn(cortex, "a")


@pytest.mark.parametrize(
    ("options", "durable", "background"),
    [
        ({}, False, False),
        ({}, True, True),
        ({"timeout": 901}, False, True),
        ({"background": True}, False, True),
        ({"background": False, "timeout": 901}, True, False),
    ],
)
def test_when_a_run_goes_to_the_background(cortex, options, durable, background):
    announced = []
    call = AgentCall(durable=durable, on_started=lambda *_: announced.append(call.run_id))
    assert consult(cortex.toolset(**options), call=call) == "re: hi"
    assert announced == (["1-2"] if background else [])
    assert sum(map(len, cortex.seen.values())) == (2 if background else 1)


@pytest.mark.parametrize("status", [429, 503])
def test_failure_to_open_a_thread_did_not_reach_the_agent(cortex, status):
    cortex.refuse("new thread", status)
    with pytest.raises(requests.HTTPError) as caught:
        consult(toolset := cortex.toolset(), call=AgentCall(durable=True))
    failure = toolset.classify(caught.value)
    assert (failure.is_outage, failure.reached, failure.throttled) == (True, Reached.NO, status == 429)
    assert cortex.count("run") == 0


def test_stopped_durable_run_goes_on_and_is_collected(cortex):
    run_id = interrupted(cortex, AgentCall(durable=True, in_conversation=True))
    cortex.gate.set()
    call = AgentCall(run_id=run_id, durable=True, in_conversation=True)
    assert reattach(cortex.toolset(), call) == "re: hi"
    assert (cortex.run_requests, cortex.cancelled, call.output_tokens) == (1, [], 2)
    assert history(cortex, call.handle) == ["hi", "re: hi"]


@pytest.mark.parametrize("refusal", ["409", "error event"])
def test_old_run_is_read_from_its_thread(cortex, refusal):
    first = turn(cortex, "a")
    run_id = finished(cortex, in_conversation=True, handle=first)
    turn(cortex, "another branch", first)
    cortex.stream_lifetime = 0
    if refusal == "error event":
        cortex.script["attach"].append(stream(event("error", {"code": "399528", "message": "too late"})))
    call = AgentCall(run_id=run_id, in_conversation=True, handle=first)
    assert reattach(cortex.toolset(), call) == "re: hi"
    assert history(cortex, call.handle) == ["a", "re: a", "hi", "re: hi"]
    assert (cortex.count("thread"), cortex.run_requests, call.warnings) == (1, 3, [])


def test_attach_that_comes_too_early_is_tried_again(cortex):
    run_id = interrupted(cortex, AgentCall(durable=True))

    async def attach_then_finish(scope, receive, send):
        cortex.gate.set()
        await cortex.app(scope, receive, send)

    cortex.script["attach"] += [stream(event("error", {"code": 399528})), attach_then_finish]
    assert reattach(cortex.toolset(), AgentCall(run_id=run_id)) == "re: hi"
    assert (cortex.count("attach"), cortex.count("thread")) == (2, 1)


@pytest.mark.parametrize("stream_lifetime", [300, 0])
@pytest.mark.parametrize("fate", ["cancelled", "boom"])
def test_cancelled_or_failed_run_is_lost(cortex, fate, stream_lifetime):
    async def crash(prompt):
        raise RuntimeError("boom")

    if fate == "cancelled":
        run_id = interrupted(cortex, AgentCall(), background=True)
        assert cortex.cancelled == [run_id]
    else:
        cortex.respond = crash
        with pytest.raises(AgentFailed):
            finished(cortex)
    cortex.stream_lifetime = stream_lifetime
    with pytest.raises(RunLost, match=fate):
        reattach(cortex.toolset(), AgentCall(run_id="1-2"))
    assert cortex.run_requests == 1


@pytest.mark.parametrize("run_id", ["1-99", "99-2", "1-2/../x"])
def test_unknown_run_is_lost(cortex, run_id):
    finished(cortex)
    with pytest.raises(RunLost):
        reattach(cortex.toolset(), AgentCall(run_id=run_id))
    assert cortex.count("attach") <= 1


def test_run_with_no_stream_and_no_reply_is_lost(cortex, impatient):
    run_id = interrupted(cortex, AgentCall(durable=True))
    cortex.refuse("attach", 409, times=100)
    with pytest.raises(RunLost, match="holds no answer"):
        reattach(cortex.toolset(), AgentCall(run_id=run_id))


def test_broken_stream_and_passing_errors_are_ridden_out(cortex):
    drop_after_the_id(cortex)
    cortex.refuse("attach", 503)
    cortex.refuse("attach", 429)
    cortex.script["attach"].append(stream(b": ping\n\n", broken=True))
    call = AgentCall(durable=True)
    assert consult(cortex.toolset(), call=call) == "re: hi"
    assert (cortex.run_requests, cortex.count("attach"), call.output_tokens) == (1, 4, 2)


def test_reply_that_only_names_the_run_is_followed(cortex):
    run_id = finished(cortex)
    cortex.script["run"].append(JSONResponse({"status": "in_progress", "metadata": {"run_id": run_id}}))
    assert consult(cortex.toolset(), call=AgentCall(durable=True)) == "re: hi"


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize(("status", "raised"), [(429, TransientAgentError), (401, TerminalAgentError)])
def test_failed_poll_has_reached_the_agent(cortex, impatient, status, raised, durable):
    cortex.gate.clear()
    drop_after_the_id(cortex)
    cortex.refuse("attach", status, times=100)
    with pytest.raises(raised, match=str(status)) as caught:
        consult(toolset := cortex.toolset(background=True), call=AgentCall(durable=durable))
    failure = toolset.classify(caught.value)
    assert (failure.reached, failure.throttled, failure.agent_failed) == (Reached.YES, False, False)
    assert (cortex.run_requests, cortex.cancelled) == (1, [] if durable else ["1-2"])


def test_outage_while_attaching_does_not_become_a_catchable_timeout(cortex):
    run_id = finished(cortex)
    cortex.refuse("attach", 503, headers={"Retry-After": "30"})
    with pytest.raises(TransientAgentError, match="503"):
        reattach(cortex.toolset(timeout=5), AgentCall(run_id=run_id))


def test_timeout_cancels_the_run(cortex, timeout_counts_from):
    cortex.gate.clear()
    timeout_counts_from(lambda call: call.run_id)
    toolset = cortex.toolset(timeout=0.5)
    with pytest.raises(AgentFailed, match=r"^timeout:.*was cancelled"):
        consult(toolset, call=AgentCall(durable=True))
    assert (cortex.run_requests, cortex.cancelled) == (1, ["1-2"])


def test_cancelling_a_finished_run_is_no_error(cortex):
    asyncio.run(cortex.toolset().cancel(finished(cortex)))
    assert (cortex.count("cancel"), cortex.cancelled) == (1, [])


@pytest.mark.parametrize("late", ["new thread", "run"])
def test_abandoned_call_leaves_no_run_behind(cortex, late):
    call = AgentCall(durable=True)

    async def abandon(scope, receive, send):
        call.abandoned = True
        await cortex.app(scope, receive, send)

    cortex.gate.clear()
    cortex.script[late].append(abandon)
    with pytest.raises(TransientAgentError, match="abandoned"):
        consult(cortex.toolset(), call=call)
    assert len(cortex.cancelled) == cortex.run_requests
    assert (cortex.run_requests, call.run_id) == (late == "run", None)
