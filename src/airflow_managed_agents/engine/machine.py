"""All that the engine takes from outside itself, but for the store. The simulation hands in a virtual machine."""

import random
import time
from collections.abc import Mapping
from typing import Any

from airflow_managed_agents.journal.scratch import DiskMap
from airflow_managed_agents.script.sandbox import Sandbox
from airflow_managed_agents.threads import SerialThread


class Machine:
    """The real one. Delays and durations are not here: they come from the event loop, which is handed in too."""

    chance: random.Random = random.SystemRandom()
    #: No call leaves while more events than this, about two for each call, wait for a write. Tools that answer at
    #: once would otherwise keep the journal's thread from ever running, and a kill would lose all of their answers.
    most_unstored = 2000
    #: Of a table, unless ``max_concurrency`` calls for more.
    most_open_rows = 4096

    def now(self) -> float:
        """Seconds since the epoch."""
        return time.time()

    def thread(self) -> SerialThread:
        return SerialThread()

    def disk_map(self) -> DiskMap[Any, Any]:
        return DiskMap()

    def sandbox(self, limits: Mapping[str, float], max_sleep: float | None = None) -> Sandbox:
        return Sandbox(limits, self.thread(), max_sleep)
