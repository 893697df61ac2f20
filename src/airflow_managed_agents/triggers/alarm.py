"""
When to wake a deferred task. It does no I/O and reads no clock: times are handed in, as seconds since the epoch.

- Nothing rings within ``LEAST_DEFERRAL`` of the deferral. That overrules all that follows.
- It rings at the deadline, and as soon as a run has ended and no other ending can be seen.
- Otherwise an ending waits for others, since each waking costs a worker's start and a replay.
- A run that cannot be seen has a timer. Both that and the wait for other endings grow with the age of the wait, so
  a restart of the triggerer loses nothing.
- Where a vendor forgets a finished run after ``kept_for`` seconds, it rings within half of that from when the run
  was last known to be going. The other half is for finding a worker.
"""

import math
from collections.abc import Mapping
from typing import Literal

Why = Literal["ended", "deadline", "timer"]

#: Airflow fails the try of a task that is queued again before its last process has exited.
LEAST_DEFERRAL = 30.0
_LONGEST_GATHERING = 180.0
_LONGEST_TIMER = 900.0
#: For the replies of the last look that is waited for.
_REPLY_SECONDS = 3.0


class Alarm:
    """
    Is told what each poll showed, and says when to wake the task.

    :param kept_for: For each call whose run is waited for, how long its vendor keeps a finished run, if that is known.
    """

    def __init__(
        self,
        kept_for: Mapping[str, float | None],
        *,
        deferred_at: float,
        waiting_since: float,
        until: float | None,
        poll_interval: float,
    ) -> None:
        self._kept_for = {call: seconds or math.inf for call, seconds in kept_for.items()}
        self._deferred_at, self._waiting_since, self._until = deferred_at, waiting_since, until
        #: The seconds from one look to the next.
        self.interval = min(poll_interval, min(self._kept_for.values(), default=math.inf) / 4)
        #: The calls whose runs have ended.
        self.ended: set[str] = set()
        self._watched = set(kept_for)
        self._last_going = dict.fromkeys(kept_for, deferred_at)
        self._running: set[str] = set()
        self._timers: dict[str, float] = {}
        self._first_ending = self._gathered = math.inf

    @property
    def running(self) -> list[str]:
        """The calls whose last poll showed a run that was going."""
        return sorted(self._running)

    def saw_running(self, call: str, now: float) -> None:
        self._last_going[call] = now
        self._running.add(call)
        self._timers.pop(call, None)

    def saw_ended(self, call: str, now: float) -> None:
        self.ended.add(call)
        self._watched.discard(call)
        self._running.discard(call)
        self._timers.pop(call, None)
        # Whole looks only: between two there is nothing to learn.
        wanted = max(1, math.ceil((now - self._waiting_since) / 10 / self.interval))
        room = min(_LONGEST_GATHERING, self._safe_until(call) - now - _REPLY_SECONDS)
        looks = min(wanted, room // self.interval)
        self._first_ending = min(self._first_ending, now)
        self._gathered = min(self._gathered, now + looks * self.interval + _REPLY_SECONDS if looks > 0 else now)

    def poll_failed(self, call: str, now: float) -> None:
        """The run gets a timer, which leaves room for two more polls. One that succeeds takes it away."""
        self._running.discard(call)
        patient = max(self._timer(self._last_going[call]), now + 2 * self.interval + _REPLY_SECONDS)
        self._timers.setdefault(call, min(patient, now + _LONGEST_TIMER, self._safe_until(call)))

    def cannot_poll(self, call: str) -> None:
        self._watched.discard(call)
        self._running.discard(call)
        self._timers[call] = min(self._timer(self._last_going[call]), self._safe_until(call))

    def rings(self) -> tuple[float, Why]:
        """When to wake the task if nothing more is learnt, and why. The time may be past, or infinite."""
        causes: list[tuple[float, Why]] = [
            (self._gathered if self._watched else self._first_ending, "ended"),
            (math.inf if self._until is None else self._until, "deadline"),
            (min(self._timers.values(), default=math.inf), "timer"),
        ]
        if not self._kept_for and self._until is None:
            causes.append((self._timer(self._deferred_at), "timer"))
        earliest = self._deferred_at + LEAST_DEFERRAL
        return min(((max(at, earliest), why) for at, why in causes), key=lambda cause: cause[0])

    def _timer(self, start: float) -> float:
        return start + min((start - self._waiting_since) / 2, _LONGEST_TIMER)

    def _safe_until(self, call: str) -> float:
        return self._last_going[call] + self._kept_for[call] / 2
