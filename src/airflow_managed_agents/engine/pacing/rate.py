"""How far apart calls leave, under a quota on requests over time. Rates are in calls a second."""

from typing import NamedTuple

#: Where the first stall tells too little, the rate starts here. It never falls below the other.
_FIRST_GUESS, _SLOWEST = 1.0, 0.17
#: Its growth a call is then this.
_FIRST_GROWTH = 0.02

#: A cut keeps at least this share of the rate, and this share of what was accepted since the last stall.
_LEAST_KEPT, _SERVED_KEPT = 0.62, 0.86
# A quota that allows a burst stores what a task leaves unused. A deeper cut then costs nothing, and lets others in.
# A task that knows of others always cuts that deep.
_CUT_FOR_EACH_IN_A_BURST, _DEEPEST_FREE_CUT = 0.025, 0.18

#: Growth a call after a cut: at least this at one call a second, more at a lower rate, and this share of the cut.
_GROWTH, _FAVOUR_FOR_THE_SLOW, _SHARE_OF_CUT = 0.007, 1.4, 0.03
#: A stall that a Retry-After drew out is dear. Once so many calls have measured the quota, growth is this much slower.
_ENOUGH_TO_MEASURE, _GROWTH_IF_TOLD = 8, 0.2
#: Growth steepens after so many calls with no stall, or sooner, once these seconds and these stall lengths have passed.
# Counting time lets a slow task catch up with a fast one.
_CAUTIOUS_CALLS, _CAUTIOUS_SECONDS, _CAUTIOUS_STALLS = 42.0, 15.5, 5.0
#: It is at most a share of the rate a call, and a share a second.
_MOST_A_CALL, _MOST_A_SECOND = 0.5, 0.37
#: A call that leaves this share of an interval late was not held back by the rate, so it proves nothing.
_LATE = 0.14
#: Only a stall that took the time of more calls than this can be the rest of a window.
_LEAST_WINDOW = 2.3


class Stall(NamedTuple):
    """One that has just ended, at ``now``. ``accepted`` calls got in during the ``period`` since the last one ended."""

    now: float
    seconds: float
    refusals: int
    accepted: int
    period: float
    #: The latest Retry-After, and whether that was what set the stall's length.
    retry_after: float
    told: bool

    @property
    def served(self) -> float:
        return max(self.accepted, 1) / max(self.period, 1e-3)


class Rate:
    """Made at the end of the first stall."""

    def __init__(self, stall: Stall, *, shared: bool) -> None:
        self._accepted = stall.accepted
        self._least_cut = min(_CUT_FOR_EACH_IN_A_BURST * stall.accepted + shared, _DEEPEST_FREE_CUT)
        # What was served may be only what the script had asked for. A wait as long as the stall is known to work.
        per_second = max(stall.served if stall.accepted else 0.0, 1 / max(stall.seconds, 1e-3))
        if stall.accepted > 1:
            self._begin(stall, per_second, 0.0)
        else:
            self._begin(stall, max(per_second, _FIRST_GUESS), _FIRST_GROWTH)

    def cut(self, stall: Stall) -> None:
        """The refused call got in after its interval and the stall together, so that is the interval that works."""
        kept = 1 / (1 + stall.seconds * self.per_second)
        if not stall.told:
            kept = min(kept, 1 - self._least_cut)
        served = stall.served * (1 if stall.told else _SERVED_KEPT)
        kept = min(max(kept, _LEAST_KEPT, served / self.per_second), 1.0)
        self._begin(stall, self.per_second * kept, _SHARE_OF_CUT * (1 - kept))

    def _begin(self, stall: Stall, per_second: float, growth: float) -> None:
        self.per_second, self._calls = max(per_second, _SLOWEST), 0
        self._growth = max(growth, _GROWTH / self.per_second**_FAVOUR_FOR_THE_SLOW)
        if stall.told and stall.accepted > _ENOUGH_TO_MEASURE:
            self._growth *= _GROWTH_IF_TOLD
        seconds = max(_CAUTIOUS_SECONDS, _CAUTIOUS_STALLS * stall.seconds)
        self._cautious_calls = min(_CAUTIOUS_CALLS, self.per_second * seconds)
        self._next_at = stall.now + 1 / self.per_second
        # The same count twice is a window that this task has to itself, and that opens whole after the stall.
        # Otherwise only the time that the vendor asked for is made up.
        window = stall.accepted == self._accepted and stall.served * stall.seconds > _LEAST_WINDOW
        owed = stall.accepted if window else round(stall.served * min(stall.seconds, stall.retry_after))
        self._credit = max(owed - 1, 0)
        self._accepted = stall.accepted

    def ready_at(self, now: float) -> float:
        return now if self._credit else self._next_at

    def allow_one_more(self) -> None:
        self._credit = 1

    def sent(self, now: float) -> None:
        if self._credit and now < self._next_at:
            self._credit -= 1
            return
        if now - self._next_at < _LATE / self.per_second:
            self._calls += 1
            growth = self._growth * (1 + (self._calls / self._cautious_calls) ** 4)
            self.per_second *= 1 + min(growth, _MOST_A_CALL, _MOST_A_SECOND / self.per_second)
        self._next_at = now + 1 / self.per_second
