"""Notices that a run does nothing but wait, and for long enough to give up its worker."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from airflow_managed_agents.engine.budgets import Budget
from airflow_managed_agents.engine.bus import Bus
from airflow_managed_agents.engine.call import Call, State
from airflow_managed_agents.engine.dispatch import Dispatcher, Flight
from airflow_managed_agents.engine.outcome import Deferring
from airflow_managed_agents.engine.sender import Sender
from airflow_managed_agents.options import LEAST_ABSENCE
from airflow_managed_agents.replay import events as ev

#: In seconds. It follows ``defer_after`` within these bounds.
_LOOK_AT_LEAST_EVERY, _LOOK_AT_MOST_EVERY = 0.5, 0.02
#: Nobody can tell when a collected turn ended, so a session that expires sooner than this might seem to have.
_LASTING_SESSION = 86_400


@dataclass
class Rest:
    """What a script waits for besides its calls. ``Deferred`` describes the fields. Moments are the wall clock's."""

    sleep_ends: float = math.inf
    timeout_ends: float = math.inf
    sleeps: dict[str, list[float]] = field(default_factory=dict)
    timeouts: dict[str, list[float]] = field(default_factory=dict)
    rows: int | None = None


class Waiter(Protocol):
    def rest(self) -> Rest | None:
        """Return nothing if it has what a waking could not bring back."""

    def leave(self, outcome: Deferring) -> None:
        """End at once with this outcome, and record nothing."""


class Lull:
    """
    Serves every script of one run. Each of the run's tasks is at work, unless it is inside :meth:`waiting`.

    :param after: ``defer_after``, or ``None`` if the run cannot defer.
    :param deadline: When the try's ``execution_timeout`` is up.
    """

    def __init__(
        self, bus: Bus, budget: Budget, dispatcher: Dispatcher, sender: Sender, after: float | None, deadline: float
    ) -> None:
        self._bus, self._budget, self._dispatcher, self._sender = bus, budget, dispatcher, sender
        self.after, self._deadline = after, deadline
        self._waiters: dict[Waiter, None] = {}
        self._at_work, self._moves = 1, 0
        self.outcome: Deferring | None = None

    def count_in(self, task: asyncio.Task[Any]) -> None:
        self._move(1)
        task.add_done_callback(lambda _: self._move(-1))

    @contextmanager
    def waiting(self, waiter: Waiter | None = None) -> Iterator[None]:
        """With no ``waiter``, the task waits only for others that are counted in."""
        self._move(-1)
        if waiter:
            self._waiters[waiter] = None
        try:
            yield
        finally:
            self._move(1)
            if waiter:
                del self._waiters[waiter]

    def _move(self, change: int) -> None:
        self._at_work += change
        self._moves += 1

    async def watch(self) -> None:
        """Return once it has had the run defer."""
        pause = min(max(math.inf if self.after is None else self.after, _LOOK_AT_MOST_EVERY), _LOOK_AT_LEAST_EVERY)
        while self.outcome is None and (self.after is not None or self._dispatcher.awaits_runs):
            moves = self._moves
            await asyncio.sleep(pause)
            if self._at_work:
                continue
            if self._dispatcher.awaits_runs:
                self._dispatcher.await_runs(())  # No script asks for them any more.
            # A task that has just been woken still counts as waiting, so nothing may have moved since the last look.
            elif moves == self._moves and self.after is not None and (event := self._deferral(self.after)):
                self._defer(event)

    def _deferral(self, after: float) -> ev.Deferred | None:
        dispatcher, loop_now, now = self._dispatcher, asyncio.get_running_loop().time(), self._bus.now()
        flights, to_wall = dispatcher.flights, now - loop_now
        if not all(self._can_leave(call, flight, loop_now, after) for call, flight in flights.items()):
            return None
        if (next_send := dispatcher.next_send(loop_now, after) + to_wall) < now + after:
            return None
        rests = [rest for waiter in self._waiters if (rest := waiter.rest())]
        if len(rests) < len(self._waiters) or self._sender.holds_unstored_answer:
            return None
        sleep = min((rest.sleep_ends for rest in rests), default=math.inf)
        timeouts = [*(rest.timeout_ends for rest in rests), *(flight.deadline + to_wall for flight in flights.values())]
        timeout = min([self._deadline, *timeouts])
        if sleep < now + after or timeout <= now + LEAST_ABSENCE or not (flights or min(sleep, next_send) < math.inf):
            return None
        dues: list[tuple[float, ev.Due]] = [(sleep, "sleep"), (next_send, "quota"), (timeout, "timeout")]
        until, due = min(dues)
        resends = self._sender.resending.resends
        records = self._bus.history.records
        sent = (c for c in dispatcher.active.values() if (record := records.get(c.identity)) and record.this_try)
        return ev.Deferred(
            at=now,
            runs=[call.identity for call in flights],
            until=until if until < math.inf else None,
            due=due if until < math.inf else None,
            tokens=self._budget.tokens,
            rows=next((rest.rows for rest in rests if rest.rows is not None), None),
            sleeps={name: each for rest in rests for name, each in rest.sleeps.items()} or None,
            timeouts={name: each for rest in rests for name, each in rest.timeouts.items()} or None,
            quotas=dispatcher.quotas(loop_now, to_wall) or None,
            sends={c.identity: [c.starts, resends[c.identity], int(c.met_outage)] for c in sent} or None,
        )

    def _can_leave(self, call: Call, flight: Flight, now: float, after: float) -> bool:
        if now < flight.began + (after if call.look is None else call.look) or not self.can_collect(call):
            return False
        return call.conversation is None or (call.tool.conversation_lifetime or math.inf) >= _LASTING_SESSION

    def can_collect(self, call: Call) -> bool:
        """Whether a call is in flight, with a run that another worker could re-attach to."""
        flight, record = self._dispatcher.flights.get(call), self._bus.history.records.get(call.identity)
        if not (flight and record and record.remote) or call.state is not State.SENT or call.probe:
            return False
        return record.remote.run_id == flight.agent_call.run_id and call.tool.can_leave(flight.agent_call)

    def _defer(self, event: ev.Deferred) -> None:
        waited_for = set(event.runs)
        runs = [run for run in self._bus.history.runs.going() if run.record.start.call in waited_for]
        self.outcome = Deferring(event, runs)
        self._dispatcher.detach()
        for waiter in list(self._waiters):
            waiter.leave(self.outcome)
