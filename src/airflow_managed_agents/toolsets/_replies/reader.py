"""
Finding the answer in a reply, whose shape the agent's author picks. Nothing here does I/O.

Where a shape is in doubt the reader keeps everything or fails; it does not guess which part is the answer.
"""

import json
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from email.message import Message
from typing import Any

from airflow_managed_agents.exceptions import AgentFailed, TransientAgentError
from airflow_managed_agents.toolsets._http.wire import watched
from airflow_managed_agents.toolsets._replies.envelopes import unwrap
from airflow_managed_agents.toolsets._replies.events import HELD_BYTES, events_in, is_printed
from airflow_managed_agents.toolsets._replies.signals import unreadable
from airflow_managed_agents.toolsets._replies.stream import Stream
from airflow_managed_agents.toolsets.answers import MAX_ANSWER_BYTES
from airflow_managed_agents.toolsets.call import AgentCall

# Escapes and envelopes make a reply larger than its answer.
_BODY_BYTES = 2 * MAX_ANSWER_BYTES


def read_reply(content_type: str, chunks: Iterable[bytes], call: AgentCall, fields: Collection[str] = ()) -> Any:
    """Return the answer. ``fields`` are the ``output_type``'s, which are not to be taken for an envelope."""
    with _bounded_depth():
        if _is_stream(content_type):
            stream = Stream(call, fields)
            deque(stream.fed(events_in(chunks, call)), maxlen=0)
            return require_answer(stream.answer())
        body = _body(content_type, chunks, call)
        if isinstance(body, bytes):
            raise unreadable(f"The reply's content type is {content_type!r}, not JSON, text or events.")
        return require_answer(unwrap(body, call, fields))


def decode_reply(content_type: str, chunks: Iterable[bytes], call: AgentCall, fields: Collection[str] = ()) -> Any:
    """Return the decoded body, or the list of events, of a reply that is whole and reports no failure."""
    with _bounded_depth():
        if not _is_stream(content_type):
            body = _body(content_type, chunks, call)
            unwrap(body, call, fields, pick=False)  # This counts the tokens, and raises if the body reports a failure.
            return body
        stream = Stream(call, fields)
        events = _held(stream.fed(events_in(chunks, call)))
        stream.check_end()
        return events


def require_answer(answer: Any, complaint: str = "the agent's answer is empty.") -> Any:
    if answer is None or (isinstance(answer, str) and not answer.strip()):
        raise AgentFailed(f"other: {complaint}")
    return answer


def _held(events: Iterable[Any]) -> list[Any]:
    """Return the events, without the reprs among them if those are too many to hold."""
    held: list[Any] = []
    room = HELD_BYTES
    for event in events:
        if not is_printed(event) or (room := room - len(event)) >= 0:
            held.append(event)
    return held if room >= 0 else [event for event in held if not is_printed(event)]


@contextmanager
def _bounded_depth() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise unreadable("The reply's JSON is nested too deeply.", "Have the agent flatten it.") from None


def _is_stream(content_type: str) -> bool:
    return content_type.lower().startswith("text/event-stream")


def _body(content_type: str, chunks: Iterable[bytes], call: AgentCall) -> Any:
    if not (raw := b"".join(watched(chunks, call, _BODY_BYTES))):
        raise TransientAgentError("The agent's reply has no body.")
    header = Message()
    header["content-type"] = content_type  # A missing type counts as text/plain.
    kind = header.get_content_type()
    is_json = kind.endswith(("/json", "+json"))
    if not is_json and (kind == "text/html" or not kind.startswith("text/")):
        return raw
    try:
        text = raw.decode(header.get_content_charset("utf-8")).removeprefix("\ufeff")
        return json.loads(text) if is_json else text
    except (ValueError, LookupError) as error:
        raise unreadable(
            f"The reply is not valid {kind} ({error}).", "Have the agent send the right content type."
        ) from None
