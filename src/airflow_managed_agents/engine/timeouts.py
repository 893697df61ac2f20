"""
How much of each of a script's timeouts is used up. Nothing here does I/O.

A timeout limits the calls that its task waits for, through any tasks in between. Its clock stands still while one of
them is with us and not with its agent: queued, throttled, backing off, or answered and not yet delivered. It is up all
the same once one call alone has been in flight for that long, since calls that hang can be what keeps the others
queued. A timeout that limits no call or sleep, such as one on a queue, may be waiting for any call, so it goes by all
of them.
"""

import math
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from airflow_managed_agents.engine.call import Call, State
from airflow_managed_agents.replay.identity import expiry_after, expiry_over
from airflow_managed_agents.script.steps import Sleep

#: Less than this is rounding. A timeout that stands still looks again no sooner than the other.
_NOTHING, _LOOK_AGAIN = 1e-6, 0.05


class _Watch:
    """Over some calls."""

    def __init__(self) -> None:
        #: ``None`` stands for the script itself.
        self.kept: set[Call | None] = set()
        #: Since when, oldest first.
        self.in_flight: dict[Call, float] = {}
        self._stood_still, self._since = 0.0, 0.0

    def stood_still(self, now: float) -> float:
        return self._stood_still + (now - self._since if self.kept else 0.0)

    def keep(self, what: Call | None, now: float, is_kept: bool) -> None:
        self._stood_still, self._since = self.stood_still(now), now
        (self.kept.add if is_kept else self.kept.discard)(what)

    def update(self, call: Call, now: float, *, gone: bool = False) -> None:
        self.keep(call, now, call.state is not State.SENT and not gone)
        self.in_flight.pop(call, None)
        if call.state is State.SENT and not gone:
            self.in_flight[call] = now - call.waited


@dataclass(slots=True, eq=False)
class _Timeout:
    slot: int
    seconds: float
    began: float
    watch: _Watch
    #: Added to the watch's ``stood_still``, it gives the timeout's.
    offset: float
    #: The names of the calls that it limits and that the script still waits for, oldest first. With each, how many
    #: timeouts of its length came to limit that call before it did.
    calls: dict[str, int] = field(default_factory=dict)
    #: The same of the last call that left it with none.
    last: tuple[str, int] | None = None
    #: It is up, and then the script has been told so.
    is_up: bool = False
    expired: bool = False


