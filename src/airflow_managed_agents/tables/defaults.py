"""Finds the defaults of a row's type that a retry would not repeat. The retry's calls would then be new ones."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from airflow_managed_agents.tables.schema import Schema

WHY_AND_FIX = (
    "so a retry would make new calls and repeat their side effects. Put the value in the table, or make it in the "
    "script, where uuid, random and the clock replay."
)
_CLOCK_AND_CHANCE = {"now", "utcnow", "today", "urandom", "random", "getrandbits", "getpid"}


def factories(schema: Any, field: str = "") -> Iterator[tuple[str, Schema]]:
    """Yield each field that has a ``default_factory`` in a core schema, at any depth, with its default's schema."""
    if isinstance(schema, list | tuple):
        for inner in schema:
            yield from factories(inner, field)
    elif isinstance(schema, dict):
        if "default_factory" in schema:
            yield field, schema
        for key, inner in schema.items():
            if key == "fields" and isinstance(inner, dict):
                for name, one in inner.items():
                    yield from factories(one, name)
            elif key not in ("default", "metadata"):
                yield from factories(inner, schema.get("name", field))


def varies(factory: Callable[[], Any]) -> bool:
    """Whether two calls differ, or one consults the clock or chance: ``date.today`` agrees with itself for a day."""
    consulted = False

    def watch(frame: Any, event: str, function: Any) -> None:
        nonlocal consulted
        if event == "c_call":
            consulted |= function.__name__ in _CLOCK_AND_CHANCE or function.__module__ == "time"

    may_watch = sys.getprofile() is None  # A profiler that is displaced cannot always be put back.
    try:
        first = factory()  # Not watched, since it may import modules.
        if may_watch:
            sys.setprofile(watch)
        second = factory()
    except Exception:  # A row that needs the default will meet it again.
        return False
    finally:
        if may_watch:
            sys.setprofile(None)
    return consulted or (repr(first) != repr(second) and first != second)
