"""What no recording shows: variants of the frameworks' shapes, and an author's own data among them."""

import json
from itertools import repeat

import pytest
from google.adk.events import Event

from airflow_managed_agents.exceptions import AgentFailed, AgentRejected, TerminalAgentError, TransientAgentError
from airflow_managed_agents.toolsets._replies import events
from airflow_managed_agents.toolsets._replies.reader import decode_reply, read_reply
from airflow_managed_agents.toolsets.call import AgentCall
from tests.support.agentcore import EVENTS, JSON, sse

STARTED, FINISHED = {"type": "RUN_STARTED"}, {"type": "RUN_FINISHED"}
CLAUDE = {"subtype": "success", "is_error": False, "result": "12"}
AG2 = {"summary": "5", "cost": {"usage_including_cached_inference": {}}}
LLAMA = {"response": "5", "source_nodes": []}


def body(value, call=None, fields=(), reader=read_reply):
    return reader(JSON, [json.dumps(value).encode()], call or AgentCall(), *([fields] if fields else []))


def stream(*values, call=None, reader=read_reply):
    return reader(EVENTS, [sse(*values)], call or AgentCall())


def message(content, kind="ai", **more):
    return {"type": kind, "content": content, "additional_kwargs": {}, **more}


def node(name, text):
    return {"node": name, "content": [{"type": "text", "text": text}]}


def text(delta, **more):
    return {"type": "TEXT_MESSAGE_CONTENT", "messageId": "m", "delta": delta, **more}


def update(*contents, **more):
    contents = [{"type": "text", "text": each} if isinstance(each, str) else each for each in contents]
    return {"type": "agent_response_update", "contents": contents, **more}


@pytest.mark.parametrize(
    ("values", "answer"),
    [
        ([CLAUDE], "12"),
        (
            [{"type": "assistant", "parent_tool_use_id": None, "message": {"model": "c", "content": [{"text": "4"}]}}],
            "4",
        ),
        ([STARTED, text("4"), text("no", subagentRunId="s"), text("2"), FINISHED], "42"),
        ([STARTED, {"type": "TEXT_MESSAGE_CHUNK", "message_id": "m", "delta": "4"}, text("2"), FINISHED], "42"),
        ([STARTED, text("Done."), FINISHED | {"result": {"total": 5}}], {"total": 5}),
        ([STARTED, text("5"), FINISHED | {"result": {"status": "completed"}}], "5"),
        ([STARTED, text("Hm."), {"type": "TOOL_CALL_START"}, {"type": "TOOL_CALL_RESULT"}, text("5"), FINISHED], "5"),
        ([STARTED, {"type": "MESSAGES_SNAPSHOT", "messages": [{"role": "assistant", "content": "5"}]}, FINISHED], "5"),
        ([update("4", role={"type": "role", "value": "assistant"}), update("2")], "42"),
        (
            [update("a", author_name="x"), update("4", author_name="y"), update("b", author_name="x")],
            {"x": "ab", "y": "4"},
        ),
        ([update(said, author_name=name, finish_reason="stop") for name, said in ("x4", "y?", "x5")], "5"),
        (["Working on it. ", node("model", "5")], "5"),
        ([node("model", "5"), "It is ", "5"], "It is 5"),
        ([STARTED, "5", FINISHED], "5"),
        ([STARTED, text("Hm."), {"result": "5"}], "5"),
        ([{"result": {"messages": [message("5")]}}], "5"),
        ([{"type": "CUSTOM", "total": 5}], {"type": "CUSTOM", "total": 5}),
    ],
)
def test_streams(values, answer):
    assert stream(*values) == answer


@pytest.mark.parametrize("reader", [read_reply, decode_reply])
@pytest.mark.parametrize(
    ("values", "error", "words"),
    [
        ([STARTED, "half", {"type": "RUN_ERROR", "message": "boom"}], AgentFailed, "boom"),
        ([node("model", "half"), {"type": "RUN_ERROR", "message": "boom"}], AgentFailed, "boom"),
        ([STARTED, text("Hm."), {"type": "TOOL_CALL_START"}, FINISHED], TerminalAgentError, "waits"),
        ([STARTED, text("Hm."), {"type": "CUSTOM", "name": "on_interrupt"}, FINISHED], TerminalAgentError, "waits"),
        ([update("half"), update({"type": "error", "message": "boom"})], AgentFailed, "boom"),
        ([update("half", continuation_token={"id": "r"})], TerminalAgentError, "background"),
        ([update(finish_reason="content_filter")], AgentRejected, "^content_filter:"),
        ([message("half", response_metadata={"finish_reason": "MAX_TOKENS"})], AgentRejected, "^too_long:"),
        ([message("No.", response_metadata={"stopReason": "guardrail_intervened"})], AgentRejected, "^content_filter:"),
        ([{"messages": [message("boom", "tool", status="error")]}], AgentFailed, "boom"),
        ([{"messages": [message("5")], "error": "boom"}], AgentFailed, "boom"),
        ([CLAUDE | {"is_error": True, "result": "Prompt is too long"}], AgentRejected, "^too_long:"),
        ([CLAUDE | {"is_error": True, "api_error_status": 403}], TerminalAgentError, "refused"),
        ([CLAUDE | {"subtype": "error_max_structured_output_retries"}], AgentRejected, "^bad_output:"),
        (["half", {"error": "{'type': 'overloaded_error'}"}], TransientAgentError, "down"),
    ],
)
def test_failures_whoever_picks_the_answer(reader, values, error, words):
    with pytest.raises(error, match=words) as caught:
        stream(*values, reader=reader)
    assert type(caught.value) is error


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ([node("risk", "Risk"), node("cost", "Cost"), node("risk", ": low")], "in turns"),
        ([{"messages": [message("5", "tool")]}], "tool's result"),
        ([{"node": "model", "content": [{"type": "tool_call"}]}, node("tools", "Error: db down")], "tool's result"),
        *[
            ([each, each], "several results")
            for each in (CLAUDE, AG2, LLAMA, {"type": "agent_response", "messages": []})
        ],
    ],
)
def test_a_sound_run_whose_answer_cannot_be_told_is_left_to_read_answer(values, words):
    with pytest.raises(TerminalAgentError, match=f"{words}.*read_answer"):
        stream(*values)
    assert stream(*values, reader=decode_reply) == values


