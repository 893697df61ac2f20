"""Reads rows that are Python's objects already: a list, a mapped task's XComs or a DataFrame."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

from airflow_managed_agents.script import records
from airflow_managed_agents.tables.errors import refusal
from airflow_managed_agents.tables.objects import as_json
from airflow_managed_agents.text import one_line, quoted
from airflow_managed_agents.threads import supervisor_lock
from airflow_managed_agents.values import NotPlain

log = logging.getLogger(__name__)

_END = object()


def as_sequence(rows: object) -> Sequence[Any]:
    if rows is None:
        raise refusal("rows is None. If it is an XCom, check that the task before this one returns its rows.")
    if records.is_frame(rows):
        try:
            rows = records.opened(rows, "rows", log.warning)
        except NotPlain as error:
            raise refusal("The DataFrame cannot be read: ", quoted(one_line(str(error))), ".") from None
    if not isinstance(rows, Sequence) or isinstance(rows, bytes | bytearray):
        raise refusal(
            f"rows must be a list of dicts or records, a DataFrame, a path or a list of paths, not "
            f"{type(rows).__name__}."
        )
    return rows


def items(rows: Sequence[Any]) -> Iterator[Any]:
    """A mapped task's XComs are fetched from the supervisor one by one."""
    with supervisor_lock:
        each = iter(rows)
    while True:
        with supervisor_lock:
            item = next(each, _END)
        if item is _END:
            return
        yield item


def read_list(rows: Sequence[Any]) -> Iterator[tuple[dict[str, Any], str]]:
    for number, item in enumerate(items(rows), 1):
        where = f"row {number}"
        try:
            row = as_json(item, "row")
        except NotPlain as error:
            raise refusal(f"rows, {where}: it is not JSON data: ", quoted(one_line(str(error))), ".") from None
        if type(row) is not dict:
            raise refusal(
                f"rows, {where}: it is of type {type(item).__name__}. Each row must be a dict, a pydantic model or a "
                'dataclass, such as {"text": value}.'
            )
        yield row, where
