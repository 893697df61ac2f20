"""All that a journal's events add up to."""

from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import replace
from typing import Any

from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.cancellations import Cancellations
from airflow_managed_agents.replay.conversations import Conversations
from airflow_managed_agents.replay.identity import is_row, keyed_identity
from airflow_managed_agents.replay.maps import InMemory, Map, NewMap
from airflow_managed_agents.replay.order import RecordedOrder
from airflow_managed_agents.replay.record import CallRecord
from airflow_managed_agents.replay.renames import Renames
from airflow_managed_agents.replay.runs import RemoteRuns
from airflow_managed_agents.replay.segments import Segments
from airflow_managed_agents.replay.sleeps import Sleeps
from airflow_managed_agents.replay.strikes import Strikes


class History:
    """A fold over events. It takes those of the running try as they happen, in the same way as stored ones."""

    def __init__(self, events: Iterable[ev.Event] = (), new_map: NewMap = InMemory) -> None:
        self._new_map = new_map
        self.last_try: ev.RunStarted | None = None
        self.succeeded = self.paused = self._drops_arguments = False
        self.segments = Segments()
        self._forget()
        self.apply_all(events)

    def apply_all(self, events: Iterable[ev.Event]) -> None:
        for event in events:
            self.apply(event)

    def _forget(self) -> None:
        self.first_try: ev.RunStarted | None = None
        self.tries_began: set[float] = set()
        self.damage: list[str] = []
        #: Why a part that is whole cannot be read here, if one cannot.
        self.out_of_reach: str | None = None
        #: By identity.
        self.records: Map[str, CallRecord] = self._new_map()
        self.conversations = Conversations(self.records, self._new_map)
        self.runs = RemoteRuns(self.records)
        self.renames = Renames()
        self.sleeps = Sleeps(self._new_map)
        self.cancellations = Cancellations(self.sleeps, self._new_map)
        self.strikes = Strikes()
        self.remembered: dict[str, Any] = {}
        #: By scope: the calls at which its latest pass was held, and the recorded ones that held them.
        self.held: dict[str, list[ev.CallHeld]] = {}
        self.unasked: dict[str, list[str]] = {}
        self._orders: Map[str, RecordedOrder] = self._new_map()
        self._any_at_most_once = False
        self._agents: dict[str, set[str]] = {}
        self._by_number: dict[int, ev.CallStarted] = {}

    def apply(self, event: ev.Event) -> None:
        match event:
            case ev.CallStarted():
                if not event.source:
                    self.strikes.started(event)
                if not event.probe:
                    self._start(event)
            case ev.CallAnswered() | ev.CallFailed():
                self.strikes.ended(event)
                self._end(event)
                if event.session:
                    scope = record.start.scope if (record := self.records.get(event.call)) else ""
                    self.conversations.live.setdefault(scope, {})[event.session] = event.tool
            case ev.SessionsEnded():
                self.conversations.stop(event.sessions, event.scope)
            case ev.GaveUp() if event.call in self.records:
                self.records[event.call].give_up(event.error)
            case ev.Delivered():
                self._order_of(event.scope).given.append(event)
                self.cancellations.delivered(event)
                for record in self._records_in(event):
                    record.stands = True
            case ev.RemoteRunStarted() if event.call in self.records and not self.records[event.call].run_is_over:
                self.records[event.call].remote = event
                self.runs.add(event, self.last_try)
            case ev.OutcomeUnknown() if event.call in self.records:
                self.records[event.call].flagged = True
            case ev.CallReplayed() if event.call in self.records:
                self.records[event.call].replay(event)
            case ev.Settled() if event.call in self.records:
                if event.action == "cancel":
                    self.runs.cancel(event.call)
                self.records[event.call].settle(event)
            case ev.LedgerTold() if event.call in self.records:
                self.records[event.call].told = event.ledger
            case ev.Unmasked() if event.call in self.records:
                self.records[event.call].unmask(event)
            case ev.SleepBegan():
                self.sleeps.apply(event)
            case ev.Slept():
                self.cancellations.expired(event)
                self.sleeps.apply(event)
            case ev.CallsCancelled():
                self.cancellations.add(event)
                for name in event.calls:  # Its worker may die before it can store that it has cancelled the run.
                    if record := self.record_behind(name):
                        record.may_be_cancelled |= record.remote is not None and not record.start.at_most_once
            case ev.Remembered():
                self.remembered[event.name] = event.value
            case ev.ConversationRestarted():
                self.conversations.start_over((event.scope, event.tool, event.conversation))
            case ev.ScriptStarted():
                self._order_of(event.scope).begin_pass()
                self.cancellations.begin_pass()
                self.held.pop(event.scope, None)
                self.unasked.pop(event.scope, None)
            case ev.RowStarted():
                edition, order = self._order_of("").edition or "", self._order_of(event.scope)
                order.begin_pass()
                order.name_edition(edition)
                order.began = order.began or event.at
            case ev.RowEnded() if event.outcome != "waiting":
                self.conversations.live.pop(event.scope, None)
            case ev.CallHeld():
                self.held.setdefault(event.scope, []).append(event)
            case ev.Unasked():
                self.unasked[event.scope] = event.calls
            case ev.EditionNamed():
                self._order_of(event.scope).name_edition(event.edition)
            case ev.ScriptEnded(outcome="raised"):
                self._reopen_failures(event.scope or None)
            case ev.RunStarted():
                self._begin_try(event)
            case ev.RunEnded():
                self.succeeded, self.paused = event.outcome == "succeeded", event.outcome == "paused"
                if self.succeeded:  # A model may have gone on without a script that was held.
                    self.held, self.unasked = {}, {}
            case ev.Damaged():
                self.damage.append(event.problem)
                self.out_of_reach = self.out_of_reach or (event.problem if event.out_of_reach else None)
        self.segments.apply(event)

    def left_to_trigger(self) -> Iterator[CallRecord]:
        """The calls whose runs the trigger cancels if the deferred task is cleared or marked."""
        for call in self.segments.deferred.runs if self.segments.deferred else ():
            if (record := self.records.get(call)) and not record.start.at_most_once:
                yield record

    def _begin_try(self, event: ev.RunStarted) -> None:
        for record in self.left_to_trigger():
            record.may_be_cancelled = True
        if not event.resumed:
            self._forget()
            self.first_try = event
        self.last_try, self.succeeded, self.paused = event, False, False
        self.tries_began.add(event.at)
        self.renames.begin_try(event.tools)
        self.records.change_all(CallRecord.age)
        if event.cleared:
            self._reopen_failures(None)
        for name, info in event.tools.items():
            self._agents.setdefault(name, set()).add(info["agent"])

    def _start(self, event: ev.CallStarted) -> None:
        before = self.records.get(event.call)
        if self._drops_arguments and not event.at_most_once:
            event = replace(event, arguments=None)
        if event.conversation is not None and not event.reattached:
            self.conversations.add((event.scope, event.tool, event.conversation), event.call, event.parent)
        record = self.records[event.call] = CallRecord(event, sent_at=event.at, segment=self.segments.number)
        if self.last_try and (info := self.last_try.tools.get(event.tool)):
            record.agent = info["agent"]
        if before:
            record.outages = before.outages
            if event.reattached:
                record.remote, record.sent_at, record.runs_kept = before.remote, before.sent_at, before.runs_kept
                record.may_be_cancelled = before.may_be_cancelled
                if before.remote:
                    self.runs.add(before.remote, self.last_try)
        if not is_row(event.scope):
            self._by_number[event.number] = event
        if event.at_most_once:
            self._any_at_most_once = True
            self.cancellations.pin(event.scope)
        if event.at_most_once and event.seen > (order := self._order_of(event.scope)).pinned:
            for delivery in order.given[order.pinned : event.seen]:
                for seen in self._records_in(delivery):
                    seen.pinned = True
            order.pinned = event.seen

    def _end(self, event: ev.CallAnswered | ev.CallFailed) -> None:
        if (record := self.records.get(event.call)) is None:
            return
        record.ending, record.segment = event, self.segments.number
        if isinstance(event, ev.CallAnswered) or event.run_cancelled:
            self.runs.forget(event.call)
        if isinstance(event, ev.CallFailed):
            record.may_be_cancelled |= event.run_cancelled
            record.outages += event.outcome == "transient"
            record.runs_kept += event.run_kept
        if record.run_is_over:
            record.remote = None

    def _reopen_failures(self, scope: str | None) -> None:
        """With no ``scope``, those of all. That of a hand-written script is the only one, or holds a table's rows."""

        def reopen(record: CallRecord) -> None:
            record.stands &= scope not in (None, record.start.scope)

        self.records.change_all(reopen)
        self.cancellations.reopen(scope)

    def _order_of(self, scope: str) -> RecordedOrder:
        if (order := self._orders.get(scope)) is None:
            order = self._orders[scope] = RecordedOrder()
        return order

    def _records_in(self, delivery: ev.Delivered) -> Iterable[CallRecord]:
        return filter(None, map(self.records.get, delivery.calls))

    def drop_arguments(self, *, but: Container[str]) -> list[CallRecord]:
        """
        Free the recorded prompts, from here on. Replay needs none, and errors quote only those of at-most-once tools.

        Return the records whose prompt is needed, and stashed.
        """
        self.drop_new_arguments()
        stashed = []
        for record in self.records.values():
            if not record.start.at_most_once and self.renames.current(record.start.tool) not in but:
                record.start.arguments = None
            elif isinstance(record.start.arguments, ev.Stashed):
                stashed.append(record)
        return stashed

    def drop_new_arguments(self) -> None:
        self._drops_arguments = True

    def drop_row(self, scope: str) -> None:
        """Free what only this row could need. It has ended for this try."""
        order = self._orders.pop(scope, None)
        for delivery in order.given if order else ():
            for record in list(self._records_in(delivery)):
                if record.start.key is None and record.start.conversation is None:
                    del self.records[record.start.call]

    def stash(self, answered: ev.CallAnswered, place: ev.Stashed) -> None:
        """
        Free an answer that is stored. One that did not fit stays, so a stashed answer of this try is known to fit.
        """
        if (record := self.records.get(answered.call)) and record.ending is answered and not answered.misfit:
            record.ending = replace(answered, answer=place, parts=None)

    def order(self, scope: str) -> list[ev.Delivered]:
        return self._order_of(scope).to_repeat

    def given(self, scope: str) -> list[ev.Delivered]:
        """What its latest pass has been given."""
        return self._order_of(scope).given

    def is_carried(self, record: CallRecord) -> bool:
        """Whether all that is known of it comes from an earlier segment of this try."""
        return record.this_try and record.segment < self.segments.number

    def began(self, scope: str) -> float | None:
        """When a row first started, if it has."""
        return self._order_of(scope).began

    def edition(self, scope: str) -> str | None:
        return self._order_of(scope).edition

    def edited(self, scope: str) -> bool:
        """Whether the script, its inputs or its agents are other than when it first ran."""
        return self._order_of(scope).edited

    @property
    def holds_at_most_once(self) -> bool:
        return self._any_at_most_once and any(record.start.at_most_once for record in self.records.values())

    @property
    def holders(self) -> list[CallRecord]:
        """The recorded calls at which the last try stopped, less those that have been released since."""
        records = (self.records.get(call) for calls in self.unasked.values() for call in calls)
        return [record for record in records if record and not (record.released or record.never_arrived)]

    def record_behind(self, name: str) -> CallRecord | None:
        """The record that answers the call of this name. Calls that share a key all have the first one's."""
        first = self.records.get(f"{name.rpartition('.')[0]}.0")
        return first if first and first.start.key is not None else self.records.get(name)

    def must_match(self, scope: str, tools: Collection[str]) -> dict[str, CallRecord]:
        """The recorded calls that can hold back a new at-most-once call. ``tools`` are the at-most-once ones."""
        # A key spans scopes, so a script may have been given the answer of a call that another one sent.
        given = {call for delivery in self.order(scope) for call in delivery.calls} if scope else ()
        return {
            record.start.call: record
            for record in self.side_effects(tools)
            if record.start.scope == scope or record.start.call in given or is_row(record.start.scope)
        }

    def side_effects(self, tools: Collection[str]) -> Iterator[CallRecord]:
        """The recorded calls of any scope that may have acted, less those that were released."""
        for record in self.records.values() if tools or self._any_at_most_once else ():
            guarded = record.start.at_most_once or self.renames.current(record.start.tool) in tools
            if guarded and not (record.released or record.never_arrived):
                yield record

    def keyed(self) -> Iterator[CallRecord]:
        return (record for record in self.records.values() if record.start.key is not None)

    def name_for_key(self, tool: str, key: str, tools: Container[str]) -> str:
        """The tool's own name, or a former one, gone from ``tools``, under which the key is recorded."""
        if not (former := [name for name in self.renames.former(tool) if name not in tools]):
            return tool
        found = [(name, self.records.get(keyed_identity(name, key))) for name in (tool, *former)]
        recorded = [(record.never_arrived, name) for name, record in found if record]
        return min(recorded, key=lambda pair: pair[0])[1] if recorded else tool

    def why_unrecorded(self, tool: str, number: int, asked: Container[str]) -> str | None:
        """Explain, for the log only, why a resumed run has no record of a call."""
        if self.last_try is None or not self.last_try.resumed:
            return None
        if (earlier := self._by_number.get(number)) is None or earlier.tool != tool or earlier.call in asked:
            return "new"
        if earlier.call not in self.records:
            return "its conversation started over"
        return "other agent" if len(self._agents.get(tool, ())) > 1 else "changed prompt"
