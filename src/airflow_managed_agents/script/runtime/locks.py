"""Semaphores, locks, events and queues."""

from collections import deque
from collections.abc import Callable
from typing import Any

from .errors import Error, carrier
from .ordering import place_for
from .tasks import Future, until_done


class Line:
    """Tasks that wait their turn, first come first served."""

    def __init__(self) -> None:
        self._turns: deque[Future] = deque()

    async def join(self, pass_on: Callable[[], object], waits_for: Any = ()) -> None:
        """``pass_on`` is called if the task's turn has come, but it is cancelled before it can take it."""
        self._turns.append(turn := Future())
        turn._parts = waits_for
        try:
            await until_done(turn)
        except KeyboardInterrupt:
            if not turn.cancelled():
                pass_on()
            raise
        turn.result()

    def wake_one(self) -> bool:
        while self._turns:
            if not (turn := self._turns.popleft()).done():
                turn.set_result(None)
                return True
        return False

    def wake_all(self) -> None:
        while self.wake_one():
            pass


class Semaphore:
    def __init__(self, value: int = 1) -> None:
        if value < 0:
            raise ValueError("Semaphore initial value must be >= 0")
        self._value, self._initial, self._line = value, value, Line()

    def locked(self) -> bool:
        return not self._value

    async def acquire(self) -> bool:
        if self._value:
            self._value -= 1
        else:
            await self._line.join(self.release)
        return True

    def release(self) -> None:
        if not self._line.wake_one():
            self._value += 1

    async def __aenter__(self) -> None:
        await self.acquire()

    async def __aexit__(self, *exception: Any) -> None:
        self.release()


class BoundedSemaphore(Semaphore):
    def release(self) -> None:
        if self._value >= self._initial:
            raise ValueError("BoundedSemaphore released too many times")
        Semaphore.release(self)


class Lock(Semaphore):
    def release(self) -> None:
        if self._value:
            raise RuntimeError("Lock is not acquired.")
        Semaphore.release(self)


class Event:
    def __init__(self) -> None:
        self._is_set, self._line = False, Line()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        self._line.wake_all()

    def clear(self) -> None:
        self._is_set = False

    async def wait(self) -> bool:
        if not self._is_set:
            await self._line.join(self.is_set)
        return True


class Condition:
    def __init__(self, lock: Lock | None = None) -> None:
        self._lock, self._line = lock or Lock(), Line()
        self.locked, self.acquire, self.release = self._lock.locked, self._lock.acquire, self._lock.release

    async def __aenter__(self) -> None:
        await self.acquire()

    async def __aexit__(self, *exception: Any) -> None:
        self.release()

    async def wait(self) -> bool:
        self.release()
        try:
            await self._line.join(self._line.wake_one)
        finally:
            await self.acquire()
        return True

    async def wait_for(self, predicate: Callable[[], Any]) -> Any:
        while not (result := predicate()):
            await self.wait()
        return result

    def notify(self, n: int = 1) -> None:
        for _ in range(n):
            self._line.wake_one()

    def notify_all(self) -> None:
        self._line.wake_all()


class QueueEmpty(Error):
    pass


class QueueFull(Error):
    pass


class Queue:
    def __init__(self, maxsize: int = 0) -> None:
        self.maxsize, self._unfinished = maxsize, 0
        self._items: deque[Any] = deque()
        self._getters, self._putters, self._joiners = Line(), Line(), Line()

    def qsize(self) -> int:
        return len(self._items)

    def empty(self) -> bool:
        return not self._items

    def full(self) -> bool:
        return 0 < self.maxsize <= len(self._items)

    async def put(self, item: Any) -> None:
        while self.full():
            await self._putters.join(self._putters.wake_one)
        self.put_nowait(item)

    def put_nowait(self, item: Any) -> None:
        if self.full():
            raise carrier(QueueFull())
        self._insert(item)
        self._unfinished += 1
        self._getters.wake_one()

    async def get(self) -> Any:
        while self.empty():
            await self._getters.join(self._getters.wake_one)
        return self.get_nowait()

    def get_nowait(self) -> Any:
        if self.empty():
            raise carrier(QueueEmpty())
        self._putters.wake_one()
        return self._items.popleft()

    def task_done(self) -> None:
        if not self._unfinished:
            raise ValueError("task_done() called too many times")
        self._unfinished -= 1
        if not self._unfinished:
            self._joiners.wake_all()

    async def join(self) -> None:
        if self._unfinished:
            await self._joiners.join(self.qsize)

    def _insert(self, item: Any) -> None:
        self._items.append(item)


class LifoQueue(Queue):
    def _insert(self, item: Any) -> None:
        self._items.appendleft(item)


class PriorityQueue(Queue):
    def _insert(self, item: Any) -> None:
        self._items.insert(place_for(item, self._items), item)
