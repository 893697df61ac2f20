"""
The stored name and default of every field. They are written out here so that no change to a class can alter them.

A field may be added, with a default. One that is renamed in the code keeps its stored name through ``renamed``.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

from airflow_managed_agents.replay import events as ev

T = TypeVar("T")
_REQUIRED = object()


class Codec(Generic[T]):
    """
    Turns a dataclass into a JSON object and back. A field that has its default is left out.

    :param renamed: The attribute for each stored name that is not the attribute's own.
    :param since: The first format that has this kind.
    :param added: The fields that came with format 2, and their defaults.
    :param new: The values of older fields that came with format 2.
    """

    def __init__(
        self,
        cls: type[T],
        /,
        *required: str,
        renamed: Mapping[str, str] = {},
        since: int = 1,
        added: Mapping[str, Any] = {},
        new: Sequence[tuple[str, Any]] = (),
        **defaults: Any,
    ) -> None:
        defaults |= added
        self._cls, self._renamed, self._defaults, self._new = cls, renamed, defaults, new
        self._since, self._added, self.names = since, added.keys(), {*required, *defaults}
        stored = dict.fromkeys(required, _REQUIRED) | defaults
        self._fields = [(name, renamed.get(name, name), default) for name, default in stored.items()]
        attributes = {field.name for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
        if odd := attributes ^ {attribute for _, attribute, _ in self._fields}:
            raise TypeError(f"{cls.__name__} and its codec disagree about {', '.join(sorted(odd))}.")

    def encode(self, instance: T) -> dict[str, Any]:
        row = {}
        for name, attribute, default in self._fields:
            value = getattr(instance, attribute)
            if value is not default and (value != default or type(value) is not type(default)):  # As 0 == False.
                row[name] = value
        return row

    def format_of(self, row: dict[str, Any]) -> int:
        """The oldest format that can hold this."""
        return self._since if self._added.isdisjoint(row) and not any(row[n] == v for n, v in self._new) else 2

    def decode(self, row: dict[str, Any]) -> T:
        values = self._defaults | row
        if self._renamed:
            values = {self._renamed.get(name, name): value for name, value in values.items()}
        return self._cls(**values)


_CALL = ("at", "call", "number", "tool")
_COST: dict[str, Any] = {"seconds": 0.0, "input_tokens": 0, "output_tokens": 0}
_ENDED: dict[str, Any] = {"agent": None, "request_id": None, "handle": None, **_COST}
_TRY = ("at", "journal_id", "durable", "resumed", "try_number", "max_tries", "tools")
_ASKED: dict[str, Any] = {"scope": "", "line": None, "arguments": None, "key": None}
_CAUSE: dict[str, Any] = {"failed_call": None, "max_failures": None, "never_made": 0}
_TURN: dict[str, Any] = {"conversation": None, "parent": None}
_SEND: dict[str, Any] = {"at_most_once": False, "seen": 0, "reattached": False, "why": None}
_WHICH_SEND: dict[str, Any] = {"sent": None, "resend": False, "probe": False}
_WHICH_SEND |= {"source": None, "entry": None, "claim": None}
_FOUND: dict[str, Any] = {"source": None, "paid_by": None}
_ANSWER: dict[str, Any] = {"masked": False, "masked_parts": False, "parts": None, "session": None, **_FOUND}
_FATE: dict[str, Any] = {"run_kept": False, "throttle": False, "run_cancelled": False, "session": None, **_FOUND}
_ROWS: dict[str, Any] = {"rows": 0, "rows_done": 0, "rows_failed": 0, "rows_per_second": 0.0}
_CARRIED: dict[str, Any] = {"tokens": 0, **dict.fromkeys(("rows", "sleeps", "timeouts", "quotas", "sends"))}
_NEW_ACTIONS = [("action", "fail"), ("action", "cancel")]
_FAULT: dict[str, Any] = {"met_failure": False, "error": None, "where": None, "line": None}

#: By stored kind.
EVENTS: dict[str, Codec[Any]] = {
    "run_started": Codec(ev.RunStarted, *_TRY, cleared=False, on_clear="auto", keep=False, added={"asks_again": False}),
    "run_ended": Codec(ev.RunEnded, "at", "outcome", error=None, retryable=False, added={"retry_after": None}),
    "script_started": Codec(ev.ScriptStarted, "at", "source", "filename", scope="", first_line=1),
    "edition_named": Codec(ev.EditionNamed, "at", "edition", scope=""),
    "script_ended": Codec(ev.ScriptEnded, "at", "outcome", scope="", line=None, added=_CAUSE),
    "call_started": Codec(ev.CallStarted, *_CALL, **_ASKED, **_TURN, **_SEND, added=_WHICH_SEND),
    "remote_run_started": Codec(ev.RemoteRunStarted, "at", "call", "run_id", served_by=0),
    "call_answered": Codec(ev.CallAnswered, *_CALL, answer=None, misfit=None, **_ENDED, added=_ANSWER),
    "call_failed": Codec(ev.CallFailed, *_CALL, "outcome", "reached", error="", **_ENDED, added=_FATE),
    "call_replayed": Codec(ev.CallReplayed, *_CALL, outcome="answered", line=None, **_COST, added={"scope": ""}),
    "outcome_unknown": Codec(ev.OutcomeUnknown, *_CALL, "reason"),
    "settled": Codec(ev.Settled, "at", "call", "after_try", "action", answer=None, by=None, new=_NEW_ACTIONS),
    "delivered": Codec(ev.Delivered, "at", "calls", scope="", failures=0, added={"gap": 0.0}),
    "slept": Codec(ev.Slept, "at", "sleep", added={"place": None}),
    "conversation_restarted": Codec(ev.ConversationRestarted, "at", "tool", "conversation", "why", scope=""),
    "remembered": Codec(ev.Remembered, "at", "name", value=None),
    "notice": Codec(ev.Notice, "at", "text", warning=False),
    "call_held": Codec(ev.CallHeld, *_CALL, **_ASKED, since=2),
    "unasked": Codec(ev.Unasked, "at", "calls", scope="", since=2),
    "sleep_began": Codec(ev.SleepBegan, "at", "sleep", "until", place=None, since=2),
    "turn_repeated": Codec(ev.TurnRepeated, "at", "tool", **_COST, since=2),
    "model_turn": Codec(ev.ModelTurn, "at", "number", model="", replayed=False, **_COST, since=2),
    "sessions_ended": Codec(ev.SessionsEnded, "at", "sessions", scope=None, since=2),
    "calls_cancelled": Codec(ev.CallsCancelled, "at", "calls", "count", "timed_out", scope="", since=2),
    "repeated": Codec(ev.Repeated, "at", "calls", "deliveries", since=2),
    "unmasked": Codec(ev.Unmasked, "at", "call", answer=None, parts=None, since=2),
    "ledger_told": Codec(ev.LedgerTold, "at", "call", "ledger", since=2),
    "gave_up": Codec(ev.GaveUp, *_CALL, "error", since=2),
    "progress": Codec(
        ev.Progress, "at", "finished", "asked", "in_flight", per_second=0.0, refused=0.0, **_ROWS, since=2
    ),
    "table_read": Codec(ev.TableRead, "at", "rows", files=0, since=2),
    "row_started": Codec(ev.RowStarted, "at", "scope", "row", since=2),
    "row_ended": Codec(ev.RowEnded, "at", "scope", "row", "outcome", **_FAULT, since=2),
    "rows_replayed": Codec(ev.RowsReplayed, "at", succeeded=0, skipped=0, since=2),
    "calls_replayed": Codec(ev.CallsReplayed, "at", "tool", count=0, **_COST, since=2),
    "deferred": Codec(ev.Deferred, "at", "runs", until=None, due=None, **_CARRIED, since=2),
    "woke": Codec(ev.Woke, "at", "why", since=2),
}
