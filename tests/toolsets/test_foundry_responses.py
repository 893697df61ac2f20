"""The Responses protocol, against Azure's own server library."""

import asyncio
import json
import threading
from dataclasses import replace

import pytest
from starlette.responses import JSONResponse, Response

from airflow_managed_agents.exceptions import (
    AgentFailed,
    AgentRejected,
    Reached,
    RunLost,
    TerminalAgentError,
    TransientAgentError,
)
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.calling import Caller, _cancel
from airflow_managed_agents.toolsets.foundry import _responses
from tests.support.foundry import USAGE, error_reply
from tests.support.foundry_fixtures import *  # noqa: F403
from tests.support.foundry_fixtures import agent, answering, ask, failure_of, until

both_modes = pytest.mark.parametrize("background", [False, True], ids=["plain", "background"])


@pytest.fixture(autouse=True)
def _quick_polls(monkeypatch):
    monkeypatch.setattr(_responses, "_PACE", replace(_responses._PACE, shortest_pause=0.01))


@pytest.fixture
def gate(server):
    """The agent answers once this is set."""
    opened = threading.Event()

    async def respond(prompt):
        await until(opened.is_set)
        return f"echo: {prompt}"

    server.respond = respond
    yield opened
    opened.set()
    asyncio.run(until(lambda: not server.in_flight))


def partial_text_then(ending, **fields):
    def events(stream):
        yield from stream.output_item_message("The total is")
        yield getattr(stream, f"emit_{ending}")(usage=USAGE, **fields)

    return answering(events)


def stop_midway(server, toolset, call, prompt="hi"):
    async def main():
        runs = len(server.prompts)
        task = asyncio.create_task(Caller(toolset).send(prompt, call))
        await until(lambda: call.run_id and len(server.prompts) > runs)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())


def reattach(call):
    return asyncio.run(Caller(agent()).send(call.prompt, call))


@both_modes
def test_an_answer_comes_with_its_usage_and_request_id(server, background):
    call = AgentCall()
    assert ask(agent(background=background), "Größe 東京", call) == "echo: Größe 東京"
    assert (call.input_tokens, call.output_tokens, call.handle) == (3, 5, None)
    assert call.request_id
    assert (call.run_id is not None, server.count()) == (background, 1)


def test_citations_follow_the_text_and_do_not_disturb_an_output_type(server):
    page = {
        "type": "url_citation",
        "url": "https://a.test/x",
        "title": "Rules",
        "start_index": 0,
        "end_index": 1,
    }
    file = {"type": "file_citation", "file_id": "f1", "filename": "claims.pdf", "index": 0}

    def events(stream):
        yield from stream.output_item_reasoning_item("Let me think.")
        *opening, done = stream.output_item_message('{"total": 7}')
        closing = stream.emit_completed()
        # The library's own builder puts annotations in events only, and leaves them out of the response.
        for message in (done["item"], closing["response"]["output"][-1]):
            message["content"][0]["annotations"] = [page, file, page]
        yield from (*opening, done, closing)

    server.respond = answering(events)
    toolset = agent(output_type=dict[str, int])
    answer = ask(toolset)
    assert answer == '{"total": 7}\n\nSources:\n- Rules (https://a.test/x)\n- claims.pdf (f1)'
    assert Caller(toolset).read(answer) == {"total": 7}


def test_a_structured_output_after_a_tool_that_the_agent_ran_is_the_answer(server):
    def events(stream):
        yield from stream.output_item_function_call("look_up", "c1", "{}")
        yield from stream.output_item_function_call_output("c1", "7")
        yield from stream.output_item_structured_outputs({"total": 7})
        yield stream.emit_completed()

    server.respond = answering(events)
    assert ask(agent()) == '{"total": 7}'


