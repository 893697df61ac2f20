"""
The journal's keys, and how to read them all from a store that cannot list.

Each try appends to a stream of its own, and ``settle`` to another: ``managed-agents/<stream>/0``, ``/1`` and so on.
A stream's ``head`` says how many parts it has at least, and how many the try found in each other stream. So a part
that is gone is noticed, though heads are written far less often than parts.

Streams are numbered in the order of time. That is Airflow's try number, until a task instance is deleted and made
again: it then counts from 1 anew, over the same keys. The key ``latest`` lets such a try find the streams ahead of it.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from airflow_managed_agents.journal import format
from airflow_managed_agents.journal.bodies import Bodies, Get, Write, stash
from airflow_managed_agents.journal.damage import Unreadable, damaged
from airflow_managed_agents.journal.merging import Copy, Merger
from airflow_managed_agents.journal.repeats import Repeats
from airflow_managed_agents.journal.scratch import Spool
from airflow_managed_agents.journal.shelf import PLAIN, Shelf
from airflow_managed_agents.replay import events as ev

PREFIX = "managed-agents/"
SETTLEMENTS = "settle"
LATEST = f"{PREFIX}latest"
#: How far to look past a missing part for one that shows it to be a hole.
_LOOKAHEAD = 2


def part_key(stream: str, index: int) -> str:
    return f"{PREFIX}{stream}/{index}"


def head_key(stream: str) -> str:
    return f"{PREFIX}{stream}/head"


def try_stream(try_number: int) -> str:
    return f"try-{try_number}"


def last_try(keys: Iterable[str]) -> int:
    """The highest try among a store's keys, for a reader that can list them."""
    numbers = (key.removeprefix(f"{PREFIX}try-").partition("/")[0] for key in keys if key.startswith(PREFIX))
    return max((int(number) for number in numbers if number.isdecimal()), default=0)


class Latest(NamedTuple):
    """
    Written by each try that is not the first, before its stream.

    :param stream: The highest stream's number.
    :param ahead: How far that is ahead of its try's number.
    :param succeeded: The stream of the last try that Airflow took for a success.
    :param keep: Whether this key must never expire.
    """

    stream: int = 0
    ahead: int = 0
    succeeded: int = 0
    keep: bool = False

    def sealed(self) -> dict[str, Any]:
        return format.seal({"stream": self.stream, "ahead": self.ahead, "succeeded": self.succeeded, "keep": self.keep})


def read_latest(get: Get) -> tuple[Latest, ev.Damaged | None]:
    found = _read_sealed(get, LATEST)
    return Latest(**{name: found[name] for name in Latest._fields if name in found}), found.get("damage")


@dataclass
class Stream:
    #: Its events as they are stored, with ``Damaged`` where some are lost.
    content: list[ev.Event] | Spool[ev.Event] = field(default_factory=list)
    #: The index of the next part to write.
    parts: int = 0
    durable: bool = True
    #: False if its try was to hear from Airflow that the task succeeded, and has not.
    confirmed: bool = True
    #: The merged copies that it was read from, or that were made of it.
    copies: list[Copy] = field(default_factory=list)
    repeats: Repeats = field(default_factory=Repeats)
    #: Whether a part of it is lost, and whether it must never expire.
    is_damaged: bool = False
    keep: bool = False

    def add(self, events: Sequence[ev.Event]) -> None:
        self.content.extend(events)
        for event in events:
            if isinstance(event, ev.RunStarted):
                self.durable, self.keep = event.durable, self.keep or event.keep
            elif isinstance(event, ev.Damaged):
                self.is_damaged = True

    def __iter__(self) -> Iterator[ev.Event]:
        for event in self.content:
            yield from self.repeats.expanded(event) if isinstance(event, ev.Repeated) else (event,)

    @property
    def events(self) -> list[ev.Event]:
        return list(self)


