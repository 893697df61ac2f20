"""
How much of each of a script's timeouts is used up. Nothing here does I/O.

A timeout limits the calls that its task waits for, through any tasks in between. Its clock stands still while one of
them is with us and not with its agent: queued, throttled, backing off, or answered and not yet delivered. It is up all
the same once one call alone has been in flight for that long, since calls that hang can be what keeps the others
queued. A timeout that limits no call or sleep, such as one on a queue, may be waiting for any call, so it goes by all
of them.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from airflow_managed_agents.engine.call import Call, State
from airflow_managed_agents.script.steps import Sleep

#: Less than this is rounding. A timeout that stands still looks again no sooner than the other.
_NOTHING, _LOOK_AGAIN = 1e-6, 0.05


class _Watch:
    """Over some calls."""

    def __init__(self) -> None:
        self.kept: set[Call] = set()
        #: Since when, oldest first.
        self.in_flight: dict[Call, float] = {}
        self._stood_still, self._since = 0.0, 0.0

    def stood_still(self, now: float) -> float:
        return self._stood_still + (now - self._since if self.kept else 0.0)

    def update(self, call: Call, now: float, *, gone: bool = False) -> None:
        self._stood_still, self._since = self.stood_still(now), now
        self.kept.discard(call)
        self.in_flight.pop(call, None)
        if call.state is State.SENT and not gone:
            self.in_flight[call] = now
        elif not gone:
            self.kept.add(call)


@dataclass(slots=True)
class _Timeout:
    name: str
    seconds: float
    began: float
    watch: _Watch
    #: Added to the watch's ``stood_still``, it gives the timeout's.
    offset: float
    expired: bool = False


class Timeouts:
    def __init__(self, now: Callable[[], float]) -> None:
        self._now, self._all = now, _Watch()
        #: By slot, all that the script waits for. A sleep or a timeout is given by its name.
        self.calls: dict[int, Call] = {}
        self.sleeps: dict[int, str] = {}
        self._timeouts: dict[str, _Timeout] = {}
        self._over: dict[Call, list[_Timeout]] = {}

    def watch(self, slot: int, call: Call) -> None:
        self.calls[slot], call.on_move = call, self._update
        self._update(call)

    def start(self, sleep: Sleep, name: str) -> None:
        self.sleeps[sleep.slot], now = name, self._now()
        if sleep.is_timeout:
            self._timeouts[name] = _Timeout(name, sleep.seconds, now, self._all, -self._all.stood_still(now))

    def limit(self, slot: int, timeouts_slot: int) -> None:
        if (timeout := self._timeouts.get(self.sleeps.get(timeouts_slot, ""))) is None:
            return
        if timeout.watch is self._all:
            timeout.watch, timeout.offset = _Watch(), timeout.offset + self._all.stood_still(self._now())
        if call := self.calls.get(slot):
            self._over[call] = [
                *(each for each in self._over.get(call, ()) if each.expired or self._runs(each)),
                timeout,
            ]
            timeout.watch.update(call, self._now())

    def end(self, slots: Iterable[int], *, delivered: bool = False) -> None:
        for slot in slots:
            if call := self.calls.pop(slot, None):
                self._update(call, gone=True)
                self._over.pop(call, None)
                call.on_move = None
            elif timeout := self._timeouts.pop(self.sleeps.pop(slot, ""), None):
                timeout.expired = delivered

    def expired_over(self, slot: int) -> list[str]:
        """The names of the timeouts that limit this call and are up."""
        return [timeout.name for timeout in self._over.get(self.calls[slot], ()) if timeout.expired]

    def left(self, name: str) -> float:
        """The seconds until it is worth asking again, or 0 if it is up or is no timeout."""
        if (timeout := self._timeouts.get(name)) is None:
            return 0.0
        now, watch = self._now(), timeout.watch
        oldest = max(next(iter(watch.in_flight.values()), now), timeout.began)
        used = max(now - timeout.began - watch.stood_still(now) - timeout.offset, now - oldest)
        left = timeout.seconds - used
        return 0.0 if left < _NOTHING else max(left, _LOOK_AGAIN) if watch.kept and not watch.in_flight else left

    def _runs(self, timeout: _Timeout) -> bool:
        return timeout.name in self._timeouts

    def _update(self, call: Call, *, gone: bool = False) -> None:
        now = self._now()
        for watch in (self._all, *(timeout.watch for timeout in self._over.get(call, ()))):
            watch.update(call, now, gone=gone)