@both_modes
@pytest.mark.parametrize(
    ("ending", "fields", "raised", "text"),
    [
        ("incomplete", {"reason": "content_filter"}, AgentRejected, r"^content_filter: .*\(content_filter\)"),
        ("incomplete", {"reason": "max_output_tokens"}, AgentRejected, r"^too_long: .*max_output_tokens"),
        ("incomplete", {}, AgentFailed, "^other: the response is incomplete"),
        ("failed", {"code": "invalid_prompt", "message": "No."}, AgentRejected, "^content_filter: No."),
        ("failed", {"code": "bio_policy", "message": "No."}, AgentRejected, "^content_filter: No."),
        ("failed", {"code": "server_error", "message": "Boom."}, AgentFailed, "^crashed: Boom."),
        ("failed", {"code": "rate_limit_exceeded"}, TransientAgentError, "rate_limit_exceeded"),
        ("failed", {"message": "Error code: 429"}, TransientAgentError, "throttled"),
        ("failed", {"message": "Claim 429 is odd."}, AgentFailed, "^crashed: Claim 429"),
        ("failed", {"code": "data_residency_mismatch"}, TerminalAgentError, "region"),
    ],
)
def test_a_200_that_did_not_complete_is_no_answer(server, background, ending, fields, raised, text):
    server.respond = partial_text_then(ending, **fields)
    call = AgentCall()
    with pytest.raises(raised, match=text) as caught:
        ask(agent(background=background), call=call)
    assert "The total is" not in str(caught.value)
    assert (caught.value.reached, call.input_tokens, server.prompts) == (Reached.YES, 3, ["hi"])


@both_modes
def test_a_crash_after_the_first_event_is_the_agents_failure(server, background):
    async def crash(prompt):
        raise ValueError("boom")

    server.respond = crash
    with pytest.raises(AgentFailed, match=r"^crashed: .*server_error"):
        ask(agent(background=background))
    assert server.prompts == ["hi"]


@both_modes
@pytest.mark.parametrize(
    ("item", "arguments", "text"),
    [
        ("function_call", ("get_weather", "c1", "{}"), "run the client-side tool 'get_weather'"),
        ("mcp_approval_request", ("github", "merge", "{}"), "approve the tool 'merge'"),
    ],
)
def test_an_agent_that_waits_for_its_caller_is_terminal(server, background, item, arguments, text):
    def events(stream):
        yield from stream.output_item_message("Let me check.")
        yield from getattr(stream, f"output_item_{item}")(*arguments)
        yield stream.emit_completed()

    server.respond = answering(events)
    with pytest.raises(TerminalAgentError, match=text) as caught:
        ask(agent(background=background))
    assert caught.value.reached is Reached.YES


def test_an_error_event_in_a_stream_is_no_answer(server):
    delta = 'data: {"type":"response.output_text.delta","delta":"The"}\n\n'
    error = 'event: error\ndata: {"type":"error","code":"server_error","message":"Boom."}\n\n'
    server.script(Response(delta + error, media_type="text/event-stream"))
    with pytest.raises(AgentFailed, match=r"^crashed: Boom\."):
        ask(agent())


@both_modes
def test_a_conversation_keeps_its_history_and_its_sandbox(server, background):
    first, second, other = (AgentCall(in_conversation=True) for _ in range(3))
    ask(agent(background=background), "one", first)
    second.handle = first.handle
    ask(agent(background=background), "two", second)
    ask(agent(background=background), "three", AgentCall(in_conversation=True, handle=second.handle))
    other.call_id = first.call_id
    ask(agent(background=background), "one", other)
    assert server.histories == [[], ["one", "echo: one"], ["one", "echo: one", "two", "echo: two"], []]
    sandbox = json.loads(first.handle)["agent_session_id"]
    assert server.sessions[1:3] == [sandbox, sandbox]
    assert json.loads(other.handle)["agent_session_id"] != sandbox


def test_a_failed_turn_leaves_no_trace_in_the_history(server):
    call = AgentCall(in_conversation=True)
    ask(agent(), "one", call)
    server.respond = partial_text_then("incomplete", reason="content_filter")
    assert isinstance(failure_of(agent(), call)[0], AgentRejected)
    server.respond = answering("fine")
    ask(agent(), "two", call)
    assert server.histories[-1] == ["one", "echo: one"]


@pytest.mark.parametrize(
    ("options", "durable", "expected"),
    [
        ({}, False, False),
        ({}, True, True),
        ({"timeout": 601}, False, True),
        ({"timeout": 601, "background": False}, True, False),
        ({"background": True}, False, True),
    ],
)
def test_when_a_run_goes_to_the_background(server, options, durable, expected):
    ask(agent(**options), call=AgentCall(durable=durable))
    assert json.loads(server.requests[0].body).get("background", False) is expected


