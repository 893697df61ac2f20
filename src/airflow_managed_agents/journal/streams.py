"""
The journal's keys, and how to read them all from a store that cannot list.

Each try appends to a stream of its own, and ``settle`` to another: ``managed-agents/<stream>/0``, ``/1`` and so on.
A stream's ``head`` says how many parts it has at least, and how many the try found in each other stream. So a part
that is gone is noticed, though heads are written far less often than parts.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from airflow_managed_agents.journal import format
from airflow_managed_agents.workflow import events as ev

PREFIX = "managed-agents/"
SETTLEMENTS = "settle"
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


@dataclass
class Stream:
    events: list[ev.Event] = field(default_factory=list)
    #: The index of the next part to write.
    parts: int = 0
    durable: bool = True


@dataclass
class Stored:
    """All that a task instance's store holds, by try number."""

    tries: dict[int, Stream]
    settlements: Stream

    def for_replay(self) -> list[ev.Event]:
        """The events of the durable tries, each try followed by what was settled after it."""
        events: list[ev.Event] = []
        settled = [event for event in self.settlements.events if isinstance(event, ev.Settled)]
        for number, stream in self.tries.items():
            if stream.durable:
                events += stream.events
            elif any(isinstance(e, ev.RunEnded) and e.outcome == "succeeded" for e in stream.events):
                events.append(ev.RunEnded(outcome="succeeded"))
            events += [event for event in settled if event.after_try == number]
        return events + [event for event in self.settlements.events if isinstance(event, ev.Damaged)]

    def sizes(self) -> dict[str, int]:
        streams = {try_stream(number): stream for number, stream in self.tries.items() if stream.durable}
        return {
            name: stream.parts for name, stream in {**streams, SETTLEMENTS: self.settlements}.items() if stream.parts
        }


def read(get: Get, up_to_try: int) -> Stored:
    """Read every stream. What cannot be read becomes a ``Damaged`` event in its place."""
    numbers = range(1, up_to_try + 1)
    heads = {number: _read_head(get, try_stream(number)) for number in numbers}
    expected: dict[str, int] = {}
    for head in heads.values():
        for name, size in head.get("sizes", {}).items():
            expected[name] = max(expected.get(name, 0), size)
    tries = {}
    for number in numbers:
        name = try_stream(number)
        stream = tries[number] = read_stream(get, name, expected.get(name, 0))
        stream.durable = heads[number].get("durable", stream.durable)
        if problem := heads[number].get("problem"):
            stream.events.append(ev.Damaged(problem=problem))
    return Stored(tries, read_stream(get, SETTLEMENTS, expected.get(SETTLEMENTS, 0)))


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
                stream.events.append(_lost(name, missing[0]))
                missing, write = [], []
            try:
                part = format.unseal(value)
                # A write whose last parts are absent was torn, and never happened.
                write = [*write, part] if part["index"] else [part]
                if len(write) == part["count"]:
                    stream.events += format.decode(write)
            except (format.Unreadable, KeyError) as error:
                stream.events.append(ev.Damaged(problem=f"{part_key(name, index)} {error}"))
        index += 1
    if missing[0] < expected:
        stream.events.append(_lost(name, missing[0]))
    stream.durable = next((e.durable for e in stream.events if isinstance(e, ev.RunStarted)), True)
    return stream


def _lost(name: str, index: int) -> ev.Damaged:
    return ev.Damaged(problem=f"{part_key(name, index)} is missing or has expired")


def _read_head(get: Get, name: str) -> dict[str, Any]:
    try:
        return {} if (value := get(head_key(name))) is None else format.unseal(value)
    except format.Unreadable as error:
        return {"problem": f"{head_key(name)} {error}"}
