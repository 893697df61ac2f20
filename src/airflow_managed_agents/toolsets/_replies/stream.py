"""Putting an answer together from the events that an agent yields."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from airflow_managed_agents.exceptions import TransientAgentError
from airflow_managed_agents.toolsets._http.wire import server_events
from airflow_managed_agents.toolsets._replies.envelopes import add_usage, is_message, message_text, unwrap
from airflow_managed_agents.toolsets._replies.shapes import at
from airflow_managed_agents.toolsets._replies.signals import (
    METADATA_KEYS,
    check_report,
    check_stop_reason,
    failure_in,
    is_repr,
    sent_a_repr,
    unreadable,
)
from airflow_managed_agents.toolsets.call import AgentCall

_PIECE_KEYS = ("data", "text", "delta", "chunk", "token", "content")
_PIECE_TYPES = (None, "text_delta", *_PIECE_KEYS)
_FINAL_KEYS = ("result", "response", "output", "answer", "completion")
_FINAL_TYPES = (None, "final", "done", "complete", *_FINAL_KEYS)
_STRANDS_KEYS = ("init_event_loop", "start_event_loop")
_FRAMED = re.compile(r'(event: ?[\w.-]+\n)?data: ?["{\[]')
_STRANDS_RESULT = re.compile(r"\{'result': AgentResult\(stop_reason='(\w+)'")


def events_in(chunks: Iterable[bytes]) -> Iterator[Any]:
    empty = True
    for event in _decode_events(chunks):
        empty = False
        # An agent that formats its own events has them wrapped once more by AWS's server library.
        if isinstance(event, str) and event.endswith("\n\n") and _FRAMED.match(event):
            yield from _decode_events([event.encode(errors="replace")])
        else:
            yield event
    if empty:
        raise TransientAgentError("The agent's stream ended with no event.")


def _decode_events(chunks: Iterable[bytes]) -> Iterator[Any]:
    for name, data in server_events(chunks):
        if name == "error":
            raise failure_in(data)
        if data in ("[DONE]", "null") or name == "ping":
            continue
        try:
            value = json.loads(data)
        except ValueError:
            value = data
        yield value if isinstance(value, str | dict | list) else data  # A bare 1.50 is text, and stays so.


class Stream:
    """Collects events. A final result outranks a model's last message, which outranks loose text."""

    def __init__(self, call: AgentCall, fields: Collection[str] = ()) -> None:
        self._call, self._fields = call, fields
        self._pieces: list[str] = []
        self._finals: list[Any] = []
        self._unknown: list[Any] = []
        self._saw_repr = self._from_model = self._unfinished = self._counted = False
        self._message: dict[str, Any] | None = None
        self._deltas: list[str] = []
        self._stop_reason: Any = None
        self._forced_stop: str | None = None

    def add(self, event: Any) -> None:
        check_report(event)
        if isinstance(event, str):
            self._add_text(event)
        elif not isinstance(event, dict):
            self._unknown.append(event)
        elif self._add_model_event(event):
            self._from_model = True
        elif _is_final(event):
            self._finals.append(event)
        elif event.get("type") in _PIECE_TYPES and (piece := _piece(event)) is not None:
            self._pieces.append(piece)
            self._add_metadata(event)
        elif event.keys() <= METADATA_KEYS | {"message"}:  # A progress report, or the closing token counts.
            self._add_metadata(event)
        else:
            self._unknown.append(event)

    def _add_metadata(self, event: dict[str, Any]) -> None:
        add_usage(event.get("usage"), self._call)
        self._stop_reason = event.get("stop_reason") or event.get("stopReason") or self._stop_reason

    def _add_text(self, text: str) -> None:
        # Strands' result comes as a repr, and is the only event to say that a limit or an interrupt ended the run.
        if result := _STRANDS_RESULT.match(text):
            self._stop_reason, self._unfinished, self._saw_repr = result[1], False, True
        elif is_repr(text):
            self._saw_repr = True
        else:
            self._pieces.append(text)

    def _add_model_event(self, event: dict[str, Any]) -> bool:
        """Take an event of Strands or of Bedrock's ConverseStream, and say whether it was one."""
        chunk = event["event"] if isinstance(event.get("event"), dict) else event
        if "messageStart" in chunk or any(key in event for key in _STRANDS_KEYS):
            self._message, self._deltas, self._stop_reason, self._unfinished = None, [], None, True
        elif "contentBlockDelta" in chunk:
            if isinstance(text := at(chunk, "contentBlockDelta", "delta", "text"), str):
                self._deltas.append(text)
        elif "messageStop" in chunk:
            self._stop_reason, self._unfinished = at(chunk, "messageStop", "stopReason"), False
        elif self._from_model and (usage := at(chunk, "metadata", "usage")):
            add_usage(usage, self._call)
            self._counted = True
        elif event.get("force_stop"):  # Not raised yet: an error event with the cause's type may follow.
            self._forced_stop = str(event.get("force_stop_reason"))
        elif is_message(message := event.get("message", event)) and isinstance(message["content"], list):
            self._message, self._unfinished = message, False
            if not self._counted:
                add_usage(at(message, "metadata", "usage"), self._call)
        elif self._from_model and at(message, "role") == "user":  # A tool's result: the model goes on.
            self._unfinished = True
        else:
            return False
        return True

    def check_end(self) -> None:
        if self._forced_stop is not None:
            raise failure_in(self._forced_stop)
        if self._unfinished and not self._finals:
            raise TransientAgentError("The agent's stream ended before its model had finished.")
        check_stop_reason(self._stop_reason, "".join(self._deltas))
        for final in self._finals:
            unwrap(final, AgentCall())  # This raises if the result reports a failure.

    def answer(self) -> Any:
        self.check_end()
        if self._from_model and not self._finals:
            return message_text(self._message) if self._message else "".join(self._deltas)
        if len(self._finals) > 1:
            raise unreadable("The agent's stream holds several results.")
        if self._finals:
            counted = self._call.input_tokens or self._call.output_tokens
            return unwrap(self._finals[0], AgentCall() if counted else self._call, self._fields)
        if self._saw_repr:
            raise sent_a_repr()
        if self._pieces:
            if self._unknown:
                self._call.warnings.append(f"Left out {len(self._unknown)} event(s) of an unknown shape.")
            return "".join(self._pieces)
        if len(self._unknown) > 1:
            raise unreadable("The agent's stream holds no text, and events of an unknown shape.")
        if not self._unknown:
            raise TransientAgentError("The agent's stream ended with no answer.")
        return unwrap(self._unknown[0], self._call, self._fields)


def _is_final(event: dict[str, Any]) -> bool:
    """Whether this is the agent's result, and not a report of some tool's."""
    keys = event.keys() - METADATA_KEYS
    return len(keys) == 1 and keys.pop() in _FINAL_KEYS and event.get("type") in _FINAL_TYPES


def _piece(event: dict[str, Any]) -> str | None:
    if not event.keys() <= METADATA_KEYS.union(_PIECE_KEYS, ("id", "index")):
        return None
    return next((event[key] for key in _PIECE_KEYS if isinstance(event.get(key), str)), None)
