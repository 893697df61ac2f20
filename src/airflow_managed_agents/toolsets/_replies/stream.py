"""Putting an answer together from the events that an agent yields."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from airflow_managed_agents.exceptions import TransientAgentError
from airflow_managed_agents.toolsets._replies.envelopes import unwrap
from airflow_managed_agents.toolsets._replies.frameworks.base import Reader
from airflow_managed_agents.toolsets._replies.frameworks.known import reader_for
from airflow_managed_agents.toolsets._replies.frameworks.strands import StrandsReader, check_team
from airflow_managed_agents.toolsets._replies.signals import (
    METADATA_KEYS,
    check_report,
    check_stop_reason,
    is_repr,
    sent_a_repr,
    several_results,
    unreadable,
)
from airflow_managed_agents.toolsets._replies.usage import add_usage
from airflow_managed_agents.toolsets.call import AgentCall

_PIECE_KEYS = ("data", "text", "delta", "chunk", "token", "content")
_PIECE_TYPES = (None, "text_delta", *_PIECE_KEYS)
_FINAL_KEYS = ("result", "response", "output", "answer", "completion")
_FINAL_TYPES = (None, "final", "done", "complete", *_FINAL_KEYS)


class Stream:
    """Collects events. A final result outranks a framework's answer, which outranks loose text."""

    def __init__(self, call: AgentCall, fields: Collection[str] = ()) -> None:
        self._call, self._fields = call, fields
        #: The one that took the latest event is last.
        self._readers: list[Reader] = []
        self._pieces: list[str] = []
        self._finals: list[Any] = []
        self._unknown: list[Any] = []
        self._saw_repr = self._counted = False
        self._stop_reason: Any = None

    def fed(self, events: Iterable[Any]) -> Iterator[Any]:
        """Add each event, and pass it on."""
        try:
            for event in events:
                self.add(event)
                yield event
        except Exception as error:
            # A framework reports a crash in an event. Its host then reports it less exactly, or drops the connection.
            if reported := next((reader.error for reader in self._readers if reader.error), None):
                raise reported from error
            raise

    def add(self, event: Any) -> None:
        reader = self._reader_of(event)
        if not (reader and reader.judges_errors):
            check_report(event)
        check_team(event)
        if reader:
            before = self._tokens()
            reader.add(event)
            self._counted |= self._tokens() != before
        elif isinstance(event, str) and is_repr(event):
            self._saw_repr = True
        elif isinstance(event, str):
            self._pieces.append(event)
        elif not isinstance(event, dict):
            self._unknown.append(event)
        elif _is_final(event):
            self._finals.append(event)
        elif event.get("type") in _PIECE_TYPES and (piece := _piece(event)) is not None:
            self._pieces.append(piece)
            self._add_metadata(event)
        elif event.keys() <= METADATA_KEYS | {"message"}:  # A progress report, or the closing token counts.
            self._add_metadata(event)
        else:
            self._unknown.append(event)

    def check_end(self) -> None:
        for reader in self._readers:
            reader.finish(has_result=bool(self._finals))
        check_stop_reason(self._stop_reason, "".join(self._pieces))
        for final in self._finals:
            unwrap(final, AgentCall(), pick=False)  # This raises if the result reports a failure.

    def answer(self) -> Any:
        self.check_end()
        if len(self._finals) > 1:
            raise several_results()
        if self._finals:
            return self._unwrapped(self._finals[0])
        if self._readers and isinstance(self._readers[-1], StrandsReader):  # Its other events repeat the model's.
            return self._readers[-1].answer()
        if self._saw_repr:
            raise sent_a_repr()
        if self._readers or self._pieces:
            self._warn_of(len(self._unknown), "event(s) of an unknown shape")
            return self._framework_answer(self._readers[-1]) if self._readers else "".join(self._pieces)
        if len(self._unknown) > 1:
            raise unreadable("The agent's stream holds no text, and events of an unknown shape.")
        if not self._unknown:
            raise TransientAgentError("The agent's stream ended with no answer.")
        return unwrap(self._unknown[0], self._call, self._fields)

    def _reader_of(self, event: Any) -> Reader | None:
        kind = reader_for(event)
        for reader in reversed(self._readers):
            if type(reader) is kind or (kind is None and reader.takes(event)):
                self._readers.remove(reader)
                break
        else:
            if kind is None:
                return None
            reader = kind(self._call, self._fields)
        self._readers.append(reader)
        return reader

    def _framework_answer(self, reader: Reader) -> Any:
        """Loose text beside a framework's events is the answer in the author's own words, or notes of progress."""
        answer, loose = reader.answer(), "".join(self._pieces)
        if loose.strip() and not answer:
            return loose
        if isinstance(answer, str) and answer.strip() and answer.strip() in loose:
            self._call.parts.last_message = self._call.parts.last_message or (None if answer == loose else answer)
            return loose
        self._warn_of(len(self._pieces), "piece(s) of text beside the framework's answer")
        return answer

    def _unwrapped(self, final: Any) -> Any:
        call = self._call
        tally = AgentCall(prompt=call.prompt, warnings=call.warnings, parts=call.parts)
        return unwrap(final, tally if any(self._tokens()) else call, self._fields)

    def _add_metadata(self, event: dict[str, Any]) -> None:
        if not self._counted:
            add_usage(event.get("usage"), self._call)
        self._stop_reason = event.get("stop_reason") or event.get("stopReason") or self._stop_reason

    def _tokens(self) -> tuple[int, int]:
        return self._call.input_tokens, self._call.output_tokens

    def _warn_of(self, count: int, what: str) -> None:
        if count:
            self._call.warnings.append(f"Left out {count} {what}.")


def _is_final(event: dict[str, Any]) -> bool:
    """Whether this is the agent's result, and not a report of some tool's."""
    keys = event.keys() - METADATA_KEYS
    return len(keys) == 1 and keys.pop() in _FINAL_KEYS and event.get("type") in _FINAL_TYPES


def _piece(event: dict[str, Any]) -> str | None:
    if not event.keys() <= METADATA_KEYS.union(_PIECE_KEYS, ("id", "index")):
        return None
    return next((event[key] for key in _PIECE_KEYS if isinstance(event.get(key), str)), None)
