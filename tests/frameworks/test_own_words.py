"""What the agent's own code says after, or inside, a framework's events."""

import json

import pytest

from airflow_managed_agents.exceptions import AgentFailed, AgentRejected, TerminalAgentError, TransientAgentError
from airflow_managed_agents.toolsets._replies.reader import decode_reply, read_reply
from airflow_managed_agents.toolsets.call import AgentCall
from tests.frameworks.test_readers import FINISHED, STARTED, body, message, node, stream, text, update
from tests.support.agentcore import EVENTS, sse

CALL = message("", tool_calls=[{"name": "refund", "args": {"amount": 5}, "id": "1"}])
DRAFT = {"draft": {"messages": [message("Approve")]}}


def adk(part, **more):
    return {"author": "a", "invocation_id": "e-1", "actions": {}, "content": {"parts": [part]}, **more}


def typed(fields, *events, call=None):
    return read_reply(EVENTS, [sse(*events)], call or AgentCall(), fields)


TOOL_STEPS = {
    "adk": [adk({"function_call": {"name": "refund"}}), adk({"function_response": {"name": "refund", "response": {}}})],
    "langgraph": [{"model": {"messages": [CALL]}}],
    "langgraph, failed tool": [{"tools": {"messages": [message("busy", "tool", status="error")]}}],
    "agent framework": [update({"type": "function_call"})],
    "claude": [{"model": "c", "parent_tool_use_id": None, "content": [{"input": {}}], "session_id": "s"}],
}
ONLY_A_RESULT_ENDS = {
    "ag-ui": [STARTED, {"type": "TOOL_CALL_START"}],
    "strands": [{"messageStart": {}}, {"messageStop": {"stopReason": "tool_use"}}],
}


@pytest.mark.parametrize("last", [{"result": "Refunded."}, "Refunded."])
@pytest.mark.parametrize("steps", TOOL_STEPS.values(), ids=TOOL_STEPS)
def test_own_words_end_a_run_that_showed_only_its_tool_steps(steps, last):
    assert stream(*steps, last) == "Refunded."
    assert stream(*steps, last, reader=decode_reply) == [*steps, last]
    with pytest.raises((TransientAgentError, TerminalAgentError, AgentFailed)):
        stream(last, *steps)


@pytest.mark.parametrize("steps", ONLY_A_RESULT_ENDS.values(), ids=ONLY_A_RESULT_ENDS)
def test_text_does_not_stand_for_a_closing_event(steps):
    assert stream(*steps, {"result": "Refunded."}) == "Refunded."
    with pytest.raises((TransientAgentError, TerminalAgentError)):
        stream(*steps, "Refunding")


@pytest.mark.parametrize("last", [{"result": "half"}, "half"])
@pytest.mark.parametrize(
    ("event", "error"),
    [
        (adk({"text": "half"}, finish_reason="MAX_TOKENS"), AgentRejected),
        (adk({}, error_code="ValueError"), AgentFailed),
        (
            adk({"function_call": {"id": "1", "name": "adk_request_input"}}, long_running_tool_ids=["1"]),
            TerminalAgentError,
        ),
        (message("half", response_metadata={"finish_reason": "length"}), AgentRejected),
        ({"__interrupt__": []}, TerminalAgentError),
    ],
)
def test_own_words_do_not_hide_what_the_run_reported(event, error, last):
    with pytest.raises(error):
        stream(event, last)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([{"draft": {"messages": [message("SSN 123")]}}], []),
        ([{"draft": {"messages": [message("SSN 123")]}}], [{"log": None}]),
        ([adk({"text": "SSN 123"})], [adk({}, content=None)]),
        ([STARTED, text("SSN 123")], [FINISHED]),
        ([update("SSN 123")], [update({"type": "usage"})]),
        ([{"subtype": "success", "is_error": False, "result": "SSN 123"}], []),
    ],
)
def test_later_text_replaces_the_frameworks_answer(before, after):
    assert stream(*before, "SSN ", "[redacted]", *after, call=(call := AgentCall())) == "SSN [redacted]"
    assert "Left out the framework's" in call.warnings[0]


