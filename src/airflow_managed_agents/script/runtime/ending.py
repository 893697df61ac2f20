"""What the host asks of a script that has ended."""

import dataclasses
import datetime
import decimal
import json
from typing import Any

from .calls import unstarted

#: What is yet to be handed over, last first: a path, a value, and where in that to go on.
_pieces: list[tuple[tuple[Any, ...], Any, int]] = []
#: The items of a piece. Handing a value over copies it several times, so a large result goes in many.
_PIECE = 100
#: Of those that ``create_task`` made.
failed_tasks: list[Any] = []
#: What ``unstarted`` held when a task was cancelled, which rightly leaves coroutines unstarted.
_excused: dict[int, int] = {}


def result(value: Any) -> bool:
    _pieces[:] = [((0,), value, 0)]
    return True


def task(line: int, made: Any) -> Any:
    made._line = line
    return made


def excuse_unstarted() -> None:
    _excused.update(unstarted)


def loose_ends() -> tuple[list[int], list[tuple[int, str]]]:
    """See ``Ending.unawaited`` and ``Ending.crashed``."""
    unawaited = [line for line in unstarted if unstarted[line] > _excused.get(line, 0)]
    return unawaited, [(made._line, type(made._error).__name__) for made in failed_tasks if made._unread]


def next_piece() -> Any:
    """A path, a value, whether that begins what is at the path, why it is no JSON, and whether more pieces follow."""
    path, value, first = _pieces.pop()
    if isinstance(value, dict) and len(value) > _PIECE:
        value = _Items(value)
    if isinstance(value, (list, tuple, _Items)):
        if first + _PIECE < len(items := value.items if isinstance(value, _Items) else value):
            _pieces.append((path, value, first + _PIECE))
        part = items[first : first + _PIECE]
        value = dict(part) if isinstance(value, _Items) else list(part)
    if isinstance(value, (dict, list)) and len(path) < 4:
        value = value.copy()
        keys: Any = list(value) if isinstance(value, dict) else range(len(value))
        for key in keys:
            if isinstance(value[key], (dict, list, tuple)) and len(value[key]) > _PIECE and type(key) in (str, int):
                _pieces.append(((*path, key if isinstance(value, dict) else key + first), value[key], 0))
                value[key] = None
    if problem := _why_not_json(value):
        try:
            problem = _why_not_json(value := _as_data(value))
        except (RecursionError, ValueError):
            return path, value, not first, problem, bool(_pieces)
    return path, value, not first, problem, bool(_pieces)


class _Items:
    def __init__(self, mapping: dict[Any, Any]) -> None:
        self.items = list(mapping.items())


def _why_not_json(value: Any) -> str | None:
    """Monty turns what it cannot hand over into its repr, so a value is tested while it is still inside."""
    try:
        json.dumps(value)
    except (TypeError, ValueError, RecursionError) as error:
        return str(error)
    return None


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
