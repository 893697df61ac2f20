import json
from contextlib import suppress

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
from airflow_managed_agents.toolsets.answers import OutputType
from airflow_managed_agents.toolsets.cortex._replies import Reply, read_complaint, read_thread_id
from tests.support.cortex import response, table, text

TOOL = {"tool_use_id": "t1", "name": "send_mail"}
RESULT = {"type": "tool_result", "tool_result": {"tool_use_id": "t1"}}


def use(**fields):
    return {"type": "tool_use", "tool_use": TOOL | fields}


def read(body):
    reply = Reply()
    reply.add_body(json.dumps(body).encode())
    return reply


def test_text_is_followed_by_tables_and_sources():
    note = {"doc_id": "d1", "doc_title": "Policy", "text": "Pay\nonce."}
    body = response(
        {"type": "thinking", "thinking": {"text": "hmm"}},
        use(client_side_execute=True),
        RESULT,
        text("North ", annotations=[note, note]),
        text("leads."),
        table([["a|b\nc", "7"], ["south", None]], numRows=5),
        {"type": "chart", "chart": {"chart_spec": "{}"}},
        {"type": "from_the_future", "text": "no"},
        text("That is all.\n", annotations=[{"doc_id": "d2"}]),
    )
    assert read(body).answer().split("\n") == [
        "North leads.",
        "",
        "That is all.",
        "",
        "Table: Paid (query q1)",
        "| REGION | PAID |",
        "| --- | --- |",
        "| a\\|b\\nc | 7 |",
        "| south | NULL |",
        "(only 2 of 5 rows)",
        "",
        "Sources:",
        "- Policy (d1): Pay once.",
        "- d2",
    ]


def test_table_alone_is_an_answer():
    assert read(response(table([]))).answer() == "Table: Paid (query q1)\n| REGION | PAID |\n| --- | --- |"


@pytest.mark.parametrize("words", ['{"total": 7}\n', 'Here:\n```json\n{"total": 7}\n```'])
def test_output_type_reads_the_agents_json_and_not_a_quoted_one(words):
    quoted = '\n```json\n{"total": 666}\n```\n'
    answer = read(response(text(words, annotations=[{"text": quoted}]), table([[quoted, "1"]]))).answer()
    assert OutputType(dict[str, int]).read(answer) == {"total": 7}


@pytest.mark.parametrize(
    ("body", "raised", "says"),
    [
        (response(text("half"), status="timed_out"), AgentFailed, "^timeout:"),
        (response(text("half"), status="cancelled"), AgentFailed, "^other:.*cancelled"),
        (response(text("half"), status="paused"), AgentFailed, "^other:.*paused"),
        (response(text("half"), status="error"), AgentFailed, "^crashed:"),
        (response(text("half"), error={"message": "boom"}), AgentFailed, "^crashed: boom"),
        ({"code": "399504", "message": "boom"}, AgentFailed, r"^crashed: boom \(code 399504\)"),
        (response(text("half"), status="in_progress"), TransientAgentError, "before the agent's answer"),
        (response(), AgentFailed, "no text"),
        (response(text(" \n", annotations=[{"doc_id": "d"}])), AgentFailed, "no text"),
        (response(text("Which year?", is_elicitation=True)), AgentRejected, r"^needs_input: Which year\?$"),
        (response(text("Sending."), use(client_side_execute=True)), TerminalAgentError, "send_mail"),
        (response(use(permission={"options": ["Allow"]})), TerminalAgentError, "send_mail"),
        (response(text("a"), text({"b": 1})), TerminalAgentError, "cannot be read"),
        (response(text("a"), table(["row"])), TerminalAgentError, "cannot be read"),
        ({"answer": "42"}, TerminalAgentError, "cannot be read"),
        ([], TerminalAgentError, "cannot be read"),
    ],
)
def test_reply_that_is_no_answer(body, raised, says):
    with pytest.raises(raised, match=says) as caught:
        read(body).answer()
    assert caught.value.reached is Reached.YES


def test_usage_is_added_over_models_and_warnings_come_once():
    warning = {"code": "399569", "message": "no search"}
    models = [{"input_tokens": {"total": n}, "output_tokens": {"total": 1}} for n in (3, 4)]
    body = response(text("42"), warnings=[warning], metadata={"usage": {"tokens_consumed": models}})
    reply = Reply()
    reply.add_event("response.warning", json.dumps(warning))
    reply.add_event("response", json.dumps(body))
    assert (reply.input_tokens, reply.output_tokens, reply.warnings) == (7, 2, ["no search (code 399569)"])


def from_thread(payload, **fields):
    message = {"role": "assistant", "message_id": 3, "parent_id": 2, "message_payload": payload, **fields}
    summary = message | {"message_type": "compaction", "message_payload": "summary"}
    reply = Reply()
    reply.add_thread(json.dumps({"messages": [summary, message]}).encode(), "2")
    return reply


@pytest.mark.parametrize("payload", ["42", json.dumps({"content": [text("42")]})])
def test_thread_message_without_a_status_comes_with_a_warning(payload):
    reply = from_thread(payload)
    assert (reply.answer(), reply.message_id) == ("42", "3")
    assert "no status" in reply.warnings[0]


def test_thread_message_may_carry_its_status_outside_the_payload():
    with pytest.raises(AgentFailed):
        from_thread("half", status="error").answer()


@pytest.mark.parametrize("body", [b'{"thread_id": 7}', b'{"thread_id": "7"}', b"7", b'"7"'])
def test_thread_id(body):
    assert read_thread_id(body) == "7"


WORDS = st.sampled_from(
    "content type text table result_set data resultSetMetaData rowType name annotations metadata usage "  # noqa: SIM905
    "tokens_consumed input_tokens total warnings error message status completed tool_use tool_result "
    "permission run_id role assistant message_id thread_id numRows".split()
)
ODD = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=8,
)


def replaced(value, position, odd):
    """``value`` with its node at this depth-first position replaced."""

    def walk(node):
        nonlocal position
        if (position := position - 1) == -1:
            return odd
        if isinstance(node, dict):
            return {name: walk(inner) for name, inner in node.items()}
        return [walk(inner) for inner in node] if isinstance(node, list) else node

    return walk(value)


@settings(max_examples=400)
@given(st.integers(0, 68), ODD)
def test_odd_json_gives_an_answer_or_one_of_our_errors(position, odd):
    whole = response(
        text("a", annotations=[{"doc_id": "d"}]),
        table([["n", "1"]], numRows=1),
        {"type": "asset", "asset": {"path": "@~/a"}},
        {"type": "chart", "chart": {"chart_spec": "{}"}},
        use(permission={"options": []}),
        RESULT,
        warnings=[{"message": "w"}],
        metadata={"run_id": "1-2", "usage": {"tokens_consumed": [{"input_tokens": {"total": 1}}]}},
    )
    data = json.dumps(replaced(whole, position, odd))
    ours = suppress(AgentFailed, AgentRejected, TerminalAgentError, TransientAgentError)
    for name in ("response", "metadata", "error", "response.warning", "response.io_guardrails"):
        with ours:
            (reply := Reply()).add_event(name, data)
            assert reply.answer().strip()
    with ours:
        assert from_thread(data).answer().strip()
    with ours:
        assert read_thread_id(data.encode()).isdigit()
    assert read_complaint(data.encode())
