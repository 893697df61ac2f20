import builtins
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from ..attributes import ClassMethod as classmethod
from ..attributes import Descriptor as staticmethod
from ..attributes import Property as property
from ..attributes import getattr_ as getattr
from ..attributes import hasattr_ as hasattr
from ..errors import Error
from ..errors import isinstance_ as isinstance
from ..errors import issubclass_ as issubclass
from ..groups import ExceptionGroup
from ..iterators import StopAsyncIteration, advance

__all__ = [
    "BaseExceptionGroup",
    "ConnectionError",
    "EOFError",
    "ExceptionGroup",
    "StopAsyncIteration",
    "anext",
    "ascii",
    "callable",
    "classmethod",
    "enumerate",
    "getattr",
    "hasattr",
    "isinstance",
    "issubclass",
    "object",
    "property",
    "reversed",
    "staticmethod",
    "zip",
]

BaseExceptionGroup = ExceptionGroup


class ConnectionError(Error):
    _carrier = OSError


class EOFError(Error):
    pass


class Sentinel:
    pass


def object() -> Sentinel:
    return Sentinel()


def _row(*items: Any) -> tuple[Any, ...]:
    return items


def zip(*iterables: Iterable[Any], strict: bool = False) -> Iterator[tuple[Any, ...]]:
    return iter(builtins.zip(*iterables, strict=strict)) if strict or not iterables else map(_row, *iterables)


def enumerate(iterable: Iterable[Any], start: int = 0) -> Iterator[tuple[Any, ...]]:
    return map(_row, itertools.count(start), iterable)


def reversed(sequence: Any) -> Any:
    return iter(sequence.__reversed__() if builtins.hasattr(sequence, "__reversed__") else builtins.reversed(sequence))


def callable(obj: Any) -> bool:
    kind = type(obj).__name__
    return "function" in kind or kind in ("type", "method", "partial") or builtins.hasattr(obj, "__call__")  # noqa: B004


def ascii(obj: Any) -> str:
    return repr(obj).encode("ascii", "backslashreplace").decode()


async def anext(iterator: Any, *default: Any) -> Any:
    return (await advance(iterator) or default)[0] if default else await iterator.__anext__()
