"""The type of a table's rows: it validates each, and types the script."""

import dataclasses
import json
from functools import cached_property
from typing import Any

from airflow.sdk.exceptions import AirflowFailException
from pydantic import BaseModel, PydanticUndefinedAnnotation, PydanticUserError, RootModel, TypeAdapter, ValidationError
from typing_extensions import is_typeddict

from airflow_managed_agents.exceptions import WorkflowError
from airflow_managed_agents.tables.defaults import WHY_AND_FIX, factories, varies
from airflow_managed_agents.tables.errors import TableUnavailable, refusal, said, shown
from airflow_managed_agents.tables.fields import Fields
from airflow_managed_agents.tables.fitting import Fitter
from airflow_managed_agents.tables.objects import as_fields
from airflow_managed_agents.tables.row import Row
from airflow_managed_agents.tables.schema import Schema, choices, for_pydantic, schema_of
from airflow_managed_agents.text import composed, one_line, quoted

_MOST_PROBLEMS = 5
#: What a bad value makes a validator raise. Outages have no common class, so any other error is taken for one.
_ROWS_FAULT = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, AssertionError, RecursionError)
_TYPES = {
    "string": "str",
    "integer": "int",
    "number": "float",
    "boolean": "bool",
    "null": "None",
    "object": "dict[str, Any]",
}
_FORMATS = {
    "date": "_datetime.date",
    "date-time": "_datetime.datetime",
    "time": "_datetime.time",
    "duration": "_datetime.timedelta",
    "decimal": "_decimal.Decimal",
}


class RowType:
    """Raises ``TypeError`` for what cannot be a row's type."""

    def __init__(self, kind: Any) -> None:
        is_model = isinstance(kind, type) and issubclass(kind, BaseModel) and not issubclass(kind, RootModel)
        if not (is_model or is_typeddict(kind) or (isinstance(kind, type) and dataclasses.is_dataclass(kind))):
            raise TypeError(
                f"row_type must be a TypedDict, a pydantic model or a dataclass, not {one_line(repr(kind))}."
            )
        self._is_dict = is_typeddict(kind)
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(for_pydantic(kind))
            self._schema, self._definitions = schema_of(self._adapter)
        except (PydanticUserError, PydanticUndefinedAnnotation, NameError) as error:
            raise TypeError(f"pydantic cannot validate the row_type {kind.__name__}: {error}") from None
        if not self._schema.get("properties"):
            raise TypeError(f"The row_type {kind.__name__} has no fields. Give it some, or leave row_type out.")
        #: The fields whose default is made from other fields, and so can be tried only with a row.
        self._derived: set[str] = set()
        for field, default in factories(self._adapter.core_schema):
            if default.get("default_factory_takes_data"):
                self._derived.add(field)
            elif varies(default["default_factory"]):
                raise TypeError(
                    f"In the row_type {kind.__name__}, the default_factory of {field} gives another value each time, "
                    f"{WHY_AND_FIX}"
                )
        self._fitter = Fitter(self._schema, self._definitions)
        self.fields: Fields = self._fitter.fields

    @cached_property
    def stub(self) -> str:
        """Declarations for the type checker, which end with that of the variable ``row``."""
        head = (
            "import datetime as _datetime\nimport decimal as _decimal\nfrom typing import Any, NotRequired, TypedDict"
        )
        if self._schema.get("additionalProperties"):
            return f"{head}\nrow: dict[str, Any]"
        fields = []
        for name, schema in self.fields.schemas.items():
            may_lack = self._is_dict and name not in self.fields.required
            fields.append(f"{name!r}: {f'NotRequired[{self._hint(schema)}]' if may_lack else self._hint(schema)}")
        return f"{head}\n_Row = TypedDict('_Row', {{{', '.join(fields)}}})\nrow: _Row"

    def _hint(self, schema: Schema, depth: int = 0) -> str:
        hints = []
        for one in choices(schema, self._definitions):
            if one.get("type") == "array":
                items = one.get("items")
                hints.append(
                    f"list[{self._hint(items, depth + 1) if isinstance(items, dict) and depth < 3 else 'Any'}]"
                )
            else:
                hints.append(_FORMATS.get(str(one.get("format"))) or _TYPES.get(str(one.get("type")), "Any"))
        return " | ".join(dict.fromkeys(hints))

    def row(self, given: dict[str, Any], where: str, *, semicolons: bool = False) -> Row:
        """Raises ``TableUnavailable`` if a validator fails through no fault of the row."""
        row = self._row(given, where, semicolons)
        if self._derived and row.value != self._row(given, where, semicolons).value:
            raise refusal(
                f"{where}: in row_type, the default_factory of {' or '.join(sorted(self._derived))} or a validator "
                f"gives another value each time, {WHY_AND_FIX}"
            )
        return row

    def _row(self, given: dict[str, Any], where: str, semicolons: bool) -> Row:
        record, unread = self._fitter.record(given, semicolons)
        problems = list(unread.values())
        try:
            # As JSON, since a strict type takes a date or an enum's member as text only from there.
            validated = self._adapter.validate_json(json.dumps(record))
        except ValidationError as error:
            for one in error.errors():
                if isinstance(raised := one.get("ctx", {}).get("error"), Exception):
                    _check_is_rows_fault(raised, where)
            found = [one for one in error.errors() if not (one["loc"] and one["loc"][0] in unread)]
            problems += map(self._explain, found[:_MOST_PROBLEMS])
        except AirflowFailException:
            raise
        except Exception as error:
            _check_is_rows_fault(error, where)
            problems.append(said(error))
        else:
            try:
                if not problems:
                    return Row(given, as_fields(validated), where)
            except (*_ROWS_FAULT, WorkflowError) as error:  # A value that no script can be given.
                problems.append(said(error))
        return Row(given, None, where, composed(composed(*problems, between="; "), "."))

    def _explain(self, error: Any) -> str:
        field, *inside = error["loc"] or ("the row",)
        name = field if not error["loc"] or field in self.fields.keys.values() else shown(field)
        place = composed(name, quoted(one_line("".join(f".{step}" for step in inside), 80)) if inside else "")
        if error["type"] == "missing":
            return composed(place, " is missing")
        # Only pydantic's own errors have a page, and these two parts of one repeat the input or a validator's words.
        is_fixed = "url" in error and not {"error", "tag"} & error.get("ctx", {}).keys()
        why = one_line(error["msg"]).removesuffix(".")
        value = [" ", shown(error["input"])] if error["loc"] else []
        return composed(place, ":" if value else "", *value, " does not fit (", why if is_fixed else quoted(why), ")")


def _check_is_rows_fault(error: Exception, where: str) -> None:
    if isinstance(error, OSError) or not isinstance(error, _ROWS_FAULT):  # A certificate's error is of both kinds.
        fix = "). The next try reads the table anew. To fail only the row, raise ValueError."
        raise TableUnavailable(composed(f"{where}: a validator of row_type failed (", said(error), fix)) from error
