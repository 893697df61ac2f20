"""Gets a run's events into its journal: in order, in few writes, and off the event loop."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from airflow_managed_agents.threads import SerialThread
from airflow_managed_agents.workflow import events as ev
from airflow_managed_agents.workflow.errors import JournalUnavailable
from airflow_managed_agents.workflow.replay import History

# How long an event may wait for a write that something else asks for.
_PAID_WORK_SECONDS = 0.1
_OTHER_SECONDS = 2.0


class Journal(Protocol):
    """Where events are kept. ``load`` and ``append`` block, and are called from one thread."""

    def load(self) -> Iterable[ev.Event]:
        """Return the events of earlier durable tries, in order, with ``Damaged`` where some are lost."""

    def append(self, events: Sequence[ev.Event]) -> None:
        """Store these after all earlier ones. After an error, the next call first stores what this could not."""

    def command(self, verb: str, *options: str) -> str:
        """The ``managed-agents`` command line for this journal, safe to paste into a shell."""


class Recorder:
    """Buffers events. One write runs at a time and takes all that are waiting."""

    def __init__(self, journal: Journal, on_error: Callable[[JournalUnavailable], None], *, durable: bool) -> None:
        self._journal = journal
        self._on_error = on_error
        self._durable = durable
        self._thread = SerialThread()
        self._buffer: list[ev.Event] = []
        self._added = self._stored = 0
        self._write: asyncio.Task[JournalUnavailable | None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def load(self) -> History:
        try:
            return await self._thread.run(lambda: History(self._journal.load()))
        except Exception as error:
            raise JournalUnavailable(f"The journal could not be read: {error!r}") from error

    def add(self, event: ev.Event) -> None:
        self._buffer.append(event)
        self._added += 1
        urgent = self._durable and isinstance(event, ev.CallEnded | ev.RemoteRunStarted)
        self._write_within(_PAID_WORK_SECONDS if urgent else _OTHER_SECONDS)

    @property
    def unstored(self) -> int:
        return self._added - self._stored

    async def commit(self) -> None:
        """Return once every event so far is stored."""
        wanted = self._added
        while self._stored < wanted:
            if error := await asyncio.shield(self._writing()):
                raise error

    def close(self) -> None:
        self._cancel_timer()
        if self._write:
            self._write.cancel()
        self._thread.close()

    def _write_within(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        if self._timer is None or self._timer.when() > loop.time() + seconds:
            self._cancel_timer()
            self._timer = loop.call_later(seconds, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        if self._write:
            self._write_within(_PAID_WORK_SECONDS)
        else:
            self._writing()

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _writing(self) -> asyncio.Task[JournalUnavailable | None]:
        if self._write is None:
            self._write = asyncio.create_task(self._write_buffer())
        return self._write

    async def _write_buffer(self) -> JournalUnavailable | None:
        self._cancel_timer()
        batch, self._buffer, upto = self._buffer, [], self._added
        try:
            await self._thread.run(self._journal.append, batch)
        except Exception as cause:
            error = JournalUnavailable(f"The journal could not be written: {cause!r}")
            error.__cause__ = cause
            self._on_error(error)
            return error
        finally:
            self._write = None
        self._stored = upto
        return None
