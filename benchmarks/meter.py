"""What a contender used: time and CPU as seen from inside its process, its sandbox's memory from outside."""

import resource
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import psutil

T = TypeVar("T")
Sample = dict[str, float]

_MB = 10**6


def measure(job: Callable[[], T], servers: Sequence[int] = ()) -> tuple[T, Sample]:
    """
    Run ``job``. Give its ``wall`` and ``cpu`` seconds, and this process's peak ``memory``.

    :param servers: Processes that work for it, with their descendants. Their CPU is part of ``cpu``, as is that of
        this process's children, and is also given as ``server_cpu``. ``server_memory`` is what they hold at the end.
    """
    children, served = _children_cpu(), _cpu_of(_serving(servers))
    cpu, began = time.process_time(), time.perf_counter()
    result = job()
    wall, cpu = time.perf_counter() - began, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    sample = {"wall": wall, "cpu": cpu + _children_cpu() - children, "memory": peak / _MB}
    if processes := _serving(servers):
        sample |= {"server_cpu": _cpu_of(processes) - served, "server_memory": _memory_of(processes) / _MB}
        sample["cpu"] += sample["server_cpu"]
    return result, sample


def a_call(sample: Sample, calls: int) -> Sample:
    """Its CPU figures in microseconds a call."""
    return {f"{name}_a_call": sample[name] / calls * 1e6 for name in ("cpu", "server_cpu") if name in sample}


def sandbox_memory(pid: int) -> float:
    """
    The MB that a process's sandboxes hold now.

    It has to be sampled: the peak that Linux reports for a child starts from the size of its parent.
    """
    with suppress(psutil.Error):
        children = psutil.Process(pid).children(recursive=True)
        return sum(child.memory_info().rss for child in children if "monty" in child.name()) / _MB
    return 0


def _serving(pids: Sequence[int]) -> set[psutil.Process]:
    """A task is itself a descendant of Airflow's scheduler."""

    def family(pid: int | None) -> set[psutil.Process]:
        return {(process := psutil.Process(pid)), *process.children(recursive=True)}

    return {member for pid in pids for member in family(pid)} - family(None)


def _cpu_of(processes: set[psutil.Process]) -> float:
    return _sum(processes, lambda process: sum(process.cpu_times()[:4]))


def _memory_of(processes: set[psutil.Process]) -> float:
    """A page that forked processes share counts once."""
    return _sum(processes, lambda process: process.memory_full_info().pss)


def _sum(processes: set[psutil.Process], read: Callable[[psutil.Process], float]) -> float:
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += read(process)
    return total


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
