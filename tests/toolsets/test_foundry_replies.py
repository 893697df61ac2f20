"""The pure readers, on shapes that Azure's server library does not produce."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_managed_agents.exceptions import (
    AgentFailed,
    AgentRejected,
    Reached,
    TerminalAgentError,
    TransientAgentError,
)
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.failures import Bucket
from airflow_managed_agents.toolsets.foundry._errors import classify_status
from airflow_managed_agents.toolsets.foundry._replies import add_tokens, read_answer, read_id, read_response
from tests.support.verdicts import OURS

CALL = {"type": "function_call", "name": "look_up", "call_id": "c1"}
APPROVAL = {"type": "mcp_approval_request", "id": "a1", "name": "merge"}
CONSENT = {"type": "oauth_consent_request", "server_label": "github", "consent_link": "https://a.test/once"}


def message(*texts, **fields):
    return {"type": "message", "content": [{"type": "output_text", "text": text} for text in texts], **fields}


def completed(*output):
    return {"id": "r1", "status": "completed", "output": list(output)}


@pytest.mark.parametrize(
    ("output", "answer"),
    [
        ([message(" 4", "2 ")], " 42 "),
        ([message("One."), message(""), message("Two.")], "One.\n\nTwo."),
        ([message("Let me see.", phase="commentary"), message("42", phase="final_answer")], "42"),
        ([message("hi", role="user"), {"type": "new_kind"}, message("42", type="output_message")], "42"),
        ([CALL, message("42")], "42"),
        ([APPROVAL, {"type": "mcp_call", "approval_request_id": "a1"}, message("42")], "42"),
        ([message("Done."), {"type": "structured_outputs", "output": [0]}], "[0]\n\nDone."),
    ],
)
def test_the_answer_is_what_the_assistant_says_to_the_caller(output, answer):
    assert read_answer(completed(*output)) == answer


@pytest.mark.parametrize(
    ("response", "raised", "text"),
    [
        (completed(), AgentFailed, "no answer"),
        (completed(message(" \n")), AgentFailed, "no answer"),
        (completed(message("Let me see.", phase="commentary")), AgentFailed, "no answer"),
        (completed(message("The total", status="incomplete")), AgentFailed, "incomplete"),
        (
            completed({"type": "message", "content": [{"type": "refusal", "refusal": "I will not."}]}),
            AgentRejected,
            "^content_filter: I will not.",
        ),
        (completed(CALL), TerminalAgentError, "client-side tool 'look_up'"),
        (completed(CALL, {"type": "function_call_output", "call_id": "c2"}), TerminalAgentError, "look_up"),
        (completed({"type": "computer_call", "call_id": "c1"}), TerminalAgentError, "computer_call"),
        (completed(APPROVAL, message("Please approve.")), TerminalAgentError, "approve the tool 'merge'"),
        (completed(CONSENT, message("Please sign in.")), TerminalAgentError, "sign in to 'github',"),
        (completed(CONSENT) | {"status": "incomplete"}, TerminalAgentError, "sign in"),
        (completed(message("42")) | {"status": "requires_action"}, TerminalAgentError, "waits"),
        (completed(message("42")) | {"status": "paused"}, TerminalAgentError, "status is 'paused'"),
        (completed(message("42")) | {"error": {"message": "Boom."}}, AgentFailed, "^crashed: Boom."),
        ({"error": "Boom."}, AgentFailed, "^crashed: Boom."),
    ],
)
def test_what_is_no_answer(response, raised, text):
    with pytest.raises(raised, match=text):
        read_answer(response)


def test_a_stream_is_read_to_its_closing_event():
    opening = b'data: {"type":"response.created","response":{"status":"in_progress"}}\n\n'
    closing = json.dumps({"type": "response.completed", "response": completed(message("42"))})
    assert read_answer(read_response("text/event-stream", [opening, f"data: {closing}\n\n".encode()])) == "42"
    with pytest.raises(TransientAgentError, match="ended before"):
        read_response("text/event-stream", [opening])


@pytest.mark.parametrize("body", [b"<html>", b"[]", b"\xff\xfe\xfd", b"[" * 100_000], ids=lambda b: repr(b[:6]))
def test_a_body_that_is_no_json_object_is_terminal(body):
    with pytest.raises(TerminalAgentError, match="no JSON object") as raised:
        read_response("application/json", [body])
    assert raised.value.reached is Reached.YES


@pytest.mark.parametrize("body", [b" ", b'{"status": "comp', '{"id": "ö'.encode()[:-1]])
def test_a_body_that_ends_early_is_transient(body):
    with pytest.raises(TransientAgentError):
        read_response("application/json", [body])


@pytest.mark.parametrize("response_id", [None, 7, "", "..", "a/b", "a?b", "a\n", "{a}"])
def test_an_id_that_would_change_a_url_is_refused(response_id):
    with pytest.raises(TerminalAgentError, match="its id is"):
        read_id({"id": response_id})


WORDS = ["message", "output_text", "refusal", "function_call", "structured_outputs", "assistant", "x", ""]
KEYS = [
    "type",
    "role",
    "text",
    "code",
    "message",
    "reason",
    "output",
    "call_id",
    "url",
    "input_tokens",
    "error",
]
odd = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=4,
)


def shaped(**fields):
    return st.fixed_dictionaries(fields) | st.fixed_dictionaries({}, optional=dict.fromkeys(fields, odd))


parts = shaped(type=st.sampled_from(WORDS[1:3]), text=odd, annotations=st.lists(odd, max_size=2))
items = shaped(type=st.sampled_from(WORDS), content=st.lists(parts, max_size=2), call_id=odd, output=odd)
responses = shaped(
    status=st.sampled_from(["completed", "completed", "failed", "incomplete"]),
    output=st.lists(items, max_size=3),
    error=st.none() | odd,
    incomplete_details=odd,
    usage=odd,
)


@given(responses)
def test_odd_json_gives_an_answer_or_one_of_our_errors(response):
    add_tokens(response, call := AgentCall())
    assert all(type(count) is int and count >= 0 for count in (call.input_tokens, call.output_tokens))
    with suppress(*OURS):
        assert read_answer(response).strip()
        assert response["status"] == "completed"


@given(st.integers(300, 599), odd.map(json.dumps) | st.text())
def test_any_error_from_the_container_has_reached_the_agent(status, body):
    failure = classify_status(status, {"X-Platform-Server": "core/2"}, body)
    assert failure.reached is Reached.YES
    assert failure.bucket is Bucket.TRANSIENT or failure.message
