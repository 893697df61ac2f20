"""Reply shapes, as bytes in and an answer or an error out."""

import json
from itertools import repeat

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_managed_agents.exceptions import (
    AgentFailed,
    AgentRejected,
    Reached,
    TerminalAgentError,
    TransientAgentError,
)
from airflow_managed_agents.toolsets._replies.reader import decode_reply, read_reply
from airflow_managed_agents.toolsets.call import AgentCall
from tests.support.agentcore import EVENTS, JSON, sse
from tests.support.verdicts import OURS

MESSAGE = {"role": "assistant", "content": [{"reasoningContent": {}}, {"text": "4"}, {"text": "2"}]}
START = {"event": {"messageStart": {"role": "assistant"}}}
USAGE = {"inputTokens": 3, "outputTokens": 1}


def delta(text):
    return {"event": {"contentBlockDelta": {"delta": {"text": text}}}}


def stop(reason):
    return {"event": {"messageStop": {"stopReason": reason}}}


def body(value):
    return JSON, json.dumps(value).encode()


def stream(*events):
    return EVENTS, sse(*events)


def read(reply, fields=(), call=None):
    return read_reply(reply[0], [reply[1]], call or AgentCall(), fields)


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (body("007"), "007"),
        (body('{"total": 7}'), '{"total": 7}'),
        (body('"quoted"'), '"quoted"'),
        (body("{'total': 7}"), "{'total': 7}"),
        (body(0), 0),
        (body([]), []),
        (body({"result": "42"}), "42"),
        (body({"result": False}), False),
        (body({"response": "42", "status": "success", "error": None}), "42"),
        (body({"result": MESSAGE}), "42"),
        (body({"output": {"message": MESSAGE, "timestamp": "now"}}), "42"),
        (body({"type": "agent_result", "message": MESSAGE, "stop_reason": "end_turn"}), "42"),
        (body({"role": "assistant", "content": [{"citationsContent": {"content": [{"text": "a"}]}}]}), "a"),
        (body({"result": {"answer": "42"}}), {"answer": "42"}),
        (body({"result": {"line": 3, "error": "typo"}}), {"line": 3, "error": "typo"}),
        (body({"message": "opened", "ticket": "T-1"}), {"message": "opened", "ticket": "T-1"}),
        (body({"payment": 7, "status": "failed"}), {"payment": 7, "status": "failed"}),
        (("text/plain", "größe".encode()), "größe"),
        (("Text/Plain; charset=latin-1", "größe".encode("latin-1")), "größe"),
        (("application/json; charset=utf-8", b'\xef\xbb\xbf"42"'), "42"),
        (stream("Stock ", "is ", "42"), "Stock is 42"),
        (stream("{braces} are fine"), "{braces} are fine"),
        (stream('data: {"text": "north"}\n\n'), "north"),
        (stream(sse('data: "deep"\n\n').decode()), 'data: "deep"\n\n'),
        (stream("The ", "data: 5 rows\n\n"), "The data: 5 rows\n\n"),
        ((EVENTS, b": hi\n\ndata: costs \n\ndata: 1.50\n\ndata: [DONE]\n\n"), "costs 1.50"),
        (stream({"status": "working", "message": "wait"}, {"data": "4"}, {"chunk": "2"}), "42"),
        (stream({"type": "reasoning", "text": "hm"}, {"type": "text", "text": "42"}), "42"),
        (stream("4", "2", {"result": "42"}), "42"),
        (stream({"tool": "count", "result": "7"}, {"type": "tool_end", "output": "7"}, "42"), "42"),
        (stream({"status": "working"}, {"total": 7}), {"total": 7}),
        (stream(START, delta("look"), stop("tool_use"), START, delta("42"), stop("end_turn")), "42"),
        (stream(START, delta("42"), stop("end_turn"), "{'message': {'sig': b'zz'}}"), "42"),
    ],
)
def test_answers(reply, answer):
    assert read(reply) == answer


