"""What a person sees of a task instance's stored keys, on the run page and in ``show``."""

from collections import defaultdict, deque
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from airflow_managed_agents.inspection.account import Counts, total
from airflow_managed_agents.inspection.forecast import Forecast, forecast, mode_of, not_durable
from airflow_managed_agents.inspection.runs import OpenRun, open_runs
from airflow_managed_agents.inspection.texts import whole
from airflow_managed_agents.inspection.tries import CallRow, CallState, Fold, Try
from airflow_managed_agents.journal import streams
from airflow_managed_agents.journal.bodies import Bodies
from airflow_managed_agents.journal.shelf import PLAIN, Shelf
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.history import History
from airflow_managed_agents.replay.identity import digest, is_row
from airflow_managed_agents.text import one_line

CUSTOM_BACKEND = (
    "This task's record is kept in a custom [workers] state_store_backend. Airflow's API holds only references to "
    "it, so it cannot be shown or settled. The task's log lists the same calls."
)
NOTHING_STORED = (
    "Nothing is recorded: the task has not run a workflow, or its record was reset or has expired. If the API server "
    "has a custom [state_store] backend, Airflow's REST API cannot see the record: use the task's Agent calls tab."
)
_WHERE_TO_MEND = "Airflow's API server needs the same provider and [managed_agents] settings as the workers."
_REFERENCE = "__airflow_state_ref__"
_AT_REST = ("success", "failed", "skipped", "upstream_failed", "removed")
#: A try that has deferred passes through these, and keeps its number.
_WITHOUT_WORKER = ("deferred", "scheduled", "queued")
#: These change what the events before them mean.
_TURNING_POINTS = (ev.RunStarted, ev.RunEnded, ev.Damaged)


@dataclass(frozen=True)
class TaskState:
    """What Airflow says of the task instance."""

    state: str | None
    try_number: int
    max_tries: int

    @property
    def at_rest(self) -> bool:
        """Whether it will not run again unless somebody clears it."""
        return self.state in _AT_REST


class Hold(NamedTuple):
    """A recorded call that the script no longer makes, and the held one that most likely took its place."""

    before: CallRow
    now: ev.CallHeld


@dataclass
class View:
    task: TaskState
    tries: list[Try] = field(default_factory=list)
    #: ``None`` when nothing is recorded, and while a try runs or is deferred.
    next_try: Forecast | None = None
    #: The calls that wait for a person, each as its latest try shows it.
    unknown: list[CallRow] = field(default_factory=list)
    holds: list[Hold] = field(default_factory=list)
    damage: list[str] = field(default_factory=list)
    #: Why a part that is whole cannot be read here. The rest of the view is then not to be shown.
    out_of_reach: str | None = None
    #: The values are references into a custom backend, so nothing else here is filled in.
    custom_backend: bool = False
    history: History = field(default_factory=History)
    shelf: Shelf = PLAIN
    next_settlement: int = 0
    last_stream: int = 0
    #: Each call's row in the latest try that has it, by identity.
    latest: dict[str, CallRow] = field(default_factory=dict)
    _guarded: dict[str, Container[str]] = field(default_factory=dict, init=False, repr=False, compare=False)

    @cached_property
    def unknown_calls(self) -> set[str]:
        return {row.call for row in self.unknown}

    @cached_property
    def holding_calls(self) -> set[str]:
        return {hold.before.call for hold in self.holds}

    @cached_property
    def runs(self) -> list[OpenRun]:
        """Those that a deferred try waits for, or else those that no try is looking after."""
        last = self.tries[-1] if self.tries else None
        if last is None or not last.goes_on:
            return open_runs(self.history)
        awaited = set(last.deferrals.open.runs) if last.deferrals.open else ()
        return [run for run in open_runs(self.history) if run.call in awaited] if awaited else []

    def deferral_in_words(self, one: Try) -> list[str]:
        return list(filter(None, (one.deferrals.now(self.task.state, goes_on=one.goes_on), one.deferrals.so_far())))

    @property
    def unreadable(self) -> str | None:
        """Why the record can be neither shown nor settled, if it cannot."""
        if self.out_of_reach:
            return f"The journal cannot be read here: {one_line(self.out_of_reach)}. {_WHERE_TO_MEND}"
        return CUSTOM_BACKEND if self.custom_backend else None

    @property
    def written_off(self) -> list[str]:
        """The calls that a person has given up."""
        return [call for call, record in self.history.records.items() if record.written_off]

    @property
    def owed_to_ledgers(self) -> list[str]:
        """The calls whose answer a ledger may lack, and the next try has or can get by re-attaching."""
        steps, records = self.next_try.calls if self.next_try else {}, self.history.records
        return [
            call
            for call, (step, _) in steps.items()
            if (record := records[call]).start.claim
            and not record.told
            and (step == "reattach" or record.masked or (step == "replay" and not record.written_off))
        ]

    @property
    def totals(self) -> Counts:
        return total(one.account for one in self.tries)

    @property
    def journal_tries(self) -> list[Try]:
        """Those that the next one would resume."""
        durable = [one for one in self.tries if one.durable]
        return durable[max((place for place, one in enumerate(durable) if not one.resumed), default=0) :]

    @property
    def lacks_calls(self) -> bool:
        """Whether the journal has calls that the history was not given."""
        return any(one.table and one.table.unlisted for one in self.journal_tries)

    def _info(self, tool: str) -> ev.ToolInfo | None:
        last = self.history.last_try
        return last.tools.get(self.history.renames.current(tool)) if last else None

    def schema(self, tool: str) -> dict[str, Any] | None:
        """What a person's answer for this tool must fit."""
        return info.get("schema") if (info := self._info(tool)) else None

    def ledger_of(self, tool: str) -> str | None:
        return info.get("ledger") if (info := self._info(tool)) else None

    def returns_data(self, tool: str) -> bool:
        """Whether the tool's answer can be other than text. A managed agent's is text, even with ``output_type``."""
        return (info := self._info(tool)) is None or info["platform"] in ("toolset", "pydantic-ai")

    def can_release(self, call: str) -> bool:
        """Whether this call would hold back new at-most-once calls if the script stopped making it."""
        record, last = self.history.records.get(call), self.history.last_try
        if record is None or last is None:
            return False
        scope = "" if is_row(record.start.scope) else record.start.scope  # A row's call holds back those of all rows.
        if scope not in self._guarded:
            tools = {name for name, info in last.tools.items() if info["mode"] == "at_most_once"}
            self._guarded[scope] = self.history.must_match(scope, tools)
        return call in self._guarded[scope]