@dataclass
class Stored:
    """All that a task instance's store holds, by the number of the stream."""

    tries: dict[int, Stream]
    settlements: Stream
    #: Reads the prompts and answers that were left in the store.
    bodies: Bodies
    repeats: Repeats

    def for_replay(self) -> Iterator[ev.Event]:
        """The events of the durable tries, each try followed by what was settled after it."""
        settled = [event for event in self.settlements if isinstance(event, ev.Settled)]
        for number, stream in self.tries.items():
            for event in stream:
                if isinstance(event, ev.RunEnded) and event.outcome == "succeeded":
                    # Airflow can still fail a task whose script has ended, as when the XCom cannot be stored.
                    yield event if stream.confirmed else replace(event, outcome="stopped")
                elif stream.durable:
                    yield event
            yield from (event for event in settled if event.after_try == number)
        yield from (event for event in self.settlements if isinstance(event, ev.Damaged))

    def sizes(self) -> dict[str, int]:
        streams = {try_stream(number): stream for number, stream in self.tries.items() if stream.durable}
        return {
            name: stream.parts for name, stream in {**streams, SETTLEMENTS: self.settlements}.items() if stream.parts
        }


def read(get: Get, up_to_try: int, shelf: Shelf = PLAIN, resident: float = math.inf) -> Stored:
    """Read every stream. ``resident`` is as for :class:`Bodies`."""
    return Reader(Bodies(get, shelf, resident)).read(up_to_try)


def read_stream(get: Get, name: str, shelf: Shelf = PLAIN) -> Stream:
    """Read one stream alone. What it repeats of others is left out of its events."""
    return Reader(Bodies(get, shelf)).stream(name)


class Reader:
    """
    Reads each part once. What cannot be read becomes a ``Damaged`` event in its place.

    :param merger_for: Given a stream's name, its head and how many parts no copy holds, returns what is to copy them.
    :param on_disk: The streams' events are kept on disk.
    """

    def __init__(
        self,
        bodies: Bodies,
        merger_for: Callable[[str, dict[str, Any], int], Merger | None] | None = None,
        *,
        on_disk: bool = False,
    ) -> None:
        self._bodies, self._get, self._merger_for, self._on_disk = bodies, bodies.get, merger_for, on_disk
        self._names: dict[str, str] = {}

    def read(self, up_to_try: int) -> Stored:
        latest, unreadable = read_latest(self._get)
        numbers = range(1, max(up_to_try, latest.stream) + 1)
        heads = {number: _read_sealed(self._get, head_key(try_stream(number))) for number in numbers}
        expected: dict[str, int] = {}
        copies: dict[str, list[Copy]] = {}
        for head in heads.values():
            for name, size in head.get("sizes", {}).items():
                expected[name] = max(expected.get(name, 0), size)
            copies |= {name: [Copy(*each) for each in listed] for name, listed in head.get("copies", {}).items()}
        tries, repeats = {}, Repeats()
        for number, head in heads.items():
            name = try_stream(number)
            stream = tries[number] = self.stream(name, expected.get(name, 0), copies.get(name, ()), head)
            stream.durable, stream.repeats = head.get("durable", stream.durable), repeats
            stream.confirmed = not head.get("confirms") or latest.succeeded >= number
            stream.add([head["damage"]] if "damage" in head else [])
            repeats.note(number, stream.content if stream.durable else ())
        # Before the first try nothing can have been settled, and each read delays its first call.
        first = len(tries) == 1 and not tries[1].parts
        settlements = Stream() if first else self.stream(SETTLEMENTS, expected.get(SETTLEMENTS, 0))
        settlements.add([unreadable] if unreadable else [])
        return Stored(tries, settlements, self._bodies, repeats)

    def stream(
        self, name: str, expected: int = 0, copies: Sequence[Copy] = (), head: dict[str, Any] | None = None
    ) -> Stream:
        stream = Stream(Spool() if self._on_disk else [])
        uncopied = expected - (copies[-1].upto if copies else 0)
        merger = self._merger_for(name, head, uncopied) if self._merger_for and head else None
        for number, copy in enumerate(copies):
            is_replaced = bool(merger and merger.refills) and copy is copies[-1] and copy.end - copy.first == 1
            stream.parts = copy.first
            self._read_on(stream, copy.name, copy.end, merger if is_replaced else None, look_further=False)
            if stream.is_damaged:
                return self.stream(name, expected, copies[:number], head)
            stream.parts = copy.upto
            stream.copies += [] if is_replaced else [copy]
            if merger:
                merger.keep = stream.keep
        self._read_on(stream, name, expected, merger, look_further=True)
        if merger and not stream.is_damaged:
            stream.copies.append(merger.flush())
        return stream

    def _read_on(self, stream: Stream, name: str, expected: int, merger: Merger | None, *, look_further: bool) -> None:
        """Read from ``stream.parts`` on. The stream has at least ``expected`` parts."""
        write: list[dict[str, Any]] = []
        missing: list[int] = []
        index, stream.parts = stream.parts, max(stream.parts, expected)
        while index < stream.parts + (1 + _LOOKAHEAD) * look_further:
            if (value := self._get(key := part_key(name, index))) is None:
                missing.append(index)
            else:
                stream.parts = max(stream.parts, index + 1)
                if missing:
                    stream.add([_lost(name, missing[0])])
                    missing, write, merger = [], [], None
                try:
                    part = format.unseal(value)
                    # A write whose last parts are absent was torn, and never happened.
                    write = [*write, part] if part.get("index") else [part]
                    if len(write) == part.get("count", -1):
                        stream.add(self.events_in(name, index + 1, write, merger))
                    elif "count" not in part:
                        raise Unreadable("is damaged")
                except Unreadable as error:
                    stream.add([damaged(key, error)])
                    merger = None
            index += 1
        if missing and missing[0] < expected:
            stream.add([_lost(name, missing[0])])

    def events_in(self, name: str, end: int, parts: list[dict[str, Any]], merger: Merger | None) -> list[ev.Event]:
        """Decode the write whose parts come just before part ``end``."""
        rows = format.unpack(parts, self._bodies.shelf)
        events, places = format.events_of(rows, {} if self._on_disk else self._names), []
        if not self._bodies.is_resident(rows.size):
            write = Write.of((part_key(name, index) for index in range(end - len(parts), end)), parts)
            places = [place for row, event in enumerate(events) if (place := stash(event, write, row))]
        if merger:
            merger.keep |= any(isinstance(event, ev.RunStarted) and event.keep for event in events)
            merger.add(rows, places, end)
        return events


