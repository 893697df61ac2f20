"""One try's events, folded into a row for each call. Nothing here does I/O."""

import copy
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from airflow_managed_agents.inspection.account import Account, RowCounts, add_up
from airflow_managed_agents.inspection.deferral import Deferrals
from airflow_managed_agents.inspection.table import Table
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.identity import timed_out_call
from airflow_managed_agents.text import counted

#: ``sent`` is sent and answered, and ``replayed`` is answered by the journal, a cache or a ledger. ``in_flight`` in a
#: try that is over means that the try ended first.
CallState = Literal["sent", "replayed", "rejected", "failed", "in_flight", "unknown", "held"]
#: What people are shown. ``show --json`` gives both, since programs rely on the coarser ``state``.
Status = Literal[
    CallState,
    "reattached",
    "not_sent",
    "throttled",
    "settled",
    "gave_up",
    "probe",
    "cancelled",
    "from_cache",
    "from_ledger",
    "waiting",
]

_STATE_AFTER: dict[ev.FailedAs, CallState] = {"rejected": "rejected", "abandoned": "in_flight"}
_FOUND_IN: dict[ev.Source, Status] = {"cache": "from_cache", "ledger": "from_ledger"}


@dataclass(slots=True, frozen=True)
class FailedSend:
    """A send that another followed in the same try. ``at`` is when it ended."""

    at: float
    outcome: ev.FailedAs
    reached: str
    error: str
    request_id: str | None


@dataclass(slots=True, kw_only=True)
class CallRow:
    """One call in one try. If it was replayed, the seconds and tokens are what that saved."""

    call: str
    number: int
    tool: str
    at: float
    state: CallState = "in_flight"
    #: The journal's finer word for how it ended.
    outcome: str | None = None
    scope: str = ""
    line: int | None = None
    seconds: float = 0.0
    input_tokens: int = 0
    output_tokens: int = 0
    request_id: str | None = None
    fallback: str | None = None
    key: str | None = None
    conversation: str | None = None
    #: Why a resumed try did not replay it.
    why: str | None = None
    reattached: bool = False
    throttles: int = 0
    reached: str | None = None
    error: str | None = None
    #: A dict or ``None``. Like the answer, it may be stashed: see ``texts``.
    arguments: Any = None
    answer: Any = None
    #: The answer's citations, tables and files.
    parts: dict[str, Any] | None = None
    settled: ev.Settled | None = None
    #: Oldest first. A throttle that kept the request from the agent is only counted, in ``throttles``.
    earlier_sends: tuple[FailedSend, ...] = ()
    #: When its last send ended. ``seconds`` leaves out the waits between sends.
    ended_at: float | None = None
    #: ``give_up_after`` ended it in this try.
    gave_up: bool = False
    #: The engine sent it to learn whether the agent is up. It is no call of the script, and has no record.
    probe: bool = False
    #: On the latest row of a replayable call that met outages: the failures that count towards ``give_up_after``.
    strikes: int | None = None
    #: Where its ending was found, in this try or in the one that it is replayed from, and who had sent it.
    source: ev.Source | None = None
    paid_by: ev.Payer | None = None
    #: The number, in this try, of the table's row that asked for it.
    row: int | None = None
    #: What made the script stop waiting for it.
    cancelled: Literal["script", "timeout"] | None = None
    #: While its try is deferred: what it waits for.
    waits_for: Literal["run", "quota"] | None = None
    #: A person's word that its remote run is to be cancelled.
    told_to_stop: ev.Settled | None = None
    #: The names of the timeouts that were then up.
    timeouts: tuple[str, ...] = ()
    #: The position, among its try's events, of the last one that changed this row.
    revision: int = 0

    @property
    def status(self) -> Status:
        if self.probe:
            return "probe"
        if self.state == "replayed":
            return _FOUND_IN[self.source] if self.source and self.ended_at is not None else self.state
        if self.settled and self.settled.action != "release":
            return "gave_up" if self.settled.action == "fail" else "settled"
        if self.gave_up:
            return "gave_up"
        if self.cancelled and self.outcome in (None, "abandoned", "unsent", "throttled") and self.state != "unknown":
            return "cancelled"
        if self.state == "in_flight" and self.waits_for:
            return "waiting"
        if self.state == "failed" and self.outcome in ("throttled", "unsent"):
            arrived = any(send.reached != "no" and send.outcome != "lost" for send in self.earlier_sends)
            if self.reached == "no" and not arrived:
                return "not_sent"
            return "throttled" if self.outcome == "throttled" else "failed"
        return "reattached" if self.state == "sent" and self.reattached else self.state


#: Those that the page and ``show --json`` are given.
CALL_FIELDS = tuple(name for name in CallRow.__slots__ if name not in ("timeouts", "revision"))


