"""One try's journal, over any store with ``get`` and ``set``."""

import shlex
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

from airflow_managed_agents.journal import format, streams
from airflow_managed_agents.replay import events as ev

_WRITES_PER_HEAD = 32


class Store(Protocol):
    """Blocking access to one task instance's keys."""

    def get(self, key: str) -> Any:
        """Return the value, or ``None``."""

    def set(self, key: str, value: Any, *, keep: bool) -> None:
        """``keep`` asks that the key never expire."""


@dataclass(frozen=True)
class TaskInstanceKey:
    dag_id: str
    run_id: str
    task_id: str
    map_index: int = -1

    def command(self, verb: str, *options: str) -> str:
        """The ``managed-agents`` command line for this task instance, safe to paste into a shell."""
        which = [f"--dag={self.dag_id}", f"--run={self.run_id}", f"--task={self.task_id}"]
        if self.map_index >= 0:
            which.append(f"--map-index={self.map_index}")
        return shlex.join(["managed-agents", verb, *which, *options])


class Journal:
    """
    Reads every try's keys, and writes only this try's own. Its methods block, and are called from one thread.

    :param confirms: The try has succeeded only once :meth:`confirm` has been called.
    """

    def __init__(
        self,
        store: Store,
        task: TaskInstanceKey,
        try_number: int,
        *,
        durable: bool,
        confirms: bool = False,
        sizes: format.Sizes = format.SIZES,
    ) -> None:
        self._store, self._try_number, self._durable, self._limits = store, try_number, durable, sizes
        self._confirms, self.command = confirms, task.command
        self._sizes: dict[str, int] = {}
        self._next_part: int | None = None
        self._unencoded: list[ev.Event] = []
        self._unwritten: deque[dict[str, Any]] = deque()
        self._keep = self._announced = False
        self._writes_to_head = 0

    def load(self, look_up_to: int = 0) -> Iterable[ev.Event]:
        """Return the events of the durable tries so far, in order, with ``Damaged`` where some are lost."""
        get = cache(self._store.get)
        stored = streams.read(get, number := streams.stream_for(get, self._try_number, look_up_to))
        # A settlement takes effect after the stream that it names, so it must not name this try's own.
        if (settled := max((getattr(event, "after_try", 0) for event in stored.settlements), default=0)) >= number:
            stored = streams.read(get, number := settled + 1)
        self._sizes = stored.sizes()
        self._open(get, number)
        return stored.for_replay()

    def confirm(self) -> None:
        """Airflow has taken the try for a success."""
        if self._next_part is not None:
            self._announce(self._latest._replace(succeeded=self._latest.stream))

    def _open(self, get: streams.Get, number: int) -> None:
        self._stream = streams.try_stream(number)
        self._latest = streams.read_latest(get)[0]._replace(stream=number, ahead=number - self._try_number)
        self._next_part = max(self._sizes.get(self._stream, 0), streams.read_stream(get, self._stream).parts)

    def _announce(self, latest: streams.Latest) -> None:
        latest = latest._replace(keep=latest.keep or self._keep or latest.ahead > 0)
        self._store.set(streams.LATEST, latest.sealed(), keep=latest.keep)
        self._announced = True

    def append(self, events: Sequence[ev.Event]) -> None:
        """Store these after all earlier ones. After an error, the next call first stores what this could not."""
        # Events that cannot be encoded fail every later write too, so that what is stored never has a gap.
        self._unencoded += events
        self._unwritten += format.encode(self._unencoded, durable=self._durable, sizes=self._limits)
        self._unencoded = []
        self._writes_to_head -= 1
        for event in events:
            if isinstance(event, ev.RunStarted):
                self._keep = event.keep
            # A head is what reveals a lost part, so one follows every event whose loss could repeat a side effect.
            if isinstance(event, ev.RunStarted | ev.RunEnded) or (
                isinstance(event, ev.CallStarted) and event.at_most_once
            ):
                self._writes_to_head = 0
        if self._next_part is None:
            get = cache(self._store.get)
            self._open(get, streams.stream_for(get, self._try_number))
        assert self._next_part is not None
        if self._latest.stream > 1 and not self._announced:
            self._announce(self._latest)
        while self._unwritten:
            self._store.set(streams.part_key(self._stream, self._next_part), self._unwritten[0], keep=self._keep)
            self._unwritten.popleft()
            self._next_part += 1
        if self._writes_to_head <= 0:
            head = {"durable": self._durable, "sizes": {**self._sizes, self._stream: self._next_part}}
            head |= {"confirms": True} if self._confirms else {}
            self._store.set(streams.head_key(self._stream), format.seal(head), keep=self._keep)
            self._writes_to_head = _WRITES_PER_HEAD
