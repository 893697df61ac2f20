"""
Reads the objects that reach a script as JSON data: models, dataclasses, NumPy's values and DataFrames.

No library is imported here. Where one of its objects exists, the library is loaded already.
"""

import dataclasses
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

from airflow_managed_agents.values import NotPlain

#: Their ``str()`` is all of them.
_TEXTS = {
    "ipaddress": ("IPv4Address", "IPv6Address", "IPv4Network", "IPv6Network"),
    "pydantic.networks": ("AnyUrl", "NameEmail"),
    "pydantic_core": ("Url",),
}


def is_a(value: object, module: str, *classes: str) -> bool:
    """Whether ``value`` is of one of a module's classes, without importing the module."""
    loaded = sys.modules.get(module)
    return any(isinstance(value, getattr(loaded, name, ())) for name in classes)


def is_missing(value: object) -> bool:
    """Whether this is pandas' ``NaT`` or ``NA``. The first passes for a datetime."""
    return (pandas := sys.modules.get("pandas")) is not None and (value is pandas.NaT or value is pandas.NA)


def is_frame(value: object) -> bool:
    return is_a(value, "pandas", "DataFrame") or is_a(value, "polars", "DataFrame")


def opened(value: Any, path: str, warn: Callable[[str], None]) -> Any:
    """Return what such an object holds, one level deep, or else the very same object."""
    if isinstance(value, UUID):
        return str(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if is_a(value, "pydantic.main", "BaseModel"):
        # Its JSON mode would turn a secret into stars, and list a set in an order that differs between tries.
        return value.model_dump()
    if is_a(value, "numpy", "generic", "ndarray"):
        return _from_numpy(value, path)
    if is_a(value, "pandas", "DataFrame"):
        return _pandas_rows(value, path, warn)
    if is_a(value, "polars", "DataFrame"):
        return _polars_rows(value, path)
    return value


def spelled(value: Any, path: str) -> Any:
    """Return JSON's form of a value inside such an object, or else the very same object."""
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        whole = plain_duration(value, path) // timedelta(microseconds=1)
        return _iso_duration(whole * 1000 + getattr(value, "nanoseconds", 0))
    if isinstance(value, Decimal | PurePath) or any(is_a(value, module, *names) for module, names in _TEXTS.items()):
        return str(value)
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, set | frozenset):
        return in_order(value)
    return value


def in_order(members: set[Any] | frozenset[Any]) -> list[Any]:
    """A set's own order differs between processes, and a retry must see what the first try saw."""
    if all(isinstance(member, str) for member in members) or all(isinstance(member, int) for member in members):
        return sorted(members)
    return sorted(members, key=lambda one: repr(in_order(one) if isinstance(one, frozenset) else one))


def plain_duration(value: timedelta, path: str) -> timedelta:
    # An Interval counts months too, but it lies between two moments and so has a length.
    if is_a(value, "pendulum", "Duration") and not is_a(value, "pendulum", "Interval"):
        duration: Any = value
        if duration.years or duration.months:
            raise NotPlain(f"{path} counts months or years, which have no fixed length. Give it in days")
    if is_a(value, "pandas", "Timedelta"):
        return timedelta(value.days, value.seconds, value.microseconds)
    # pendulum gives these attributes other meanings.
    return timedelta(*(vars(timedelta)[part].__get__(value) for part in ("days", "seconds", "microseconds")))


def _iso_duration(nanoseconds: int) -> str:
    seconds, fraction = divmod(abs(nanoseconds), 10**9)
    number = f"{seconds}.{fraction:09}".rstrip("0").removesuffix(".")
    return f"{'-' if nanoseconds < 0 else ''}PT{number}S"


def _from_numpy(value: Any, path: str) -> Any:
    numpy = sys.modules["numpy"]
    if isinstance(value, numpy.ndarray):
        if type(value) is not numpy.ndarray:  # Such as a masked array, whose mask would be lost.
            return value
        return list(value) if value.ndim else value[()]
    kind = value.dtype.kind
    if kind in "mM" and numpy.isnat(value):
        return None
    if kind == "M":
        return str(value)
    if kind == "m":
        unit, count = numpy.datetime_data(value.dtype)
        if unit not in ("W", "D", "h", "m", "s", "ms", "us", "ns"):
            raise NotPlain(f"{path} is a timedelta64 in the unit {unit!r}. Give it in days, seconds or nanoseconds")
        each = int(numpy.timedelta64(1, unit) // numpy.timedelta64(1, "ns"))
        return _iso_duration(int(value.astype("int64")) * count * each)
    # A long double has no item but itself.
    return item if kind in "biuf" and not isinstance(item := value.item(), numpy.generic) else value


class _Rows(Sequence[Mapping[Any, Any]]):
    """A frame's rows, each built when it is read, so that a frame that is too large is never copied whole."""

    def __init__(self, length: int, rows: Callable[[int, int], list[dict[Any, Any]]]) -> None:
        self._length, self._rows = length, rows

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, position: Any) -> Any:
        return self._rows(position, position + 1)[0]

    def __iter__(self) -> Iterator[Mapping[Any, Any]]:
        for start in range(0, self._length, 4096):
            yield from self._rows(start, start + 4096)


def _pandas_rows(frame: Any, path: str, warn: Callable[[str], None]) -> _Rows:
    if frame.columns.nlevels > 1:
        raise NotPlain(f"{path} has several levels of column names. Give each column one name")
    index = frame.index
    levels = [] if list(index.names) == [None] else list(index.names)
    if None in levels or (not levels and len(index) and index.dtype.kind not in "iu"):
        raise NotPlain(
            f"{path} has an index with no name, which its rows would lose. Keep it with .reset_index(), or leave it "
            "out with .reset_index(drop=True)"
        )
    if not levels and len(index) and not index.equals(sys.modules["pandas"].RangeIndex(len(index))):
        warn(
            f"{path} has an index of numbers with no name, which is left out of its rows. Keep it with "
            ".reset_index(), or use .reset_index(drop=True) to end this warning."
        )
    names = [*levels, *frame.columns]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise NotPlain(f"{path} has the name {twice[0]!r} twice among its columns and index. Rename or drop one")

    def rows(start: int, end: int) -> list[dict[Any, Any]]:
        part = frame.iloc[start:end]
        # By column, since a row as a Series would turn integers into floats.
        columns = [*map(part.index.get_level_values, range(len(levels))), *(column for _, column in part.items())]
        cells = [[None if gap else cell for cell, gap in zip(c.tolist(), c.isna(), strict=True)] for c in columns]
        return [{name: column[row] for name, column in zip(names, cells, strict=True)} for row in range(len(part))]

    return _Rows(len(frame), rows)


def _polars_rows(frame: Any, path: str) -> _Rows:
    for column in frame.get_columns():
        if _has_nanoseconds(column):
            raise NotPlain(
                f"{path} has nanoseconds in the column {column.name!r}, which Polars drops from a row. Cast it to "
                "microseconds, or to a string"
            )
    return _Rows(frame.height, lambda start, end: frame[start:end].to_dicts())


def _has_nanoseconds(column: Any) -> bool:
    kind = column.dtype
    if is_a(kind, "polars", "Struct"):
        return any(map(_has_nanoseconds, column.struct.unnest().get_columns()))
    if is_a(kind, "polars", "List", "Array"):
        return _has_nanoseconds(column.explode())
    in_nanoseconds = is_a(kind, "polars", "Time") or getattr(kind, "time_unit", None) == "ns"
    return in_nanoseconds and bool((column.to_physical() % 1000 != 0).any())
