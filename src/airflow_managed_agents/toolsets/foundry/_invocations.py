"""
The bodies of Foundry's Invocations protocol, whose shapes the agent's author picks. Nothing here does I/O.

The common shapes are the same as on AgentCore. This module adds the habits of Azure's library and samples.
"""

import json
import re
from collections.abc import Callable, Collection
from typing import Any

from airflow_managed_agents.exceptions import TransientAgentError
from airflow_managed_agents.toolsets._replies.callables import pick_answer
from airflow_managed_agents.toolsets._replies.envelopes import unwrap
from airflow_managed_agents.toolsets._replies.frameworks.adk import is_adk_event
from airflow_managed_agents.toolsets._replies.reader import decode_reply, require_answer
from airflow_managed_agents.toolsets._replies.shapes import as_objects, at
from airflow_managed_agents.toolsets._replies.signals import failure_in, unreadable, unusable
from airflow_managed_agents.toolsets._replies.stream import Stream
from airflow_managed_agents.toolsets.call import AgentCall

_EVENTS = "text/event-stream"
_IDS = ("invocation_id", "agent_session_id")
_UNFINISHED = ("accepted", "queued", "pending", "running", "in_progress")


def read_invocation(
    status: int,
    content_type: str,
    body: bytes,
    call: AgentCall,
    *,
    read_answer: Callable[[Any], Any] | None = None,
    fields: Collection[str] = (),
) -> Any:
    """Return the answer. ``fields`` are the ``output_type``'s, which are not to be taken for an envelope."""
    if status == 202:
        raise _only_accepted()
    content_type = content_type.lower()
    if _is_json_lines(content_type, body):
        content_type, body = _EVENTS, _as_events(body)
    reply = decode_reply(content_type, [body], call, fields)
    _check_status(reply[-1] if content_type.startswith(_EVENTS) else reply)
    _check_workflow(reply if content_type.startswith(_EVENTS) else at(reply, "output"))
    if read_answer is not None:
        return pick_answer(read_answer, reply)
    if isinstance(reply, bytes):
        raise unreadable(f"The reply's content type is {content_type!r}, not JSON, text or events.")
    # decode_reply has counted the tokens; these are thrown away.
    tally = AgentCall(prompt=call.prompt, warnings=call.warnings, parts=call.parts)
    if not content_type.startswith(_EVENTS):
        data = _without_ids(reply, fields)
        only_ids = reply and not data
        return require_answer(None if only_ids else unwrap(data, tally, fields))
    if at(reply[-1], "type") == "token" and not body.rstrip().endswith(b"[DONE]"):
        raise TransientAgentError("The agent's stream of tokens ended without its done event.")
    stream = Stream(tally, fields)
    for event in reply:
        if at(event, "type") == "done" and isinstance(event.get("full_text"), str):
            event = {"result": event["full_text"]}
        stream.add(_without_ids(event, fields))
    return require_answer(stream.answer())


def _check_status(last: Any) -> None:
    """Raise if the reply ends on a report, in the form of Azure's samples, that the run has no result."""
    status = last.get("status") if isinstance(last, dict) and "invocation_id" in last else None
    if status in _UNFINISHED:
        raise _only_accepted()
    if status == "cancelled":
        raise TransientAgentError("The invocation was cancelled before it finished.")
    if status == "failed":
        raise failure_in(last)


def _check_workflow(events: Any) -> None:
    """Raise if an Agent Framework workflow has paused. What it has put out until then is no result."""
    if any(event.get("type") == "request_info" and "source_executor_id" in event for event in as_objects(events)):
        raise unusable(
            "The agent's workflow waits for its caller to answer a question, which a task cannot do. Have it run to "
            "its end with no request_info."
        )


def _is_json_lines(content_type: str, body: bytes) -> bool:
    # The streaming example of Azure's library sends bare lines under the content type of events.
    if content_type.startswith(_EVENTS):
        return re.match(rb"\s*(:[^\n]*\n\s*)*\{", body) is not None
    return content_type.startswith(("application/x-ndjson", "application/ndjson", "application/jsonl"))


def _as_events(body: bytes) -> bytes:
    lines = [line for line in map(bytes.strip, body.splitlines()) if line and not line.startswith(b":")]
    for line in lines:
        try:
            json.loads(line)
        except (ValueError, RecursionError):
            raise TransientAgentError("A line of the agent's stream is not whole JSON.") from None
    return b"".join(b"data: %b\n\n" % line for line in lines)


def _without_ids(value: Any, fields: Collection[str]) -> Any:
    if not isinstance(value, dict) or is_adk_event(value):  # ADK has an invocation_id of its own.
        return value
    return {key: item for key, item in value.items() if key in fields or key not in _IDS}


def _only_accepted() -> Exception:
    return unusable(
        "The agent accepted the request and is still working, but Invocations has no standard way to collect "
        "a result. Have it answer in its reply, or serve the Responses protocol."
    )
