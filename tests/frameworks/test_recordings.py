"""What each framework's library emitted, as bytes in and an answer or an error out."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_managed_agents.exceptions import TransientAgentError
from airflow_managed_agents.toolsets._replies.reader import decode_reply, read_reply
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.serializing import as_text
from tests.support.agentcore import EVENTS, JSON, sse
from tests.support.recordings import PATHS, SOURCE, Fails, outcome_of, recorded
from tests.support.verdicts import OURS

FAILED = [name for name in PATHS if isinstance(outcome_of(name), Fails)]
ANSWERED = [name for name in PATHS if name not in FAILED and not name.endswith("langchain_tool")]


def events_of(name):
    content_type, body = recorded(name)
    if content_type == JSON:
        return [json.loads(body)["output"] if name.startswith("vertex") else json.loads(body)]
    return [json.loads(line.removeprefix(b"data: ")) for line in body.splitlines() if line]


def read(name, call=None, reader=read_reply, events=None):
    content_type, events = recorded(name)[0], events or events_of(name)
    body = sse(*events) if content_type == EVENTS else json.dumps(events[0]).encode()
    return reader(content_type, [body], call or AgentCall())


@pytest.mark.parametrize("name", ANSWERED)
def test_an_answer(name):
    assert as_text(read(name, call := AgentCall())) == outcome_of(name)
    assert call.parts.citations == ([SOURCE] if name.endswith("cited") else [])
    left_out = outcome_of(name) == "Risk: low"
    assert len(call.warnings) == (left_out or name.endswith("denied"))


@pytest.mark.parametrize("name", ANSWERED)
def test_read_answer_gets_the_reply_as_it_came(name):
    reply = read(name, call := AgentCall(), decode_reply)
    assert (reply if recorded(name)[0] == EVENTS else [reply]) == events_of(name)
    assert call.parts.last_message is None


@pytest.mark.parametrize("name", FAILED)
def test_a_failure(name):
    expected = outcome_of(name)
    for reader in (read_reply, decode_reply) if expected.with_read_answer else (read_reply,):
        with pytest.raises(expected.error, match=expected.words) as caught:
            read(name, reader=reader)
        assert type(caught.value) is expected.error


@pytest.mark.parametrize("reader", [read_reply, decode_reply])
@pytest.mark.parametrize("name", [name for name in ANSWERED if name.endswith(("tool", "second_turn"))])
def test_both_model_calls_are_counted_once_with_their_cache(name, reader):
    read(name, call := AgentCall(), reader)
    reports_none = "template_" in name or "ag2" in name
    assert (call.input_tokens, call.output_tokens) == ((0, 0) if reports_none else (24, 8))


@pytest.mark.parametrize("reader", [read_reply, decode_reply])
@pytest.mark.parametrize("name", ["ag_ui/tool", "claude/tool"])
def test_a_stream_without_its_closing_event_is_no_answer(name, reader):
    events = events_of(name)
    for count in range(1, len(events)):
        with pytest.raises(TransientAgentError, match="ended before"):
            read(name, reader=reader, events=events[:count])


@pytest.mark.parametrize("name", ["agent_framework/updates_tool", "langgraph/messages_tool", "langgraph/updates_tool"])
def test_a_stream_that_ends_after_its_first_tool_call_gives_no_part_of_an_answer(name):
    events = events_of(name)
    first = next(index for index, event in enumerate(events) if '"name": "add"' in json.dumps(event))
    for count in range(first + 1, len(events)):
        try:
            assert read(name, events=events[:count]) == outcome_of(name)
        except OURS:
            continue


def test_a_throttle_outranks_the_exit_code_that_claudes_sdk_raises_after_it():
    crash = {"error": "Command failed with exit code 1", "error_type": "ProcessError"}
    events = events_of("claude/throttle")
    for ending in (events, events[:-1]):
        with pytest.raises(TransientAgentError) as caught:
            read("claude/throttle", events=[*ending, crash])
        assert caught.value.throttled


def test_adks_error_outranks_the_broken_connection_after_it():
    def chunks():
        yield sse(*events_of("adk/throttle")[:-1])
        raise ConnectionResetError

    with pytest.raises(TransientAgentError) as caught:
        read_reply(EVENTS, chunks(), AgentCall())
    assert caught.value.throttled


def places(value):
    keys = value.keys() if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


ODD = [None, True, 7, "", "x", [], [None], [[]], ["x", "y"], {}, {"x": None}, [{}]]


@settings(max_examples=1500)
@given(st.sampled_from(sorted(PATHS)), st.randoms(use_true_random=False))
def test_a_recording_with_odd_values_gives_an_answer_or_one_of_our_errors(name, chance):
    events = events_of(name)
    for _ in range(2):
        holder, key = chance.choice(list(places(events)))
        if isinstance(holder, dict) and chance.random() < 0.2:
            del holder[key]
        else:
            holder[key] = json.loads(json.dumps(chance.choice(ODD)))
    try:
        assert read(name, events=events) not in (None, "")
    except OURS:
        return