def test_a_later_try_collects_a_stopped_turn_and_goes_on_from_it(server, gate):
    call = AgentCall(durable=True, in_conversation=True)
    stop_midway(server, agent(), call)
    polls = server.count("poll")
    later = AgentCall(durable=True, in_conversation=True, run_id=call.run_id)

    async def main():
        collected = asyncio.create_task(Caller(agent()).send(later.prompt, later))
        await until(lambda: server.count("poll") > polls + 2)
        gate.set()
        return await collected

    assert asyncio.run(main()) == "echo: hi"
    assert (server.count(), server.count("cancel"), later.output_tokens) == (1, 0, 5)
    ask(agent(), "next", AgentCall(in_conversation=True, handle=later.handle))
    assert server.histories[-1] == ["hi", "echo: hi"]


def test_a_stop_cancels_a_run_that_is_not_durable_and_it_cannot_be_collected(server, gate):
    call = AgentCall()
    stop_midway(server, agent(background=True), call)
    asyncio.run(until(lambda: server.cancelled == ["hi"]))
    with pytest.raises(RunLost, match="cancelled"):
        reattach(AgentCall(run_id=call.run_id))


def test_a_timeout_cancels_even_a_durable_run(server, gate, timeout_counts_from):
    timeout_counts_from(lambda call: call.run_id)
    toolset = agent(timeout=0.2)
    with pytest.raises(AgentFailed, match=r"^timeout: .*Its run was cancelled"):
        ask(toolset, call=AgentCall(durable=True))
    asyncio.run(until(lambda: server.cancelled == ["hi"]))


def test_a_run_whose_id_comes_after_the_timeout_is_cancelled(server, timeout_counts_from):
    call = AgentCall(durable=True)

    async def late(scope, receive, send):
        await until(lambda: call.abandoned)
        await JSONResponse({"id": "late_1", "status": "in_progress"})(scope, receive, send)

    server.script(late)
    timeout_counts_from(lambda call: server.count())
    toolset = agent(timeout=0.2)
    assert "may still be running" in str(failure_of(toolset, call)[0])
    asyncio.run(until(lambda: server.count("cancel")))
    (cancel,) = [seen for seen in server.requests if seen.kind == "cancel"]
    assert cancel.path.endswith("/responses/late_1/cancel")
    assert call.run_id is None


def test_a_failed_or_forgotten_run_is_lost(server):
    server.respond = partial_text_then("failed")
    call = AgentCall(durable=True)
    failure_of(agent(), call)
    with pytest.raises(RunLost, match="failed"):
        reattach(AgentCall(run_id=call.run_id))
    with pytest.raises(RunLost, match="no longer has"):
        reattach(AgentCall(run_id=call.run_id[:-8] + "00000000"))
    assert server.count() == 1


def test_a_run_that_someone_else_cancels_is_transient(server, gate):
    toolset, call = agent(), AgentCall(durable=True)

    async def main():
        task = asyncio.create_task(Caller(toolset).send("hi", call))
        await until(lambda: call.run_id)
        await toolset.cancel(call.run_id)
        await task

    with pytest.raises(TransientAgentError, match="cancelled"):
        asyncio.run(main())


def test_cancelling_a_completed_run_is_not_reported_as_done():
    toolset, call = agent(), AgentCall(durable=True)
    ask(toolset, call=call)
    assert asyncio.run(_cancel(toolset, call)) is False


def test_passing_poll_errors_are_ridden_out(server):
    errors = [error_reply(404), error_reply(429, "session_quota_exceeded"), error_reply(503), Response(b"")]
    crashed_poll = error_reply(500, headers={"x-platform-error-source": "upstream"})
    server.script(*errors, crashed_poll, error_reply(200), kind="poll")
    assert ask(agent(background=True)) == "echo: hi"
    assert server.count() == 1
    assert server.count("poll") >= 7


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize(
    ("reply", "raised"),
    [
        (error_reply(429, "session_quota_exceeded", headers={"Retry-After": "600"}), TransientAgentError),
        (error_reply(424, "session_not_ready"), TransientAgentError),
        (error_reply(403), TerminalAgentError),
    ],
)
def test_a_poll_that_keeps_failing_has_reached_the_agent(server, gate, monkeypatch, durable, reply, raised):
    monkeypatch.setattr(_responses, "_PACE", replace(_responses._PACE, patience=0.1))
    server.script(*[reply] * 100, kind="poll")
    error, failure = failure_of(agent(background=True), AgentCall(durable=durable))
    assert (type(error), failure.reached, failure.throttled) == (raised, Reached.YES, False)
    assert (server.count(), server.count("cancel")) == (1, 0 if durable else 1)
