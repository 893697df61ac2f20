"""What a script waits for, and which of it the script gets next."""

import asyncio
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from airflow_managed_agents.engine.bus import Bus
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.identity import is_sleep
from airflow_managed_agents.replay.order import DeliveryOrder


class Delivery(NamedTuple):
    names: list[str]
    #: By slot.
    results: dict[int, Any]
    #: Whether the journal may lack one of the results.
    unstored: bool


class Inbox:
    """Holds the results of calls and sleeps, by name, until they are delivered. It also keeps the script's clock."""

    def __init__(self, order: DeliveryOrder, bus: Bus) -> None:
        self._order, self._bus = order, bus
        self.clock = bus.first_try.at
        self.deliveries = 0
        #: Where in the sandbox each result goes, for all that the script still waits for.
        self._slots: dict[str, int] = {}
        #: The results that are ready, and the names of those that the journal may still lack.
        self._results: dict[str, Any] = {}
        self._unstored: set[str] = set()
        #: When each undelivered sleep ends by the script's clock, and the timers of those that are still running.
        self._due: dict[str, float] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._time_stands_still = False
        self._changed = asyncio.Event()

    def expect(self, name: str, slot: int) -> None:
        self._slots[name] = slot

    def put(self, name: str, result: Any, *, stored: bool) -> None:
        self._results[name] = result
        if not stored:
            self._unstored.add(name)
        self._order.offer(name)
        self.wake()

    def take(self, coming: Collection[str]) -> Delivery | None:
        """Return the next delivery, if there is one yet, and move the clock to its time."""
        while chosen := self._order.take(coming):
            if names := [name for name in chosen[0] if name in self._slots]:
                break
        else:
            return None
        ends = [self._due.pop(name) for name in names if name in self._due]
        self.clock = max(self.clock, self._bus.now() if chosen[1] is None else chosen[1], *ends)
        self.deliveries += 1
        if unstored := not self._unstored.isdisjoint(names):
            self._unstored.clear()  # The write that this delivery waits for stores every other result too.
        return Delivery(names, {self._slots.pop(name): self._results.pop(name) for name in names}, unstored)

    @property
    def unanswered_calls(self) -> int:
        return sum(not is_sleep(name) and name not in self._results for name in self._slots)

    def wake(self) -> None:
        self._changed.set()

    async def wait(self) -> None:
        """Return at the next result, or the next :meth:`wake`."""
        self._changed.clear()
        await self._changed.wait()

    @property
    def sleeping(self) -> bool:
        return bool(self._timers)

    def sleep(self, name: str, slot: int, seconds: float) -> None:
        self.expect(name, slot)
        self._due[name] = self.clock + seconds
        if name in self._bus.history.slept:
            self.put(name, None, stored=True)
        elif not self._time_stands_still:
            self._timers[name] = asyncio.get_running_loop().call_later(seconds, self._end_sleep, name)

    def drop_sleeps_except(self, pending: Callable[[], Collection[int]]) -> None:
        """Forget the timeout of an ``asyncio.wait`` that has ended early. The sandbox would refuse its result."""
        slots = set(pending()) if self._due else ()
        for name in [name for name in self._due if self._slots[name] not in slots]:
            del self._due[name], self._slots[name]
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
        self._bus.emit(ev.Slept(sleep=name))
        # No write is waited for: any later write holds this event too, and a lost sleep costs only time.
        self.put(name, None, stored=True)