def test_a_type_reads_later_text_that_quotes_the_frameworks_answer():
    stream(node("model", "yes"), "The model said yes, but: no", call=(call := AgentCall()))
    assert (call.parts.last_message, call.warnings) == (None, [])


def test_blank_text_replaces_nothing():
    assert stream(node("model", "5"), "\n") == "5"


def test_text_after_strands_events_is_left_out_with_a_warning():
    said = {"message": {"role": "assistant", "content": [{"text": "5"}]}}
    assert stream({"data": "5"}, said, "Done.", call=(call := AgentCall())) == "5"
    assert call.warnings == ["Left out 1 piece(s) of text after Strands' answer."]


def test_text_that_a_closing_state_repeats_is_the_answer():
    state = {"messages": [message("q", "human"), message("The sum is 5")], "user": "u1"}
    assert stream("The sum", " is 5", state, call=(call := AgentCall())) == "The sum is 5"
    assert "user" in call.warnings[0]
    assert typed(["user"], "The sum", " is 5", state) == state
    assert stream("Working on it.", state) == state


@pytest.mark.parametrize("last", [{"verdict": "Reject"}, {"check": {"messages": [["ai", "Reject"]]}, "n": 1}])
def test_a_draft_is_no_answer_if_unknown_data_follows(last):
    with pytest.raises(TerminalAgentError, match=r"ends with.*read_answer"):
        stream(DRAFT, last)
    assert stream(*TOOL_STEPS["adk"], last, reader=decode_reply)[-1] == last


def test_a_closing_status_that_the_type_names_is_not_progress():
    with pytest.raises(TerminalAgentError, match="ends with"):
        typed(["status"], node("draft", '{"status": "approved"}'), {"status": "rejected"})


@pytest.mark.parametrize("named", [lambda event: event, lambda event: ["updates", event]])
def test_a_last_nodes_own_update_is_kept(named):
    events = [DRAFT, {"check": {"verdict": "Reject"}}, {"cost": {"total": 5}}, {"log": None}]
    assert stream(*map(named, events)) == {"messages": [message("Approve")], "verdict": "Reject", "total": 5}


def test_a_last_nodes_message_in_plain_form_is_kept():
    plain = {"role": "assistant", "content": "Reject"}
    assert stream(DRAFT, {"check": {"messages": [plain]}}) == {"messages": [message("Approve"), plain]}
    assert stream(DRAFT, {"check": {"messages": message("Reject")}}) == "Reject"


def test_an_earlier_nodes_own_update_is_left_out_with_a_warning_unless_the_type_names_it():
    events = [DRAFT, {"check": {"verdict": "Reject"}}, {"tell": {"messages": [message("Sent.")]}}]
    assert stream(*events, call=(call := AgentCall())) == "Sent."
    assert any("verdict" in warning for warning in call.warnings)
    assert typed(["verdict"], *events)["verdict"] == "Reject"


def test_a_later_update_keeps_the_structured_response():
    events = [DRAFT, {"shape": {"structured_response": {"total": 5}}}, {"log": {"messages": []}}]
    assert stream(*events) == {"total": 5}


def test_updates_that_a_reducer_may_add_up_are_not_guessed_at():
    with pytest.raises(TerminalAgentError, match=r"'rows'.*values"):
        stream(DRAFT, {"a": {"rows": [1]}}, {"b": {"rows": [2]}})
    assert stream(DRAFT, {"a": {"status": "drafted"}}, {"b": {"status": "rejected"}})["status"] == "rejected"