class Timeouts:
    def __init__(self, scope: str, now: Callable[[], float]) -> None:
        self._scope, self._now, self._all = scope, now, _Watch()
        #: By slot, all that the script waits for. A sleep or a timeout is given by its name.
        self.calls: dict[int, Call] = {}
        self.sleeps: dict[int, str] = {}
        self._timeouts: dict[str, _Timeout] = {}
        self._over: dict[Call, list[_Timeout]] = {}
        #: By length, how many timeouts have come to limit each call.
        self._counts: dict[Call, dict[float, int]] = {}
        #: Those whose oldest call may have changed.
        self._changed: dict[_Timeout, None] = {}
        #: Whether any has expired, and whether one that limits no call of its own was in the latest delivery.
        self.any_expired = self._expired_over_all = False

    def watch(self, slot: int, call: Call) -> None:
        self.calls[slot], call.on_move = call, self._update
        self._update(call)

    def start(self, sleep: Sleep, name: str) -> None:
        self.sleeps[sleep.slot], now = name, self._now()
        if sleep.is_timeout:
            self._timeouts[name] = _Timeout(sleep.slot, sleep.seconds, now, self._all, -self._all.stood_still(now))

    def limit(self, slot: int, timeouts_slot: int) -> None:
        if (timeout := self._timeouts.get(self.sleeps.get(timeouts_slot, ""))) is None:
            return
        if timeout.watch is self._all:
            timeout.watch, timeout.offset = _Watch(), timeout.offset + self._all.stood_still(self._now())
        if call := self.calls.get(slot):
            earlier = self._over.get(call, ())
            self._over[call] = [*(each for each in earlier if each.expired or each.slot in self.sleeps), timeout]
            counts = self._counts.setdefault(call, {})
            timeout.calls.setdefault(call.name, count := counts.get(timeout.seconds, 0))
            counts[timeout.seconds], self._changed[timeout] = count + 1, None
            timeout.watch.update(call, self._now())

    def end(self, slots: Iterable[int], *, delivered: bool = False) -> None:
        self._expired_over_all &= not delivered
        for slot in slots:
            if call := self.calls.pop(slot, None):
                self._update(call, gone=True)
                self._counts.pop(call, None)
                for each in self._over.pop(call, ()):
                    if (count := each.calls.pop(call.name, None)) is not None and not each.calls:
                        each.last = call.name, count
                    self._changed[each] = None
                call.on_move = None
            elif (timeout := self._timeouts.pop(self.sleeps.pop(slot, ""), None)) and delivered:
                timeout.expired = self.any_expired = True
                self._expired_over_all |= timeout.watch is self._all

    @contextmanager
    def standing_still(self) -> Iterator[None]:
        """For a row's step, which waits for a worker while other rows compute."""
        watches = {timeout.watch for timeout in self._timeouts.values()}
        for watch in watches:
            watch.keep(None, self._now(), True)
        try:
            yield
        finally:
            for watch in watches:
                watch.keep(None, self._now(), False)

    def has_timed_out(self, call: Call) -> bool:
        """Whether it is a timeout for which the script cancels this call."""
        return self._expired_over_all or any(timeout.expired for timeout in self._over.get(call, ()))

    def is_ending(self, call: Call) -> bool:
        """Whether a timeout over this call is up, and the script has yet to be told."""
        return any(each.is_up and not each.expired for each in self._over.get(call, ()))

    def in_flight(self, name: str) -> Iterator[str]:
        """The names of the calls that are using a timeout up."""
        return (call.name for call in (self._timeouts[name].watch.in_flight if name in self._timeouts else ()))

    def expire(self, name: str, expiry: str | None = None) -> str:
        """A sleep or a timeout is up. Return the name under which the script is told so."""
        if (timeout := self._timeouts.get(name)) is None:
            return name
        expiry = expiry or [name, *self._expiries(timeout)][-1]
        timeout.is_up, self.sleeps[timeout.slot], self._timeouts[expiry] = True, expiry, self._timeouts.pop(name)
        return expiry

    def recorded_in(self, ended: Container[str]) -> Iterator[tuple[str, str]]:
        """Yield the name and the expiry of each timeout that has come to where it expired in an earlier pass."""
        changed, self._changed = self._changed, {}
        for timeout in changed:
            is_running = timeout.slot in self.sleeps and not timeout.is_up
            if is_running and (expiry := next(filter(ended.__contains__, self._expiries(timeout)), None)):
                yield self.sleeps[timeout.slot], expiry

    def _expiries(self, timeout: _Timeout) -> Iterator[str]:
        """Its name had it expired while it last limited no call, and then that for the calls that it limits now."""
        if timeout.last:
            yield expiry_after(self._scope, timeout.seconds, *timeout.last)
        if oldest := next(iter(timeout.calls.items()), None):
            yield expiry_over(self._scope, timeout.seconds, *oldest)

    def left(self, name: str) -> float:
        """The seconds until it is worth asking again, or 0 if it is up or is no timeout."""
        if (timeout := self._timeouts.get(name)) is None:
            return 0.0
        now, watch = self._now(), timeout.watch
        oldest = max(next(iter(watch.in_flight.values()), now), timeout.began)
        used = max(now - timeout.began - watch.stood_still(now) - timeout.offset, now - oldest)
        left = timeout.seconds - used
        return 0.0 if left < _NOTHING else max(left, _LOOK_AGAIN) if watch.kept and not watch.in_flight else left

    def spent(self, name: str) -> tuple[list[float], float] | None:
        """For a timeout: what ``Deferred`` keeps of it, and the seconds until it is up if nothing moves."""
        if (timeout := self._timeouts.get(name)) is None:
            return None
        now, watch = self._now(), timeout.watch
        used = now - timeout.began - watch.stood_still(now) - timeout.offset
        in_flight = now - max(min(watch.in_flight.values()), timeout.began) if watch.in_flight else -math.inf
        left = timeout.seconds - max(in_flight, -math.inf if watch.kept else used)
        return [now - timeout.began, used, not watch.kept], left

    def take_over(self, name: str, spent: list[float], away: float) -> None:
        """Go on with a timeout that was ``spent`` so far when the try deferred, so many seconds ago."""
        timeout, now, (age, used, runs) = self._timeouts[name], self._now(), spent
        timeout.began = now - age - away
        timeout.offset = age + away - (used + away * runs) - timeout.watch.stood_still(now)

    def _update(self, call: Call, *, gone: bool = False) -> None:
        now = self._now()
        for watch in (self._all, *(timeout.watch for timeout in self._over.get(call, ()))):
            watch.update(call, now, gone=gone)
