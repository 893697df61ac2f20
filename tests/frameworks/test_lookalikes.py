"""An author's own JSON that resembles a framework's."""

import pytest

from airflow_managed_agents.exceptions import AgentFailed, AgentRejected
from airflow_managed_agents.toolsets._replies.reader import decode_reply
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.foundry._invocations import read_invocation
from airflow_managed_agents.toolsets.serializing import as_text
from airflow_managed_agents.toolsets.vertex._replies import read_output
from tests.frameworks.test_readers import AG2, CLAUDE, FINISHED, LLAMA, STARTED, body, message, stream, text
from tests.support.agentcore import JSON

SAID = {"role": "assistant", "content": [{"text": "Approve"}]}
BLOCKS = {"role": "assistant", "blocks": [{"block_type": "text", "text": "Approve"}]}
OWN = [
    CLAUDE | {"amount": 120, "ticket": "T-1"},
    {"subtype": "error_log", "is_error": False, "summary": "benign"},
    {"parent_tool_use_id": None, "tool": "refund"},
    {"type": "RUN_FINISHED", "job": "etl", "rows": 5},
    LLAMA | {"sources": ["policy.pdf"]},
    LLAMA | {"source_nodes": ["policy.pdf"]},
    LLAMA | {"metadata": {"score": 0.2}},
    BLOCKS | {"confidence": 0.2},
    BLOCKS | {"blocks": [*BLOCKS["blocks"], {"block_type": "table", "rows": [1]}]},
    {"response": BLOCKS, "current_agent_name": "a", "ticket": "T-1"},
    AG2 | {"ticket": "T-1"},
    message("Approve", needs_review=False),
    {"type": "agent_response", "messages": [], "ticket": "T-1"},
    SAID | {"confidence": 0.2},
    SAID | {"status": "rejected"},
    {"role": "assistant", "content": "Approve", "confidence": 0.2, "needs_review": True},
    {"role": "assistant", "content": [{"type": "text", "text": "See table"}, {"type": "table", "rows": [1]}]},
    {"machine": "p4", "stop_reason": "safety"},
    {"machine": "p4", "stop_reason": "CANCELLED"},
]
LISTS = [
    [{"type": "RUN_FINISHED", "job": "etl", "rows": 5}],
    [{"type": "RUN_ERROR", "message": "disk full", "job": "etl"}],
    [STARTED, FINISHED | {"rows": 5}],
    [CLAUDE, CLAUDE],
    [CLAUDE | {"amount": 120}],
]


def on_foundry(value, fields=()):
    return read_invocation(200, JSON, as_text(value).encode(), AgentCall(), fields=fields)


@pytest.mark.parametrize("value", OWN + LISTS, ids=as_text)
def test_it_stays_whole(value):
    assert body(value, call := AgentCall()) == body({"result": value}) == body(value, reader=decode_reply) == value
    assert read_output(value, call) == on_foundry(value) == value
    assert call.parts.last_message is None


@pytest.mark.parametrize("value", OWN, ids=as_text)
def test_it_stays_whole_as_a_streams_only_event(value):
    assert stream(value) == value


def test_it_does_not_replace_a_streams_text():
    assert stream("Paid.", CLAUDE | {"amount": 120}, call=(call := AgentCall())) == "Paid."
    assert "amount" in call.warnings[0]


@pytest.mark.parametrize(
    "value",
    [
        {"machine": "p4", "stop_reason": "cancelled"},
        {"stop_reason": "limit_switch"},
        {"role": "assistant", "content": "Approve"},
        SAID | {"model": "x1"},
        LLAMA | {"metadata": {"p4": {"n": 1}}},
    ],
    ids=as_text,
)
def test_a_field_that_the_type_names_is_never_envelope(value):
    fields = list(value)
    assert body(value, fields=fields) == body({"result": value}, fields=fields) == value
    assert read_output(value, AgentCall(), fields) == on_foundry(value, fields) == value


@pytest.mark.parametrize("field", ["type", "content", "role"])
def test_a_frameworks_own_marks_do_not_pass_for_the_types_fields(field):
    assert body({"type": "agent_result", "message": SAID}, fields=[field]) == "Approve"
    assert body(SAID, fields=[field]) == "Approve"


@pytest.mark.parametrize(
    "more",
    [
        {"tracking_id": "1", "metadata": {}},
        {"id": "1", "type": "message", "model": "c", "stop_reason": "end_turn", "stop_sequence": None, "usage": {}},
        {"refusal": None, "annotations": [], "tool_calls": None, "status": "completed"},
        {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Approve"}]},
    ],
)
def test_what_a_models_api_puts_in_a_message_is_not_the_authors(more):
    assert body(SAID | more) == "Approve"


@pytest.mark.parametrize(
    ("value", "error"),
    [
        (CLAUDE | {"is_error": True}, AgentFailed),
        (CLAUDE | {"subtype": "error_unheard_of", "num_turns": 1}, AgentFailed),
        (SAID | {"stop_reason": "max_tokens"}, AgentRejected),
        ({"summary": "half", "stop_reason": "max_tokens"}, AgentRejected),
        ({"messages": [message("half")], "stop_reason": "max_tokens"}, AgentRejected),
    ],
)
def test_a_field_of_its_own_hides_no_failure(value, error):
    with pytest.raises(error):
        body(value | {"ticket": "T-1"})


def test_fields_that_are_added_to_an_event_of_a_longer_run_are_named_in_a_warning():
    assert stream(STARTED, text("5"), FINISHED | {"rows": 5}, call=(call := AgentCall())) == "5"
    assert call.warnings == ["Left out the field(s) rows."]