@dataclass(slots=True)
class Totals:
    """The script's calls by ``state``, for ``show --json``. What was sent and paid is in the ``Account``."""

    sent: int = 0
    replayed: int = 0
    rejected: int = 0
    failed: int = 0
    in_flight: int = 0
    unknown: int = 0
    held: int = 0
    tokens: int = 0
    seconds: float = 0.0
    saved_tokens: int = 0
    saved_seconds: float = 0.0

    @classmethod
    def of(cls, rows: Iterable[CallRow], *others: "Totals") -> "Totals":
        totals = cls()
        totals.add(rows)
        for other in others:
            add_up(totals, other)
        totals.seconds, totals.saved_seconds = round(totals.seconds, 3), round(totals.saved_seconds, 3)
        return totals

    def add(self, rows: Iterable[CallRow]) -> None:
        for row in (row for row in rows if not row.probe):
            setattr(self, row.state, getattr(self, row.state) + 1)
            if row.state == "replayed":
                self.saved_tokens += row.input_tokens + row.output_tokens
                self.saved_seconds += row.seconds
            else:
                self.tokens += row.input_tokens + row.output_tokens
                self.seconds += row.seconds


@dataclass(kw_only=True)
class Unlisted(ev.Event):
    """Stands, once in its try, for all the rows that a ``Sieve`` leaves out. It grows as the try does."""

    kind = "unlisted"
    account: Account = field(default_factory=Account)
    totals: Totals = field(default_factory=Totals)
    calls: int = 0
    until: float = 0.0

    def add(self, whole_rows: list[ev.Event]) -> None:
        one = fold(0, [ev.TableRead(rows=0), *whole_rows], durable=True, running=False)
        self.account.add(one.account)
        self.totals.add(one.calls)
        self.calls, self.until = self.calls + len(one.calls), max(self.until, one.ended_at)


@dataclass(kw_only=True)
class ScriptRun:
    """``failing_line`` counts from the script's own first line, which is ``first_line`` of its file."""

    scope: str
    source: str
    filename: str
    first_line: int
    started_at: float
    ended_at: float | None = None
    outcome: str | None = None
    failing_line: int | None = None
    #: See ``ScriptEnded``.
    failed_call: int | None = None
    max_failures: float | None = None
    never_made: int = 0
    #: It runs once for each row of a table.
    per_row: bool = False

    @property
    def cause(self) -> str:
        """What the error's first line does not say of its end."""
        parts = [f"{counted(self.never_made, 'call')} {'was' if self.never_made == 1 else 'were'} never made."]
        limit = [f"More calls were rejected or failed than max_failures={self.max_failures} allows."]
        if self.per_row:
            limit = [f"More rows failed or caught a failure than the {self.max_failures} that max_failures allows."]
        return " ".join(limit * (self.max_failures is not None) + parts * bool(self.never_made))


@dataclass(kw_only=True)
class Try:
    """
    ``interrupted``: the try is over but recorded no end, as when its worker is killed. One that was ended while it was
    deferred is ``stopped``.
    """

    number: int
    durable: bool
    resumed: bool = False
    outcome: Literal["running", "deferred", "succeeded", "failed", "stopped", "paused", "interrupted"] = "interrupted"
    started_at: float = 0.0
    #: The time of its last event.
    ended_at: float = 0.0
    error: str | None = None
    retryable: bool = False
    #: The seconds that were left of an agent's Retry-After when it ended.
    retry_after: float | None = None
    #: The latest reading, while it runs.
    progress: ev.Progress | None = None
    tools: dict[str, ev.ToolInfo] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    #: A model's corrected script has the scope of the one that failed, and another filename.
    scripts: list[ScriptRun] = field(default_factory=list)
    calls: list[CallRow] = field(default_factory=list)
    account: Account = field(default_factory=Account)
    table: Table | None = None
    #: Of the calls that ``account`` has and ``calls`` lacks.
    only_counted: Totals = field(default_factory=Totals)
    deferrals: Deferrals = field(default_factory=Deferrals)

    @property
    def goes_on(self) -> bool:
        return self.outcome in ("running", "deferred")

    @property
    def wait_in_words(self) -> str | None:
        if not self.retry_after:
            return None
        return f"When it ended, an agent had asked for no call in the next {math.ceil(self.retry_after):,} s."

    def script_of(self, row: CallRow) -> int | None:
        """The position in ``scripts`` of the one that asked for the call."""
        began = [(position, script) for position, script in enumerate(self.scripts) if script.started_at <= row.at]
        # A keyed call may be replayed in another scope than the one that sent it, so being alive counts first.
        ranks = [((script.ended_at or row.at) >= row.at, script.scope == row.scope, i) for i, script in began]
        return max(ranks)[2] if ranks else None

    def mark_failing_lines(self) -> None:
        """Where the host ended a script, an unknown outcome or a held call is to blame before anything else."""
        stuck = ("unknown", "held")
        unknown = {self.script_of(row): row.line for row in reversed(self.calls) if row.state in stuck}
        for position, script in enumerate(self.scripts):
            if script.outcome != "returned" and not (script.outcome == "raised" and script.failing_line):
                script.failing_line = unknown.get(position) or script.failing_line or self._line_of_0_1(script)

    def _line_of_0_1(self, script: ScriptRun) -> int | None:
        """Release 0.1.0 stored the line at which the host ended a script only within the run's error."""
        place = re.search(rf"^  at {re.escape(script.filename)}, line (\d{{1,9}})", self.error or "", re.MULTILINE)
        return int(place[1]) - script.first_line + 1 if place and script.outcome else None


