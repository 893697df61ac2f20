"""Reading a response object of Foundry's Responses protocol. Nothing here does I/O."""

import json
import re
from collections.abc import Iterable

from airflow_managed_agents.exceptions import AgentFailed, AgentRejected, TransientAgentError
from airflow_managed_agents.toolsets._http.wire import server_events
from airflow_managed_agents.toolsets._replies.shapes import Json, as_count, as_object, as_objects, at
from airflow_managed_agents.toolsets._replies.signals import unusable
from airflow_managed_agents.toolsets._replies.throttles import is_throttle, throttled
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.foundry._tool_errors import TOOL_ERRORS, tool_failure

_CLOSING_EVENTS = ("response.completed", "response.failed", "response.incomplete")
_REJECTIONS = {
    "content_filter": "content_filter",
    "invalid_prompt": "content_filter",
    "max_output_tokens": "too_long",
    "context_length_exceeded": "too_long",
}
# Too vague to be waited out as a throttle, and too likely to be one for a script to catch.
_MAYBE_THROTTLE = re.compile(r"rate.?limit|(code|status|HTTP)\W+429\b", re.IGNORECASE)
# Items that ask the caller to run a tool, unless a later item holds the result because the agent ran it itself.
_TOOL_CALLS = (
    "function_call",
    "custom_tool_call",
    "computer_call",
    "shell_call",
    "local_shell_call",
    "apply_patch_call",
)


def read_response(content_type: str, chunks: Iterable[bytes]) -> Json:
    """Return the response object that a body holds, or that a stream of events closes with."""
    if "text/event-stream" not in content_type.lower():
        return _parse(b"".join(chunks))
    for name, data in server_events(chunks):
        fields = _parse(data)
        kind = fields.get("type", name)
        if kind == "error":
            raise _failure(fields.get("error") or fields)
        if kind in _CLOSING_EVENTS:
            return as_object(fields.get("response"))
    raise TransientAgentError("The reply's stream ended before the response did.")


def is_running(response: Json) -> bool:
    return response.get("status") in ("queued", "in_progress")


def is_lost(response: Json) -> bool:
    return response.get("status") in ("failed", "cancelled")


def read_id(response: Json) -> str:
    response_id = response.get("id")
    if not (isinstance(response_id, str) and re.fullmatch(r"[\w-][\w.:-]*", response_id, re.ASCII)):
        raise _unreadable(f"its id is {response_id!r:.100}")
    return response_id


def add_tokens(response: Json, call: AgentCall) -> None:
    """Add the response's tokens to ``call``, if the agent reported any."""
    call.input_tokens += as_count(at(response, "usage", "input_tokens"))
    call.output_tokens += as_count(at(response, "usage", "output_tokens"))


def read_answer(response: Json) -> str:
    """Return a finished response's text, followed by its sources, or raise why it has no answer."""
    status, items = response.get("status"), as_objects(response.get("output"))
    if status == "failed" or response.get("error"):
        raise _failure(response.get("error"))
    if status == "cancelled":
        raise TransientAgentError("The response was cancelled before it finished.")
    reason = _text(at(response, "incomplete_details", "reason"))
    if status == "incomplete" and reason in _REJECTIONS:
        raise AgentRejected(f"{_REJECTIONS[reason]}: the response was cut short ({reason}).")
    if (wanted := _waits_for(items)) or status == "requires_action":
        raise unusable(
            f"The agent waits for its caller to {wanted or 'act'}, which a task cannot do. Have the agent "
            "run its tools itself, with no approval or sign-in."
        )
    if status == "incomplete":
        raise AgentFailed(f"other: the response is incomplete ({reason or 'no reason was given'}).")
    if status != "completed":
        raise _unreadable(f"its status is {status!r:.100}")
    return _completed_answer(items)


def _completed_answer(items: list[Json]) -> str:
    messages = list(filter(_is_answer, items))
    parts = [part for message in messages for part in as_objects(message.get("content"))]
    if refusal := next((part for part in parts if part.get("type") == "refusal"), None):
        raise AgentRejected(f"content_filter: {_text(refusal.get('refusal')) or 'the agent refused.'}")
    if messages and messages[-1].get("status") == "incomplete":
        raise AgentFailed("other: the response's last message is incomplete.")
    if not (pieces := _data(items) + _texts(items)):
        raise AgentFailed("other: the response completed with no answer. The cause is in the agent's logs.")
    return "\n\n".join(pieces + _sources(items))


