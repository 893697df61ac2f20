"""Keeps one task instance's view in step with its store, decoding each write once and keeping few of its texts."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import replace
from functools import lru_cache
from typing import Any

from airflow_managed_agents.inspection import view
from airflow_managed_agents.inspection.sieve import Sieve
from airflow_managed_agents.inspection.texts import Previewed
from airflow_managed_agents.journal import format, streams
from airflow_managed_agents.journal.bodies import Bodies, Get, Write, stash
from airflow_managed_agents.journal.damage import Unreadable
from airflow_managed_agents.journal.merging import Copy, Merger
from airflow_managed_agents.journal.shelf import Shelf
from airflow_managed_agents.plugin.previews import previews, prompt_of
from airflow_managed_agents.replay import events as ev

#: The bytes of JSON, from a journal's start, whose texts stay in memory.
_RESIDENT = 4 * 2**20
#: About what an event or a row takes in memory, with all that is derived from it.
_BYTES_EACH = 500


class Follower:
    """Not for two threads at once."""

    def __init__(self) -> None:
        self._forget()

    def _forget(self, wanted: Set[str] = frozenset()) -> None:
        self._sieve = Sieve(wanted)
        self._copies: set[str] = set()
        self._reading: view.Reading | None = None
        #: By the key of each part that has been read: its stamp, and a small value that stands in for it.
        self._parts: dict[str, tuple[Any, Any]] = {}
        #: By the key of a write's last part.
        self._writes: dict[str, list[ev.Event] | Unreadable] = {}
        self._room = _RESIDENT
        #: By tool: the latest prompts, from which a later one's preview has to differ.
        self._recent: defaultdict[str, deque[str]] = defaultdict(lambda: deque(maxlen=2))
        self._names: dict[str, str] = {}

    @property
    def size(self) -> int:
        """About how many bytes it holds."""
        events = sum(len(write) + 1 for write in self._writes.values() if isinstance(write, list))
        rows = sum(len(one.calls) for one in self._reading.view.tries) if self._reading else 0
        return (events + rows) * _BYTES_EACH + _RESIDENT - self._room

    def read_again_what_failed(self) -> bool:
        """Have the next read look at the unreadable writes anew. Returns whether there are any."""
        failed = [key for key, write in self._writes.items() if isinstance(write, Unreadable)]
        if failed and self._sieve.is_cutting:  # It takes no write out of turn.
            self._forget(self._sieve.wanted)
            return True
        for key in failed:
            stream, _, last = key.rpartition("/")
            for index in range(self._parts[key][1]["count"]):
                self._parts.pop(f"{stream}/{int(last) - index}", None)
            del self._writes[key]
            self._reading = None
        return bool(failed)

    def read(
        self, stamps: Mapping[str, Any], source: Callable[[list[str]], Get], shelf: Shelf, task: view.TaskState
    ) -> view.View:
        """
        :param stamps: By key, in the order of writing: what changes whenever that key's value does.
        :param source: Given the keys that will probably be asked for, returns what reads them.
        """
        if any(stamps.get(key) != stamp for key, (stamp, _) in self._parts.items()):
            self._forget()
        # A merged copy is read in place of the writes that it holds.
        if (copies := _copies_named(stamps, source([]))) != self._copies:
            self._forget(self._sieve.wanted)
        self._copies = copies
        found, sieve = self._read(stamps, source, shelf, task), self._sieve
        missed = {call for call in sieve.needed - sieve.wanted if call not in found.history.records}
        if missed and found.lacks_calls and task.state != "running":
            del found
            self._forget(missed | sieve.wanted)
            self._copies = copies
            return self._read(stamps, source, shelf, task)
        return found

    def _read(
        self, stamps: Mapping[str, Any], source: Callable[[list[str]], Get], shelf: Shelf, task: view.TaskState
    ) -> view.View:
        fetch = source([key for key in stamps if key not in self._parts])
        references = []

        def get(key: str) -> Any:
            if known := self._parts.get(key):
                return known[1]
            if view.is_reference(value := fetch(key)):
                references.append(key)
            return value

        def events_in(stream: str, keys: list[str], parts: list[dict[str, Any]]) -> list[ev.Event]:
            if keys[-1] not in self._writes:
                try:
                    self._writes[keys[-1]] = self._sieve.take(stream, self._decode(keys, parts, shelf))
                except Unreadable as error:
                    self._writes[keys[-1]] = type(error)(str(error))  # With no traceback, which would hold the data.
                for index, key in enumerate(keys):
                    self._parts[key] = stamps.get(key), _stand_in(index, len(keys))
            if isinstance(write := self._writes[keys[-1]], Unreadable):
                raise type(write)(str(write))
            return write

        stored = _Reader(Bodies(get, shelf), events_in).read(streams.last_try(stamps))
        if references:
            return view.View(task, custom_backend=True)
        running_try = task.try_number if task.state == "running" else None
        for number, stream in stored.tries.items():
            stream.add(self._sieve.unjudged(streams.try_stream(number), running_try=running_try))
        stored = replace(stored, bodies=Bodies(fetch, shelf))
        # It is put back only when it is whole, and an old one is freed before a new one is made.
        reading, self._reading = self._reading, None
        if not (reading and reading.follow(stored, task)):
            del reading
            reading = view.Reading(stored, task)
        self._reading = reading
        return reading.view

    def _decode(self, keys: list[str], parts: list[dict[str, Any]], shelf: Shelf) -> list[ev.Event]:
        rows = format.unpack(parts, shelf)
        events = format.events_of(rows, {} if self._sieve.is_cutting else self._names)
        starts = {row: each for row, each in enumerate(events) if isinstance(each, ev.CallStarted) and each.arguments}
        prompts = [prompt_of(start.arguments, indent=None) or "" for start in starts.values()]
        earlier = [prompt for tool in {start.tool for start in starts.values()} for prompt in self._recent[tool]]
        for start, prompt in zip(starts.values(), prompts, strict=True):
            if prompt not in self._recent[start.tool]:
                self._recent[start.tool].append(prompt)
        if rows.size <= self._room:
            self._room -= rows.size
            return events
        write = Write.of(keys, parts)
        for (row, start), preview in zip(starts.items(), previews([*prompts, *earlier]), strict=False):
            start.arguments = Previewed(write, row, preview)
        for row, event in enumerate(events):
            if row not in starts:
                stash(event, write, row)
        return events


class _Reader(streams.Reader):
    def __init__(self, bodies: Bodies, decode: Callable[[str, list[str], list[Any]], list[ev.Event]]) -> None:
        super().__init__(bodies)
        self._decode, self._stream = decode, ""

    def stream(
        self, name: str, expected: int = 0, copies: Sequence[Copy] = (), head: dict[str, Any] | None = None
    ) -> streams.Stream:
        self._stream = name  # A copy's parts are under another name.
        return super().stream(name, expected, copies, head)

    def events_in(self, name: str, end: int, parts: list[dict[str, Any]], merger: Merger | None) -> list[ev.Event]:
        keys = [streams.part_key(name, index) for index in range(end - len(parts), end)]
        return self._decode(self._stream, keys, parts)


def _copies_named(keys: Iterable[str], get: Get) -> set[str]:
    heads = (get(key) for key in keys if key.endswith("/head"))
    return {str(head["copies"]) for head in heads if isinstance(head, dict) and "copies" in head}


def walk(get: Get, up_to_try: int) -> None:
    """Ask for every key of a journal, in a store that cannot list them. Nothing is decoded."""
    reader = _Reader(Bodies(get), lambda stream, keys, parts: [])
    for number, stream in reader.read(up_to_try).tries.items():
        for beside in "copy", "outset":
            reader.stream(f"{streams.try_stream(number)}/{beside}")
        if stream.copies:  # It was read from those, and not from its own parts.
            reader.stream(streams.try_stream(number), stream.parts)


@lru_cache(maxsize=1024)
def _stand_in(index: int, count: int) -> dict[str, Any]:
    return format.seal({"index": index, "count": count})
