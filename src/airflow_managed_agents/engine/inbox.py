"""What a script waits for, and which of it the script gets next."""

import asyncio
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from airflow_managed_agents.engine.bus import Bus
from airflow_managed_agents.engine.clock import ScriptClock
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.identity import is_sleep
from airflow_managed_agents.replay.order import DeliveryOrder
from airflow_managed_agents.script.sandbox import Moment, Sleep

# A shorter sleep is not worth an event, and a retry sleeps all of it.
_LONG_SLEEP = 1.0


class Delivery(NamedTuple):
    names: list[str]
    #: By slot.
    results: dict[int, Any]
    #: Whether the journal may lack one of the results.
    unstored: bool


class Inbox:
    """Holds the results of calls and sleeps, by name, until they are delivered."""

    def __init__(self, order: DeliveryOrder, bus: Bus, clock: ScriptClock) -> None:
        self._order, self._bus, self._clock = order, bus, clock
        self.deliveries = 0
        #: Where in the sandbox each result goes, for all that the script still waits for.
        self._slots: dict[str, int] = {}
        #: The results that are ready, and the names of those that the journal may still lack.
        self._results: dict[str, Any] = {}
        self._unstored: set[str] = set()
        #: When each undelivered sleep ends by the script's clock, and the timers of those that are still running.
        self._due: dict[str, Moment] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}
        #: The calls that an earlier try left unfinished, while they are under way again.
        self.left_over: set[str] = set()
        #: The sleeps that an earlier try began, once they are past their deadline.
        self._overdue: list[str] = []
        self._time_stands_still = False
        self._changed = asyncio.Event()

    def expect(self, name: str, slot: int) -> None:
        self._slots[name] = slot

    def put(self, name: str, result: Any, *, stored: bool) -> None:
        self._results[name] = result
        self.left_over.discard(name)
        if not stored:
            self._unstored.add(name)
        self._order.offer(name)
        self.wake()

    def take(self, coming: Collection[str]) -> Delivery | None:
        """Return the next delivery, if there is one yet, and move the clock to its time."""
        while chosen := self._choose(coming):
            if names := [name for name in chosen[0] if name in self._slots]:
                break
        else:
            return None
        self._clock.advance(self._bus.now(), chosen[1], [self._due.pop(name) for name in names if name in self._due])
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

    def sleep(self, name: str, sleep: Sleep) -> None:
        self.expect(name, sleep.slot)
        self._due[name] = self._clock.after(sleep.seconds)
        if name in self._bus.history.slept:
            self.put(name, None, stored=True)
        elif not self._time_stands_still:
            later = asyncio.get_running_loop().call_later
            left = sleep.seconds if sleep.is_timeout else self.left_of_sleep(name, sleep.seconds)
            if left < sleep.seconds:
                self._timers[name] = later(left, self._reach_deadline, name, sleep.seconds - left)
            else:
                self._timers[name] = later(left, self._end_sleep, name)

    def left_of_sleep(self, name: str, seconds: float) -> float:
        """Begin a sleep, or go on with it, and return the seconds until its first deadline."""
        if (until := self._bus.history.deadlines.get(name)) is not None:
            return min(max(until - self._bus.now(), 0.0), seconds)
        if seconds >= _LONG_SLEEP:
            self._bus.emit(ev.SleepBegan(sleep=name, until=self._bus.now() + seconds))
        return seconds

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

    def _reach_deadline(self, name: str, rest: float) -> None:
        # A script may race a call against a sleep. If the time between tries could win that race, it would hide the
        # outage that ended the last one. So the sleep waits for the calls left over, at most for its whole length.
        self._timers[name] = asyncio.get_running_loop().call_later(rest, self._end_sleep, name)
        self._overdue.append(name)
        self.wake()

    def _choose(self, coming: Collection[str]) -> tuple[list[str], ev.Delivered | None] | None:
        if (chosen := self._order.take(coming)) or not self._overdue or self.left_over:
            return chosen
        overdue, self._overdue = self._overdue, []
        for name in filter(self._timers.__contains__, overdue):
            self._end_sleep(name)
        return self._order.take(coming)

    def _end_sleep(self, name: str) -> None:
        self._timers.pop(name).cancel()
        self._bus.emit(ev.Slept(sleep=name))
        # No write is waited for: any later write holds this event too, and a lost sleep costs only time.
        self.put(name, None, stored=True)
