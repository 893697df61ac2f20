"""What becomes of a pass's calls in flight once its script has ended, or its task is stopped."""

import asyncio
from contextlib import suppress

from airflow_managed_agents.engine.broker import Broker
from airflow_managed_agents.engine.call import Call
from airflow_managed_agents.engine.outcome import Done, Failed, Outcome, Restart, Waiting, ending_of, record_holds
from airflow_managed_agents.engine.scope import Scope
from airflow_managed_agents.exceptions import JournalUnavailable
from airflow_managed_agents.script.source import Script
from airflow_managed_agents.text import counted

# How long a stopped task waits for an at-most-once call to be stored, and for the others to be cancelled.
_AT_MOST_ONCE_GRACE = 30.0
_CANCEL_GRACE = 1.0


class WindingDown:
    def __init__(self, scope: Scope, broker: Broker, script: Script) -> None:
        self._scope, self._broker, self._script = scope, broker, script
        self._bus, self._dispatcher = scope.bus, scope.dispatcher

    async def after(self, outcome: Outcome) -> Outcome:
        """Deal with the calls in flight. One goes on to its end if it may act, or if its answer will be replayed."""
        policy, done = self._scope.policy, isinstance(outcome, Done)
        if not done:
            self._broker.halt(outcome)
            self._record_end(outcome)
        corrected = policy.corrected and not self._broker.met_an_outage  # No correction follows an outage.
        replayed = not done and (policy.durable or corrected or isinstance(outcome, Restart))
        calls = self._broker.left_behind()
        # A resend decides whether its outage has passed, which a script cannot hide by ending first.
        kept = {call for call in calls if replayed or call.at_most_once or (done and call.met_outage)}
        dropped = [call for call in calls if call not in kept]
        for call in dropped:
            self._dispatcher.abandon(call, for_good=True)
        await self._dispatcher.wait(dropped, _CANCEL_GRACE)
        if isinstance(outcome, Waiting) or (isinstance(outcome, Failed) and not corrected):
            # The table goes on without a row that has raised, so no retry may come for its runs.
            has_ended = bool(self._scope.row) and isinstance(outcome, Failed) and outcome.raised
            await self._leave_long_runs(kept, for_good=has_ended and not self._broker.waiting())
        await self._dispatcher.wait(kept)
        await self._broker.outwait_doubts()
        outcome = self._broker.verdict(outcome)
        if done:
            self._record_end(outcome)
        if isinstance(outcome, Waiting) and outcome.unmatched:
            record_holds(self._bus, self._scope.name, outcome)
        return outcome

    async def _leave_long_runs(self, calls: set[Call], *, for_good: bool) -> None:
        """The script has failed. A try that can defer does not hold its worker for what nothing waits for."""
        lull = self._scope.lull
        if lull.after is not None:
            await self._dispatcher.wait(calls, lull.after)
            for call in [call for call in calls if lull.can_collect(call) and not (call.at_most_once or call.wanted)]:
                self._dispatcher.abandon(call, for_good=for_good)

    def _record_end(self, outcome: Outcome) -> None:
        if not self._scope.row:  # Its table does that.
            event = ending_of(outcome, self._scope.name, self._script)
            event.never_made = self._broker.never_made if isinstance(outcome, Failed | Waiting) else 0
            self._bus.emit(event)

    async def stop(self) -> None:
        """The task is being stopped. Wait only for an at-most-once call that no later try could collect."""
        self._broker.halt(Waiting())
        calls, kept = self._broker.left_behind(), []
        for call in calls:
            record = self._bus.history.records.get(call.identity)
            if call.at_most_once and not (record and record.remote):
                kept.append(call)
            else:
                self._dispatcher.abandon(call, for_good=False)
        if kept:
            self._bus.tell(
                f"Stopping, once {counted(len(kept), 'at-most-once call')} in flight can be stored.", warning=True
            )
            with suppress(TimeoutError, JournalUnavailable):
                # Before Python 3.11.3, `asyncio.timeout` misreads its own end in a task that is being cancelled.
                await asyncio.wait_for(self._store(kept), _AT_MOST_ONCE_GRACE)
            for call in self._broker.left_behind():
                self._dispatcher.abandon(call, for_good=False)
        await self._dispatcher.wait(calls, _CANCEL_GRACE)

    async def _store(self, calls: list[Call]) -> None:
        await self._dispatcher.wait(calls)
        await self._bus.commit()
