"""Whether an agent is taken to be down, and when it is probed. Nothing here does I/O or reads a clock."""

import math
from collections.abc import Callable

#: This many outages in a row, and the agent gets only probes.
OUTAGES_IN_A_ROW = 5
LONGEST_BACKOFF = 30.0


def backoff(earlier: int, chance: float) -> float:
    """The seconds to wait after ``earlier`` waits that did not help. ``chance`` is a random number from 0 to 1."""
    return min(0.5 * 2.0 ** min(earlier, 10), LONGEST_BACKOFF) * (1 + chance) / 2


class Health:
    """An agent that is down is sent one call now and then, as a probe. Any response brings it up again."""

    def __init__(self, chance: Callable[[], float]) -> None:
        self._chance = chance
        self.outages = 0
        #: The error with which it was taken to be down.
        self.down: Exception | None = None
        self.probe_at = -math.inf
        self._probes = self._owed = 0

    @property
    def spent(self) -> bool:
        """It is down, and has had the probes that are worth keeping a try alive for."""
        return self.down is not None and self._probes >= self._owed

    def responded(self) -> None:
        self.outages, self.down, self.probe_at = 0, None, -math.inf

    def go_down(self, error: Exception, now: float, owed: int) -> None:
        """``owed`` is how many probes it gets even if the try has no other work."""
        self.down, self._probes, self._owed = error, 0, owed
        self.probe_at = now + backoff(0, self._chance())

    def probed(self, now: float) -> None:
        self._probes += 1
        self.probe_at = now + backoff(self._probes, self._chance())

    def put_off(self, until: float) -> None:
        """Send no probe before ``until``, which is too far off for a try to wait for."""
        self.probe_at, self._owed = max(self.probe_at, until), 0
