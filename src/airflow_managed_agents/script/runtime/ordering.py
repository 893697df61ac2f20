"""Comparing and sorting, for a script whose objects have an order. Monty calls no ``__lt__``."""

from collections.abc import Iterable
from typing import Any


def less(a: Any, b: Any) -> Any:
    if hasattr(a, "__lt__"):
        return a.__lt__(b)
    if hasattr(b, "__gt__"):
        return b.__gt__(a)
    if hasattr(a, "_wf_rank") or hasattr(b, "_wf_rank"):
        return less(_rank(a), _rank(b))
    if isinstance(a, (tuple, list)) and isinstance(b, (tuple, list)):
        for one, other in zip(a, b, strict=False):
            if one is not other and one != other:
                return less(one, other)
        return len(a) < len(b)
    return a < b


def _rank(value: Any) -> Any:
    """An ordered dataclass or enum is compared by this."""
    return value._wf_rank() if hasattr(value, "_wf_rank") else value


def greater(a: Any, b: Any) -> Any:
    return a.__gt__(b) if hasattr(a, "__gt__") else less(b, a)


def at_most(a: Any, b: Any) -> Any:
    return a.__le__(b) if hasattr(a, "__le__") else less(a, b) or a == b


def at_least(a: Any, b: Any) -> Any:
    return a.__ge__(b) if hasattr(a, "__ge__") else at_most(b, a)


def place_for(item: Any, items: Any) -> int:
    """Where it goes among sorted items, after its equals."""
    low, high = 0, len(items)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if less(item, items[middle]) else (middle + 1, high)
    return low


def sorted_(iterable: Iterable[Any], /, *, key: Any = None, reverse: bool = False) -> list[Any]:
    keys: list[Any] = []
    items: list[Any] = []
    for item in list(iterable)[:: -1 if reverse else 1]:
        place = place_for(rank := item if key is None else key(item), keys)
        keys.insert(place, rank)
        items.insert(place, item)
    return items[:: -1 if reverse else 1]


def sort(items: Any, *, key: Any = None, reverse: bool = False) -> None:
    items[:] = sorted_(items, key=key, reverse=reverse)


def _extreme(beats: Any, values: tuple[Any, ...], key: Any, default: dict[str, Any]) -> Any:
    ranked = [(item if key is None else key(item), item) for item in (values[0] if len(values) == 1 else values)]
    if not ranked:
        return min(ranked, **default)
    best = ranked[0]
    for pair in ranked:
        best = pair if beats(pair[0], best[0]) else best
    return best[1]


def min_(*values: Any, key: Any = None, **default: Any) -> Any:
    return _extreme(less, values, key, default)


def max_(*values: Any, key: Any = None, **default: Any) -> Any:
    return _extreme(greater, values, key, default)
