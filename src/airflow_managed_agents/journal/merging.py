"""
Copies a stream of many small writes into a few large ones, as it is read, so that later resumes need few reads.

The copy is stored under the try that makes it, and counts once that try's head names it. The small writes stay: an
earlier release reads them, and so does this one if the copy is lost.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from airflow_managed_agents.journal import format
from airflow_managed_agents.journal.bodies import Write
from airflow_managed_agents.replay import events as ev


class Copy(NamedTuple):
    """
    Parts ``first`` to ``end`` of the stream ``name`` hold what another has from the last copy's ``upto`` to this one's.
    """

    name: str
    first: int
    end: int
    upto: int


#: Stores rows as one write, with ``keep`` or without. Returns where it is, and the index of the part after it.
Put = Callable[[list[dict[str, Any]], bool], tuple[Write, int]]


class Merger:
    """:param refills: It takes in the stream's last copy too, if that is small, and so replaces it."""

    def __init__(self, name: str, first: int, put: Put, size: int, refills: bool = False) -> None:
        self.refills = refills
        self._copy, self._put, self._size = Copy(name, first, first, 0), put, size
        self._rows: list[dict[str, Any]] = []
        self._places: list[tuple[ev.Stashed, int]] = []
        self._bytes = self._upto = 0
        #: Whether the stream must never expire.
        self.keep = False

    def add(self, write: format.Rows, places: Sequence[ev.Stashed], upto: int) -> None:
        """Take the next write, whose stashed prompts and answers are moved to the copy."""
        self._places += [(place, len(self._rows) + place.row) for place in places]
        self._rows += write.rows
        self._bytes, self._upto = self._bytes + write.size, upto
        if self._bytes >= self._size:
            self.flush()

    def flush(self) -> Copy:
        if self._rows:
            write, end = self._put(self._rows, self.keep)
            for place, row in self._places:
                place.write, place.row = write, row
            self._copy = self._copy._replace(end=end, upto=self._upto)
        self._rows, self._places, self._bytes = [], [], 0
        return self._copy