FAILURES = [
    (body({"error": "tool crashed"}), AgentFailed, "^crashed: tool crashed$"),
    (body({"error": ""}), AgentFailed, "^crashed:"),
    (body({"result": "half", "error": {"code": 7}}), AgentFailed, '"code": 7'),
    (body({"status": "error", "message": "no db"}), AgentFailed, "no db"),
    (body({"success": False, "message": "no db"}), AgentFailed, "no db"),
    (body({"statusCode": 500, "body": "no db"}), AgentFailed, "no db"),
    (body({"result": {"error": "no db"}}), AgentFailed, "no db"),
    (body('{"error": "no db"}'), AgentFailed, "no db"),
    (("text/plain", b'{"error": "no db"}'), AgentFailed, "no db"),
    (stream("half", {"error": "tool crashed"}), AgentFailed, "^crashed: tool crashed$"),
    (stream("half", {"error": "", "error_type": "TimeoutError"}), AgentFailed, "TimeoutError"),
    (stream("half", 'data: {"error": "no db"}\n\n'), AgentFailed, "no db"),
    (stream("half", {"result": {"error": "no db"}}), AgentFailed, "no db"),
    (stream("half", {"force_stop": True, "force_stop_reason": "no db"}), AgentFailed, "no db"),
    ((EVENTS, b'data: "half"\n\nevent: error\ndata: no db\n\n'), AgentFailed, "no db"),
    (stream({"error": "slow", "error_type": "ModelThrottledException"}), TransientAgentError, "slow"),
    (stream({"error": "x", "error_type": "MaxTokensReachedException"}), AgentRejected, "^too_long:"),
    (body({"result": "Sorry", "stop_reason": "refusal"}), AgentRejected, "^content_filter:.*Sorry"),
    (stream("Sorry", {"stop_reason": "refusal"}), AgentRejected, "^content_filter:"),
    (stream("4", {"text": "2", "stop_reason": "max_tokens"}), AgentRejected, "^too_long:"),
    *[
        (stream(START, delta("Sorry"), stop(reason)), error, f"{start}.*{reason}")
        for error, start, reasons in [
            (AgentRejected, "^content_filter:", ["guardrail_intervened", "content_filtered", "refusal"]),
            (AgentRejected, "^too_long:", ["max_tokens", "limit_turns", "model_context_window_exceeded"]),
            (TerminalAgentError, "stopped", ["interrupt", "interrupted", "tool_use"]),
            (AgentFailed, "^crashed:", ["cancelled", "malformed_tool_use"]),
        ]
        for reason in reasons
    ],
    (body({"role": "assistant", "content": [{"toolUse": {"name": "x"}}]}), TerminalAgentError, "tool_use"),
    (stream(START, delta("The total")), TransientAgentError, "before its model had finished"),
    (stream(START, stop("tool_use"), {"message": {"role": "user"}}), TransientAgentError, "before its model"),
    ((EVENTS, b'data: "a"\n\ndata: "b'), TransientAgentError, "middle of an event"),
    ((EVENTS, b": ping\n\n"), TransientAgentError, "no event"),
    ((JSON, b""), TransientAgentError, "no body"),
    ((JSON, b"{oops"), TerminalAgentError, "not valid application/json"),
    ((JSON, b"[" * 100_000), TerminalAgentError, "nested too deeply"),
    (("text/plain", b"\xff"), TerminalAgentError, "not valid text/plain"),
    (("text/plain; charset=nope", b"a"), TerminalAgentError, "not valid text/plain"),
    (body("{'result': <Agent object at 0x7f>}"), TerminalAgentError, "repr"),
]


@pytest.mark.parametrize("reader", [read_reply, decode_reply])
@pytest.mark.parametrize(("reply", "error", "text"), FAILURES, ids=range(len(FAILURES)))
def test_failures_whoever_picks_the_answer(reader, reply, error, text):
    with pytest.raises(error, match=text) as caught:
        reader(reply[0], [reply[1]], AgentCall())
    assert caught.value.reached is Reached.YES


