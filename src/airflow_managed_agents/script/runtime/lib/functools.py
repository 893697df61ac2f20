from collections.abc import Callable
from typing import Any

from ..attributes import CachedProperty as cached_property

__all__ = ["cached_property", "cmp_to_key", "total_ordering", "wraps"]

#: What each wrapper wraps, and each function's docstring. A function of Monty's holds no attributes.
wrapped: dict[Any, Any] = {}
docs: dict[Any, str] = {}


class _Key:
    def __init__(self, compare: Callable[[Any, Any], float], obj: Any) -> None:
        self._compare, self.obj = compare, obj

    def __lt__(self, other: "_Key") -> bool:
        return self._compare(self.obj, other.obj) < 0


def cmp_to_key(mycmp: Callable[[Any, Any], float]) -> Callable[[Any], _Key]:
    return lambda obj: _Key(mycmp, obj)


def total_ordering(cls: Any) -> Any:
    """``ordering.py`` makes the other comparisons of any class from its ``__lt__`` or ``__gt__``."""
    return cls


def documented(text: str) -> Callable[[Any], Any]:
    def decorate(function: Any) -> Any:
        docs[function] = text
        return function

    return decorate


def wraps(function: Any) -> Callable[[Any], Any]:
    def decorate(wrapper: Any) -> Any:
        wrapped[wrapper] = function
        return wrapper

    return decorate
