"""Waiting for several tasks."""

import asyncio
from collections import deque
from collections.abc import Iterable
from typing import Any

from .calls import Coroutine
from .errors import CancelledError, carrier, caught
from .groups import ExceptionGroup
from .locks import Line
from .tasks import Future, Task, current_task, ensure_future, until_done
from .timeouts import Timer


class Gathering(Future):
    _answers = True
    _asked_to_cancel = False

    def __init__(self, parts: list[Any], keeps_errors: bool) -> None:
        self._parts, self._keeps_errors, self._left = parts, keeps_errors, len(parts)
        part_ended = self._part_ended
        for part in parts:
            part.add_done_callback(part_ended)
        if not parts:
            self.set_result([])

    def cancel(self, msg: str | None = None) -> bool:
        self._asked_to_cancel = True
        return sum([part.cancel(msg) for part in self._parts]) > 0

    def _part_ended(self, part: Any) -> None:
        self._left -= 1
        if self._done:
            return
        if part._unread:
            part._unread = False
        if part._error is not None and not self._keeps_errors:
            self._end(None, part._error, part)
        elif not self._left:
            self._owed = any(each._owed for each in self._parts)
            cancelled = [each._error for each in self._parts if each._cancelled and self._asked_to_cancel]
            self._end([_outcome(each) for each in self._parts], cancelled[0] if cancelled else None)


def _outcome(future: Any) -> Any:
    if future._cancelled and not future._error.args:
        return CancelledError("")  # As CPython's gather spells it.
    return future._value if future._error is None else future._error


def gather(*aws: Any, return_exceptions: bool = False) -> Future:
    return Gathering([ensure_future(each) for each in aws], return_exceptions)


def _waiter(parts: Any) -> Future:
    """A future that stands for a wait for ``parts``. To cancel it leaves them running."""
    waiter = Future()
    waiter._parts = parts
    return waiter


def _release(waiter: Future) -> None:
    if not waiter.done():
        waiter.set_result(None)


def shield(arg: Any) -> Future:
    inner = ensure_future(arg)
    outer = _waiter([inner])
    inner.add_done_callback(lambda _: None if outer.done() else outer._end(inner._value, inner._error, inner))
    return outer


async def wait(
    fs: Iterable[Any], *, timeout: float | None = None, return_when: str = asyncio.ALL_COMPLETED
) -> tuple[set[Any], set[Any]]:
    if Coroutine in map(type, futures := list(fs)):
        raise TypeError("Passing coroutines is forbidden, use tasks explicitly.")
    if not futures:
        raise ValueError("Set of Tasks/Futures is empty.")
    if return_when not in (asyncio.ALL_COMPLETED, asyncio.FIRST_COMPLETED, asyncio.FIRST_EXCEPTION):
        raise ValueError(f"Invalid return_when value: {return_when}")
    waiter, left = _waiter(futures), len(futures)

    def ended(future: Any) -> None:
        nonlocal left
        left -= 1
        failed = future._error is not None and not future._cancelled
        if not left or return_when == asyncio.FIRST_COMPLETED or (failed and return_when == asyncio.FIRST_EXCEPTION):
            _release(waiter)

    for future in futures:
        future.add_done_callback(ended)
    if not waiter.done():
        waiter.add_done_callback(Timer(timeout, waiter, lambda: _release(waiter)).stop)
        await until_done(waiter)
    pending = {future for future in futures if not future._done}
    for future in pending:
        future.remove_done_callback(ended)
    waiter.result()
    return {future for future in futures if future._done}, pending


class Completions:
    def __init__(self, fs: Iterable[Any], timeout: float | None = None) -> None:
        futures = list(dict.fromkeys(map(ensure_future, fs)))
        self._left, self._pending, self._line = len(futures), set(futures), Line()
        self._ended: deque[Any] = deque()
        self._timer = Timer(timeout if futures else None, _waiter(futures), self._line.wake_all)
        for future in futures:
            future.add_done_callback(self._one_ended)

    def __iter__(self) -> "Completions":
        return self

    def __next__(self) -> Any:
        if not self._left:
            raise StopIteration
        self._left -= 1
        return self._next_result()

    def _one_ended(self, future: Any) -> None:
        self._pending.discard(future)
        if not self._pending:
            self._timer.stop()
        if not self._timer.expired:
            self._ended.append(future)
            self._line.wake_one()

    async def _next_result(self) -> Any:
        while not self._ended:
            if self._timer.expired:
                raise TimeoutError
            await self._line.join(self._line.wake_one, self._pending)
        return self._ended.popleft().result()


class TaskGroup:
    def __init__(self) -> None:
        self._tasks: set[Any] = set()
        self._errors: list[Any] = []
        self._line = Line()
        self._parent: Any = None
        self._aborting = self._leaving = self._cancelled_parent = False
        #: Whether any task was cancelled, and whether any was asked to and gave an answer instead.
        self._any_cancelled = self._any_owed = False

    async def __aenter__(self) -> "TaskGroup":
        self._parent = current_task()
        return self

    def create_task(self, coro: Any, *, name: str | None = None) -> Task:
        if self._parent is None or self._aborting or (self._leaving and not self._tasks):
            raise RuntimeError("TaskGroup is not running")
        self._tasks.add(task := Task(coro, name=name))
        task._limit(self._parent._timers)
        task.add_done_callback(self._one_ended)
        return task

    async def __aexit__(self, kind: Any, error: Any, traceback: None) -> None:
        self._leaving, cancellation = True, error if kind is CancelledError else None
        if self._cancelled_parent and not self._parent.uncancel():
            cancellation = None
        if error is not None:
            self._abort()
        while self._tasks:
            try:
                await self._line.join(self._line.wake_one, self._tasks)
            except KeyboardInterrupt as raised:
                cancellation = caught(raised)
                self._abort()
        if error is not None and kind is not CancelledError:
            self._errors.append(error)
        if self._errors:
            raise carrier(ExceptionGroup("unhandled errors in a TaskGroup", self._errors))
        if cancellation is not None and error is None and self._any_owed and not self._any_cancelled:
            self._parent._owed = True
        elif cancellation is not None:
            raise carrier(cancellation)

    def _abort(self) -> None:
        if not self._aborting:
            self._aborting = True
            for task in list(self._tasks):
                task.cancel()

    def _one_ended(self, task: Any) -> None:
        self._tasks.discard(task)
        self._any_cancelled, self._any_owed = self._any_cancelled or task._cancelled, self._any_owed or task._owed
        if not self._tasks:
            self._line.wake_one()
        if not task.cancelled() and task.exception() is not None:
            self._errors.append(task.exception())
            if not (self._aborting or self._leaving):
                self._cancelled_parent = self._parent.cancel()
            self._abort()
