"""An event loop and a machine with no real time, thread or chance, so that a seed decides all that the engine does."""

import asyncio
import atexit
import functools
import random
from contextlib import contextmanager

import pydantic_monty as monty

from airflow_managed_agents.engine.machine import Machine
from airflow_managed_agents.journal.scratch import DiskMap
from airflow_managed_agents.script.sandbox import Sandbox

EPOCH = 1_800_000_000.0


class Hung(Exception):
    """Everything waits, and no timer is set."""


class VirtualLoop(asyncio.BaseEventLoop):
    """Jumps to the next timer instead of waiting for it."""

    def __init__(self):
        super().__init__()
        self._now = 0.0
        self._selector = self

    def time(self):
        return self._now

    def select(self, timeout):
        if timeout is None:
            raise Hung
        self._now += timeout
        return []

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


class InlineThread:
    """Runs each function on the loop itself. ``delay`` gives the virtual seconds that pass before and after it."""

    def __init__(self, delay):
        self._delay = delay

    async def run(self, function, *args):
        await asyncio.sleep(self._delay())
        result = function(*args)
        await asyncio.sleep(self._delay())
        return result

    def close(self):
        pass


@functools.cache
def shared_pool():
    """Starting a Monty worker takes longer than a whole try, so all tries share a few."""
    atexit.register(close_shared_pool)
    return monty.Monty(min_processes=0, max_processes=64).__enter__()


def close_shared_pool():
    if shared_pool.cache_info().currsize:
        shared_pool().__exit__(None, None, None)
        shared_pool.cache_clear()


class UncheckedSandbox(Sandbox):
    """Finds nothing wrong before a script starts. That has no part in replay, and would take most of a try's time."""

    async def failing(self, snippets):
        return set()

    async def unparsable(self, program):
        return None

    async def type_check(self, source, stubs):
        return []


class VirtualMachine(Machine):
    """``epoch`` is the wall clock at the loop's time 0. Moving it is a freeze, or a gap between tries."""

    def __init__(self, seed=0):
        self.chance, self.epoch = random.Random(f"machine {seed}"), EPOCH
        self.write_delay = self.sandbox_delay = lambda: 0.001
        self._loop = VirtualLoop()

    def now(self):
        return self.epoch + self._loop.time()

    def thread(self):
        return InlineThread(lambda: self.write_delay())

    def disk_map(self):
        """So small that a few rows go to disk."""
        return DiskMap(resident=4)

    def sandbox(self, limits, max_sleep=None, kind=UncheckedSandbox):
        return kind(limits, InlineThread(self.sandbox_delay), max_sleep, shared_pool())

    @contextmanager
    def running(self):
        """Yield the loop. On the way out, whatever still runs on it is cancelled, and the clock keeps its time."""
        loop = self._loop
        try:
            yield loop
        finally:
            while tasks := asyncio.all_tasks(loop):
                for task in tasks:
                    task.cancel()
                loop.run_until_complete(asyncio.wait(tasks))
            self.epoch, self._loop = self.now(), VirtualLoop()
            loop.close()