def is_reference(value: Any) -> bool:
    """Whether a stored value only points into a custom ``[workers] state_store_backend``."""
    return isinstance(value, dict) and _REFERENCE in value


def read(values: Mapping[str, Any], task: TaskState, shelf: Shelf = PLAIN) -> View:
    """``values`` are the task instance's keys in the state store. Those of others are passed over."""
    if any(is_reference(value) for key, value in values.items() if key.startswith(streams.PREFIX)):
        return View(task, custom_backend=True)
    return Reading(streams.read(values.get, streams.last_try(values), shelf), task).view


class Reading:
    """Makes the ``view`` of what is stored, and keeps it up to date while a try runs."""

    def __init__(self, stored: streams.Stored, task: TaskState) -> None:
        view = self.view = View(task, shelf=stored.bodies.shelf, next_settlement=stored.settlements.parts)
        view.last_stream = max((number for number, stream in stored.tries.items() if stream.parts), default=0)
        self._lengths = _lengths(stored)
        self._running: Fold | None = None
        #: What rows held before the history's verdicts were added, which further events can overturn.
        self._amended: list[tuple[CallRow, CallState, str | None]] = []
        settled = [event for event in stored.settlements if isinstance(event, ev.Settled)]
        for number, stream in stored.tries.items():
            self._add_try(number, stream, [event for event in settled if event.after_try == number])
        _settle_earlier_rows(view.tries)
        view.history = History(stored.for_replay())
        _note_unread(view, stored)
        self._conclude(stored.bodies)

    def follow(self, stored: streams.Stored, task: TaskState) -> bool:
        """
        Add what the running try has stored since. If anything else has happened, return ``False`` and add nothing.

        No part that was read before may have changed.
        """
        view, lengths, number = self.view, _lengths(stored), self.view.last_stream
        if not self._running or task != view.task or task.state != "running":
            return False
        if lengths | {number: self._lengths[number]} != self._lengths:
            return False
        stream = stored.tries[number]
        events = replace(stream, content=list(islice(stream.content, self._lengths[number], None))).events
        if view.damage or view.out_of_reach or any(isinstance(event, _TURNING_POINTS) for event in events):
            return False
        while self._amended:
            row, state, error = self._amended.pop()
            row.state, row.error, row.strikes = state, error, None
        known = len(self._running.found.calls)
        if self._running.take(events).durable:
            _link(self._running.found.calls[known:], view.latest)
            for event in events:
                view.history.apply(event)
        self.view, self._lengths = replace(view, unknown=[]), lengths
        self._conclude(stored.bodies)
        return True

    def _add_try(self, number: int, stream: streams.Stream, settled: list[ev.Settled]) -> None:
        view, task, events = self.view, self.view.task, stream.events
        if not all(isinstance(event, ev.Damaged) for event in events):
            own = any(isinstance(event, ev.RunStarted) and event.try_number == task.try_number for event in events)
            parked = task.state in _WITHOUT_WORKER and any(isinstance(event, ev.Deferred) for event in events)
            running = (task.state == "running" or parked) and own and number == view.last_stream
            fold = Fold(number, durable=stream.durable, running=running)
            view.tries.append(one := fold.take(events))
            self._running = fold if one.goes_on else None
            if one.durable:
                if not one.resumed:
                    view.latest.clear()
                _link(one.calls, view.latest)
        for event in settled:
            if (row := view.latest.get(event.call)) and event.action == "cancel":
                row.told_to_stop = event
            elif row:
                row.settled = row.settled if row.settled and event.action == "release" else event

    def _conclude(self, bodies: Bodies) -> None:
        view, task = self.view, self.view.task
        self._explain_failures()
        if view.tries and not view.tries[-1].durable:
            view.next_try = not_durable(view.tries[-1].tools)
        elif view.tries or view.damage or view.out_of_reach:
            last = view.history.last_try
            # A task at rest needs a clear to run again, and one that has had it has a new max_tries.
            cleared = task.at_rest or (last is not None and last.max_tries != task.max_tries)
            view.next_try = forecast(view.history, view.journal_tries, view.latest, cleared=cleared)
            self._find_unknown(view.next_try)
            view.holds = _holds(view.history, view.latest, bodies)
        if self._running:
            view.next_try = None
        for one in view.tries:
            one.mark_failing_lines()
            if one.table:  # An unknown outcome names no scope, so its row is that of the call's earlier send.
                for row in (row for row in one.calls if row.row is None and not row.probe):
                    row.row = one.table.numbers.get(row.scope)

    def _explain_failures(self) -> None:
        """Add to each failed call's latest row what only the history knows."""
        history = self.view.history
        for call, record in history.records.items():
            if not isinstance(record.ending, ev.CallFailed) or (row := self.view.latest.get(call)) is None:
                continue
            self._amended.append((row, row.state, row.error))
            if record.written_off:
                row.error = record.ending.error if row.state == "replayed" else row.error
            elif record.outages and mode_of(history, record) == "replayable":
                row.strikes = history.strikes.count(record.start.tool, call)

    def _find_unknown(self, next_try: Forecast) -> None:
        view = self.view
        going = {id(row) for row in self._running.found.calls if row.state == "in_flight"} if self._running else ()
        for call, (step, why) in next_try.calls.items():
            if step != "settle" or (row := view.latest.get(call)) is None or id(row) in going:
                continue
            record = view.history.records[call]
            if record.masked and not record.flagged:  # Its own try had the answer, and no other has needed it.
                continue
            self._amended.append((row, row.state, row.error))
            row.state, row.error = "unknown", why if row.told_to_stop else row.error or why
            view.unknown.append(row)


