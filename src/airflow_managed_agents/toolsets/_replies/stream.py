"""Putting an answer together from the events that an agent yields."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any

from airflow_managed_agents.exceptions import AgentFailed, TerminalAgentError, TransientAgentError
from airflow_managed_agents.toolsets._replies.envelopes import unwrap
from airflow_managed_agents.toolsets._replies.frameworks.base import Reader
from airflow_managed_agents.toolsets._replies.frameworks.known import reader_for
from airflow_managed_agents.toolsets._replies.frameworks.states import is_state
from airflow_managed_agents.toolsets._replies.frameworks.strands import StrandsReader, check_team
from airflow_managed_agents.toolsets._replies.shapes import as_object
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
    """
    Collects events. The agent's own result outranks all else. Then comes its own text, if that follows a framework's
    answer or holds it, and then that answer.
    """

    def __init__(self, call: AgentCall, fields: Collection[str] = ()) -> None:
        self._call, self._fields = call, fields
        #: The one that took the latest event is last.
        self._readers: list[Reader] = []
        self._pieces: list[str] = []
        self._finals: list[Any] = []
        self._unknown: list[Any] = []
        self._saw_repr = self._counted = False
        self._stop_reason: Any = None
        #: How many results, pieces of text and other data the agent's own code has sent since a framework last spoke.
        self._since = Counter[str]()
        #: How many events the frameworks have taken, the first of them, and the author's fields in them.
        self._taken = 0
        self._first: Any = None
        self._own_fields: set[str] = set()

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
            self._give(reader, event)
        elif isinstance(event, str) and is_repr(event):
            self._saw_repr = True
        elif isinstance(event, str):
            self._add_piece(event)
        elif not isinstance(event, dict):
            self._add_unknown(event)
        elif _is_final(event):
            self._finals.append(event)
            self._since["result"] += 1
        elif event.get("type") in _PIECE_TYPES and (piece := _piece(event)) is not None:
            self._add_piece(piece)
            self._add_metadata(event)
        elif event.keys() <= METADATA_KEYS | {"message"}:  # A progress report, or the closing token counts.
            self._add_metadata(event)
            self._since["data"] += not event.keys().isdisjoint(set(self._fields) - {"type"})
        else:
            self._add_unknown(event)

    def check_end(self) -> None:
        for reader in self._readers:
            reader.finish(concluded=bool(self._since["result"] if reader.needs_its_end else self._since.total()))
        check_stop_reason(self._stop_reason, "".join(self._pieces))
        for final in self._finals:
            unwrap(final, AgentCall(), self._fields, pick=False)  # This raises if the result reports a failure.

    def answer(self) -> Any:
        self.check_end()
        if len(self._finals) > 1:
            raise several_results()
        if self._finals:
            return self._unwrapped(self._finals[0])
        if self._readers and isinstance(self._readers[-1], StrandsReader):  # Its other events repeat the model's.
            self._warn_of(self._since["text"], "piece(s) of text after Strands' answer")
            self._warn_of(self._since["data"], "event(s) of an unknown shape")
            return self._answer_of(self._readers[-1])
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

    def _give(self, reader: Reader, event: Any) -> None:
        if reader.speaks(event):
            self._since.clear()
        self._first, self._taken = self._first or event, self._taken + 1
        self._own_fields |= reader.own_fields(event)
        before = self._tokens()
        reader.add(event)
        self._counted |= self._tokens() != before

    def _add_piece(self, piece: str) -> None:
        self._pieces.append(piece)
        self._since["text"] += bool(piece.strip())

    def _add_unknown(self, event: Any) -> None:
        self._unknown.append(event)
        self._since["data"] += 1

    def _reader_of(self, event: Any) -> Reader | None:
        kind = reader_for(event)
        for reader in reversed(self._readers):
            if type(reader) is kind or (kind is None and reader.follows(event)):
                self._readers.remove(reader)
                break
        else:
            if kind is None:
                return None
            reader = kind(self._call, self._fields)
        self._readers.append(reader)
        return reader

    def _answer_of(self, reader: Reader) -> Any:
        if self._taken == 1 and isinstance(self._first, dict) and is_state(self._first):
            return reader.answer_in(self._first)
        reader.warn_of_fields(self._own_fields)
        return reader.answer()

    def _framework_answer(self, reader: Reader) -> Any:
        """Loose text before a framework's answer is that answer in the author's own words, or notes of progress."""
        loose, parts = "".join(self._pieces), self._call.parts
        if self._since["text"]:
            return self._last_word(reader, loose)
        if self._taken == 1 and self._own_fields and loose.strip():  # That event was the author's data.
            reader.warn_of_fields(self._own_fields)
            return loose
        if self._since["data"] and not loose.strip():
            raise _ends_with_data()
        answer = self._answer_of(reader)
        if loose.strip() and answer in (None, ""):
            return loose
        words = (answer if isinstance(answer, str) else reader.last_words).strip()
        if words and words in loose and as_object(answer).keys().isdisjoint(self._fields):
            if isinstance(answer, str):
                parts.last_message = parts.last_message or (None if answer == loose else answer)
            else:
                reader.warn_of_fields(as_object(answer).keys() - {"messages"} or ["result"])
            return loose
        if self._since["data"]:
            raise _ends_with_data()
        self._warn_of(len(self._pieces), "piece(s) of text beside the framework's answer")
        return answer

    def _last_word(self, reader: Reader, loose: str) -> str:
        """The agent's own code may have changed the framework's answer, or have given one where that has none."""
        with suppress(AgentFailed, TerminalAgentError, TransientAgentError):
            if (answer := reader.answer()) and not (isinstance(answer, str) and answer.strip() in loose):
                self._call.warnings.append("Left out the framework's answer, since the agent's own text follows it.")
        self._call.parts.last_message = None
        return loose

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


def _ends_with_data() -> TerminalAgentError:
    return unreadable("The agent's stream ends with data of an unknown shape, which may overrule the answer before it.")


def _is_final(event: dict[str, Any]) -> bool:
    """Whether this is the agent's result, and not a report of some tool's."""
    keys = event.keys() - METADATA_KEYS
    return len(keys) == 1 and keys.pop() in _FINAL_KEYS and event.get("type") in _FINAL_TYPES


def _piece(event: dict[str, Any]) -> str | None:
    if not event.keys() <= METADATA_KEYS.union(_PIECE_KEYS, ("id", "index")):
        return None
    return next((event[key] for key in _PIECE_KEYS if isinstance(event.get(key), str)), None)
