"""
The journal's keys, and how to read them all from a store that cannot list.

Each try appends to a stream of its own, and ``settle`` to another: ``managed-agents/<stream>/0``, ``/1`` and so on.
A stream's ``head`` says how many parts it has at least, and how many the try found in each other stream. So a part
that is gone is noticed, though heads are written far less often than parts.

Streams are numbered in the order of time. That is Airflow's try number, until a task instance is deleted and made
again: it then counts from 1 anew, over the same keys. The key ``latest`` lets such a try find the streams ahead of it.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from airflow_managed_agents.journal import format
from airflow_managed_agents.replay import events as ev

PREFIX = "managed-agents/"
SETTLEMENTS = "settle"
LATEST = f"{PREFIX}latest"
#: How far to look past a missing part for one that shows it to be a hole.
_LOOKAHEAD = 2

Get = Callable[[str], Any]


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


def stream_for(get: Get, try_number: int, look_up_to: int = 0) -> int:
    """
    The number of the stream that a try writes. It is past all that are used, unless the try goes on after a pause.

    :param look_up_to: How far to look for streams if there is no ``latest``, which 0.1.0 did not write.
    """
    latest, _ = read_latest(get)
    own = try_number + latest.ahead
    heads = () if latest.stream else range(own + 1, look_up_to + 1)
    number = max(own, latest.stream, *(n for n in heads if get(head_key(try_stream(n))) is not None))
    while (stream := read_stream(get, try_stream(number))).parts and not (number == own and stream.paused):
        number += 1
    return number


class _Write(NamedTuple):
    last_key: str
    parts: list[dict[str, Any]]


@dataclass
class Stream:
    """Iterating decodes one write at a time, so that a replay never has all events of all tries in memory."""

    content: list[ev.Event | _Write] = field(default_factory=list)
    #: The index of the next part to write.
    parts: int = 0
    durable: bool = True
    #: False if its try was to hear from Airflow that the task succeeded, and has not.
    confirmed: bool = True

    def __iter__(self) -> Iterator[ev.Event]:
        return self.decoded({})

    def decoded(self, names: dict[str, str]) -> Iterator[ev.Event]:
        for item in self.content:
            if isinstance(item, ev.Event):
                yield item
                continue
            try:
                yield from format.decode(item.parts, names)
            except format.Unreadable as error:
                yield _damaged(item.last_key, error)

    @property
    def paused(self) -> bool:
        last = Stream(self.content[-1:]).events
        return any(isinstance(event, ev.RunEnded) and event.outcome == "paused" for event in last)

    @property
    def events(self) -> list[ev.Event]:
        """All of them, which then stay decoded."""
        events = list(self)
        self.content = list(events)
        return events


@dataclass
class Stored:
    """All that a task instance's store holds, by the number of the stream."""

    tries: dict[int, Stream]
    settlements: Stream

    def for_replay(self) -> Iterator[ev.Event]:
        """The events of the durable tries, each try followed by what was settled after it."""
        names: dict[str, str] = {}
        settled = [event for event in self.settlements.events if isinstance(event, ev.Settled)]
        for number, stream in self.tries.items():
            for event in stream.decoded(names):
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


def read(get: Get, up_to_try: int) -> Stored:
    """Read every stream. What cannot be read becomes a ``Damaged`` event in its place."""
    latest, unreadable = read_latest(get)
    numbers = range(1, max(up_to_try, latest.stream) + 1)
    heads = {number: _read_sealed(get, head_key(try_stream(number))) for number in numbers}
    expected: dict[str, int] = {}
    for head in heads.values():
        for name, size in head.get("sizes", {}).items():
            expected[name] = max(expected.get(name, 0), size)
    tries = {}
    for number in numbers:
        name = try_stream(number)
        stream = tries[number] = read_stream(get, name, expected.get(name, 0))
        stream.durable = heads[number].get("durable", stream.durable)
        stream.confirmed = not heads[number].get("confirms") or latest.succeeded >= number
        if damage := heads[number].get("damage"):
            stream.content.append(damage)
    # Before the first try nothing can have been settled, and each read delays its first call.
    first = len(tries) == 1 and not tries[1].parts
    settlements = Stream() if first else read_stream(get, SETTLEMENTS, expected.get(SETTLEMENTS, 0))
    settlements.content += [unreadable] if unreadable else []
    return Stored(tries, settlements)


def read_stream(get: Get, name: str, expected: int = 0) -> Stream:
    stream = Stream(parts=expected)
    write: list[dict[str, Any]] = []
    missing: list[int] = []
    index = 0
    while index < stream.parts + 1 + _LOOKAHEAD:
        if (value := get(part_key(name, index))) is None:
            missing.append(index)
        else:
            stream.parts = max(stream.parts, index + 1)
            if missing:
                stream.content.append(_lost(name, missing[0]))
                missing, write = [], []
            try:
                part = format.unseal(value)
                # A write whose last parts are absent was torn, and never happened.
                write = [*write, part] if part["index"] else [part]
                if len(write) == part["count"]:
                    stream.content.append(_Write(part_key(name, index), write))
            except (format.Unreadable, KeyError) as error:
                stream.content.append(_damaged(part_key(name, index), error))
        index += 1
    if missing[0] < expected:
        stream.content.append(_lost(name, missing[0]))
    stream.durable = next((e.durable for e in stream if isinstance(e, ev.RunStarted)), True)
    return stream


def _damaged(key: str, error: Exception) -> ev.Damaged:
    return ev.Damaged(problem=f"{key} {error}", too_new=isinstance(error, format.TooNew))


def _lost(name: str, index: int) -> ev.Damaged:
    return ev.Damaged(problem=f"{part_key(name, index)} is missing or has expired")


def _read_sealed(get: Get, key: str) -> dict[str, Any]:
    try:
        return {} if (value := get(key)) is None else format.unseal(value)
    except format.Unreadable as error:
        return {"damage": _damaged(key, error)}
