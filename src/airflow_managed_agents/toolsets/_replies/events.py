"""The events in a stream whose shape the agent's author picks."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from airflow_managed_agents.exceptions import TransientAgentError
from airflow_managed_agents.toolsets._http.wire import server_events, watched
from airflow_managed_agents.toolsets._replies.signals import failure_in, is_repr
from airflow_managed_agents.toolsets.answers import MAX_ANSWER_BYTES, answer_too_large
from airflow_managed_agents.toolsets.call import AgentCall

#: For one event, and for all that a reader may hold on to. Escapes and envelopes make them larger than their answer.
HELD_BYTES = 8 * MAX_ANSWER_BYTES
# With every token, a raw Strands stream sends a repr of the whole conversation. Those are not held, so they only
# count towards this limit, which ends a stream that never would.
_WIRE_BYTES = 512 * MAX_ANSWER_BYTES
_FRAMED = re.compile(r'(event: ?[\w.-]+\n)?data: ?["{\[]')


def is_printed(event: Any) -> bool:
    return isinstance(event, str) and is_repr(event)


def events_in(chunks: Iterable[bytes], call: AgentCall) -> Iterator[Any]:
    held = unread = 0

    def metered() -> Iterator[bytes]:
        nonlocal unread
        for chunk in watched(chunks, call, _WIRE_BYTES):
            if (unread := unread + len(chunk)) > HELD_BYTES:
                raise answer_too_large()
            yield chunk

    empty = True
    for event, size in _decode_events(metered()):
        empty, unread = False, 0
        if (held := held + (0 if is_printed(event) else size)) > HELD_BYTES:
            raise answer_too_large()
        # An agent that formats its own events has them wrapped once more by AWS's server library.
        if isinstance(event, str) and event.endswith("\n\n") and _FRAMED.match(event):
            yield from (inner for inner, _ in _decode_events([event.encode(errors="replace")]))
        else:
            yield event
    if empty:
        raise TransientAgentError("The agent's stream ended with no event.")


def _decode_events(chunks: Iterable[bytes]) -> Iterator[tuple[Any, int]]:
    for name, data in server_events(chunks):
        if name == "error":
            raise failure_in(data)
        if data in ("[DONE]", "null") or name == "ping":
            continue
        try:
            value = json.loads(data)
        except ValueError:
            value = data
        # A bare 1.50 is text, and stays so.
        yield value if isinstance(value, str | dict | list) else data, len("data:\n\n") + len(data)