def fold(number: int, events: list[ev.Event], *, durable: bool, running: bool) -> Try:
    return Fold(number, durable=durable, running=running).take(events)


class Fold:
    """``running`` is Airflow's word that this very try is still going, with a worker or without."""

    def __init__(self, number: int, *, durable: bool, running: bool) -> None:
        self.found = Try(number=number, durable=durable, outcome="running" if running else "interrupted")
        self._running, self._position = running, 0
        self._rows: dict[int, CallRow] = {}
        self._failures: dict[int, ev.CallFailed] = {}
        self._scripts: dict[str, ScriptRun] = {}
        self._account, self._echoed = Account(), Totals()
        self._unlisted: Unlisted | None = None
        #: By identity, the calls that a script may yet cancel. By scope, the timeouts that it was last told of.
        self._unanswered: dict[str, CallRow] = {}
        self._timeouts: dict[str, tuple[str, ...]] = {}
        self._waiting: list[CallRow] = []

    def take(self, events: Iterable[ev.Event]) -> Try:
        """Add the events that follow those which it has."""
        for event in events:
            self._position += 1
            if isinstance(event, ev.Delivered):
                if timeouts := tuple(name for name in event.calls if timed_out_call(name) is not None):
                    self._timeouts[event.scope] = timeouts
            elif not isinstance(event, ev.Damaged):  # Like a delivery's, its time is not of this try.
                self._apply(event)
        self._sum_up()
        if self.found.goes_on:
            for row in self.found.calls:
                if row.outcome == "throttled":
                    row.state = "in_flight"
        self._mark_waiting()
        return self.found

    def _mark_waiting(self) -> None:
        """Not as the deferral is read, since a ``Sieve`` hands in a table's open rows after that."""
        while self._waiting:
            self._waiting.pop().waits_for = None
        if self.found.outcome == "deferred" and (wait := self.found.deferrals.open):
            runs = set(wait.runs)
            self._waiting = [row for row in self._unanswered.values() if row.call in runs or row.outcome == "throttled"]
            for row in self._waiting:
                row.waits_for = "run" if row.call in runs else "quota"

    def _sum_up(self) -> None:
        found, unlisted = self.found, self._unlisted or Unlisted()
        found.account = Account()
        for account in self._account, unlisted.account:
            found.account.add(account)
        found.only_counted = Totals.of((), self._echoed, unlisted.totals)
        found.ended_at = max(found.ended_at, unlisted.until)
        if found.table and found.account.rows:
            found.table.counts, found.table.unlisted_calls = found.account.rows, unlisted.calls
            found.table.unlisted = unlisted.account if self._unlisted else None

    def _apply(self, event: ev.Event) -> None:
        found, running = self.found, self._running
        rows, failures, scripts = self._rows, self._failures, self._scripts
        found.started_at, found.ended_at = found.started_at or event.at, max(found.ended_at, event.at)
        self._account.apply(event)
        match event:
            case ev.CallEvent():
                if (row := rows.get(event.number)) is None:
                    row = CallRow(call=event.call, number=event.number, tool=event.tool, at=event.at)
                    found.calls.append(rows.setdefault(event.number, row))
                row.revision = self._position
                if isinstance(event, ev.CallFailed):
                    failures[event.number] = event
                elif isinstance(event, ev.CallStarted) and (failure := failures.pop(event.number, None)):
                    _note_earlier_send(row, failure)
                _update(row, event)
                if isinstance(event, ev.CallStarted):
                    self._unanswered[event.call] = row
                elif isinstance(event, ev.CallAnswered):
                    self._unanswered.pop(event.call, None)
                if found.table and isinstance(event, ev.CallStarted | ev.CallReplayed) and not row.probe:
                    row.row = found.table.numbers.get(event.scope)
            case ev.RowStarted() | ev.RowEnded() if found.table:
                found.table.apply(event)
            case ev.CallsReplayed() if found.table:
                found.table.apply(event)
                saved = event.input_tokens + event.output_tokens
                add_up(self._echoed, Totals(replayed=event.count, saved_tokens=saved, saved_seconds=event.seconds))
            case ev.TableRead():
                found.table = Table(RowCounts(event.rows))
                if script := scripts.get(""):
                    script.per_row = True
            case Unlisted():
                self._unlisted = event
            case ev.CallsCancelled():
                for row in filter(None, map(self._unanswered.get, event.calls)):
                    row.cancelled, row.revision = "timeout" if event.timed_out else "script", self._position
                    row.timeouts = self._timeouts.get(event.scope, ()) if event.timed_out else ()
            case ev.RunStarted():
                # A task that waited for a person goes on under the same try, and counts its calls anew.
                rows.clear()
                failures.clear()
                found.progress = None
                found.resumed, found.tools = event.resumed, copy.deepcopy(event.tools)
                for info in found.tools.values():
                    info.pop("recipes", None)  # They can name the end user for whom calls are made.
                found.outcome, found.error = "running" if running else "interrupted", None
            case ev.ScriptStarted():
                if (script := scripts.get(event.scope)) is None or script.filename != event.filename:
                    place = {name: getattr(event, name) for name in ("scope", "source", "filename", "first_line")}
                    script = scripts[event.scope] = ScriptRun(**place, started_at=event.at)
                    found.scripts.append(script)
                script.outcome = script.failing_line = script.ended_at = None
            case ev.ScriptEnded() if script := scripts.get(event.scope):
                script.outcome, script.failing_line, script.ended_at = event.outcome, event.line, event.at
                script.failed_call, script.max_failures = event.failed_call, event.max_failures
                script.never_made = event.never_made
            case ev.Deferred():
                found.deferrals.apply(event)
                found.outcome, found.progress = "deferred" if running else "stopped", None
            case ev.Woke():
                found.deferrals.apply(event)
                found.outcome = "running" if running else "interrupted"
            case ev.Progress() if running:
                found.progress = event
            case ev.Notice(warning=True):
                found.warnings.append(event.text)
            case ev.ConversationRestarted():
                found.warnings.append(
                    f"The conversation {event.conversation!r} with {event.tool} started over: {event.why}."
                )
            case ev.RunEnded():
                found.outcome, found.error, found.retryable = event.outcome, event.error, event.retryable
                found.retry_after, found.progress, found.deferrals.open = event.retry_after, None, None


