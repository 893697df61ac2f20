"""Gets a run's events into its journal: in order, in few writes, and off the event loop."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from airflow_managed_agents.exceptions import JournalUnavailable
from airflow_managed_agents.journal.echoes import Echoes
from airflow_managed_agents.journal.store import Journal, Keeping
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.history import History
from airflow_managed_agents.threads import SerialThread

T = TypeVar("T")
E = TypeVar("E", bound=ev.Event)

# How long an event may wait for a write that something else asks for.
_PAID_WORK_SECONDS = 0.1
_OTHER_SECONDS = 2.0
#: Beside a call this long, a write of its own takes little.
_SLOW_CALL_SECONDS = 0.1


class Listener(Protocol):
    def stored(self, answers: list[tuple[ev.CallAnswered, ev.Stashed]]) -> None:
        """A write has ended. These answers can be read back from their places."""

    def not_stored(self, error: JournalUnavailable) -> None: ...


class Recorder:
    """Buffers events. One write runs at a time and takes all that are waiting."""

    def __init__(self, journal: Journal, thread: SerialThread, listener: Listener, *, durable: bool) -> None:
        self.journal, self.durable = journal, durable
        self._thread, self._listener = thread, listener
        self._buffer: list[ev.Event] = []
        self._echoes = Echoes()
        self._added = self._stored = 0
        self._costly: deque[int] = deque()
        self._write: asyncio.Task[JournalUnavailable | None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def load(self, history: History, look_up_to: int, keeping: Keeping, recalls: Sequence[ev.Observer]) -> None:
        """:param recalls: Each is given what this try has stored so far."""

        def read() -> None:
            stored = self.journal.load(look_up_to, keeping)
            history.apply_all(stored.for_replay())
            for event in stored.tries[max(stored.tries)] if recalls else ():
                for recall in recalls:
                    recall(event)

        await self._read(read)

    async def whole(self, events: Sequence[E]) -> list[E]:
        """The events with their stashed prompts and answers."""
        return await self._read(lambda: list(map(self.journal.bodies.whole, events)))

    async def _read(self, read: Callable[[], T]) -> T:
        try:
            return await self._thread.run(read)
        except Exception as error:
            raise JournalUnavailable(f"The journal could not be read: {error!r}") from error

    def add(self, event: ev.Event, *, repeats: bool = False) -> None:
        self._buffer += (events := self._echoes.take(event, repeats=repeats))
        self._added += len(events)
        urgent = self.durable and isinstance(event, ev.CallEnded | ev.RemoteRunStarted)
        if self.durable and isinstance(event, ev.CallEnded) and event.seconds >= _SLOW_CALL_SECONDS:
            self._costly.append(self._added)
        self._write_within(_PAID_WORK_SECONDS if urgent else _OTHER_SECONDS)

    @property
    def costly_unstored(self) -> int:
        """The slow calls whose ends a kill would lose now."""
        while self._costly and self._costly[0] <= self._stored:
            self._costly.popleft()
        return len(self._costly)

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
        batch, self._buffer, upto = self._buffer + self._echoes.counts(), [], self._added
        try:
            answers = await self._thread.run(self.journal.append, batch)
        except Exception as cause:
            error = JournalUnavailable(f"The journal could not be written: {cause!r}")
            error.__cause__ = cause
            self._listener.not_stored(error)
            return error
        finally:
            self._write = None
        self._stored = upto
        self._listener.stored(answers)
        return None
