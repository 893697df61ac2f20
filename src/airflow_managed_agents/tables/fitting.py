"""Rewrites a row's values in the one spelling that pydantic cannot misread."""

import math
from contextlib import suppress
from typing import Any

from airflow_managed_agents.tables import spellings
from airflow_managed_agents.tables.errors import Misfit, shown
from airflow_managed_agents.tables.fields import Fields
from airflow_managed_agents.tables.json_rows import parse_json
from airflow_managed_agents.tables.schema import Schema, choices
from airflow_managed_agents.text import composed

_FLOAT_DIGITS = 15
_NARROWING = {"format", "enum", "const", "minLength", "pattern"}
#: In the order in which a union's members get to read a text.
_NOUNS = {
    **dict.fromkeys(("number", "decimal"), "a number, such as 1250.5"),
    "integer": "a whole number, such as 1250",
    **dict.fromkeys(("date", "date-time"), "a date, such as 2030-03-04 or 2030-03-04 14:30"),
    "time": "a time, such as 14:30",
    "duration": "a duration",
}
_TEMPORAL = {"date", "date-time", "time", "duration"}


class Fitter:
    """For one place in a type. Each value is read alone, so no row depends on another."""

    def __init__(self, schema: Schema, definitions: Schema) -> None:
        self._definitions = definitions
        members = list(choices(schema, definitions))
        self.takes_none = any(one.get("type") == "null" for one in members)
        members = [one for one in members if one.get("type") != "null"]
        self.takes_text = any(one.get("type", "string") == "string" and not _NARROWING & one.keys() for one in members)
        self._is_raw = any(one.get("raw") for one in (schema, *members))
        self._kinds = {one["format"] if one.get("format") in _NOUNS else str(one.get("type")) for one in members}
        self._readers = [kind for kind in _NOUNS if kind in self._kinds]
        self._words = [word for one in members for word in one.get("enum", [one.get("const")])]
        # Where a union has two lists or two records, only pydantic knows which one is meant.
        self._array, self._object = (
            found[0] if len(found := [one for one in members if one.get("type") == kind]) == 1 else {}
            for kind in ("array", "object")
        )
        self.fields = Fields(self._object)
        self._inner: dict[int, Fitter] = {}

    def fit(self, value: Any, semicolons: bool) -> Any:
        """Raises ``Misfit``."""
        if self._is_raw or value is None or isinstance(value, bool):
            return value
        if isinstance(value, str):
            return value if self.takes_text or value in self._words else self._text(value, semicolons)
        if isinstance(value, list):
            firsts, rest = self._array.get("prefixItems", ()), self._array.get("items")
            return [self._within(firsts[i] if i < len(firsts) else rest, v, semicolons) for i, v in enumerate(value)]
        if isinstance(value, dict):
            if not self.fields.schemas:
                each = self._object.get("additionalProperties")
                return {key: self._within(each, item, semicolons) for key, item in value.items()}
            record, problems = self.record(value, semicolons)
            if problems:
                raise Misfit("has a field that does not fit: ", next(iter(problems.values())))
            return record
        return self._number(value)

    def record(self, given: dict[str, Any], semicolons: bool) -> tuple[dict[str, Any], dict[str, str]]:
        """Return the record as pydantic is to get it, and what is wrong with it, by pydantic's key."""
        fields, rest, record = self.fields, dict(given), {}
        problems: dict[str, str] = {}
        for field, columns in fields.columns(tuple(given)).items():
            key, value = fields.keys[field], rest.pop(columns[0])
            fitter = self._fitter(fields.schemas[field])
            if len(columns) > 1:
                problems[key] = composed(f"{field} could be any of ", shown(columns), ". Rename or drop one")
            elif fitter.takes_text or not isinstance(value, str) or value.strip() or value in fitter._words:
                try:
                    record[key] = fitter.fit(value, semicolons)
                except Misfit as error:
                    problems[key] = composed(f"{field}: ", shown(value), " ", *error.args)
            elif fitter.takes_none:
                record[key] = None
            elif field in fields.required:
                if fitter._is_raw or "string" in fitter._kinds:
                    record[key] = value
                else:
                    problems[key] = composed(f"{field} is empty. Fill it in, or let the field be None")
        return rest | record, problems

    def _fitter(self, schema: Schema) -> "Fitter":
        """Made on first use, since a type may contain itself."""
        if id(schema) not in self._inner:
            self._inner[id(schema)] = Fitter(schema, self._definitions)
        return self._inner[id(schema)]

    def _within(self, schema: object, value: Any, semicolons: bool) -> Any:
        return self._fitter(schema).fit(value, semicolons) if isinstance(schema, dict) else value

    def _number(self, number: float) -> Any:
        if self.takes_text or self._kinds & {"number", "integer"}:
            if self._kinds == {"integer"} and isinstance(number, float) and abs(number) >= 2**53:
                raise Misfit("may have lost digits as a float. Write it as an integer")
            return number
        if "decimal" in self._kinds:
            if isinstance(number, float) and float(f"{number:.{_FLOAT_DIGITS}g}") != number:
                raise Misfit("may have lost digits as a float. Round it, or write it as a string")
            return str(number)
        return self._text(str(number), False) if self._kinds & _TEMPORAL else number

    def _text(self, given: str, semicolons: bool) -> Any:
        text = given.strip()
        for kind in self._readers:
            if (read := _read(kind, text, semicolons)) is not None:
                return read
        if text.startswith(("[", "{")) and self._kinds & {"array", "object"}:
            held = None
            with suppress(Misfit):  # Then pydantic says what it wants.
                held = parse_json(text)
            if held is not None:
                return self.fit(held, False)
        if self._readers and self._kinds <= _NOUNS.keys():
            raise Misfit(f"is not {_NOUNS[self._readers[0]]}")
        return given if "string" in self._kinds and text not in self._words else text


def _read(kind: str, text: str, semicolons: bool) -> Any:
    if kind in ("date", "date-time"):
        return spellings.read_moment(text)
    if kind in _TEMPORAL:
        return spellings.read_time(text) if kind == "time" else spellings.read_duration(text)
    if (number := spellings.read_number(text, whole=kind == "integer", semicolons=semicolons)) is None:
        return None
    if kind == "decimal":
        return str(number)
    if not math.isfinite(number):
        raise Misfit("is too large")
    is_whole = number == number.to_integral_value()
    if kind == "integer" and not is_whole:
        raise Misfit("is not a whole number")
    return int(number) if kind == "integer" or text.lstrip("+-").isdigit() else float(number)
