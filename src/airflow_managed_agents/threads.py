"""
Threads that never delay the end of a task.

Python joins a ``ThreadPoolExecutor``'s threads at exit, so one slow agent would hold a timed-out task open.
Every thread here is a daemon.
"""

import asyncio
import contextvars
import queue
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

T = TypeVar("T")

#: Held around anything that asks Airflow's supervisor for something, such as a connection or stored state.
#: Under ``dag.test()`` that channel mixes up the replies of two threads.
supervisor_lock = threading.RLock()


def _outcome(future: Future[T] | asyncio.Future[T], function: Callable[[], T]) -> Callable[[], None]:
    """Run the function. Return what gives the future its result or its error."""
    try:
        return partial(future.set_result, function())
    except StopIteration as error:  # An asyncio future refuses this type, and its waiter would hang.
        return partial(future.set_exception, RuntimeError(f"StopIteration: {error}"))
    except BaseException as error:
        return partial(future.set_exception, error)


def _fulfil(future: Future[T], function: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        _outcome(future, function)()


def _serve(waiter: asyncio.Future[T], function: Callable[[], T]) -> None:
    """The same for a loop's own future, which spares each hop a second future and its locks."""
    if not waiter.cancelled():
        settle = _outcome(waiter, function)
        with suppress(RuntimeError):  # The loop has closed.
            waiter.get_loop().call_soon_threadsafe(lambda: waiter.cancelled() or settle())


def _spawn(function: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    threading.Thread(target=_fulfil, args=(future, function), name="managed-agents", daemon=True).start()
    return future


async def in_thread(function: Callable[..., T], /, *args: Any) -> T:
    """Run a blocking function on a thread of its own. Cancelling the wait does not stop the function."""
    return await asyncio.wrap_future(_spawn(partial(contextvars.copy_context().run, function, *args)))


class SerialThread:
    """One thread that runs functions in the order given, for a resource that is not thread-safe."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._done = _spawn(partial(contextvars.copy_context().run, self._work))

    def _work(self) -> None:
        while job := self._jobs.get():
            job()

    async def run(self, function: Callable[..., T], /, *args: Any) -> T:
        """If the wait is cancelled before the function's turn, it is not run."""
        waiter: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._jobs.put(partial(_serve, waiter, partial(function, *args)))
        return await waiter

    def close(self) -> None:
        """Let the thread end once it has run what it was given."""
        self._jobs.put(None)


class DaemonExecutor(ThreadPoolExecutor):
    """A thread for each function. asyncio's default pool has six on two cores, and is joined at exit."""

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return _spawn(partial(fn, *args, **kwargs))


class Stopped(RuntimeError):
    """The run was stopped from outside before it finished."""


class BlockingRunner(Generic[T]):
    """
    Runs a coroutine for a blocking caller, with the event loop on another thread.

    Airflow stops a task from a signal handler, by raising in the main thread or by calling ``on_kill``
    there. Either becomes an ordinary cancellation of the coroutine, which can then clean up.
    """

    def __init__(self) -> None:
        self._stopping = False
        self._cancel: Callable[[], object] | None = None

    def run(self, main: Coroutine[Any, Any, T]) -> T:
        result = _spawn(partial(contextvars.copy_context().run, self._run_loop, main))
        try:
            return result.result()
        finally:
            if not result.done():
                self.stop()
                result.exception()

    def stop(self) -> None:
        """Cancel the coroutine, once. Safe in a signal handler: it takes no lock and does not wait."""
        if not self._stopping:
            self._stopping = True
            if cancel := self._cancel:
                cancel()

    def _run_loop(self, main: Coroutine[Any, Any, T]) -> T:
        loop = asyncio.new_event_loop()
        loop.set_default_executor(DaemonExecutor())
        task = loop.create_task(main)
        self._cancel = partial(loop.call_soon_threadsafe, task.cancel)
        if self._stopping:
            task.cancel()
        try:
            return loop.run_until_complete(task)
        except asyncio.CancelledError:
            raise Stopped("The task was stopped before its workflow finished.") from None
        finally:
            self._cancel = None
            # Unlike asyncio.run, wait only a moment for tasks that ignore their cancellation.
            if stragglers := asyncio.all_tasks(loop):
                for straggler in stragglers:
                    straggler.cancel()
                loop.run_until_complete(asyncio.wait(stragglers, timeout=0.2))
            # An SDK's streams are async generators, and those left open must be closed while the loop still runs.
            loop.run_until_complete(asyncio.wait([loop.create_task(loop.shutdown_asyncgens())], timeout=0.2))
            loop.close()
