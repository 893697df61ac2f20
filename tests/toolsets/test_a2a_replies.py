"""What A2A replies add up to, on plain values."""

from contextlib import suppress

import pytest
from a2a.types import StreamResponse
from google.protobuf.json_format import ParseDict
from hypothesis import given
from hypothesis import strategies as st

from airflow_managed_agents.exceptions import (
    AgentFailed,
    AgentRejected,
    TerminalAgentError,
    TransientAgentError,
)
from airflow_managed_agents.toolsets.a2a._replies import Turn
from airflow_managed_agents.toolsets.answers import OutputType
from airflow_managed_agents.toolsets.call import AgentCall


def turn_after(*replies, call=None):
    turn = Turn(call or AgentCall())
    for reply in replies:
        turn.take(ParseDict(reply, StreamResponse()))
    return turn


def task(state, question="", **fields):
    status = {"state": f"TASK_STATE_{state}", "message": {"messageId": question, "parts": [{"text": "Done."}]}}
    return {"task": {"id": "t", "contextId": "c", "status": status, **fields}}


@pytest.mark.parametrize(
    ("parts", "answer"),
    [
        ([{"text": "one"}, {"text": "two"}], "one\ntwo"),
        ([{"text": "Hmm.", "metadata": {"adk_thought": True}}, {"text": "42"}], "42"),
        ([{"data": {"b": [1, 2.5], "a": "é"}}], '{"a": "é", "b": [1, 2.5]}'),
        ([{"raw": "YSxi", "mediaType": "text/csv"}], "a,b"),
    ],
)
def test_a_messages_parts(parts, answer):
    assert turn_after({"message": {"parts": parts}}).answer() == answer


def test_a_binary_file_is_not_dropped_in_silence():
    parts = [{"text": "See the chart."}, {"raw": "/w==", "filename": "chart.png", "mediaType": "image/png"}]
    assert turn_after({"message": {"parts": parts}}, call=(call := AgentCall())).answer() == (
        "See the chart.\n[File: chart.png]"
    )
    assert call.parts.files == [{"name": "chart.png", "media_type": "image/png", "url": None, "base64": "/w=="}]
    assert call.parts.last_message == "See the chart."


@pytest.mark.parametrize(
    ("parts", "last_message"),
    [
        ([{"text": "Found it [1]."}, {"data": {"n": 7}}], '{"n": 7}'),
        ([{"data": {"n": 7}}], None),
        ([{"text": '{"n": 7}'}, {"data": {"n": 8}}], None),
        ([{"text": "7"}, {"data": {"confidence": 1}}], None),
        ([{"text": "Two."}, {"data": {"n": 7}}, {"data": {"n": 8}}], None),
    ],
)
def test_a_data_part_is_singled_out_only_beside_prose(parts, last_message):
    turn_after({"message": {"parts": parts}}, call=(call := AgentCall(output=OutputType(dict)))).answer()
    assert call.parts.last_message == last_message


@pytest.mark.parametrize(
    ("kind", "sentence", "value"),
    [
        (dict[str, int], "It is covered.", {"ms": 41}),
        (dict[str, int] | None, "It is covered.", {"ms": 41}),
        (str, "It is covered.", 'It is covered.\n{"ms": 41}'),
        (str | dict[str, int], "It is covered.", None),
        (dict[str, int], "I could not check the claim. The default is:", None),
        (list[int], "The ids: [1, 2]", None),
    ],
)
def test_a_data_part_stands_for_the_answer_only_if_the_type_wants_data(kind, sentence, value):
    call = AgentCall(output=(output := OutputType(kind)))
    text = turn_after({"message": {"parts": [{"text": sentence}, {"data": {"ms": 41}}]}}, call=call).answer()
    if value is None:
        assert call.parts.last_message is None
    else:
        assert output.read(call.parts.last_message or text) == value


def test_an_agents_own_result_field_is_kept():
    assert turn_after({"message": {"parts": [{"data": {"result": 7}}]}}).answer() == '{"result": 7}'


def test_a_handle_with_no_session_keeps_its_three_fields():
    call = AgentCall(in_conversation=True, handle='["c", "", ""]')
    turn_after(task("COMPLETED"), call=call)
    assert (call.handle, call.run_id) == ('["c", "", ""]', "t")


def test_a_closing_status_does_not_stand_in_for_an_empty_artifact():
    with pytest.raises(AgentFailed, match="no answer"):
        turn_after(task("COMPLETED", artifacts=[{"parts": [{"text": ""}]}])).answer()


def test_a_question_that_was_just_answered_does_not_end_the_next_turn():
    turn_after(task("INPUT_REQUIRED", "q1"), call=(first := AgentCall(in_conversation=True)))
    for question, is_over in (("q1", False), ("q2", True)):
        call = AgentCall(in_conversation=True, handle=first.handle)
        assert turn_after(task("INPUT_REQUIRED", question), call=call).is_over == is_over


def some(**fields):
    return st.fixed_dictionaries({}, optional=fields)


NAMES = st.sampled_from(["", " ", "a", "b"])
DATA = st.none() | st.floats() | st.lists(st.integers(0, 9), max_size=2)
ADK_TYPE = some(adk_type=st.sampled_from(["function_call", "function_response", "executable_code"]))
PARTS = st.lists(
    some(text=NAMES) | some(data=DATA, metadata=ADK_TYPE) | some(raw=st.just("/w=="), mediaType=st.just("text/x"))
)
STATUS = some(state=st.integers(0, 10), message=some(parts=PARTS))
ARTIFACT = some(artifactId=NAMES, parts=PARTS, metadata=some(adk_author=NAMES, adk_branch=NAMES))
REPLIES = st.one_of(
    some(message=some(parts=PARTS, contextId=NAMES)),
    some(task=some(id=NAMES, status=STATUS, artifacts=st.lists(ARTIFACT, max_size=2))),
    some(statusUpdate=some(taskId=NAMES, status=STATUS)),
    some(artifactUpdate=some(taskId=NAMES, artifact=ARTIFACT, append=st.booleans())),
)


@given(st.lists(REPLIES, max_size=4), st.booleans())
def test_odd_replies_give_an_answer_or_one_of_our_errors(replies, in_conversation):
    with suppress(AgentFailed, AgentRejected, TerminalAgentError, TransientAgentError):
        turn = turn_after(*replies, call=AgentCall(in_conversation=in_conversation))
        assert not turn.is_over or turn.answer().strip()
