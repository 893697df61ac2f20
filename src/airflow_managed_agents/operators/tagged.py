"""A script's inputs as JSON data, and back. All but JSON's own scalars is a list that starts with its type's name."""

from collections.abc import Callable, Iterable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any

_DAY, _CLOCK = ("year", "month", "day"), ("hour", "minute", "second", "microsecond", "tzinfo")


def _fields(*names: str) -> Callable[[Any], Iterable[Any]]:
    return lambda value: [getattr(value, name) for name in names]


#: For each type: its parts, and how to make it of them.
_TYPES: dict[type, tuple[Callable[[Any], Iterable[Any]], Callable[..., Any]]] = {
    list: (iter, lambda *items: list(items)),
    tuple: (iter, lambda *items: items),
    dict: (dict.items, lambda *items: dict(items)),
    bytes: (lambda value: [value.decode("latin-1")], lambda text: text.encode("latin-1")),
    Decimal: (lambda value: [str(value)], Decimal),
    date: (_fields(*_DAY), date),
    time: (_fields(*_CLOCK, "fold"), lambda *parts: time(*parts[:-1]).replace(fold=parts[-1])),
    datetime: (_fields(*_DAY, *_CLOCK, "fold"), lambda *parts: datetime(*parts[:-1]).replace(fold=parts[-1])),
    timedelta: (_fields("days", "seconds", "microseconds"), timedelta),
    timezone: (lambda value: value.__getinitargs__(), timezone),
}
_MAKERS = {kind.__name__: make for kind, (_, make) in _TYPES.items()}


def encode(value: Any, mark: Callable[[str], str | None]) -> Any:
    """Raises ``TypeError`` for any other type. ``mark`` returns what is to stand for a text that must not be stored."""
    if isinstance(value, str):
        return value if (instead := mark(value)) is None else ["mark", instead]
    if value is None or type(value) in (bool, int, float):
        return value
    if (kind := type(value)) not in _TYPES:
        raise TypeError(kind.__name__)
    return [kind.__name__, *(encode(part, mark) for part in _TYPES[kind][0](value))]


def decode(data: Any, find: Callable[[str], str]) -> Any:
    """``find`` returns the text that a mark stands for."""
    if not isinstance(data, list):
        return data
    tag, *parts = data
    return (find if tag == "mark" else _MAKERS[tag])(*(decode(part, find) for part in parts))


def texts_in(value: Any) -> list[str]:
    texts: list[str] = []
    encode(value, texts.append)
    return texts
