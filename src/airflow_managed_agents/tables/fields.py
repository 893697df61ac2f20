"""Matches a table's column names to the fields of a type."""

import re
from collections.abc import Iterable
from functools import lru_cache

from airflow_managed_agents.tables.schema import Schema

_GAP = re.compile(r"(?<=[^\W_])[\s_-]+")


def _loose(name: str) -> str:
    """``Due Date`` is ``due_date``, but ``_id`` is not ``id``."""
    return _GAP.sub("", name.strip().casefold())


class Fields:
    """A field's exact name or alias wins. Without one, case and spaces make no difference."""

    def __init__(self, schema: Schema) -> None:
        self.schemas: dict[str, Schema] = schema.get("properties", {})
        self.required: list[str] = schema.get("required", [])
        #: The key under which pydantic looks for each field.
        self.keys = {field: [*one.get("aliases", ()), field][0] for field, one in self.schemas.items()}
        self._exact = {field: field for field in self.schemas}
        self._exact |= {alias: field for field, one in self.schemas.items() for alias in one.get("aliases", ())}
        self._loose: dict[str, set[str]] = {}
        for name, field in self._exact.items():
            self._loose.setdefault(_loose(name), set()).add(field)
        self.columns = lru_cache(maxsize=64)(self._columns)

    def _columns(self, names: tuple[str, ...]) -> dict[str, list[str]]:
        """The columns that may be meant for each field that has any."""
        exact: dict[str, list[str]] = {}
        loose: dict[str, list[str]] = {}
        for name in names:
            if name in self._exact:
                exact.setdefault(self._exact[name], []).append(name)
            elif len(fields := self._loose.get(_loose(name), ())) == 1:
                loose.setdefault(min(fields), []).append(name)
        return loose | exact

    def count_in(self, names: Iterable[str]) -> int:
        return len(self.columns(tuple(names)))

    def lacking(self, names: Iterable[str]) -> list[str]:
        """The required fields that have no column. With none required, any one field will do."""
        found = self.columns(tuple(names))
        wanted = self.required if self.required or found else self.schemas
        return [self.keys[field] for field in wanted if field not in found]

    def are_in(self, names: Iterable[str]) -> bool:
        return not self.lacking(names)
