"""A quota that the user has stated."""

import math
from collections import deque
from collections.abc import Sequence

# Requests take unequal times to reach a vendor, so two that leave a whole period apart could arrive within one.
_MARGIN_SHARE, _MARGIN_SECONDS = 0.005, 0.01


class _Window:
    def __init__(self, calls: int, seconds: float) -> None:
        self._period = seconds * (1 + _MARGIN_SHARE) + _MARGIN_SECONDS
        self._taken_at: deque[float] = deque(maxlen=calls)

    @property
    def ready_at(self) -> float:
        return self._taken_at[0] + self._period if len(self._taken_at) == self._taken_at.maxlen else -math.inf

    def take(self, now: float) -> None:
        self._taken_at.append(now)

    def counted(self, now: float) -> list[float]:
        return [at for at in self._taken_at if at + self._period > now]

    def refill(self, taken_at: Sequence[float]) -> None:
        self._taken_at = deque(taken_at, self._taken_at.maxlen)


class Ration:
    """
    Lets at most ``calls`` leave in any ``seconds``. They may leave together, as a vendor's window allows.

    A call is counted when it starts and again when it leaves, since a slow write of its mark can come between.
    """

    def __init__(self, calls: int, seconds: float) -> None:
        self.starts, self.departures = _Window(calls, seconds), _Window(calls, seconds)

    def take_over(self, departures: Sequence[float]) -> None:
        """Count the calls of an earlier worker. Doing so twice changes nothing."""
        for window in self.starts, self.departures:
            window.refill(departures)
