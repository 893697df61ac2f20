"""Opens a table's rows as fast as the agents can take them, and sorts how each ends."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial

from airflow_managed_agents.engine import explain
from airflow_managed_agents.engine.broker import holders_of
from airflow_managed_agents.engine.call import Call, State
from airflow_managed_agents.engine.deferral.lull import Rest
from airflow_managed_agents.engine.outcome import Deferring, Done, Failed, Waiting
from airflow_managed_agents.engine.passes import Passes, Prepared
from airflow_managed_agents.engine.scope import InTable
from airflow_managed_agents.engine.table.job import Item
from airflow_managed_agents.engine.table.tally import Tally, in_row
from airflow_managed_agents.exceptions import JournalUnavailable, ScriptError, TransientAgentError, WorkflowError
from airflow_managed_agents.journal.scratch import Spool
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.holds import Unmatched
from airflow_managed_agents.script.parking import ParkedScript, Workers
from airflow_managed_agents.script.per_row import ROW, no_dict
from airflow_managed_agents.text import Quoting, composed
from airflow_managed_agents.toolsets.failures import Bucket, classify_by_type

#: So many rows may be open for each call that may be in flight. Most of them wait for a slower agent, or sleep.
_ROWS_A_CALL = 4
_MOST_WARNINGS = 20
_MOST_HELD_SHOWN = 1000
_KILLED = "The process that ran this row's script was killed. Is the worker short of memory?"


class Window:
    """:param stop_sessions: Stops those of a row's conversations."""

    def __init__(
        self, prepared: Prepared, workers: Workers, tally: Tally, stop_sessions: Callable[[str], Awaitable[None]]
    ) -> None:
        self._scope, self._program, self._inputs = scope, _, _ = prepared
        self._workers, self._tally, self._stop_sessions = workers, tally, stop_sessions
        self._bus, self._dispatcher, self._history = scope.bus, scope.dispatcher, scope.bus.history
        self._most_open = max(scope.machine.most_open_rows, _ROWS_A_CALL * scope.budget.options.max_concurrency)
        recorded = [replace(each, ending=None) for each in self._history.side_effects(scope.catalog.at_most_once)]
        self._unmatched = Unmatched(recorded, scope.catalog.agents)
        #: The rows that had a side effect in an earlier try, which no ledger holds.
        held = {name for name, tool in scope.catalog.tools.items() if tool.has_ledger}
        renamed = self._history.renames.current
        self._acted = {
            each.start.scope for each in recorded if renamed(each.start.tool) not in held or not each.start.key
        }
        self._history.drop_new_arguments()
        self._open: dict[asyncio.Task[None], Passes] = {}
        self._warnings = 0
        #: What ends the task at once, and the first failure that leaves its row for another try.
        self._fatal: Failed | None = None
        self._outage: Failed | None = None
        #: Why the last rows were never opened.
        self._refusal: Exception | None = None
        #: By identity: the first parked call, and every unknown one.
        self._stuck: dict[str, Call] = {}
        self._held_rows, self._held_calls = Spool[Item](), list[Call]()
        #: The number of the last row that was opened, until any is held.
        self._opened: int | None = scope.waking.deferred.rows or 0
        self._deferring: Deferring | None = None

    async def run(self, items: Iterable[Item], misfits: Iterable[Item]) -> Failed | Waiting | Deferring | None:
        """Return nothing if every row has come to an end."""
        for item in misfits:
            error = WorkflowError(composed("The row does not fit row_type: ", item.row.misfit or ""))
            told = item._replace(is_told=self._scope.recap.is_on)
            if failed := self._tally.failed(told, Failed(error), acted=item.scope in self._acted):
                return failed
        while True:
            unasked = self._unmatched.unasked
            await self._round(items)
            if self._deferring:
                return self._deferring
            # A row is held until others have asked for their recorded calls, whichever of them comes first.
            if self._fatal or self._refusal or not self._held_rows or self._unmatched.unasked == unasked:
                break
            items, self._held_rows, self._held_calls = self._held_rows, Spool(), []
        stuck = list(self._stuck.values())
        if failed := self._fatal or self._outage:
            return replace(failed, calls=stuck)
        if stuck:  # The rows that it stopped short of may be those which would lift a hold.
            return Waiting(stuck)
        if self._refusal:
            return Failed(self._refusal)
        if self._held_calls:
            return Waiting(self._held_calls, holders_of(self._held_calls, self._unmatched))
        if self._unmatched.unasked:
            self._bus.tell(explain.no_longer_made(self._unmatched.unasked), warning=True)
        return self._tally.verdict()

    def rest(self) -> Rest | None:
        return None if self._opened is None or self._fatal else Rest(rows=self._opened)

    def leave(self, outcome: Deferring) -> None:
        self._deferring = outcome
        self._dispatcher.moved.set()

    async def _round(self, items: Iterable[Item]) -> None:
        try:
            await self._open_each(items)
            while self._open:
                with self._scope.lull.waiting(self):
                    await asyncio.wait(list(self._open))
        except BaseException:
            for task in self._open:
                task.cancel()
            if self._open:
                await asyncio.wait(list(self._open))
            raise

    async def _open_each(self, items: Iterable[Item]) -> None:
        dispatcher = self._dispatcher
        for item in items:
            while True:
                self._refusal = dispatcher.refusal
                if self._fatal or self._refusal or self._deferring:
                    return
                has_room = len(self._open) < self._most_open and not self._workers.are_behind
                was_open = self._scope.waking.had_opened(item.number)
                if has_room and (was_open or self._workers.starting < dispatcher.branches_wanted):
                    break
                dispatcher.moved.clear()
                with self._scope.lull.waiting(self):
                    await dispatcher.moved.wait()
            self._open_row(item)
            await asyncio.sleep(0)  # It queues for a worker.

    def _open_row(self, item: Item) -> None:
        row = InTable(item.number, self._unmatched, partial(self._warn, item), not self._history.began(item.scope))
        recap = self._scope.waking.recap(item.scope, None if self._opened is None else item.number)
        self._opened = None if self._opened is None else max(self._opened, item.number)
        recap.emit(ev.RowStarted(scope=item.scope, row=item.number), repeats=not row.is_new)
        scope, sandbox = replace(self._scope, name=item.scope, row=row, recap=recap), ParkedScript(self._workers)
        passes = Passes(scope, self._program, {**self._inputs, ROW: item.row.value}, sandbox)
        self._open[task := asyncio.create_task(self._run_row(item, passes, sandbox))] = passes
        task.add_done_callback(self._close_row)
        self._scope.lull.count_in(task)

    async def _run_row(self, item: Item, passes: Passes, sandbox: ParkedScript) -> None:
        with closing(sandbox):
            outcome = await passes.run()
        if isinstance(outcome, Deferring):
            return
        item = item._replace(is_told=passes.is_recap)
        if isinstance(outcome, Failed) and sandbox.was_killed:
            outcome = Failed(TransientAgentError(_KILLED), calls=outcome.calls)
        if isinstance(outcome, Done) and not isinstance(outcome.value, dict | None):
            script = self._program.script
            outcome = Failed(script.error(f"{no_dict(type(outcome.value).__name__)}.", script.tree.body[-1].lineno))
        if isinstance(outcome, Waiting) or (isinstance(outcome, Failed) and not _is_its_fault(outcome)):
            self._leave(item, passes, outcome)
            return
        await self._stop_sessions(item.scope)
        if isinstance(outcome, Done):
            self._end(self._tally.finished(item, outcome.value, passes.driver.failures.latest))
        else:
            self._end(self._tally.failed(item, outcome, acted=passes.acted or item.scope in self._acted))
        self._history.drop_row(item.scope)

    def _close_row(self, task: asyncio.Task[None]) -> None:
        del self._open[task]
        self._dispatcher.moved.set()
        if not task.cancelled() and (error := task.exception()):
            self._end(Failed(error if isinstance(error, Exception) else RuntimeError(repr(error))))

    def _leave(self, item: Item, passes: Passes, outcome: Failed | Waiting) -> None:
        """The row cannot end now, through no fault of its own."""
        self._tally.waiting(item)
        for call in outcome.calls:
            if call.state is State.UNKNOWN:
                self._stuck.setdefault(call.identity, call)
            elif call.state is State.PARKED and call.error:
                self._stuck.setdefault("", call)
        if isinstance(outcome, Failed) and not _is_its_fault(replace(outcome, calls=())):
            is_outage = classify_by_type(outcome.error).bucket is Bucket.TRANSIENT
            if is_outage and self._scope.policy.durable and not isinstance(outcome.error, JournalUnavailable):
                self._outage = self._outage or in_row(outcome, item)
            elif not self._fatal:
                self._end(in_row(outcome, item))
        elif outcome.calls and all(call.state is State.HELD for call in outcome.calls):
            self._held_rows.extend([item])
            self._opened = None  # A waking could not tell which round a row is in.
            self._held_calls += outcome.calls[: _MOST_HELD_SHOWN - len(self._held_calls)]
            self._scope.budget.calls -= passes.driver.spent

    def _end(self, failed: Failed | None) -> None:
        if failed and not self._fatal:
            self._fatal = failed
            for passes in list(self._open.values()):
                passes.halt()

    def _warn(self, item: Item, text: str) -> None:
        self._warnings += 1
        if self._warnings <= _MOST_WARNINGS:
            more = " Further warnings about rows are left out." * (self._warnings == _MOST_WARNINGS)
            said = text if isinstance(text, Quoting) else composed(text)
            self._bus.tell(composed(f"Row {item.number:,}: ", said, more), warning=True)


def _is_its_fault(outcome: Failed) -> bool:
    """A row that also has a parked or an unknown call is not judged until that has a result."""
    return (outcome.raised or isinstance(outcome.error, ScriptError)) and not outcome.calls