def _note_earlier_send(row: CallRow, failure: ev.CallFailed) -> None:
    if failure.reached != "no" or failure.outcome not in ("throttled", "unsent"):
        send = FailedSend(failure.at, failure.outcome, failure.reached, failure.error, failure.request_id)
        row.earlier_sends += (send,)


def _update(row: CallRow, event: ev.CallEvent) -> None:
    match event:
        case ev.CallStarted():
            row.state, row.outcome, row.error, row.reached = "in_flight", None, None, None
            row.scope, row.line, row.why, row.reattached = event.scope, event.line, event.why, event.reattached
            row.arguments, row.key, row.conversation = event.arguments, event.key, event.conversation
            row.probe, row.ended_at, row.cancelled = event.probe, None, None
        case ev.CallAnswered():
            row.state, row.outcome = (
                "rejected" if event.misfit else "replayed" if event.source else "sent",
                event.outcome,
            )
            row.answer, row.parts, row.error = event.answer, event.parts, event.misfit
        case ev.CallFailed():
            row.state, row.outcome = _STATE_AFTER.get(event.outcome, "failed"), event.outcome
            row.error, row.reached = event.error or None, event.reached
            row.throttles += event.outcome == "throttled"
        case ev.GaveUp():
            row.state, row.outcome, row.error, row.gave_up = "failed", "failed", event.error, True
        case ev.CallReplayed():
            row.state, row.outcome, row.line = "replayed", event.outcome, event.line
        case ev.OutcomeUnknown():
            row.state, row.error = "unknown", event.reason
        case ev.CallHeld():
            row.state, row.scope, row.line = "held", event.scope, event.line
            row.arguments, row.key = event.arguments, event.key
    if isinstance(event, ev.CallEnded):
        row.request_id, row.fallback, row.ended_at = event.request_id, event.agent, event.at
        row.source, row.paid_by = event.source, event.paid_by
    if isinstance(event, ev.CallEnded | ev.CallReplayed):
        row.seconds += event.seconds
        row.input_tokens += event.input_tokens
        row.output_tokens += event.output_tokens
