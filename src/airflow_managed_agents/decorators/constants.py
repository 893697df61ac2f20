"""
Writes the expression that rebuilds a value of the Dag's module in the sandbox.

The data itself travels as an input. A script's text is stored and shown, and a constant may be a secret that Airflow
does not know of.
"""

import dataclasses
import logging
import re
from collections.abc import Callable, Iterable
from datetime import date, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from types import BuiltinFunctionType, NoneType
from typing import Any

from airflow_managed_agents.decorators.definitions import CannotTake, is_definition
from airflow_managed_agents.script.records import in_order

#: The input that holds the data.
HOLDER = "_dag_constants"
_SCALARS = frozenset({NoneType, bool, int, float, str, bytes, Decimal, timezone})


class Constants:
    """:param name_of: Brings a function or a class into the sandbox, and returns its name there."""

    def __init__(self, name_of: Callable[[Any], str]) -> None:
        self._name_of = name_of
        self.data: dict[str, Any] = {}

    def expression(self, value: Any, label: str) -> str:
        try:
            return self._written(value, label)
        except RecursionError:
            raise CannotTake("it contains itself", "Make it plain data") from None

    def _written(self, value: Any, label: str) -> str:
        if type(value) is re.RegexFlag:
            value = int(value)
        if _is_data(value):
            key = label if label not in self.data else f"{label} {len(self.data)}"
            self.data[key] = value
            return f"{HOLDER}[{key!r}]"

        def each(items: Iterable[Any]) -> list[str]:
            return [self._written(item, label) for item in items]

        def call(function: Any, *arguments: Any) -> str:
            return f"{self._name_of(function)}({', '.join(each(arguments))})"

        kind = type(value)
        if kind in (list, tuple):
            items = "".join(f"{item}, " for item in each(value))
            return f"[{items}]" if kind is list else f"({items})"
        if kind is dict:
            return "{" + ", ".join(map(": ".join, zip(each(value), each(value.values()), strict=True))) + "}"
        if kind in (set, frozenset):
            return call(kind, in_order(value))
        if isinstance(value, Enum):
            return f"{self._name_of(kind)}.{value.name}"
        if kind is range:
            return call(range, value.start, value.stop, value.step)
        if kind is re.Pattern:
            return call(re.compile, value.pattern, value.flags & ~re.UNICODE.value)
        if isinstance(value, logging.Logger):
            return call(logging.getLogger, value.name)
        if is_definition(value) or kind is BuiltinFunctionType:
            return self._name_of(value)
        if dataclasses.is_dataclass(value):
            fields = _fields_of(value)
            arguments = map("=".join, zip(fields, each(fields.values()), strict=True))
            return f"{self._name_of(kind)}({', '.join(arguments)})"
        raise _refusal(value)


def _is_data(value: Any) -> bool:
    if (kind := type(value)) in _SCALARS:
        return True
    if kind in (list, tuple):
        return all(map(_is_data, value))
    if kind is dict:
        return all(map(_is_data, value)) and all(map(_is_data, value.values()))
    return isinstance(value, date | time | timedelta)


def _fields_of(instance: Any) -> dict[str, Any]:
    """The arguments that make an equal instance."""
    kind = type(instance)
    fields = {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance) if field.init}
    written_by_hand = not kind.__init__.__code__.co_filename.startswith("<") or hasattr(kind, "__post_init__")
    if (
        written_by_hand
        or len(fields) < len(dataclasses.fields(instance))
        or getattr(instance, "__dict__", {}).keys() - fields
    ):
        raise CannotTake(
            f"this {kind.__name__} is more than the arguments that it was made with", "Make it inside the function"
        )
    return fields


def _refusal(value: Any) -> CannotTake:
    reason = f"the sandbox has no {type(value).__name__}"
    if hasattr(value, "call_tool") or hasattr(value, "tool"):
        return CannotTake(
            "it is a toolset", "An agent is a keyword-only parameter of the task, which passes it on to its helpers"
        )
    if hasattr(value, "iter_references"):
        return CannotTake("it is another task's result")
    for plain in (dict, list, tuple, str, float, int):
        if isinstance(value, plain):
            return CannotTake(reason, f"Convert it with {plain.__name__}(...)")
    return CannotTake(reason, "Pass it in as an argument if it is data, or use it in a tool")
