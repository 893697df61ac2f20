"""
Futures, and tasks that can be cancelled.

Monty suspends a coroutine only on a future of the host. So every wait here is one, known by a *ticket*, and one task
wakes or cancels another by a note to the host, which goes along with the next wait. All of it follows from the order in
which the script is given its results, so it replays.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from . import host
from .calls import Coroutine
from .ending import any_cancelled
from .errors import CancelledError, carrier, caught


class Loop:
    def __init__(self) -> None:
        self.task: Any = None
        self.tickets = 0
        self.notes: list[host.Note] = []

    def take_notes(self) -> list[host.Note]:
        notes, self.notes = self.notes, []
        return notes


loop = Loop()


class Ticket:
    """One wait on the host."""

    def __init__(self) -> None:
        loop.tickets += 1
        self.number = loop.tickets

    def wait(self, what: str, *details: Any) -> Any:
        return host.wait(self.number, loop.take_notes(), what, *details)

    def wake(self, future: object) -> None:
        loop.notes.append(("wake", self.number, 0))

    def cancel(self, msg: str | None = None) -> bool:
        """The host may let the wait go on, so this never promises to end it."""
        loop.notes.append(("cancel", self.number, 0))
        return False

    def _limit(self, timers: Sequence[Any]) -> None:
        loop.notes += [("limit", self.number, timer.ticket.number) for timer in timers if timer.running]


class Future:
    _done = False
    _cancelled = False
    _value: Any = None
    _error: Any = None
    #: It failed, and nothing has asked how.
    _unread = False
    #: Whose ``result()`` raises its exception with the line that caused it. Monty drops that line at a second
    #: ``raise``.
    _source: Any = None
    #: What it waits for.
    _parts: Any = ()
    #: Its result may be an agent's answer, which a task gets even if it has been cancelled since.
    _answers = False
    #: It was asked to cancel, and that has not yet been raised in it.
    _owed = False

    def __init__(self) -> None:
        self._callbacks: list[Callable[[Any], object]] = []

    def done(self) -> bool:
        return self._done

    def cancelled(self) -> bool:
        return self._cancelled

    def result(self) -> Any:
        if self.exception() is None:
            return self._value
        if self._source is not None:
            self._source.result()
        raise carrier(self._error)

    def exception(self) -> Any:
        if not self._done:
            raise asyncio.InvalidStateError("Result is not set.")
        if self._cancelled:
            raise carrier(self._error)
        self._unread = False
        return self._error

    def set_result(self, result: Any) -> None:
        self._end(result, None)

    def set_exception(self, exception: Any) -> None:
        self._end(None, exception() if isinstance(exception, type) else exception)

    def cancel(self, msg: str | None = None) -> bool:
        if self._done:
            return False
        self._end(None, cancellation(msg))
        return True

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        if self._done:
            callback(self)
        else:
            self._callbacks.append(callback)

    def remove_done_callback(self, callback: Callable[[Any], object]) -> None:
        self._callbacks = [other for other in self._callbacks if other != callback]

    def _end(self, value: Any, error: Any, source: Any = None) -> None:
        if self._done:
            raise asyncio.InvalidStateError("invalid state")
        self._done, self._value, self._error, self._source, self._parts = True, value, error, source, ()
        self._cancelled = isinstance(error, CancelledError)
        self._unread = error is not None and not self._cancelled
        callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            callback(self)

    def _limit(self, timers: Sequence[Any]) -> None:
        """Pass the timeouts of whoever waits for it on to the calls that it waits for."""
        for part in self._parts:
            part._limit(timers)


class Task(Future):
    _answers = True
    _cancelling = 0
    _message: str | None = None
    _timers: Any = ()
    _waits_for: Any = None

    def __init__(self, coro: Any, *, name: str | None = None) -> None:
        self._callbacks, self._name = [], name
        if coro is not None:
            asyncio.create_task(self._watch(asyncio.create_task(self._run(coro))))

    def get_name(self) -> str:
        return self._name or "Task"

    def set_name(self, value: object) -> None:
        self._name = str(value)

    def cancel(self, msg: str | None = None) -> bool:
        if self._done:
            return False
        any_cancelled[0] = True
        self._cancelling, self._message = self._cancelling + 1, msg
        self._owed = self._waits_for is None or not self._waits_for.cancel(msg)
        return True

    def cancelling(self) -> int:
        return self._cancelling

    def uncancel(self) -> int:
        self._cancelling = max(self._cancelling - 1, 0)
        self._owed = self._owed and self._cancelling > 0
        return self._cancelling

    async def _run(self, coro: Any) -> Any:
        loop.task = self
        self._raise_if_owed()
        return await coro

    async def _watch(self, running: Any) -> None:
        value = error = None
        try:
            value = await running
        except BaseException as raised:
            error = caught(raised)
        try:
            self._end(value, error, None if error is None else running)
        except Exception as raised:  # Nothing would ever read it.
            host.refuse(f"{type(caught(raised)).__name__} in a task's done callback: {caught(raised)}", 0)
        flushed(None)

    def _raise_if_owed(self) -> None:
        if self._owed:
            self._owed = False
            raise carrier(cancellation(self._message))

    def _limit(self, timers: Sequence[Any]) -> None:
        if new := [timer for timer in timers if timer.running and timer not in self._timers]:
            self._timers = [timer for timer in self._timers if timer.running] + new
            if self._waits_for is not None:
                self._waits_for._limit(new)


def cancellation(message: str | None) -> CancelledError:
    return CancelledError() if message is None else CancelledError(message)


def current_task() -> Any:
    """The script's top level is a task too."""
    loop.task = loop.task or Task(None)
    return loop.task


