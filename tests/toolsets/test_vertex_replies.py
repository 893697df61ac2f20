"""Agent Engine's reply parsers and error table, on plain values."""

import json
from contextlib import suppress

import pytest
from google.auth.exceptions import RefreshError, TransportError
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_managed_agents.exceptions import (
    AgentFailed,
    Reached,
    TransientAgentError,
)
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.failures import Bucket, Failure
from airflow_managed_agents.toolsets.vertex._errors import classify_vertex, read_error
from airflow_managed_agents.toolsets.vertex._replies import decode_output, read_events, read_output, read_session
from tests.support.verdicts import OURS


def said(*parts, **fields):
    parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    return {"author": "a", "content": {"parts": parts}, **fields}


def read_query(chunks):
    return read_output(decode_output(chunks), AgentCall())


def stream(*events):
    return [json.dumps(event).encode() + b"\n" for event in events]


@pytest.mark.parametrize(
    ("output", "answer"),
    [
        ("007", "007"),
        ({"input": "q", "output": "42"}, "42"),
        ({"total": 2**60 + 1, "error": None}, {"total": 2**60 + 1, "error": None}),
        (0, 0),
        ([], []),
    ],
)
def test_query_answers(output, answer):
    assert read_query(stream({"output": output})) == answer


@pytest.mark.parametrize("output", [None, " ", {"output": ""}, {"output": None}, {"error": "no", "output": "x"}])
def test_an_empty_or_failed_query_is_no_answer(output):
    with pytest.raises(AgentFailed):
        read_query(stream({"output": output}))


@pytest.mark.parametrize(
    ("chunks", "answer"),
    [
        ([b": ping\r\nevent: message\r\ndata: ", *stream(said("42")), b"\r\n"], "42"),
        ([json.dumps(said("42")).encode()], "42"),
        (stream(said("4", partial=True), said("2", partial=True), said("42")), "42"),
        (stream(said("42"), {"author": "a", "actions": {"state_delta": {"n": 1}}}), "42"),
        (stream(said("working"), {"author": "graph", "output": {"n": 1}}), {"n": 1}),
    ],
)
def test_stream_answers(chunks, answer):
    assert read_events(chunks, AgentCall()) == answer


@pytest.mark.parametrize(
    "last",
    [
        said({"function_response": {"name": "f", "response": {}}}),
        said("Running it.", {"executable_code": {"code": "1"}}),
        said({"text": "Hmm.", "thought": True}),
    ],
)
def test_text_before_more_work_is_no_answer(last):
    with pytest.raises(TransientAgentError, match="no final answer"):
        read_events(stream(said("draft"), last), AgentCall())


def test_partial_events_are_not_counted():
    usage = {"usage_metadata": {"prompt_token_count": 3}}
    read_events(stream(said("4", partial=True, **usage), said("42", **usage)), call := AgentCall())
    assert call.input_tokens == 3


def test_an_answer_after_a_long_running_tool_carries_a_warning():
    started = said({"function_call": {"id": "1", "name": "export"}}, long_running_tool_ids=["1"])
    assert read_events(stream(started, said("Started.")), call := AgentCall()) == "Started."
    assert call.warnings == ["The long-running tool export may not have finished."]


def test_a_token_outage_is_transient_however_it_is_wrapped():
    wrapped = RefreshError("No token.")
    wrapped.__cause__ = TransportError("No reply.")
    impersonated = RefreshError("Unable to acquire impersonated credentials", '{"error": {"code": 503}}')
    assert classify_vertex(wrapped) == classify_vertex(impersonated) == Failure(Bucket.TRANSIENT, Reached.NO)


KEYS = st.sampled_from(
    "output error code message status error_code errorCode finish_reason partial content parts text id name "  # noqa: SIM905
    "function_call function_response response actions skip_summarization long_running_tool_ids uri "
    "usage_metadata prompt_token_count grounding_metadata grounding_chunks invocation_id".split()
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 600) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)
FIELDS = st.dictionaries(KEYS, VALUES, max_size=3)
EVENTS = VALUES | st.builds(lambda part, fields: {**said(part), **fields}, FIELDS, FIELDS)


@settings(max_examples=300)
@given(st.lists(EVENTS, min_size=1, max_size=3))
def test_odd_json_gives_an_answer_or_one_of_our_errors(events):
    chunks = stream(*events)
    assert isinstance(read_error(chunks[0]), str)
    for read in (read_query, read_session):
        with suppress(*OURS):
            assert read(chunks[:1]) not in (None, "")
    with suppress(*OURS):
        assert read_events(chunks, AgentCall()) not in (None, "")


@given(st.text(min_size=1).filter(str.strip), st.integers(1, 9))
def test_chunk_boundaries_do_not_matter(text, size):
    body = json.dumps(said(text), ensure_ascii=False).encode() + b"\n"
    assert read_events([body[i : i + size] for i in range(0, len(body), size)], AgentCall()) == text
