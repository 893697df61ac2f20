"""What a script is given as its variables. A value arrives whole, or is refused before any call."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from itertools import chain
from typing import Any

from airflow_managed_agents.exceptions import WorkflowError
from airflow_managed_agents.options import check_name
from airflow_managed_agents.script import records
from airflow_managed_agents.values import Copier, NotPlain

# Both err on the side of letting inputs in: Monty takes about 100 bytes for each value while it reads them, and its
# worker may pass the limit by 4 MB meanwhile. A test compares them with Monty.
_BYTES_A_VALUE = 80
_HEADROOM = 4 * 2**20
_LEVELS_AHEAD = 4
_MOST_DIGITS = 4300
_MOST_WARNINGS = 5
_FIXES = {
    "set": "Use sorted(...), which also gives every try the same order",
    "frozenset": "Use sorted(...), which also gives every try the same order",
    "bytes": "Decode it, or encode it as Base64",
    "Series": "Use .to_list(), or .to_frame()",
    "LazyFrame": "Use .collect()",
    "SecretStr": "Leave it out, or pass .get_secret_value() if the script may see it",
}


@dataclass(frozen=True)
class Exact:
    """Python data whose tuples, bytes and keys stay as they are, where an input's would become JSON's."""

    value: Any


def check_inputs(
    inputs: object,
    tool_names: Collection[str],
    limits: Mapping[str, float] | None = None,
    tell: Callable[..., None] | None = None,
) -> dict[str, Any]:
    """
    Return the inputs as the script gets them.

    :param tell: Is called as ``tell(text, warning=True)`` for what a value loses on its way.
    """
    if not isinstance(inputs, Mapping):
        raise WorkflowError(f"inputs must be a dict of variable names and values, not {type(inputs).__name__}.")
    account = _Account((limits or {}).get("max_memory", math.inf))
    try:
        for name in inputs:
            check_name(name, "input", "Rename it.")
            if name in tool_names:
                raise ValueError(f"{name!r} is the name of both an input and a tool. Rename one.")
        copies = {}
        for name, value in inputs.items():
            account.input = name
            account.look_ahead(value)
            copies[name] = _Input(account).copy(value, f"The input {name}")
    except ValueError as error:
        raise WorkflowError(f"{str(error).removesuffix('.')}.") from None
    if tell:
        for warning in list(account.warnings.values())[:_MOST_WARNINGS]:
            tell(warning, warning=True)
    return copies


class _Account:
    """The memory that is left for the inputs, and what is to be said of them."""

    def __init__(self, max_memory: float) -> None:
        self._max_memory = max_memory
        self.room = max_memory + _HEADROOM
        self.input = ""
        self.warnings: dict[tuple[str, str], str] = {}

    def expect(self, values: int) -> None:
        if self.room < values * _BYTES_A_VALUE:
            raise NotPlain(
                f"The inputs need more than the script's {self._max_memory / 2**20:,.0f} MB of memory, which ran out "
                f"at {self.input}. Pass fewer rows or columns, map the task over batches of them, or raise "
                "resource_limits['max_memory']"
            )

    def look_ahead(self, value: Any) -> None:
        """Count the first levels by their lengths alone, which is many times quicker than copying them."""
        if self.room == math.inf:
            return
        level, values = [value], 0
        for _ in range(_LEVELS_AHEAD):
            dicts = [item for item in level if type(item) is dict]
            lists = [item for item in level if type(item) in (list, tuple, range)]
            values += 2 * sum(map(len, dicts)) + sum(map(len, lists))
            self.expect(values)
            level = [*chain.from_iterable(lists), *chain.from_iterable(map(dict.values, dicts))]

    def warn(self, topic: str, text: str) -> None:
        self.warnings.setdefault((self.input, topic), text)


class _Input(Copier):
    """Dates, times, durations and Decimals stay themselves."""

    def __init__(self, account: _Account) -> None:
        super().__init__()
        self._account = account

    def copy(self, value: Any, path: str, depth: int = 0) -> Any:
        account = self._account
        copy = super().copy(value, path, depth)
        account.room -= _BYTES_A_VALUE + (len(copy) if isinstance(copy, str | bytes) else 0)
        if account.room < 0:
            account.expect(0)
        return copy

    def key(self, key: Any, path: str) -> Any:
        if isinstance(key, str | int):
            self._account.room -= _BYTES_A_VALUE
            return super().key(key, path)
        name = self.copy(key, f"{path} has a key that")
        return name if isinstance(name, date | time | timedelta | Decimal) else super().key(name, path)

    def other(self, value: Any, path: str, depth: int) -> Any:
        if isinstance(value, Exact):
            return self._instead(_Exact, value.value, path, depth)
        if records.is_missing(value):
            return None
        if records.is_frame(value):
            self._account.expect(value.shape[0] * (2 * value.shape[1] + 1))
        elif records.is_a(value, "numpy", "ndarray"):
            self._account.expect(value.size)
        if (held := records.opened(value, path, lambda text: self._account.warn("index", text))) is not value:
            return self._instead(_Json, held, path, depth)
        if (scalar := self._scalar(value, path, depth)) is not value or type(value) is Decimal:
            return scalar
        kind = type(value).__name__
        fix = _FIXES.get(kind, "Convert it to a string, number, list or dict")
        raise NotPlain(f"{path} is of type {kind}, which a script cannot be given. {fix}")

    def _instead(self, copier: type["_Input"], value: Any, path: str, depth: int) -> Any:
        copy = copier(self._account).copy(value, path, depth + 1)
        # The caller counts it again.
        self._account.room += _BYTES_A_VALUE + (len(copy) if isinstance(copy, str | bytes) else 0)
        return copy

    def _scalar(self, value: Any, path: str, depth: int) -> Any:
        """Return it as the standard library's own class, since the sandbox has no other."""
        if isinstance(value, Decimal):
            if len(value.as_tuple().digits) > _MOST_DIGITS:
                raise NotPlain(f"{path} has over {_MOST_DIGITS:,} digits. Round it, or pass it as a string")
            return Decimal(value)
        if not isinstance(value, date | time | timedelta):
            return value
        if getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0):
            raise NotPlain(f"{path} has nanoseconds, which a script's dates cannot hold. Use .round('us'), or a string")
        if isinstance(value, timedelta):
            return records.plain_duration(value, path)
        if not isinstance(value, datetime | time):
            return date(value.year, value.month, value.day)
        clock = time(value.hour, value.minute, value.second, value.microsecond, self._zone(value, path))
        return datetime.combine(value, clock) if isinstance(value, datetime) else clock

    def _zone(self, value: datetime | time, path: str) -> timezone | None:
        if (zone := value.tzinfo) is None:
            return None
        if (offset := value.utcoffset()) is None or offset.microseconds:
            raise NotPlain(f"{path} has the time zone {zone}, which gives it no offset in seconds. Use a fixed offset")
        if isinstance(value, datetime) and not isinstance(zone, timezone):
            seasons = {zone.utcoffset(datetime(value.year, month, 15)) for month in (1, 4, 7, 10)}
            if seasons != {offset}:
                self._account.warn(
                    "zone",
                    f"{path} keeps its offset, {timezone(offset)}, but not the rules of {zone}, which the sandbox "
                    "lacks. Adding days to it will not follow a change of the clocks. Do that before the task, or "
                    "pass it in UTC or with a fixed offset to end this warning.",
                )
        name = value.tzname()
        if name in (None, str(timezone(offset))):
            return timezone(offset) if offset else UTC
        return timezone(offset, str(name))


class _Json(_Input):
    """Inside a record everything is JSON, so that ``json.dumps`` can put it in a prompt."""

    def _scalar(self, value: Any, path: str, depth: int) -> Any:
        held = records.spelled(value, path)
        return value if held is value else self._instead(_Json, held, path, depth)


class _Exact(_Input):
    def copy(self, value: Any, path: str, depth: int = 0) -> Any:
        copy = super().copy(value, path, depth)
        return tuple(copy) if isinstance(value, tuple) else copy

    def key(self, key: Any, path: str) -> Any:
        return self.copy(key, f"{path} has a key that")

    def other(self, value: Any, path: str, depth: int) -> Any:
        return value if isinstance(value, bytes | timezone) else super().other(value, path, depth)
