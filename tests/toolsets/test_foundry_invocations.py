"""The Invocations protocol, against Azure's own server library."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel
from starlette.responses import JSONResponse, PlainTextResponse, Response, StreamingResponse

from airflow_managed_agents.exceptions import (
    AgentFailed,
    AgentRejected,
    Reached,
    TerminalAgentError,
    TransientAgentError,
)
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.foundry._invocations import read_invocation
from tests.support.foundry_fixtures import *  # noqa: F403
from tests.support.foundry_fixtures import agent, answering, ask, failure_of

EVENTS = "text/event-stream"
IDS = {"invocation_id": "i1", "session_id": "s1"}
TOKENS = [{"type": "token", "content": "Stock "}, {"type": "token", "content": "is 42"}]
RUNNING = {"invocation_id": "i1", "status": "running"}


def invocations(**options):
    return agent(protocol="invocations", **options)


def events(*values, end=""):
    return Response("".join(f"data: {json.dumps(value)}\n\n" for value in values) + end, media_type=EVENTS)


@pytest.mark.parametrize(
    "reply",
    [
        JSONResponse("Stock is 42"),
        JSONResponse({"response": "Stock is 42", **IDS}),
        PlainTextResponse("Stock is 42"),
        events("Stock ", "is 42"),
        events(*TOKENS, {"type": "done", **IDS}),
        events(TOKENS[0], {"type": "done", "full_text": "Stock is 42", **IDS}),
        events(*TOKENS, end="data: [DONE]\n\n"),
        Response(': keep-alive\n\n{"delta": "Stock "}\n{"delta": "is 42"}\n', media_type=EVENTS),
        Response('{"delta": "Stock "}\r\n{"delta": "is 42"}', media_type="application/x-ndjson"),
    ],
)
def test_the_common_shapes_are_read(server, reply):
    server.respond, call = answering(reply), AgentCall()
    assert ask(invocations(), call=call) == "Stock is 42"
    assert json.loads(server.requests[0].body) == {"message": "hi"}
    assert (call.warnings, call.handle) == ([], None)


def test_usage_is_counted_once(server):
    usage = {"input_tokens": 3, "output_tokens": 5}
    for reply in (JSONResponse({"result": "42", "usage": usage}), events("42", {"usage": usage})):
        server.respond, call = answering(reply), AgentCall()
        assert ask(invocations(), call=call) == "42"
        assert (call.input_tokens, call.output_tokens) == (3, 5)


def test_the_fields_of_an_output_type_are_no_envelope(server):
    class Verdict(BaseModel):
        answer: str
        invocation_id: str

    server.respond = answering(JSONResponse({"answer": "42", "invocation_id": "i1"}))
    assert json.loads(ask(invocations(output_type=Verdict))) == {"answer": "42", "invocation_id": "i1"}


@pytest.mark.parametrize(
    ("reply", "raised", "text"),
    [
        (JSONResponse({"error": "tool crashed", **IDS}), AgentFailed, "^crashed: .*tool crashed"),
        (JSONResponse({"status": "failed", **IDS}), AgentFailed, "^crashed: "),
        (JSONResponse({"status": "cancelled", **IDS}), TransientAgentError, "cancelled"),
        (events(*TOKENS, {"type": "error", "message": "boom"}), AgentFailed, "^crashed: .*boom"),
        (JSONResponse(RUNNING), TerminalAgentError, "still working"),
        (JSONResponse({"ticket": 7}, 202), TerminalAgentError, "still working"),
        (Response(status_code=204), TransientAgentError, "no body"),
        (events(), TransientAgentError, "no event"),
        (Response('{"delta": "Stock "}\n{"delta": "is', media_type=EVENTS), TransientAgentError, "not whole"),
        (JSONResponse({"detail": "no field 'query'"}, 422), TerminalAgentError, "query.*build_payload"),
    ],
)
@pytest.mark.parametrize("read_answer", [None, repr])
def test_what_is_no_answer_whoever_reads_it(server, reply, raised, text, read_answer):
    server.respond = answering(reply)
    with pytest.raises(raised, match=text) as caught:
        ask(invocations(read_answer=read_answer))
    assert (caught.value.reached, server.prompts) == (Reached.YES, ["hi"])


@pytest.mark.parametrize(
    ("reply", "raised", "text"),
    [
        (events(*TOKENS), TransientAgentError, "without its done event"),
        (JSONResponse({"response": " ", **IDS}), AgentFailed, "empty"),
        (JSONResponse({"invocation_id": "i1"}), AgentFailed, "empty"),
        (Response(b"\x89PNG", media_type="image/png"), TerminalAgentError, "image/png.*read_answer"),
    ],
)
def test_what_only_read_answer_can_make_an_answer(server, reply, raised, text):
    server.respond = answering(reply)
    with pytest.raises(raised, match=text):
        ask(invocations())
    assert ask(invocations(read_answer=lambda reply: "read")) == "read"


def test_a_generator_that_raises_breaks_the_stream(server):
    async def generate():
        yield b'data: "Stock "\n\n'
        raise ValueError("boom")

    server.respond = answering(StreamingResponse(generate(), media_type=EVENTS))
    _, failure = failure_of(invocations())
    assert (failure.is_outage, failure.reached, server.count()) == (True, Reached.YES, 1)


def test_build_payload_and_read_answer_replace_each_side(server):
    server.respond = answering(JSONResponse({"rows": [{"total": 7}], **IDS}))
    toolset = invocations(
        build_payload=lambda call: {"query": call.prompt, "claim": call.key, "once": call.call_id},
        read_answer=lambda reply: [reply["rows"][0], reply["invocation_id"]],
    )
    call = AgentCall(key="claim-17")
    assert json.loads(ask(toolset, call=call)) == [{"total": 7}, "i1"]
    assert json.loads(server.requests[0].body) == {"query": "hi", "claim": "claim-17", "once": call.call_id}


@pytest.mark.parametrize("payload", ["Größe", "Größe".encode()])
def test_text_and_bytes_are_sent_as_they_are(payload):
    assert ask(invocations(build_payload=lambda call: payload)) == "echo: Größe"


@pytest.mark.parametrize("build", [lambda call: call["prompt"], lambda call: None, lambda call: {1, 2}])
def test_a_faulty_build_payload_is_terminal_and_sends_nothing(server, build):
    error, failure = failure_of(invocations(build_payload=build))
    assert (type(error), failure.reached, server.requests) == (TerminalAgentError, Reached.NO, [])
    assert "build_payload failed" in str(error)


@pytest.mark.parametrize(
    ("thrown", "raised"),
    [(ConnectionRefusedError(), TerminalAgentError), (AgentRejected("needs_input: Which?"), AgentRejected)],
)
def test_an_error_of_read_answer_has_reached_the_agent(thrown, raised):
    def read_answer(reply):
        raise thrown

    error, failure = failure_of(invocations(read_answer=read_answer))
    assert (type(error), failure.reached) == (raised, Reached.YES)


def test_a_conversation_keeps_its_session_and_nothing_else_does(server):
    toolset, turn, plain = invocations(), AgentCall(in_conversation=True), AgentCall()
    ask(toolset, "one", turn)
    ask(toolset, "two", AgentCall(in_conversation=True, handle=turn.handle))
    ask(toolset, "one again", AgentCall(in_conversation=True, call_id=turn.call_id))
    ask(toolset, "alone", plain)
    ask(toolset, "resent", plain)
    assert server.histories == [[], ["one"], [], [], []]


def test_a_conversation_does_not_go_on_in_another_session_or_in_none(server):
    replaced = AgentCall(in_conversation=True, handle="not valid&api-version=0")
    assert "turns would be lost" in str(failure_of(invocations(), replaced)[0])
    assert server.requests[0].query == {"api-version": "v1", "agent_session_id": replaced.handle}
    server.script(JSONResponse("42"))
    assert "turns would be lost" in str(failure_of(invocations(), AgentCall(in_conversation=True))[0])


def test_a_durable_call_is_one_plain_request(server):
    call = AgentCall(durable=True)
    assert ask(invocations(timeout=3600), call=call) == "echo: hi"
    assert (call.run_id, len(server.requests)) == (None, 1)


WORDS = ["type", "token", "done", "full_text", "status", "running", "invocation_id", "result", "error", ""]
odd = st.recursive(
    st.none() | st.integers() | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3),
    max_leaves=5,
).map(json.dumps)


@given(
    st.tuples(st.just("application/json"), odd)
    | st.tuples(st.just(EVENTS), st.lists(odd).map(lambda lines: "".join(f"data: {x}\n\n" for x in lines)))
    | st.tuples(st.sampled_from([EVENTS, "application/x-ndjson"]), st.lists(odd).map("\n".join))
)
def test_odd_replies_give_an_answer_or_one_of_our_errors(reply):
    content_type, body = reply
    with suppress(AgentFailed, AgentRejected, TerminalAgentError, TransientAgentError):
        assert read_invocation(200, content_type, body.encode(), AgentCall()) not in (None, "")
