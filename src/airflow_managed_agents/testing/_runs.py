"""The remote runs of fakes. They go by the event loop's clock, and outlast the loop that started them."""

import asyncio
import uuid
from typing import Any
from weakref import WeakValueDictionary

#: By id, for as long as the fake that started them exists. A fake that is built from a recipe finds them here.
RUNS: "WeakValueDictionary[str, FakeRun]" = WeakValueDictionary()


class FakeRun:
    """One request's work. ``record`` is its ``FakeCall``, and ``script`` and ``position`` say what it will answer."""

    def __init__(self, record: Any, script: Any, position: int, seconds: float) -> None:
        self.record, self.script, self.position = record, script, position
        self._seconds, self._ends_at = seconds, asyncio.get_running_loop().time() + seconds
        #: Whether its answer or its error has been worked out, which is done once.
        self.is_over = False

    def announced(self) -> str:
        RUNS[run_id := uuid.uuid4().hex] = self
        return run_id

    @property
    def seconds_left(self) -> float:
        if self.is_over or self.record.cancelled:
            return 0.0
        return min(max(self._ends_at - asyncio.get_running_loop().time(), 0.0), self._seconds)
