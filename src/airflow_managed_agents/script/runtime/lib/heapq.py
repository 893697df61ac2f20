"""A sorted list is a heap too, so that is what these keep."""

from collections.abc import Iterable, Iterator
from typing import Any

from ..ordering import place_for, sort, sorted_

__all__ = ["heapify", "heappop", "heappush", "heappushpop", "merge", "nlargest", "nsmallest"]


def heapify(heap: list[Any], /) -> None:
    sort(heap)


def heappush(heap: list[Any], item: Any, /) -> None:
    heap.insert(place_for(item, heap), item)


def heappop(heap: list[Any], /) -> Any:
    return heap.pop(0)


def heappushpop(heap: list[Any], item: Any, /) -> Any:
    heappush(heap, item)
    return heappop(heap)


def nlargest(n: int, iterable: Iterable[Any], key: Any = None) -> list[Any]:
    return sorted_(iterable, key=key, reverse=True)[: max(n, 0)]


def nsmallest(n: int, iterable: Iterable[Any], key: Any = None) -> list[Any]:
    return sorted_(iterable, key=key)[: max(n, 0)]


def merge(*iterables: Iterable[Any], key: Any = None, reverse: bool = False) -> Iterator[Any]:
    return iter(sorted_([item for items in iterables for item in items], key=key, reverse=reverse))
