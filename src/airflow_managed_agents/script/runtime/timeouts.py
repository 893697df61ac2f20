"""``wait_for`` and ``timeout``. The host keeps the time, since it knows how long a call waited to be sent."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from . import host
from .errors import CancelledError
from .tasks import current_task, ensure_future, flushed, loop, until_done


class Timer:
    """Calls ``action`` after ``seconds``, unless it is stopped first. ``limited`` is what it limits."""

    def __init__(self, seconds: float | None, limited: Any, action: Callable[[], object]) -> None:
        self.ticket, self.running, self.expired = loop.ticket(), seconds is not None, False
        if seconds is not None:
            time_is_up = host.wait(self.ticket, loop.take_notes(), "timeout", max(0.0, seconds + 0.0))
            asyncio.create_task(self._run(time_is_up, action))
            limited._limit([self])

    def stop(self, future: object = None) -> None:
        if self.running:
            self.running = False
            loop.notes.append(("cancel", self.ticket, 0))

    async def _run(self, time_is_up: Any, action: Callable[[], object]) -> None:
        try:
            await time_is_up
        except KeyboardInterrupt:
            return
        if self.running:
            self.running, self.expired = False, True
            flushed(action())


async def wait_for(fut: Any, timeout: float | None) -> Any:
    future = ensure_future(fut)
    if timeout is not None and timeout <= 0:
        expired = future.cancel()
        await until_done(future)
    else:
        timer = Timer(timeout, future, future.cancel)
        future.add_done_callback(timer.stop)
        await until_done(future)
        expired = timer.expired
    if expired and future.cancelled() and not current_task().cancelling():
        raise TimeoutError
    return future.result()


class Timeout:
    def __init__(self, when: float | None) -> None:
        self._when, self._seconds = when, None if when is None else when - time.monotonic()

    def when(self) -> float | None:
        return self._when

    def expired(self) -> bool:
        return self._timer.expired

    async def __aenter__(self) -> "Timeout":
        self._task = current_task()
        self._cancelling = self._task.cancelling()
        self._timer = Timer(self._seconds, self._task, self._task.cancel)
        return self

    async def __aexit__(self, kind: Any, error: Any, traceback: None) -> None:
        self._timer.stop()
        if self._timer.expired and self._task.uncancel() <= self._cancelling and kind is CancelledError:
            raise TimeoutError


def timeout(delay: float | None) -> Timeout:
    limit = Timeout(None if delay is None else time.monotonic() + delay)
    limit._seconds = delay  # Its length names a timeout in the journal, so it must not be rounded.
    return limit