def stream_for(bodies: Bodies, try_number: int, look_up_to: int = 0, *, woken: bool = False) -> int:
    """
    The number of the stream that a try writes. It is past all that are used, unless the try is ``woken`` or was paused.

    :param look_up_to: How far to look for streams if there is no ``latest``, which 0.1.0 did not write.
    """
    get = bodies.get
    latest, _ = read_latest(get)
    own = try_number + latest.ahead
    heads = () if latest.stream else range(own + 1, look_up_to + 1)
    number = max(own, latest.stream, *(n for n in heads if get(head_key(try_stream(n))) is not None))
    while is_used(get, name := try_stream(number)) and not (number == own and (woken or _is_paused(bodies, name))):
        number += 1
    return number


def is_used(get: Get, name: str) -> bool:
    keys = (*(part_key(name, index) for index in range(1 + _LOOKAHEAD)), head_key(name))
    return any(get(key) is not None for key in keys)


def _is_paused(bodies: Bodies, name: str) -> bool:
    content = Reader(Bodies(bodies.get, bodies.shelf, 0)).stream(name).content
    endings = [event for event in content if isinstance(event, ev.RunStarted | ev.RunEnded)]
    return bool(endings) and getattr(endings[-1], "outcome", None) == "paused"


def _lost(name: str, index: int) -> ev.Damaged:
    return ev.Damaged(problem=f"{part_key(name, index)} is missing or has expired")


def _read_sealed(get: Get, key: str) -> dict[str, Any]:
    try:
        return {} if (value := get(key)) is None else format.unseal(value)
    except Unreadable as error:
        return {"damage": damaged(key, error)}
