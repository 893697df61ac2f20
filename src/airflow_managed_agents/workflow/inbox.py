"""What a script waits for, and which of it the script gets next."""

import asyncio
import time
from collections.abc import Callable, Collection, Container
from typing import Any, NamedTuple

from airflow_managed_agents.workflow import events as ev
from airflow_managed_agents.workflow.replay import DeliveryOrder, is_sleep


class Delivery(NamedTuple):
    names: list[str]
    #: By ticket.
    results: dict[int, Any]
    #: Whether the journal may lack one of the results.
    unstored: bool


class Inbox:
    """
    Holds the results of calls and sleeps until they are delivered, and keeps the script's clock.

    :param slept: The sleeps that have finished, in this try or an earlier one.
    """

    def __init__(self, order: DeliveryOrder, clock: float, slept: Container[str], emit: ev.Observer) -> None:
        self._order, self._slept, self._emit = order, slept, emit
        self.clock = clock
        self.deliveries = 0
        self._tickets: dict[str, int] = {}  # All that the script still waits for.
        self._results: dict[str, Any] = {}  # Those of them that are ready,
        self._unstored: set[str] = set()  # and of these, the ones that may not be in the journal yet.
        self._due: dict[str, float] = {}  # When each undelivered sleep ends, by the script's clock.
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._time_stands_still = False
        self._changed = asyncio.Event()

    def expect(self, name: str, ticket: int) -> None:
        self._tickets[name] = ticket

    def put(self, name: str, result: Any, *, stored: bool) -> None:
        self._results[name] = result
        if not stored:
            self._unstored.add(name)
        self._order.offer(name)
        self.wake()

    def take(self, coming: Container[str], busy: bool) -> Delivery | None:
        """Return the next delivery, if there is one yet, and move the clock to its time."""
        while chosen := self._order.take(coming, busy):
            if names := [name for name in chosen[0] if name in self._tickets]:
                break
        else:
            return None
        ends = [self._due.pop(name) for name in names if name in self._due]
        self.clock = max(self.clock, time.time() if chosen[1] is None else chosen[1], *ends)
        self.deliveries += 1
        if unstored := not self._unstored.isdisjoint(names):
            self._unstored.clear()  # The write for this delivery takes all of them.
        return Delivery(names, {self._tickets.pop(name): self._results.pop(name) for name in names}, unstored)

    @property
    def unanswered_calls(self) -> int:
        return sum(not is_sleep(name) and name not in self._results for name in self._tickets)

    def wake(self) -> None:
        self._changed.set()

    async def wait(self) -> None:
        """Return at the next result, or the next :meth:`wake`."""
        self._changed.clear()
        await self._changed.wait()

    @property
    def sleeping(self) -> bool:
        return bool(self._timers)

    def sleep(self, name: str, ticket: int, seconds: float) -> None:
        self.expect(name, ticket)
        self._due[name] = self.clock + seconds
        if name in self._slept:
            self.put(name, None, stored=True)
        elif not self._time_stands_still:
            self._timers[name] = asyncio.get_running_loop().call_later(seconds, self._end_sleep, name)

    def drop_sleeps_except(self, pending: Callable[[], Collection[int]]) -> None:
        """Forget what the sandbox no longer waits for and would refuse: the timeout of a finished ``asyncio.wait``."""
        tickets = set(pending()) if self._due else ()
        for name in [name for name in self._due if self._tickets[name] not in tickets]:
            del self._due[name], self._tickets[name]
            self._results.pop(name, None)
            if timer := self._timers.pop(name, None):
                timer.cancel()

    def stop_time(self) -> None:
        """No sleep ends from here on, unless an earlier try finished it."""
        self._time_stands_still = True
        for timer in self._timers.values():
            timer.cancel()
        self._timers.clear()
        self.wake()

    def _end_sleep(self, name: str) -> None:
        del self._timers[name]
        self._emit(ev.Slept(sleep=name))
        # No write is waited for: any later write holds this event too, and a lost sleep costs only time.
        self.put(name, None, stored=True)
