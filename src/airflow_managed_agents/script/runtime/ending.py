"""What the host asks of a script that has ended."""

import dataclasses
import datetime
import decimal
import json
from typing import Any

from .calls import unstarted

_results: list[Any] = [None]
#: Of those that ``create_task`` made.
failed_tasks: list[Any] = []
#: A cancelled task leaves coroutines unstarted, and rightly so.
any_cancelled = [False]


def result(value: Any) -> Any:
    _results[0] = value
    return value


def task(line: int, made: Any) -> Any:
    made._line = line
    return made


def unawaited_lines() -> list[int]:
    return [] if any_cancelled[0] else [line for line in unstarted if unstarted[line]]


def crashed_tasks() -> list[tuple[int, str]]:
    """The line and the exception's type of each task whose exception nothing has read."""
    return [(made._line, type(made._error).__name__) for made in failed_tasks if made._unread]


def check_result() -> None:
    """Monty turns what it cannot hand over into its repr, so the result is tested while it is still inside."""
    json.dumps(_results)


def converted_result() -> Any:
    return result(_as_data(_results[0]))


def _as_data(value: Any) -> Any:
    if isinstance(value, dict):
        data = {_as_text(key): _as_data(item) for key, item in value.items()}
        if len(data) < len(value):
            raise ValueError("two keys of a dict are the same as text")
        return data
    if isinstance(value, (list, tuple)):
        return [_as_data(item) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {name: _as_data(getattr(value, name)) for name in value.__dataclass_fields__}
    return _as_text(value)


def _as_text(value: Any) -> Any:
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if hasattr(value, "_wf_data"):  # A UUID, or a member of an enum.
        return value._wf_data()
    return str(value) if isinstance(value, decimal.Decimal) else value
