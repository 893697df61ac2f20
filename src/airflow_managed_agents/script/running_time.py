"""Limits a script's processor time. Monty's own limit is on wall time, which a busy machine uses up."""

import math
import threading
from contextlib import suppress

import psutil

#: A round trip to the host takes little of the worker's time. A loop that reads the clock or sleeps is mostly those.
_ROUND_TRIP = 100e-6
#: What a call may take, with the locks and timeouts around it. ``max_calls`` bounds those.
_FOR_A_CALL = 3e-3
_LOOK_EVERY = 0.1


class RunningTime:
    """Watches one worker process from a thread, until :meth:`stop`, and kills it once it is over its limit."""

    def __init__(self, pid: int | None, limit: float) -> None:
        self._left, self._stopped = limit, threading.Event()
        self.is_up = False
        if pid and limit < math.inf:
            worker = psutil.Process(pid)
            threading.Thread(target=self._watch, args=(worker, _seconds(worker)), daemon=True).start()

    def count_round_trip(self, calls: int) -> None:
        self._left += calls * _FOR_A_CALL - _ROUND_TRIP
        self.is_up |= self._left < 0

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self, worker: psutil.Process, began: float) -> None:
        with suppress(psutil.Error):  # It has ended.
            while not self._stopped.wait(_LOOK_EVERY):
                if _seconds(worker) - began > self._left:
                    self.is_up = True
                    worker.kill()
                    return


def _seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system