@pytest.mark.parametrize("reader", [read_reply, decode_reply])
@pytest.mark.parametrize("own", [{"status": "failed"}, {"success": False}, {"error": "bank down", "code": 7}])
def test_a_failure_in_a_state_an_update_or_a_result_is_no_answer(own, reader):
    state = {"messages": [message("Working on it")], **own}
    for value in (state, {"result": state}):
        with pytest.raises(AgentFailed, match=r"^crashed:"):
            body(value, reader=reader)
    for events in ([state], [DRAFT, {"check": own}], [STARTED, text("I am paying."), FINISHED | {"result": own}]):
        with pytest.raises(AgentFailed, match=r"^crashed:"):
            stream(*events, reader=reader)


@pytest.mark.parametrize("reader", [read_reply, decode_reply])
def test_a_status_that_the_type_names_is_data(reader):
    state = {"messages": [message('{"status": "approved"}')], "status": "failed"}
    assert body(state, call := AgentCall(), ["status"], reader) == state
    assert call.parts.last_message is None


@pytest.mark.parametrize("own", [{"status": "rejected"}, {"type": "fraud"}, {"metadata": {"n": 1}}, {"error": ""}])
def test_whatever_a_graph_adds_to_its_state_is_its_own(own):
    assert body(state := {"messages": [message("Approve")], **own}) == state


@pytest.mark.parametrize(
    ("result", "fields", "answer"),
    [
        ({"status": "rejected"}, (), {"status": "rejected"}),
        ({"type": "fraud"}, (), {"type": "fraud"}),
        ({"status": "failed"}, ["status"], {"status": "failed"}),
        ({"status": "ok"}, ["status"], {"status": "ok"}),
        ({"payment": 7, "status": "failed"}, (), {"payment": 7, "status": "failed"}),
        ({"success": True, "usage": {}}, (), "I am paying."),
    ],
)
def test_ag_uis_result_is_the_answer_unless_it_only_says_that_the_run_went_well(result, fields, answer):
    assert typed(fields, STARTED, text("I am paying."), FINISHED | {"result": result}) == answer


def test_ag_uis_status_of_the_run_does_not_replace_the_status_in_the_message():
    said = json.dumps({"status": "approved"})
    assert typed(["status"], STARTED, text(said), FINISHED | {"result": {"status": "completed"}}) == said


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        ({"result": {"status": "error", "error": "bank down"}}, AgentFailed),
        ({"result": {"status": "cancelled"}}, AgentFailed),
        ({"result": {"stop_reason": "max_tokens"}}, AgentRejected),
        ({"outcome": {"type": "cancelled"}}, AgentFailed),
    ],
)
def test_an_ag_ui_run_that_finished_badly(ending, error):
    with pytest.raises(error):
        stream(STARTED, text("I am paying."), FINISHED | ending, reader=decode_reply)


@pytest.mark.parametrize(
    "reply",
    [CALL, CALL | {"content": "Here.", "response_metadata": {"stop_reason": "tool_use"}}, {"messages": [CALL]}],
)
def test_read_answer_gets_an_extraction_through_bind_tools(reply):
    assert body(reply, reader=decode_reply) == reply
    with pytest.raises(TerminalAgentError, match="read_answer"):
        body(reply)


def test_a_graph_that_stops_after_words_and_a_tool_call_waits():
    with pytest.raises(TerminalAgentError, match="waits for its caller"):
        body({"messages": [CALL | {"content": "Let me refund."}]}, reader=decode_reply)


CUT = {"response_metadata": {"finish_reason": "length"}}


@pytest.mark.parametrize("reader", [read_reply, decode_reply])
@pytest.mark.parametrize(
    "state",
    [
        {"messages": [message("The tot", **CUT)], "structured_response": {"total": 0}},
        {"messages": [CALL | CUT, message("Returning", "tool")], "structured_response": {"total": 0}},
        {"messages": [message("Sorry, need more steps to process this request.")], "structured_response": {}},
        {"messages": [CALL | CUT], "total": 0},
        {"messages": [message("Risk: lo", **CUT), message("Cost: 42")]},
        CALL | CUT,
    ],
)
def test_nothing_that_rests_on_a_cut_message_is_an_answer(state, reader):
    with pytest.raises(AgentRejected, match=r"^too_long:"):
        body(state, reader=reader)
