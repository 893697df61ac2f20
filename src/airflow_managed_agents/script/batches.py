"""
Lets one future of the sandbox stand for many calls of a fan-out. Nothing here does I/O.

Each future costs a round trip to the sandbox, and each delivery costs time for every future that is pending. The
rest of the engine sees no batch: it gives each call its result by a *slot*, which names a future and a place in it.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from airflow_managed_agents.values import size_of

#: The most calls in a batch.
BATCH_SIZE = 64
#: What crosses at once is in the sandbox's memory three times over, so a batch is only a small share of a fan-out.
FEWEST_BATCHES = 32
_PORTION = 2 * 2**20


def slot(future: int, place: int = 0) -> int:
    return future * BATCH_SIZE + place


def in_portions(results: Mapping[int, Any]) -> list[dict[int, Any]]:
    """Split a delivery, in its order, so that the copies which are made of it on the way in stay small."""
    portions: list[dict[int, Any]] = []
    room = 0
    for future, result in results.items():
        if room <= 0:
            portions.append({})
            room = _PORTION
        portions[-1][future] = result
        room -= size_of(result)
    return portions


@dataclass(slots=True)
class _Batch:
    answers: list[Any]
    missing: int
    failed: bool = False


class Batches:
    """Like ``gather``, a batch ends with the list of its answers, or with the first failure that it is given."""

    def __init__(self) -> None:
        self._open: dict[int, _Batch] = {}

    def open(self, future: int, size: int) -> Iterable[int]:
        """Return the slots of a new batch's calls."""
        self._open[future] = _Batch([None] * size, size)
        return range(slot(future), slot(future, size))

    def settle(self, results: Mapping[int, Any]) -> dict[int, Any]:
        """Take values and exceptions by slot, and return those of the futures that they end, in that order."""
        ended = {}
        for number, result in results.items():
            future, place = divmod(number, BATCH_SIZE)
            if (batch := self._open.get(future)) is None:
                ended[future] = result
                continue
            batch.answers[place] = result
            batch.missing -= 1
            if not batch.missing:
                del self._open[future]
            if batch.failed:
                continue
            if isinstance(result, Exception):
                batch.failed, ended[future] = True, result
            elif not batch.missing:
                ended[future] = batch.answers
        return ended
