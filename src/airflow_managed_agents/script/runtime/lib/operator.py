from collections.abc import Callable
from functools import reduce
from typing import Any

from ..attributes import getattr_
from ..ordering import at_least as ge
from ..ordering import at_most as le
from ..ordering import greater as gt
from ..ordering import less as lt

__all__ = [
    "add",
    "attrgetter",
    "contains",
    "eq",
    "ge",
    "getitem",
    "gt",
    "itemgetter",
    "le",
    "lt",
    "methodcaller",
    "mul",
    "ne",
    "or_",
    "sub",
    "truediv",
]


def _getter(get: Callable[[Any, Any], Any], keys: tuple[Any, ...]) -> Callable[[Any], Any]:
    return (lambda obj: get(obj, keys[0])) if len(keys) == 1 else lambda obj: tuple([get(obj, key) for key in keys])


def itemgetter(*items: Any) -> Callable[[Any], Any]:
    return _getter(lambda obj, item: obj[item], items)


def attrgetter(*attrs: str) -> Callable[[Any], Any]:
    return _getter(lambda obj, path: reduce(getattr_, path.split("."), obj), attrs)


def methodcaller(name: str, /, *args: Any, **kwargs: Any) -> Callable[[Any], Any]:
    return lambda obj: getattr_(obj, name)(*args, **kwargs)


def add(a: Any, b: Any, /) -> Any:
    return a + b


def sub(a: Any, b: Any, /) -> Any:
    return a - b


def mul(a: Any, b: Any, /) -> Any:
    return a * b


def truediv(a: Any, b: Any, /) -> Any:
    return a / b


def or_(a: Any, b: Any, /) -> Any:
    return a | b


def eq(a: Any, b: Any, /) -> Any:
    return a == b


def ne(a: Any, b: Any, /) -> Any:
    return a != b


def contains(a: Any, b: Any, /) -> Any:
    return b in a


def getitem(a: Any, b: Any, /) -> Any:
    return a[b]
