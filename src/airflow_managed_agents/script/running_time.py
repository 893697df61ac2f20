"""Limits a script's processor time. Monty's own limit is on wall time, which a busy machine uses up."""

import math
import threading
import time
from contextlib import suppress

import psutil

#: A round trip to the host takes little of the worker's time. A loop that reads the clock or sleeps is mostly those.
_ROUND_TRIP = 100e-6
#: What a call may take, with the locks and timeouts around it. ``max_calls`` bounds those.
_FOR_A_CALL = 3e-3
_LOOK_EVERY = 0.1


class RunningTime:
    """The seconds that one run of a script has left."""

    def __init__(self, limit: float) -> None:
        self.left, self.is_up = limit, False

    def count_round_trip(self, calls: int) -> None:
        self.spend(_ROUND_TRIP - calls * _FOR_A_CALL)

    def spend(self, seconds: float) -> None:
        self.left -= seconds
        self.is_up |= self.left < 0


class Watchdog:
    """Charges a worker's time to the script that has it, and kills the worker once that is over its limit."""

    def __init__(self) -> None:
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._worker: psutil.Process | None = None
        self._charged: RunningTime | None = None
        self._used = self._since = 0.0

    def watch(self, pid: int | None, charged: RunningTime | None) -> None:
        with self._lock, suppress(psutil.Error):  # It has ended.
            self._charged = None
            if pid and charged and charged.left < math.inf:
                if (before := self._worker) is None or before.pid != pid:
                    self._worker = psutil.Process(pid)
                    if before is None:
                        threading.Thread(target=self._look, daemon=True).start()
                    self._used = _seconds(self._worker)
                self._charged, self._since = charged, time.monotonic()

    def stop(self) -> None:
        self._stopped.set()

    def _look(self) -> None:
        while not self._stopped.wait(_LOOK_EVERY):
            with self._lock, suppress(psutil.Error):
                assert self._worker
                before, self._used = self._used, _seconds(self._worker)
                if charged := self._charged:
                    # Other scripts may have had the worker since the last look.
                    charged.spend(min(self._used - before, time.monotonic() - self._since))
                    if charged.is_up:
                        self._worker.kill()


def _seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system
