"""A quota that the user has stated."""

import math
from collections import deque

# Requests take unequal times to reach a vendor, so two that leave a whole period apart could arrive within one.
_MARGIN_SHARE, _MARGIN_SECONDS = 0.005, 0.01


class Ration:
    """Lets at most ``calls`` leave in any ``seconds``. They may leave together, as a vendor's window allows."""

    def __init__(self, calls: int, seconds: float) -> None:
        self._period = seconds * (1 + _MARGIN_SHARE) + _MARGIN_SECONDS
        self._left_at: deque[float] = deque(maxlen=calls)

    @property
    def ready_at(self) -> float:
        return self._left_at[0] + self._period if len(self._left_at) == self._left_at.maxlen else -math.inf

    def take(self, now: float) -> None:
        self._left_at.append(now)
