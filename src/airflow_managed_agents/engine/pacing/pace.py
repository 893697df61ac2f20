"""Takes one tool through its stalls, and decides from each which kind of quota it has."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from airflow_managed_agents.engine.pacing.rate import Rate, Stall
from airflow_managed_agents.engine.pacing.slots import Slots

#: A stall's first pause: the least of this many seconds, this share of the rate's interval, and a Retry-After.
_FIRST_PAUSE, _FIRST_PAUSE_SHARE = 0.15, 0.06
#: Each later one is this many times longer, and at least as long as the stall so far, up to a limit in seconds.
_PAUSE_GROWTH, _LONGEST_PAUSE = 2.2, 9.4
#: Probes come closer together as the deadline nears, down to this many seconds.
_LAST_PAUSES = 1.5
#: Stalls repeat. So the first pause is at least a share of the last one, and more of it until a window would reopen.
_SHARE_OF_LAST_STALL, _SHARE_OF_WINDOW = 0.25, 0.96
#: Under a quota on calls in flight, it is a landing that ends a stall. A pause is then this share of a call's time.
_SHARE_OF_A_CALL = 0.88
_JITTER = 0.03
#: One stall can mislead, so the kind of quota is a belief: above 0 for calls in flight, below for a rate. The table
#: gives the next one, after a stall that a landing ended and after any other. That one is the surer sign.
_BELIEF_AFTER = {
    True: {-5: -4, -4: -3, -3: -2, -2: -1, -1: 1, 0: 1, 1: 2, 2: 3, 3: 3},
    False: {-5: -5, -4: -5, -3: -5, -2: -5, -1: -5, 0: -4, 1: -3, 2: -2, 3: 1},
}
#: Before the first throttle, the calls before a gap of this many seconds say nothing of the quota.
_IDLE = 30.0


class Send(NamedTuple):
    """When a request left, and how many refusals had been acted on by then."""

    at: float
    refusals: int


@dataclass(slots=True)
class _Stalled:
    """``held`` calls were in flight at its latest refusal. ``probe`` has left since, and was one of ``level``."""

    began: float
    refusals: int = 0
    refused_at: float = 0.0
    paused_until: float = 0.0
    held: int = 0
    #: The refusals so far fit a quota on calls in flight, so a landing ends the pause.
    for_slots: bool = False
    probe: float | None = None
    level: int = 0


class Pace:
    """A request counts as accepted until it is refused, since an answer can take an hour and a refusal takes none."""

    def __init__(self, chance: Callable[[], float]) -> None:
        self._chance = chance
        self._rate: Rate | None = None
        self._slots: Slots | None = None
        self._stall: _Stalled | None = None
        #: Its very first requests were refused, so somebody else is using the quota.
        self._shared = False
        self._belief = self._refusals = self._in_flight = self._peak = self._accepted = 0
        #: When the last stall ended, and how long it took.
        self._opened_at = self._stalled_for = 0.0
        #: The time from one stall's end to the next one's. A window that the task did not fill brings no stall.
        self._cycle = math.inf
        #: How long a refusal and an accepted call have taken of late, and when the last request left.
        self._refusal_time = self._call_time = 0.0
        self._sent_at = -math.inf
        #: The latest Retry-After, and the end of the longest.
        self._retry_after, self.asked_until = 0.0, -math.inf

    @property
    def was_throttled(self) -> bool:
        return self._refusals > 0

    @property
    def stalled(self) -> bool:
        return self._stall is not None

    def stalled_for(self, now: float) -> float:
        return now - self._stall.began if self._stall else 0.0

    def ready_at(self, now: float) -> float:
        """When the next call may leave. Infinite if one must end first."""
        if not self._refusals:
            return now
        if stall := self._stall:
            if stall.probe is None:
                return max(self.asked_until, self._next_probe(stall, now))
            if now < self._accepted_at(stall.probe):
                return max(self.asked_until, self._accepted_at(stall.probe))
            self._reopen(stall, stall.probe)
        if self._slots and self._slots.full(self._in_flight):
            return math.inf
        if self._slots and self._slots.on_trial(self._in_flight):
            # Right behind another call, a rate would refuse it too, and would pass for a quota on calls in flight.
            return max(self.asked_until, self._sent_at + self._call_time / (self._in_flight + 1))
        return max(self.asked_until, self._rate.ready_at(now) if self._rate else now)

    def sent(self, now: float) -> Send:
        if not self._refusals and now - self._sent_at > _IDLE:
            self._opened_at, self._accepted = now, 0
        self._sent_at = now
        self._in_flight += 1
        self._accepted += 1
        if self._stall:
            self._stall.probe, self._stall.level = now, self._in_flight
        elif self._rate:
            self._rate.sent(now)
        return Send(now, self._refusals)

    def ended(self, send: Send, now: float) -> None:
        """A request has ended, and was not refused."""
        self._call_time = now - send.at
        if (stall := self._stall) is None:
            self._peak = max(self._peak, self._in_flight)
            if self._slots:
                self._slots.ended(self._in_flight)
            elif self._rate and not self._belief:
                self._rate.allow_one_more()
        elif stall.probe is not None and now < self._accepted_at(stall.probe):
            stall.level -= 1  # At the vendor, it may have ended before the probe arrived.
        self._in_flight -= 1

    def refused(self, send: Send, now: float, retry_after: float, deadline: float) -> None:
        """A request was throttled. The next probe leaves by ``deadline``, unless a Retry-After forbids that."""
        self._in_flight -= 1
        self._accepted -= 1
        self._retry_after, self.asked_until = retry_after, max(self.asked_until, now + retry_after)
        stall = self._stall
        if send.refusals == self._refusals:  # Otherwise it left before an earlier refusal was acted on.
            self._refusals += 1
            self._refusal_time = max(now - send.at, self._refusal_time * 0.8)
            stall = self._stall = stall or _Stalled(send.at)
            stall.paused_until = now + self._pause(stall, now) * (1 + _JITTER * (2 * self._chance() - 1))
            # A landing that did not let a probe in speaks against a quota on calls in flight.
            stall.for_slots &= self._belief >= 0 and stall.level > stall.held
            stall.refusals, stall.refused_at, stall.probe = stall.refusals + 1, now, None
        if stall and stall.probe is None:
            stall.held = self._in_flight
            # A probe is of no use while the requests before it are still being refused.
            stall.paused_until = max(stall.paused_until, now + self._first_pause() * (1 - _JITTER))
            if (left := deadline - now) > 0:
                longest = max(left / 2, _LAST_PAUSES) if stall.refusals > 1 else left
                stall.paused_until = min(stall.paused_until, deadline, now + longest)
            if stall.refusals == 1:
                stall.for_slots = stall.held >= self._peak - (self._belief >= 0)
            stall.for_slots &= stall.held > 0

    def _next_probe(self, stall: _Stalled, now: float) -> float:
        if stall.for_slots and self._in_flight < stall.held:
            return now
        patience = _SHARE_OF_A_CALL * self._call_time if stall.for_slots and self._slots else 0.0
        return max(stall.paused_until, stall.refused_at + patience)

    def _accepted_at(self, sent: float) -> float:
        return sent + 2 * self._refusal_time + 0.001

    @property
    def _interval(self) -> float:
        return 1 / self._rate.per_second if self._rate else math.inf

    def _first_pause(self) -> float:
        return min(_FIRST_PAUSE, _FIRST_PAUSE_SHARE * self._interval, self._retry_after or math.inf)

    def _pause(self, stall: _Stalled, now: float) -> float:
        first, interval = self._first_pause(), self._interval
        if stall.refusals:
            grown = first * _PAUSE_GROWTH ** min(stall.refusals, 30)
            return min(max(grown, now - stall.began), _LONGEST_PAUSE)
        window = min(self._stalled_for, (self._opened_at - now) % self._cycle)
        return max(first, _SHARE_OF_WINDOW * window, _SHARE_OF_LAST_STALL * min(self._stalled_for, interval))

    def _reopen(self, stall: _Stalled, probe: float) -> None:
        """The probe was accepted."""
        told = self.asked_until + 2 * _JITTER * self._retry_after >= stall.paused_until
        accepted, undecided = max(self._accepted - 1, 0), self._belief == 0
        freed = stall.for_slots and stall.level <= stall.held
        # A Retry-After gives calls time to land whatever the quota is, so that is no news once there is a belief.
        if accepted if undecided else not (freed and told):
            self._belief = _BELIEF_AFTER[freed][self._belief]
        self._shared |= undecided and not accepted
        self._stalled_for, period = probe - stall.began, probe - self._opened_at
        self._cycle = max(period / max(round(period / self._cycle), 1), self._stalled_for, 1e-3)
        ended = Stall(probe, self._stalled_for, stall.refusals, accepted, period, self._retry_after, told)
        self._slots = Slots(stall.held, sure=self._belief > 1) if self._belief > 0 else None
        if self._slots:
            self._rate = None
        elif self._rate and not undecided:
            self._rate.cut(ended)
        else:
            self._rate = Rate(ended, shared=self._shared)
        self._stall, self._opened_at, self._accepted, self._peak = None, probe, 1, stall.held if freed else stall.level
