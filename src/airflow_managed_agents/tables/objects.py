"""Turns Python's objects into a row's data."""

from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any

from airflow_managed_agents.script import records
from airflow_managed_agents.script.inputs import check_inputs
from airflow_managed_agents.values import Copier

_AS_THEY_ARE = (int, bool, type(None))


class _Json(Copier):
    def copy(self, value: Any, path: str, depth: int = 0) -> Any:
        # The commonest row needs no walk.
        if type(value) is dict and all(
            type(key) is str
            and key.isascii()
            and (type(cell) in _AS_THEY_ARE or (type(cell) is str and cell.isascii()))
            for key, cell in value.items()
        ):
            return value.copy()
        return super().copy(value, path, depth)

    def key(self, key: Any, path: str) -> Any:
        return super().key(key if isinstance(key, str | int) else self.copy(key, f"{path} has a key that"), path)

    def other(self, value: Any, path: str, depth: int) -> Any:
        if records.is_missing(value):
            return None
        if (held := records.opened(value, path, lambda _: None)) is value:
            held = records.spelled(value, path)
        return super().other(value, path, depth) if held is value else as_json(held, path, depth + 1)


class _Fields(_Json):
    def key(self, key: Any, path: str) -> Any:
        return _JSON.key(key, path)

    def other(self, value: Any, path: str, depth: int) -> Any:
        if isinstance(value, date | time | timedelta | Decimal):
            return check_inputs({"row": value}, ())["row"]
        if isinstance(value, set | frozenset):
            return self.copy(records.in_order(value), path, depth + 1)
        return super().other(value, path, depth)


_JSON, _FIELDS = _Json(strict=True), _Fields(strict=True)


def as_json(value: Any, path: str, depth: int = 0) -> Any:
    """Copy it as strict JSON data, spelled as a record is for a script. Raises ``NotPlain``."""
    return _JSON.copy(value, path, depth)


def as_fields(record: Any) -> dict[str, Any]:
    """A validated row's fields. Outside nested records, dates, times, durations and Decimals stay themselves."""
    if records.is_a(record, "pydantic.main", "BaseModel"):
        record = dict(iter(record))  # A dump would run its serializers, and leave out excluded fields.
    elif not isinstance(record, Mapping):
        record = records.opened(record, "row", lambda _: None)
    fields: dict[str, Any] = _FIELDS.copy(record, "row")
    return fields