def _lengths(stored: streams.Stored) -> dict[int, int]:
    return {number: len(stream.content) for number, stream in {0: stored.settlements, **stored.tries}.items()}


def _note_unread(view: View, stored: streams.Stored) -> None:
    """A part that is out of reach is whole, so it is never listed as damage."""
    for stream in (*stored.tries.values(), stored.settlements):
        unread = [event for event in stream.content if isinstance(event, ev.Damaged)]
        view.damage += [event.problem for event in unread if not event.out_of_reach]
        if problem := next((event.problem for event in unread if event.out_of_reach), None):
            if view.history.out_of_reach or stream is stored.tries.get(view.last_stream) or not view.tries:
                view.out_of_reach = view.out_of_reach or view.history.out_of_reach or problem
            else:
                view.tries[-1].warnings.append(f"An earlier try, which no replay needs, cannot be read: {problem}.")


def _link(rows: list[CallRow], latest: dict[str, CallRow]) -> None:
    """Give each call that was not sent in this try the prompt and answer of the row that it came from."""
    for row in rows:
        if (source := latest.get(row.call)) and row.arguments is None:
            row.arguments, row.key, row.conversation = source.arguments, source.key, source.conversation
            row.request_id, row.fallback, row.answer = source.request_id, source.fallback, source.answer
            row.line, row.scope, row.parts = row.line or source.line, source.scope, source.parts
            row.source, row.paid_by = source.source, source.paid_by
            if source.settled and source.settled.action == "answer":
                row.answer, row.parts = source.settled.answer, None
                row.settled = source.settled if row.state == "replayed" else None
            elif row.state == "replayed" and row.outcome != "answered":
                row.error = source.error
                row.settled = source.settled if source.settled and source.settled.action == "fail" else None
        if row.state != "held":
            latest[row.call] = row


def _settle_earlier_rows(tries: list[Try]) -> None:
    """A settlement also goes for each earlier try that stopped at the same send."""
    settled: dict[str, ev.Settled] = {}
    for row in (row for one in reversed(tries) for row in one.calls):
        if row.settled and row.settled.action != "release":
            if row.state == "unknown":
                settled[row.call] = row.settled
        elif row.call in settled and row.state in ("unknown", "in_flight"):
            row.settled = settled[row.call]


def _holds(history: History, latest: Mapping[str, CallRow], bodies: Bodies) -> list[Hold]:
    """Each holder is paired with a held call of its own: by its arguments, or else its line, or else its place."""
    held = [call for calls in history.held.values() for call in calls]
    alike: defaultdict[object, deque[ev.CallHeld]] = defaultdict(deque)
    for call in held:
        for feature in (digest(call.arguments), call.line):
            alike[feature].append(call)
    holds = []
    rows = list(filter(None, (latest.get(record.start.call) for record in history.holders)))
    for place, (before, with_texts) in enumerate(zip(rows, whole(rows, bodies), strict=True)):
        match = alike[digest(with_texts.arguments)] or alike[before.line]
        holds.append(Hold(before, match.popleft() if match else held[min(place, len(held) - 1)]))
    return holds
