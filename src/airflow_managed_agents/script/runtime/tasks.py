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
from .ending import excuse_unstarted, failed_tasks
from .errors import CancelledError, carrier, caught

#: So many tasks at once keep the line of an error, which nearly doubles a task's memory.
_MOST_TRACED = 1000


class Loop:
    def __init__(self) -> None:
        self.task: Any = None
        self.traced = self._tickets = 0
        self.notes: list[host.Note] = []

    def ticket(self) -> int:
        self._tickets += 1
        return self._tickets

    def take_notes(self) -> list[host.Note]:
        notes, self.notes = self.notes, []
        return notes


loop = Loop()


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
    _callbacks: tuple[Callable[[Any], object], ...] = ()
    #: Where ``create_task`` made it.
    _line = 0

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
        if self._unread:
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
            self._callbacks += (callback,)

    def remove_done_callback(self, callback: Callable[[Any], object]) -> None:
        self._callbacks = tuple([other for other in self._callbacks if other != callback])

    def _end(self, value: Any, error: Any, source: Any = None) -> None:
        if self._done:
            raise asyncio.InvalidStateError("invalid state")
        self._done, self._value = True, value
        if error is not None:
            self._error, self._source, self._cancelled = error, source, isinstance(error, CancelledError)
            self._unread = not self._cancelled
            failed_tasks.extend([self] if self._line else [])
        callbacks, self._callbacks = self._callbacks, ()
        for callback in callbacks:
            callback(self)

    def _limit(self, timers: Sequence[Any]) -> None:
        """Pass the timeouts of whoever waits for it on to the calls that it waits for."""
        for part in () if self._done else self._parts:
            part._limit(timers)


class Task(Future):
    _answers = True
    _cancelling = 0
    _message: str | None = None
    _timers: Any = ()
    _name: str | None = None
    #: A future, or the ticket of a call or a sleep.
    _waits_for: Any = None

    def __init__(self, coro: Any, *, name: str | None = None) -> None:
        if name is not None:
            self._name = name
        if coro is not None:
            traced = loop.traced < _MOST_TRACED
            loop.traced += traced
            asyncio.create_task(self._run(coro, asyncio.create_task(self._traced(coro)) if traced else None))

    def get_name(self) -> str:
        return self._name or "Task"

    def set_name(self, value: object) -> None:
        self._name = str(value)

    def cancel(self, msg: str | None = None) -> bool:
        if self._done:
            return False
        excuse_unstarted()
        self._cancelling, self._message = self._cancelling + 1, msg
        if isinstance(self._waits_for, int):  # The host may let a call go on, so the cancellation stays owed.
            loop.notes.append(("cancel", self._waits_for, 0))
        self._owed = not (isinstance(self._waits_for, Future) and self._waits_for.cancel(msg))
        return True

    def cancelling(self) -> int:
        return self._cancelling

    def uncancel(self) -> int:
        self._cancelling = max(self._cancelling - 1, 0)
        self._owed = self._owed and self._cancelling > 0
        return self._cancelling

    def _begin(self, coro: Any) -> Any:
        loop.task = self
        self._raise_if_owed()
        return coro

    async def _traced(self, coro: Any) -> Any:
        """Monty keeps an exception's traceback in a task of its own, if nothing there catches it."""
        return await self._begin(coro)

    async def _run(self, coro: Any, traced: Any) -> None:
        value = error = None
        try:
            value = await (self._begin(coro) if traced is None else traced)
        except BaseException as raised:
            error = caught(raised)
        loop.traced -= traced is not None
        try:
            self._end(value, error, traced)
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
            _pass_on(new, self._waits_for)


def _pass_on(timers: Sequence[Any], waits_for: Any) -> None:
    if isinstance(waits_for, int):
        loop.notes += [("limit", waits_for, timer.ticket) for timer in timers if timer.running]
    elif waits_for is not None:
        waits_for._limit(timers)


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


def _hand_over(future: Future | None, ticket: int, *details: Any) -> Any:
    task = current_task()
    task._raise_if_owed()
    task._waits_for = future or ticket
    if task._timers:
        _pass_on(task._timers, task._waits_for)
    return _resumed(task, host.wait(ticket, loop.take_notes(), *details))


async def _resumed(task: Task, waited_for: Any) -> Any:
    try:
        return await waited_for
    except KeyboardInterrupt:
        task._owed = False
        raise carrier(cancellation(task._message)) from None
    finally:
        loop.task, task._waits_for = task, None


def ask(tool: str, line: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """If the host lets a cancelled call finish, the task gets its answer, and is cancelled at its next wait."""
    return _hand_over(None, loop.ticket(), "call", tool, line, args, kwargs)


async def ask_later(tool: str, line: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return await ask(tool, line, args, kwargs)


async def sleep(delay: float, result: Any = None) -> Any:
    await _hand_over(None, loop.ticket(), "sleep", max(0.0, delay + 0.0))
    loop.task._raise_if_owed()
    return result


async def until_done(future: Future) -> None:
    if future._done:
        return
    ticket, task = loop.ticket(), current_task()
    if task._owed and future.cancel(task._message):
        task._owed = False
    if not future._done:
        future.add_done_callback(lambda _: loop.notes.append(("wake", ticket, 0)))
        await _hand_over(future, ticket, "wake")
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
