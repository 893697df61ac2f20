"""What a contender used: time and CPU as seen from inside its process, its sandbox's memory from outside."""

import resource
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import psutil

T = TypeVar("T")
Sample = dict[str, float]

_MB = 10**6


def measure(job: Callable[[], T]) -> tuple[T, Sample]:
    """Run ``job``. Give its ``wall`` and ``cpu`` seconds, children included, and this process's peak ``memory``."""
    children = _children_cpu()
    cpu, began = time.process_time(), time.perf_counter()
    result = job()
    wall, cpu = time.perf_counter() - began, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return result, {"wall": wall, "cpu": cpu + _children_cpu() - children, "memory": peak / _MB}


def sandbox_memory(pid: int) -> float:
    """
    The MB that a process's sandboxes hold now.

    It has to be sampled: the peak that Linux reports for a child starts from the size of its parent.
    """
    with suppress(psutil.Error):
        children = psutil.Process(pid).children(recursive=True)
        return sum(child.memory_info().rss for child in children if "monty" in child.name()) / _MB
    return 0


def _children_cpu() -> float:
    # A child moves from one sum to the other when it is reaped, which another thread may do at any moment.
    while True:
        reaped = _reaped_cpu()
        with suppress(psutil.NoSuchProcess):
            living = sum(sum(child.cpu_times()[:4]) for child in psutil.Process().children(recursive=True))
            if reaped == _reaped_cpu():
                return reaped + living


def _reaped_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
