"""The quota of a fake agent."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from airflow_managed_agents.toolsets.rates import read_rate


class Quota:
    """A rate such as ``"5/s"``, which holds for any stretch of that length, or a number of calls at once."""

    def __init__(self, quota: str | int | None) -> None:
        at_once = isinstance(quota, int) and not isinstance(quota, bool) and quota > 0
        self._at_once = quota if at_once else None
        self._rate = None if at_once else read_rate(quota, "quota, unless it is a number of calls at once,")
        self._admitted: deque[float] = deque(maxlen=self._rate.calls if self._rate else 0)
        self._running = 0
        self._lock = threading.Lock()

    @contextmanager
    def request(self, now: float) -> Iterator[bool]:
        """Yield whether it is let in."""
        with self._lock:
            rate, admitted = self._rate, self._admitted
            spent = rate is not None and len(admitted) == rate.calls and now < admitted[0] + rate.seconds
            if allowed := not spent and self._running != self._at_once:
                admitted.append(now)
                self._running += 1
        try:
            yield allowed
        finally:
            with self._lock:
                self._running -= allowed
