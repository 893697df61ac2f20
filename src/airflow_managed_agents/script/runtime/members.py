"""Attributes that Monty's built-in types lack. Each function is named after one, and takes its owner first."""

import datetime
import json
import re
from collections import namedtuple
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

from .attributes import ClassMethod, Descriptor, Property
from .lib.datetime import timedelta
from .lib.functools import docs, wrapped

__all__ = [
    "__class__",
    "__contains__",
    "__doc__",
    "__getitem__",
    "__name__",
    "add_note",
    "colno",
    "difference",
    "difference_update",
    "format_map",
    "fromisocalendar",
    "fromisoformat",
    "intersection",
    "intersection_update",
    "isocalendar",
    "lastgroup",
    "lastindex",
    "lineno",
    "maketrans",
    "msg",
    "pos",
    "strptime",
    "symmetric_difference_update",
    "today",
    "translate",
    "union",
    "utcfromtimestamp",
    "utcnow",
]


def _name_of(function: Any) -> str:
    if found := re.match(r"<(?:built-in )?function (<lambda>|[^ >]+)", repr(function)):
        return _name_of(wrapped[function]) if function in wrapped else found[1]
    return str(function.__name__)


__class__ = Property(type)
__name__ = Property(_name_of)  # type: ignore[assignment]


__doc__ = Property(lambda function: docs.get(wrapped.get(function, function)))  # type: ignore[assignment]
lastindex = Property(lambda match: match._last_index())
lastgroup = Property(lambda match: match._last_group())


def __getitem__(container: Any, key: Any) -> Any:
    return container[key]


def __contains__(container: Any, item: Any) -> bool:
    return item in container


def format_map(template: str, mapping: Any) -> str:
    names = re.findall(r"\{([^\W\d]\w*)", template.replace("{{", ""))
    return template.format(**{name: mapping[name] for name in names})


@Descriptor
def maketrans(source: Any, target: str | None = None, dropped: str = "") -> dict[int, Any]:
    if target is None:
        return {ord(key) if isinstance(key, str) else key: value for key, value in source.items()}
    table: dict[int, Any] = dict(zip(map(ord, source), map(ord, target), strict=True))
    return table | dict.fromkeys(map(ord, dropped))


def translate(text: str, table: dict[int, Any]) -> str:
    mapped = [table.get(ord(character), character) for character in text]
    return "".join([chr(each) if isinstance(each, int) else each or "" for each in mapped])


def union(members: Any, *others: Iterable[Any]) -> Any:
    """Monty's own three take one argument."""
    return reduce(lambda found, other: found.union(other), others, members.copy())


def intersection(members: Any, *others: Iterable[Any]) -> Any:
    return reduce(lambda found, other: found.intersection(other), others, members.copy())


def difference(members: Any, *others: Iterable[Any]) -> Any:
    return reduce(lambda found, other: found.difference(other), others, members.copy())


def difference_update(members: set[Any], *others: Iterable[Any]) -> None:
    for other in others:
        members -= set(other)


def intersection_update(members: set[Any], *others: Iterable[Any]) -> None:
    for other in others:
        members &= set(other)


def symmetric_difference_update(members: set[Any], other: Iterable[Any]) -> None:
    members ^= set(other)


_IsoDate = namedtuple("_IsoDate", "year week weekday")


def isocalendar(day: datetime.date) -> Any:
    thursday = day + datetime.timedelta(days=3 - day.weekday())
    days_before = thursday.toordinal() - datetime.date(thursday.year, 1, 1).toordinal()
    return _IsoDate(thursday.year, days_before // 7 + 1, day.isoweekday())


@ClassMethod
def fromisocalendar(kind: Any, year: int, week: int, day: int) -> Any:
    in_first_week = kind(year, 1, 4)
    return in_first_week + datetime.timedelta(weeks=week - 1, days=day - in_first_week.isoweekday())


@ClassMethod
def strptime(kind: Any, text: str, layout: str) -> Any:
    """Monty's %Y takes a year of any length, so "03/05/26" would be in the year 26."""
    found = kind.strptime(text, layout)
    if "%Y" in layout and f"{found.year:04}" not in text:
        raise ValueError(f"time data {text!r} does not match format {layout!r}")
    return found


@ClassMethod
def fromisoformat(kind: Any, text: str) -> Any:
    """Monty's reads only what ``isoformat`` writes."""
    if isinstance(text, str) and kind is not datetime.time:
        text = re.sub(r"^(\d{4})(\d\d)(\d\d)(?=\D|$)", r"\1-\2-\3", text)
        text = re.sub(r"^(.{10}\D\d\d)(\d\d)(\d\d)", r"\1:\2:\3", text)
        text = re.sub(r"([.,]\d{6})\d+", r"\1", text)
        text = re.sub(r"^(.{13,}[+-]\d\d)$", r"\1:00", text)
    return kind.fromisoformat(text)


@ClassMethod
def today(kind: Any) -> Any:
    return kind.now() if kind is datetime.datetime else kind.today()


@ClassMethod
def utcnow(kind: Any) -> Any:
    return kind.now(datetime.timezone.utc).replace(tzinfo=None)  # noqa: UP017 - Monty has no datetime.UTC.


@ClassMethod
def utcfromtimestamp(kind: Any, seconds: float) -> Any:
    return kind(1970, 1, 1) + timedelta(seconds=seconds)


def add_note(error: object, note: str) -> None:
    """Only a traceback would show it."""


def _of_bad_json(name: str, group: int, kind: Callable[[str], Any]) -> Property:
    def read(error: Any) -> Any:
        if not isinstance(error, json.JSONDecodeError):
            return getattr(error, name)
        found: Any = re.match(r"(?s)(.*): line (\d+) column (\d+) \(char (\d+)\)", str(error))
        return kind(found[group])

    return Property(read)


msg = _of_bad_json("msg", 1, str)
lineno = _of_bad_json("lineno", 2, int)
colno = _of_bad_json("colno", 3, int)
pos = _of_bad_json("pos", 4, int)