def last_message(items: list[Json]) -> str | None:
    """Return the last structured output and the last message, if the answer's text holds more than these."""
    data, texts = _data(items), _texts(items)
    return "\n\n".join(data[-1:] + texts[-1:]) if data[1:] or texts[1:] or _sources(items) else None


def annotations(items: list[Json]) -> list[Json]:
    parts = (part for message in filter(_is_answer, items) for part in as_objects(message.get("content")))
    return [note for part in parts for note in as_objects(part.get("annotations"))]


def _data(items: list[Json]) -> list[str]:
    outputs = (item.get("output") for item in items if item.get("type") == "structured_outputs")
    return [json.dumps(output, ensure_ascii=False) for output in outputs if output is not None]


def _texts(items: list[Json]) -> list[str]:
    return [text for text in map(_message_text, filter(_is_answer, items)) if text.strip()]


def _sources(items: list[Json]) -> list[str]:
    lines = [f"- {source}" for source in dict.fromkeys(map(_source, annotations(items))) if source]
    return ["\n".join(["Sources:", *lines])] if lines else []


def _is_answer(item: Json) -> bool:
    return (
        item.get("type") in ("message", "output_message")
        and item.get("role", "assistant") == "assistant"
        and item.get("phase") != "commentary"
    )


def _message_text(message: Json) -> str:
    parts = as_objects(message.get("content"))
    return "".join(_text(part.get("text")) for part in parts if part.get("type") in ("output_text", "text"))


def _source(annotation: Json) -> str:
    title = _text(annotation.get("title")) or _text(annotation.get("filename"))
    place = _text(annotation.get("url")) or _text(annotation.get("file_id"))
    return " ".join((f"{title} ({place})" if title and place and title != place else title or place).split())


def _waits_for(items: list[Json]) -> str | None:
    """Say what the agent has asked of its caller and not got."""
    calls: dict[str, str] = {}
    approvals: dict[str, str] = {}
    for item in items:
        kind, name = _text(item.get("type")), _text(item.get("name"))
        call_id = _text(item.get("call_id"))
        if kind == "oauth_consent_request":
            return f"sign in to {_text(item.get('server_label'))!r}"
        if kind == "mcp_approval_request":
            approvals[_text(item.get("id"))] = f"approve the tool {name!r}"
        elif kind in ("mcp_approval_response", "mcp_call"):
            approvals.pop(_text(item.get("approval_request_id")), None)
        elif kind in _TOOL_CALLS:
            calls[call_id] = f"run the client-side tool {name or kind!r}"
        elif kind.removesuffix("_output") in _TOOL_CALLS:
            calls.pop(call_id, None)
        elif kind == "structured_outputs" or (_is_answer(item) and _message_text(item).strip()):
            calls.clear()  # Some agents list the tools that they ran and leave the results out.
    return next(iter([*approvals.values(), *calls.values()]), None)


def _failure(error: object) -> Exception:
    fields = error if isinstance(error, dict) else {"message": error}
    code = _text(fields.get("code")) or "no code"
    words = _text(fields.get("message"))[:2000] or "The response failed."
    if code in TOOL_ERRORS:
        return tool_failure(code, words)
    said = f"{words} ({code})"
    if reason := _REJECTIONS.get(code) or ("policy" in code and "content_filter"):
        return AgentRejected(f"{reason}: {said}")
    if is_throttle(said):  # Agent frameworks pass their model's throttle on as a server_error, with its text.
        return throttled(said)
    if _MAYBE_THROTTLE.search(said):
        return TransientAgentError(f"The agent's model may be throttled: {said}")
    if code == "data_residency_mismatch":
        return unusable(f"{said} Use a model deployed in the project's region.")
    return AgentFailed(f"crashed: {said}")


def _parse(body: bytes | str) -> Json:
    if not body.strip():
        raise TransientAgentError("The reply was empty.")
    try:
        parsed = json.loads(body)
    except (ValueError, RecursionError) as error:
        if isinstance(error, ValueError) and body.lstrip()[:1] in ("{", b"{"):
            raise TransientAgentError("The reply's JSON was cut off.") from None
        parsed = None
    if not isinstance(parsed, dict):
        raise _unreadable("it is no JSON object")
    return parsed


def _unreadable(why: str) -> Exception:
    return unusable(
        f"The reply does not follow the Responses protocol: {why}. Check the project endpoint and protocol."
    )


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""
