"""One try's journal, over any store with ``get`` and ``set``."""

import math
import shlex
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Protocol

from airflow_managed_agents.journal import format, streams
from airflow_managed_agents.journal.bodies import Bodies, Get, Write
from airflow_managed_agents.journal.merging import Copy, Merger
from airflow_managed_agents.journal.repeats import Repeats
from airflow_managed_agents.journal.shelf import PLAIN, Shelf
from airflow_managed_agents.replay import events as ev

_WRITES_PER_HEAD = 32
#: About the bytes of a part without its data.
_ENVELOPE = 100


#: How much of a large journal a try keeps in memory: all of it, its events less their prompts and answers, or none.
Keeping = Literal["all", "events", "none"]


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

    @classmethod
    def of(cls, payer: ev.Payer) -> "TaskInstanceKey":
        return cls(payer["dag"], payer["run"], payer["task"], payer["map_index"])

    def as_payer(self) -> ev.Payer:
        return {"dag": self.dag_id, "run": self.run_id, "task": self.task_id, "map_index": self.map_index}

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
    :param woken: The try goes on after a deferral, in the stream that it began.
    """

    def __init__(
        self,
        store: Store,
        task: TaskInstanceKey,
        try_number: int,
        *,
        durable: bool,
        confirms: bool = False,
        woken: bool = False,
        sizes: format.Sizes = format.SIZES,
        shelf: Shelf = PLAIN,
    ) -> None:
        self._store, self._try_number, self._durable, self._limits = store, try_number, durable, sizes
        self._confirms, self.task, self.command, self.shelf = confirms, task, task.command, shelf
        self.bodies, self._woken = Bodies(store.get, shelf), woken
        self._repeats = Repeats()
        #: What this try's head says of the earlier streams.
        self._earlier: dict[str, Any] = {"sizes": {}}
        self._next_part: int | None = None
        self._next_copied_part = 0
        self._unencoded: list[ev.Event] = []
        self._unwritten: deque[dict[str, Any]] = deque()
        self._answers: list[tuple[ev.CallAnswered, ev.Stashed]] = []
        self._keep = self._announced = self._proven = False
        self._writes_to_head = self._json_bytes = 0
        #: How much this try has put into the state store itself.
        self.bytes_in_store = 0

    def load(self, look_up_to: int = 0, keeping: Keeping = "all") -> streams.Stored:
        """Read what is stored, and merge its small writes."""
        self.bodies = Bodies(self._get_once(), self.shelf, self._limits.resident if keeping == "events" else math.inf)
        number = streams.stream_for(self.bodies, self._try_number, look_up_to, woken=self._woken)
        if number > 1 or streams.is_used(self.bodies.get, streams.try_stream(number)):
            # A settlement takes effect after the stream that it names, so it must not name this try's own.
            settlements = streams.read_stream(self.bodies.get, streams.SETTLEMENTS, self.shelf)
            number = max([number, *(getattr(event, "after_try", 0) + 1 for event in settlements)])
        self._stream = streams.try_stream(number)
        merger_for = self._merger_for if self._durable else None
        stored = streams.Reader(self.bodies, merger_for, on_disk=keeping == "none").read(number)
        copies = {
            streams.try_stream(n): list(map(list, each.copies)) for n, each in stored.tries.items() if each.copies
        }
        self._earlier, self._repeats = (
            {"sizes": stored.sizes(), **({"copies": copies} if copies else {})},
            stored.repeats,
        )
        self._open(number, stored.tries[number].parts)
        self._keep = stored.tries[number].keep
        self.bodies.get = self._store.get
        return stored

    def confirm(self) -> None:
        """Airflow has taken the try for a success."""
        if self._next_part is not None:
            self._announce(self._latest._replace(succeeded=self._latest.stream))

    def append(self, events: Sequence[ev.Event]) -> list[tuple[ev.CallAnswered, ev.Stashed]]:
        """
        Store these after all earlier ones. After an error, the next call first stores what this could not.

        Return each answer that need not stay in memory, with its place.
        """
        self._unencoded += self._repeats.shortened(events)
        self._writes_to_head -= 1
        for event in events:
            if isinstance(event, ev.RunStarted):
                self._keep = event.keep
            # A head is what reveals a lost part, so one follows every event whose loss could repeat a side effect.
            if isinstance(event, ev.RunStarted | ev.RunEnded | ev.Deferred | ev.Woke) or (
                isinstance(event, ev.CallStarted) and event.at_most_once
            ):
                self._writes_to_head = 0
        if self._next_part is None:
            self.bodies.get = self._get_once()
            number = streams.stream_for(self.bodies, self._try_number)
            self._open(number, streams.Reader(self.bodies).stream(streams.try_stream(number)).parts)
        assert self._next_part is not None
        if self._durable and self.shelf.objects and not self._proven:
            self.shelf.objects.prove(kept=self._keep)
            self._proven = True
        self._encode(self._next_part)
        if self._latest.stream > 1 and not self._announced:
            self._announce(self._latest)
        while self._unwritten:
            self._set(streams.part_key(self._stream, self._next_part), self._unwritten[0], self._keep)
            self._unwritten.popleft()
            self._next_part += 1
        if self._writes_to_head <= 0:
            sizes = {**self._earlier["sizes"], self._stream: self._next_part}
            head = {"durable": self._durable, **self._earlier, "sizes": sizes, "bytes": self._json_bytes}
            head |= {"confirms": True} if self._confirms else {}
            self._store.set(streams.head_key(self._stream), format.seal(head), keep=self._keep)
            self._writes_to_head = _WRITES_PER_HEAD
        answers, self._answers = self._answers, []
        return answers

    def _encode(self, next_part: int) -> None:
        """Events that cannot be encoded, or whose object cannot be stored, stay first in line. So there is no gap."""
        writes = format.as_writes(self._unencoded, self._durable, self._limits)
        for done, events in enumerate(writes, 1):
            rows = [format.row_of(event, self._durable) for event in events]
            parts, size = format.pack(rows, self._limits, self.shelf, self._keep)
            if not self.bodies.is_resident(size):
                first = next_part + len(self._unwritten)
                write = Write.of((streams.part_key(self._stream, first + i) for i in range(len(parts))), parts)
                answers = ((event, row) for row, event in enumerate(events) if isinstance(event, ev.CallAnswered))
                self._answers += [(event, ev.Stashed(write, row)) for event, row in answers]
            self._unwritten += parts
            self._json_bytes += size
            self._unencoded = [event for later in writes[done:] for event in later]
        self._unencoded = []

    def _get_once(self) -> Get:
        """Opening looks at some keys several times. Parts that are there are too large to keep."""
        seen: dict[str, Any] = {}

        def get(key: str) -> Any:
            value = seen[key] if key in seen else self._store.get(key)
            if value is None or not key.startswith(f"{streams.PREFIX}try-") or key.endswith("/head"):
                seen[key] = value
            return value

        return get

    def _open(self, number: int, parts: int) -> None:
        self._stream = streams.try_stream(number)
        self._latest = streams.read_latest(self.bodies.get)[0]._replace(stream=number, ahead=number - self._try_number)
        self._next_part = parts

    def _announce(self, latest: streams.Latest) -> None:
        latest = latest._replace(keep=latest.keep or self._keep or latest.ahead > 0)
        self._store.set(streams.LATEST, latest.sealed(), keep=latest.keep)
        self._announced = True

    def _set(self, key: str, part: dict[str, Any], keep: bool) -> None:
        self._store.set(key, part, keep=keep)
        self.bytes_in_store += len(key) + len(part.get("data", "")) + _ENVELOPE

    def _merger_for(self, stream: str, head: dict[str, Any], parts: int) -> Merger | None:
        # Each waking merges what the last one wrote, or its reads would grow with their number.
        goes_on = self._woken and stream == self._stream
        fewest = 1 if goes_on else self._limits.parts_to_merge
        # In the state store a copy takes as many bytes again, so there it must save most of the reads.
        full = self._limits.merged if self.shelf.objects else self._limits.part
        if parts < fewest or not head.get("durable") or head.get("bytes", 0) > parts * full / 2:
            return None
        # A try that goes on after a pause may have made copies before, which its head still names.
        name = f"{self._stream}/copy"
        made = (Copy(*copy) for listed in head.get("copies", {}).values() for copy in listed)
        self._next_copied_part = max([self._next_copied_part, *(copy.end for copy in made if copy.name == name)])
        while self._store.get(streams.part_key(name, self._next_copied_part)) is not None:
            self._next_copied_part += 1
        return Merger(name, self._next_copied_part, partial(self._put_copy, name), self._limits.merged, goes_on)

    def _put_copy(self, name: str, rows: list[dict[str, Any]], keep: bool) -> tuple[Write, int]:
        parts, _ = format.pack(rows, self._limits, self.shelf, keep)
        keys = [streams.part_key(name, self._next_copied_part + i) for i in range(len(parts))]
        for key, part in zip(keys, parts, strict=True):
            self._set(key, part, keep)
        self._next_copied_part += len(parts)
        return Write.of(keys, parts), self._next_copied_part
