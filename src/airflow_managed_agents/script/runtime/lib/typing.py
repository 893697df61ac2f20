from typing import Any
from typing import Iterable as Awaitable  # noqa: UP035 - Any type that takes parameters will do.

__all__ = ["Awaitable", "NewType", "TypeVar"]


def TypeVar(name: str, *constraints: Any, **options: Any) -> Any:
    return Any


def NewType(name: str, tp: Any) -> Any:
    return lambda value: value