@pytest.mark.parametrize(
    "value",
    [
        {"messages": ["a", "b"]},
        {"messages": [{"role": "assistant", "content": "a transcript"}]},
        {"summary": "short", "cost": 7},
        {"response": "5", "source_nodes": [], "confidence": 0.4},
        {"subtype": "refund", "is_error": False},
        {"result": {"messages": [message("5")]}, "ticket": "T-1"},
        [{"messages": [message("4")]}, {"messages": [message("2")]}],
        [LLAMA, LLAMA],
    ],
)
def test_an_authors_own_data_stays_whole(value):
    assert body(value, call := AgentCall(), fields={"total"}) == value
    assert call.parts.last_message is None


@pytest.mark.parametrize(("fields", "typed"), [((), None), ({"category"}, None), ({"total"}, '{"total": 5}')])
def test_a_state_with_fields_of_its_own_stays_whole(fields, typed):
    state = {"messages": [message('{"total": 5}')], "category": "billing"}
    for value in (state, {"result": state}):
        assert body(value, call := AgentCall(), fields) == state
        assert call.parts.last_message == typed


def test_a_state_is_the_data_only_if_the_answer_lacks_the_types_field():
    assert body(AG2, fields={"summary"}) == AG2
    assert body(AG2 | {"summary": '{"summary": "5"}'}, fields={"summary"}) == '{"summary": "5"}'


def test_a_graphs_own_prompts_do_not_hide_the_tokens_of_this_turn():
    paid = {"usage_metadata": {"input_tokens": 3, "output_tokens": 1}}
    turns = [(message(prompt, "human"), message("5", **paid)) for prompt in ("earlier", "hi", "Check that.")]
    body({"messages": [each for turn in turns for each in turn]}, call := AgentCall(prompt="hi"))
    assert (call.input_tokens, call.output_tokens) == (6, 2)


def test_the_authors_own_count_is_not_added_to_the_frameworks():
    usage = {"input_tokens": 3, "output_tokens": 1}
    stream(CLAUDE | {"usage": usage}, {"usage": usage}, call=(call := AgentCall()))
    assert (call.input_tokens, call.output_tokens) == (3, 1)


def test_a_cache_that_agent_framework_reports_beside_the_input_counts():
    usage = {"type": "usage", "usage_details": {"input_token_count": 12, "cache_read_input_token_count": 30_000}}
    stream(update("5", usage), call=(call := AgentCall()))
    assert call.input_tokens == 30_012


@pytest.mark.parametrize(
    "value",
    [
        message([{"type": "text", "text": "5"}, {"type": "image", "base64": "cG5n", "mime_type": "image/png"}]),
        update("5", {"type": "data", "uri": "data:image/png;base64,cG5n"}),
        {
            "role": "assistant",
            "content": [{"text": "5"}, {"image": {"format": "png", "source": {"bytes": {"data": "cG5n"}}}}],
        },
    ],
    ids=["langchain", "agent_framework", "strands"],
)
def test_files(value):
    assert body(value, call := AgentCall()) == "5"
    assert call.parts.files == [{"name": None, "media_type": "image/png", "url": None, "base64": "cG5n"}]


@pytest.mark.parametrize("chunk", [b"data: endless", sse("{'agent': <Agent>}")], ids=["one event", "reprs"])
def test_an_endless_stream_is_refused(monkeypatch, chunk):
    monkeypatch.setattr(events, "HELD_BYTES", 1000)
    monkeypatch.setattr(events, "_WIRE_BYTES", 10_000 if chunk.endswith(b"\n") else float("inf"))
    with pytest.raises(TerminalAgentError, match="32 MB"):
        read_reply(EVENTS, repeat(chunk), AgentCall())


def test_an_adk_event_that_awss_library_could_only_print_is_no_answer():
    event = Event(author="a", invocation_id="i", long_running_tool_ids={"t1"})  # JSON has no sets.
    with pytest.raises(TerminalAgentError, match="repr"):
        stream(str(event))
