"""One try's journal, over any store with ``get`` and ``set``."""

import shlex
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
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
    """Reads every try's keys, and writes only this try's own. Its methods block, and are called from one thread."""

    def __init__(
        self, store: Store, task: TaskInstanceKey, try_number: int, *, durable: bool, sizes: format.Sizes = format.SIZES
    ) -> None:
        self._store, self._try_number, self._durable, self._limits = store, try_number, durable, sizes
        self.command = task.command
        self._stream = streams.try_stream(try_number)
        self._sizes: dict[str, int] = {}
        self._next_part: int | None = None
        self._unencoded: list[ev.Event] = []
        self._unwritten: deque[dict[str, Any]] = deque()
        self._keep = False
        self._writes_to_head = 0

    def load(self) -> Iterable[ev.Event]:
        """Return the events of the durable tries so far, in order, with ``Damaged`` where some are lost."""
        # This try's own stream too: a task that waited for a person goes on under the same number.
        stored = streams.read(self._store.get, self._try_number)
        self._sizes = stored.sizes()
        self._next_part = stored.tries[self._try_number].parts
        return stored.for_replay()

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
            self._next_part = streams.read_stream(self._store.get, self._stream).parts
        while self._unwritten:
            self._store.set(streams.part_key(self._stream, self._next_part), self._unwritten[0], keep=self._keep)
            self._unwritten.popleft()
            self._next_part += 1
        if self._writes_to_head <= 0:
            head = {"durable": self._durable, "sizes": {**self._sizes, self._stream: self._next_part}}
            self._store.set(streams.head_key(self._stream), format.seal(head), keep=self._keep)
            self._writes_to_head = _WRITES_PER_HEAD
