"""A serial thread outlives whatever becomes of those who wait for it."""

import asyncio
import threading
from contextlib import closing

import pytest

from airflow_managed_agents.threads import SerialThread


def test_a_cancelled_wait_drops_the_result_or_the_function():
    began, gate, ran, errors = threading.Event(), threading.Event(), [], []

    async def main(thread):
        asyncio.get_running_loop().set_exception_handler(lambda loop, context: errors.append(context))
        jobs = (lambda: began.set() or gate.wait(), lambda: ran.append(1))
        waits = [asyncio.create_task(thread.run(job)) for job in jobs]
        await asyncio.to_thread(began.wait)
        for wait in waits:
            wait.cancel()
        gate.set()
        return await thread.run(lambda: "next")

    with closing(SerialThread()) as thread:
        assert (asyncio.run(main(thread)), ran, errors) == ("next", [], [])


def test_a_loop_that_has_closed_does_not_end_the_thread():
    gate, loop = threading.Event(), asyncio.new_event_loop()
    with closing(SerialThread()) as thread:
        request = thread.run(gate.wait)
        loop.call_soon(request.send, None)
        loop.run_until_complete(asyncio.sleep(0))
        loop.close()
        gate.set()
        assert asyncio.run(asyncio.wait_for(thread.run(lambda: "next"), 20)) == "next"


def test_stop_iteration_reaches_its_waiter():
    with closing(SerialThread()) as thread, pytest.raises(RuntimeError, match="StopIteration"):
        asyncio.run(asyncio.wait_for(thread.run(next, iter(())), 20))
