"""Loaded only for a script that needs more than ``sleep``, ``run`` and an awaited ``gather``."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from ..errors import CancelledError
from ..joining import Completions as as_completed
from ..joining import TaskGroup, gather, shield, wait
from ..locks import (
    BoundedSemaphore,
    Condition,
    Event,
    LifoQueue,
    Lock,
    PriorityQueue,
    Queue,
    QueueEmpty,
    QueueFull,
    Semaphore,
)
from ..tasks import Future, Task, awaitable, current_task, ensure_future, sleep
from ..timeouts import Timeout as timeout_at
from ..timeouts import timeout, wait_for
from .inspect import iscoroutine

__all__ = [
    "BoundedSemaphore",
    "CancelledError",
    "Condition",
    "Event",
    "Future",
    "LifoQueue",
    "Lock",
    "PriorityQueue",
    "Queue",
    "QueueEmpty",
    "QueueFull",
    "Semaphore",
    "Task",
    "TaskGroup",
    "as_completed",
    "create_task",
    "current_task",
    "ensure_future",
    "gather",
    "get_event_loop",
    "get_running_loop",
    "iscoroutine",
    "shield",
    "sleep",
    "timeout",
    "timeout_at",
    "to_thread",
    "wait",
    "wait_for",
]


def create_task(coro: Any, *, name: str | None = None) -> Task:
    if not iscoroutine(coro):
        raise TypeError(f"a coroutine was expected, got {coro!r}")
    return Task(coro, name=name)


async def to_thread(func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return func(*args, **kwargs)


class EventLoop:
    def __init__(self) -> None:
        self.time, self.create_task, self.create_future = time.monotonic, create_task, Future

    def run_until_complete(self, future: Any) -> Any:
        return asyncio.run(awaitable(future))


get_event_loop = EventLoop
get_running_loop = EventLoop