@pytest.mark.parametrize(
    ("reply", "error", "text"),
    [
        (body(None), AgentFailed, "empty"),
        (body("\n"), AgentFailed, "empty"),
        (body({"result": None}), AgentFailed, "empty"),
        (stream(""), AgentFailed, "empty"),
        (stream({"status": "working"}), TransientAgentError, "no answer"),
        (stream("{'result': {'text': 'ok', 'sig': b'zz'}}"), TerminalAgentError, "repr"),
        (stream("ok", "<app.Row object at 0x7f00>"), TerminalAgentError, "repr"),
        (stream({"response": "4"}, {"response": "2"}), TerminalAgentError, "several results.*read_answer"),
        (stream(*[{"role": "assistant", "content": c} for c in "42"]), TerminalAgentError, "unknown shape"),
        (stream({"row": 1}, {"row": 2}), TerminalAgentError, "unknown shape.*read_answer"),
        (("text/html", b"<p>Log in</p>"), TerminalAgentError, "text/html.*read_answer"),
        (("image/png", b"\x89PNG"), TerminalAgentError, "image/png.*read_answer"),
    ],
)
def test_replies_with_no_answer_to_find(reply, error, text):
    with pytest.raises(error, match=text):
        read(reply)


def test_a_field_of_the_output_type_is_not_an_envelope():
    assert read(body({"answer": "42"}), fields={"answer"}) == {"answer": "42"}
    assert read(body({"result": '{"result": 7}'}), fields={"result"}) == '{"result": 7}'
    assert read(body({"result": {"result": 7}}), fields={"result"}) == {"result": 7}


def test_events_that_are_left_out_give_a_warning():
    call = AgentCall()
    assert read(stream("42", {"table": [1]}), call=call) == "42"
    assert call.warnings == ["Left out 1 event(s) of an unknown shape."]


@pytest.mark.parametrize(
    "reply",
    [
        body({"result": "42", "usage": {"input_tokens": 3, "output_tokens": 1}}),
        body({"result": MESSAGE | {"metadata": {"usage": USAGE}}, "usage": USAGE}),
        stream({"message": MESSAGE | {"metadata": {"usage": USAGE}}}),
        stream("42", {"usage": USAGE}, {"result": "42", "usage": USAGE}),
    ],
)
def test_usage_is_counted_once(reply):
    read(reply, call=(call := AgentCall()))
    assert (call.input_tokens, call.output_tokens) == (3, 1)


@pytest.mark.parametrize(
    ("content_type", "chunk"), [(JSON, b" " * 2**20), (EVENTS, sse("x" * 2**20))], ids=["body", "events"]
)
def test_an_endless_reply_is_refused(content_type, chunk):
    with pytest.raises(TerminalAgentError, match="32 MB"):
        read_reply(content_type, repeat(chunk), AgentCall())


WORDS = st.sampled_from(
    [
        "result",
        "message",
        "role",
        "assistant",
        "user",
        "content",
        "text",
        "event",
        "metadata",
        "usage",
        "inputTokens",
        "error",
        "type",
        "status",
        "stop_reason",
        "messageStart",
        "messageStop",
        "stopReason",
        "contentBlockDelta",
        "delta",
        "data",
        "toolUse",
        "force_stop",
        "citationsContent",
        "statusCode",
        "tool_use",
    ]
)
ODD_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=300)
@given(st.lists(ODD_JSON, min_size=1, max_size=4))
def test_odd_json_gives_an_answer_or_one_of_our_errors(values):
    for reply in (body(values[0]), stream(*values)):
        try:
            answer = read(reply, fields={"result"})
        except OURS:
            continue
        assert answer not in (None, "")


@given(st.lists(st.text("ab é東\u2028\n\"'", min_size=1), min_size=1), st.integers(1, 9))
def test_text_survives_any_chunking(pieces, size):
    wire = sse("x", *pieces)
    chunks = [wire[i : i + size] for i in range(0, len(wire), size)]
    assert read_reply(EVENTS, chunks, AgentCall()) == "".join(["x", *pieces])
