"""Leaves prompts and answers in the store, and reads them again when they are asked for."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from airflow_managed_agents.journal import format
from airflow_managed_agents.journal.damage import Unreadable
from airflow_managed_agents.journal.shelf import PLAIN, Shelf
from airflow_managed_agents.replay import events as ev

E = TypeVar("E", bound=ev.Event)
Get = Callable[[str], Any]
#: The bytes of decoded writes that are kept, since the calls of one write tend to be asked for together.
_MOST_CACHED = 16 * 2**20


@dataclass(slots=True, eq=False)
class Write:
    """Where one write is. A pointer is small, so it is kept; other parts are read again."""

    keys: tuple[str, ...]
    pointer: dict[str, Any] | None

    @classmethod
    def of(cls, keys: Iterable[str], parts: Sequence[dict[str, Any]]) -> "Write":
        return cls(tuple(keys), parts[0] if "object" in parts[0] else None)


class Bodies:
    """:param resident: The bytes of the first writes, whose events stay whole."""

    def __init__(self, get: Get, shelf: Shelf = PLAIN, resident: float = math.inf) -> None:
        self.get, self.shelf, self._room = get, shelf, resident
        self._cached: OrderedDict[tuple[str, ...], format.Rows] = OrderedDict()
        self._cached_bytes = 0

    def is_resident(self, size: int) -> bool:
        """Whether a write of this many bytes still fits in memory. If so, it has taken its room."""
        self._room -= size
        return self._room >= 0

    def row(self, place: ev.Stashed) -> dict[str, Any]:
        """The stored form of the event that it stands in. Raises ``Unreadable`` if that has gone."""
        if (rows := self._cached.pop((write := place.write).keys, None)) is None:
            rows = format.unpack([write.pointer] if write.pointer else list(map(self._part, write.keys)), self.shelf)
            self._cached_bytes += rows.size
            while self._cached and self._cached_bytes > _MOST_CACHED:
                self._cached_bytes -= self._cached.popitem(last=False)[1].size
        self._cached[write.keys] = rows
        return rows.rows[place.row]

    def whole(self, event: E) -> E:
        """The event with its prompt or answer."""
        if isinstance(event, ev.CallStarted) and isinstance(event.arguments, ev.Stashed):
            return replace(event, arguments=self.row(event.arguments).get("arguments"))
        if isinstance(event, ev.CallAnswered) and isinstance(event.answer, ev.Stashed):
            row = self.row(event.answer)
            return replace(event, answer=row.get("answer"), parts=row.get("parts"))
        return event

    def _part(self, key: str) -> dict[str, Any]:
        if (value := self.get(key)) is None:
            raise Unreadable(f"{key} is missing or has expired")
        return format.unseal(value)


def stash(event: ev.Event, write: Write, row: int) -> ev.Stashed | None:
    """Put its place where its prompt or answer was. An at-most-once call keeps its prompt, which the rules compare."""
    place = ev.Stashed(write, row)
    if isinstance(event, ev.CallStarted) and event.arguments is not None and not event.at_most_once:
        event.arguments = place
    elif isinstance(event, ev.CallAnswered | ev.Unmasked) and event.answer is not None:
        event.answer, event.parts = place, None
    else:
        return None
    return place
