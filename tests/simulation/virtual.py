"""Takes real time, threads and chance out of the engine, so that a seed decides everything."""

import asyncio
import functools
import random
import types
import uuid
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from unittest.mock import patch

import pydantic_monty as monty

from airflow_managed_agents.journal import format
from airflow_managed_agents.workflow import dispatch, driver, instrument, recorder, run, sandbox

EPOCH = 1_800_000_000.0
#: The try on whose behalf the running code acts.
current_try = ContextVar("current_try")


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


def _inline_thread(rng, delays):
    class InlineThread:
        async def run(self, function, *args):
            await asyncio.sleep(rng.choice(delays))
            result = function(*args)
            await asyncio.sleep(rng.choice(delays))
            return result

        def close(self):
            pass

    return InlineThread


async def _no_checks(*args, **options):
    pass


class _SharedPool(nullcontext):
    """Starting a Monty worker takes longer than a whole try, so all tries share a few."""

    def __init__(self, pool):
        super().__init__()
        self.checkout = pool.checkout


@contextmanager
def quick_tries():
    """Cut what a try spends before its script starts, none of which has a part in replay."""
    cached = functools.lru_cache(driver.instrument)
    with (
        monty.Monty(min_processes=0, max_processes=16) as pool,
        patch.object(monty, "Monty", lambda **options: _SharedPool(pool)),
        patch.object(run.Run, "_check", _no_checks),
        patch.object(driver, "instrument", lambda script, tools: cached(script, tuple(tools))),
        # So that even a few calls share batches.
        patch.object(instrument, "FEWEST_BATCHES", 2),
        # With inline threads a worker is never busy when its sandbox closes.
        patch.object(sandbox, "os", types.SimpleNamespace(kill=lambda pid, signal: None)),
    ):
        yield


@contextmanager
def virtual(seed):
    """Yield a loop on which the engine is a function of ``seed``."""
    rng, loop = random.Random(f"machine {seed}"), VirtualLoop()
    deliver = sandbox.Sandbox.deliver

    async def watched_deliver(self, results, *args):
        current_try.get().saw(results.values())
        return await deliver(self, results, *args)

    replacements = [
        patch("time.time", lambda: EPOCH + loop.time()),
        patch("uuid.uuid4", lambda: uuid.UUID(int=rng.getrandbits(128))),
        patch.object(dispatch, "random", rng),
        patch.object(recorder, "SerialThread", _inline_thread(rng, rng.choice([(0, 0.005), (0.005, 0.05, 0.4)]))),
        patch.object(sandbox, "SerialThread", _inline_thread(rng, (0, 0, 0.001, 0.03))),
        patch.object(sandbox.Sandbox, "deliver", watched_deliver),
        # With small parts most writes have several, and can be torn.
        patch.object(format, "PART_SIZE", rng.choice([200, format.PART_SIZE, format.PART_SIZE])),
        # What otherwise only a very large fan-out meets.
        patch.object(format, "EVENTS_A_WRITE", rng.choice([2, format.EVENTS_A_WRITE, format.EVENTS_A_WRITE])),
        patch.object(dispatch, "MOST_UNSTORED", rng.choice([3, dispatch.MOST_UNSTORED, dispatch.MOST_UNSTORED])),
    ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(replacement)
        try:
            yield loop
        finally:
            while tasks := asyncio.all_tasks(loop):
                for task in tasks:
                    task.cancel()
                loop.run_until_complete(asyncio.wait(tasks))
            loop.close()