def ensure_future(awaitable: Any) -> Any:
    if isinstance(awaitable, Future):
        return awaitable
    if type(awaitable) is not Coroutine:
        raise TypeError(f"An asyncio.Future, a coroutine or an awaitable is required, not {type(awaitable).__name__}")
    return Task(awaitable)


def flushed(value: Any) -> Any:
    if loop.notes:
        host.tell(loop.take_notes())
    return value


async def _suspend(waits_for: Any, ticket: Ticket, what: str, *details: Any) -> Any:
    task = current_task()
    task._raise_if_owed()
    task._waits_for = waits_for
    if task._timers:
        waits_for._limit(task._timers)
    try:
        return await ticket.wait(what, *details)
    except KeyboardInterrupt:
        task._owed = False
        raise carrier(cancellation(task._message)) from None
    finally:
        loop.task, task._waits_for = task, None


def ask(tool: str, line: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """If the host lets a cancelled call finish, the task gets its answer, and is cancelled at its next wait."""
    ticket = Ticket()
    return _suspend(ticket, ticket, "call", tool, line, args, kwargs)


async def sleep(delay: float, result: Any = None) -> Any:
    ticket = Ticket()
    await _suspend(ticket, ticket, "sleep", max(0.0, delay + 0.0))
    loop.task._raise_if_owed()
    return result


async def until_done(future: Future) -> None:
    if future._done:
        return
    ticket, task = Ticket(), current_task()
    if task._owed and future.cancel(task._message):
        task._owed = False
    if not future._done:
        future._callbacks.append(ticket.wake)
        await _suspend(future, ticket, "wake")
    if future._answers:
        task._owed = task._owed or (future._owed and task._cancelling > 0)
    else:
        task._raise_if_owed()


async def _result_of(future: Future) -> Any:
    await until_done(future)
    return future.result()


def awaitable(value: Any) -> Any:
    """Monty awaits no object of a class."""
    return _result_of(value) if isinstance(value, Future) else value


async def outside(awaited: Any) -> Any:
    """Wait for something that knows nothing of tasks, in a script that cancels none."""
    task = flushed(current_task())
    try:
        return await awaited
    finally:
        loop.task = task
