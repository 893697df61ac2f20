"""What a script waits for, and which of it the script gets next."""

import asyncio
import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple, Protocol

from airflow_managed_agents.engine.bus import Bus
from airflow_managed_agents.engine.clock import ScriptClock
from airflow_managed_agents.engine.deferral.lull import Rest
from airflow_managed_agents.engine.timeouts import Timeouts
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.identity import SleepId, is_sleep
from airflow_managed_agents.replay.order import DeliveryOrder
from airflow_managed_agents.script.steps import Moment, Sleep

#: How often a sleep that is held for an agent looks again.
_LOOK_AGAIN = 0.25


class Outages(Protocol):
    """What the dispatcher knows of all the run's agents."""

    @property
    def downtime(self) -> float: ...
    @property
    def in_suspense(self) -> bool: ...


class Delivery(NamedTuple):
    names: list[str]
    #: By slot.
    results: dict[int, Any]
    #: Whether the journal may lack one of the results.
    unstored: bool
    #: It is a recorded one, whole.
    repeats: bool


class Inbox:
    """Holds the results of calls and sleeps, by name, until they are delivered."""

    def __init__(
        self, order: DeliveryOrder, bus: Bus, clock: ScriptClock, outages: Outages, timeouts: Timeouts, *, woken: bool
    ) -> None:
        #: Until a woken script is where it was, its sleeps have no timers, and are kept here.
        self._unstarted: dict[str, tuple[SleepId, Sleep]] | None = {} if woken else None
        self._order, self._bus, self._clock, self._outages, self._timeouts = order, bus, clock, outages, timeouts
        self._sleeps = bus.history.sleeps
        self.deliveries = 0
        #: Where in the sandbox each result goes, for all that the script still waits for.
        self._slots: dict[str, int] = {}
        #: The results that are ready, and the names of those that the journal may still lack.
        self._results: dict[str, Any] = {}
        self._unstored: set[str] = set()
        #: When each undelivered sleep ends by the script's clock, and the timers of those that are still running.
        self._due: dict[str, Moment] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}
        #: The work that the last try left unfinished: the calls and sleeps that follow no sleep that it began.
        self._left_over: set[str] = set()
        self._follows_left_over = bool(self._sleeps.deadlines)
        self._any_was_sent = False
        #: The sleeps that an earlier try began, once they are past their deadline.
        self._overdue: list[SleepId] = []
        #: The calls that an outage delays. For each running sleep, the downtime that it has been lengthened for.
        self._delayed: set[str] = set()
        self._allowed_for: dict[str, float] = {}
        #: The calls that a waking collects, and until when sleeps wait for each.
        self._looks: dict[str, float] = {}
        #: For a sleep that an earlier try began: when it ends at the latest, by the loop's clock.
        self._latest: dict[str, float] = {}
        self._time_stands_still = False
        self._changed = asyncio.Event()

    def expect(self, name: str, slot: int) -> None:
        self._slots[name] = slot
        if self._follows_left_over:
            self._left_over.add(name)

    def put(self, name: str, result: Any, *, stored: bool) -> None:
        if name in self._slots:
            self._results[name] = result
        if not stored:
            self._any_was_sent = True
            self._unstored.add(name)
        self._order.offer(name)
        self.hold_no_sleeps_for(name)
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
        self._follows_left_over = not self._left_over.isdisjoint(names)
        self._left_over.difference_update(names)
        if unstored := not self._unstored.isdisjoint(names):
            self._unstored.clear()  # The write that this delivery waits for stores every other result too.
        results = {self._slots.pop(name): self._results.pop(name) for name in names}
        return Delivery(names, results, unstored, chosen[1] is not None and chosen[1].calls == names)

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

    def sleep(self, which: SleepId, sleep: Sleep) -> None:
        self.expect(name := which.name, sleep.slot)
        self._due[name] = self._clock.after(sleep.seconds)
        if name in self._sleeps.ended:
            self.put(name, None, stored=True)
        elif not self._time_stands_still:
            if sleep.is_timeout or name in self._sleeps.deadlines or not self._any_was_sent:
                self._left_over.discard(name)
            if self._unstarted is None:
                self._begin_sleep(which, sleep)
            else:
                self._unstarted[name] = which, sleep

    def _begin_sleep(self, which: SleepId, sleep: Sleep) -> None:
        left = sleep.seconds if sleep.is_timeout else self.left_of_sleep(which, sleep.seconds)
        self._set_timer(which, left, sleep.seconds)

    def _set_timer(self, which: SleepId, left: float, at_most: float) -> None:
        loop = asyncio.get_running_loop()
        self._allowed_for[which.name] = self._outages.downtime
        if left < at_most:
            self._latest[which.name] = loop.time() + at_most
            self._timers[which.name] = loop.call_later(left, self._reach_deadline, which, at_most - max(left, 0))
        else:
            self._timers[which.name] = loop.call_later(left, self._end_sleep, which)

    def rest(self) -> Rest:
        """How far its sleeps and timeouts have got."""
        rest, now, loop_now = Rest(), self._bus.now(), asyncio.get_running_loop().time()
        for name, timer in self._timers.items():
            owed = self._outages.downtime - self._allowed_for[name]
            if spent := self._timeouts.spent(name):
                rest.timeouts[name], left = spent
                rest.timeout_ends = min(rest.timeout_ends, now + left)
            else:
                until, latest = (now + at - loop_now + owed for at in (timer.when(), self._latest.get(name, -math.inf)))
                rest.sleeps[name], rest.sleep_ends = [until, max(until, latest)], min(rest.sleep_ends, until)
        return rest

    def take_over(self, deferred: ev.Deferred) -> None:
        """A woken script is where it was. Its sleeps go on, and those that are past their end keep their order."""
        unstarted, self._unstarted = self._unstarted or {}, None
        now = max(self._bus.now(), deferred.at)  # This worker's clock may be behind.
        for name, (which, sleep) in unstarted.items():
            if self._time_stands_still or name in self._results or name not in self._slots:
                continue
            if ends := (deferred.sleeps or {}).get(name):
                self._set_timer(which, ends[0] - now, ends[1] - now)
            elif spent := (deferred.timeouts or {}).get(name):
                self._timeouts.take_over(name, spent, now - deferred.at)
                self._set_timer(which, left := self._timeouts.left(name), left)
            else:
                self._begin_sleep(which, sleep)

    def left_of_sleep(self, which: SleepId, seconds: float) -> float:
        """Begin a sleep, or go on with it, and return the seconds until its first deadline. A short one has none."""
        if (until := self._sleeps.deadlines.get(which.name)) is not None:
            return min(max(until - self._bus.now(), 0.0), seconds)
        if which.place:
            self._bus.emit(ev.SleepBegan(sleep=which.name, until=self._bus.now() + seconds, place=which.place))
        return seconds

    def drop(self, names: Iterable[str]) -> None:
        """Forget calls and sleeps that the script has cancelled."""
        for name in names:
            for held in (self._slots, self._results, self._due, self._allowed_for, self._latest):
                held.pop(name, None)
            self._left_over.discard(name)
            if timer := self._timers.pop(name, None):
                timer.cancel()

    def repeat_timeouts(self) -> None:
        """End the timeouts that an earlier pass ended over or after the same calls."""
        for name, expiry in self._timeouts.recorded_in(self._sleeps.ended):
            if name not in self._results:
                self.put(self._expire(name, expiry), None, stored=True)

    def follows_the_record(self, coming: Collection[str]) -> bool:
        return self._order.follows_the_record(coming)

    def hold_sleeps_for(self, name: str) -> None:
        """No sleep ends before this call has its result."""
        self._delayed.add(name)

    def hold_no_sleeps_for(self, name: str) -> None:
        """The call has its result, or will never have one."""
        self._delayed.discard(name)
        self._looks.pop(name, None)

    def look_first_at(self, name: str, seconds: float) -> None:
        """Its run may have ended while the task was deferred, and so before a sleep that is now past its end."""
        self._looks[name] = asyncio.get_running_loop().time() + seconds

    def stop_time(self) -> None:
        """No sleep ends from here on, unless an earlier try finished it."""
        self._time_stands_still = True
        for timer in self._timers.values():
            timer.cancel()
        self._timers.clear()
        self.wake()

    def _reach_deadline(self, which: SleepId, rest: float) -> None:
        # A script may race a call against a sleep. If the time between tries could win that race, it would hide the
        # outage that ended the last one. So the sleep waits for the work left over, at most for its whole length.
        self._timers[which.name] = asyncio.get_running_loop().call_later(rest, self._end_sleep, which)
        self._overdue.append(which)
        self.wake()

    def _choose(self, coming: Collection[str]) -> tuple[list[str], ev.Delivered | None] | None:
        if (chosen := self._order.take(coming)) or not self._overdue or self._left_over:
            return chosen
        overdue, self._overdue = self._overdue, []
        for which in overdue:
            if which.name in self._timers:
                self._end_sleep(which)
        return self._order.take(coming)

    def _end_sleep(self, which: SleepId, held_for: frozenset[str] | None = None) -> None:
        """
        A script may use a sleep as a timeout, which must not turn an outage into a result. So a sleep is lengthened by
        the time that an agent was down. Then it waits for any agent that may be down, and for the calls that were
        delayed at its end.
        """
        name, downtime = which.name, self._outages.downtime
        self._timers.pop(name).cancel()
        owed, self._allowed_for[name] = downtime - self._allowed_for[name], downtime
        held_for = None if owed else frozenset(self._delayed if held_for is None else self._delayed & held_for)
        loop = asyncio.get_running_loop()
        later, is_collecting = loop.call_later, any(until > loop.time() for until in self._looks.values())
        if left := self._timeouts.left(name):
            self._timers[name] = later(max(left, owed), self._end_sleep, which)
            return
        if owed or held_for or is_collecting or self._outages.in_suspense:
            self._timers[name] = later(max(owed, _LOOK_AGAIN), self._end_sleep, which, held_for or None)
            return
        expiry = self._expire(name)
        # A call that was sent again is slower this time. The timeout cannot end it from a place behind it.
        if any(map(self._order.expects, self._timeouts.in_flight(expiry))):
            self._order.release(self._slots.keys() - self._results.keys())
        self.put(expiry, None, stored=True)
        # No write is waited for: any later write holds this event too, and a lost sleep costs only time.
        self._bus.emit(ev.Slept(sleep=expiry, place=which.place))

    def _expire(self, name: str, expiry: str | None = None) -> str:
        slot, due = self._slots[name], self._due[name]
        if (expiry := self._timeouts.expire(name, expiry)) != name:
            self.drop([name])
        self._allowed_for.pop(name, None)
        self._latest.pop(name, None)
        self._slots[expiry], self._due[expiry] = slot, due
        return expiry
