"""Refuses a table's arguments while the Dag is parsed, mapped or not."""

from collections.abc import Mapping, Sequence
from glob import has_magic
from typing import Any, TypeVar

from airflow_managed_agents.operators.base import unwrapped
from airflow_managed_agents.operators.instances import arguments_of_each, comes_later
from airflow_managed_agents.operators.xcom_row import has_jinja
from airflow_managed_agents.options import Options, picked
from airflow_managed_agents.script.records import is_frame
from airflow_managed_agents.tables.formats import format_of
from airflow_managed_agents.tables.lines import check_encoding
from airflow_managed_agents.tables.outputs import check_suffixes
from airflow_managed_agents.tables.place import is_path, text_of
from airflow_managed_agents.tables.row_type import RowType

T = TypeVar("T")

OUTPUTS = ("result_path", "failure_path")
#: The arguments that say where a table is, and where its rows go.
PLACES = ("rows", *OUTPUTS)
_NEEDED = {
    "rows": "a list of dicts, an XCom, or a path or glob of JSON Lines, CSV or Parquet",
    "result_path": "the file that the results go to",
}


def options_of(arguments: Mapping[str, Any]) -> Options:
    """A limit that is ``"auto"`` is set once the rows have been counted."""
    automatic = [name for name in ("max_calls", "max_failures") if arguments.get(name) == "auto"]
    return picked(Options, {name: value for name, value in arguments.items() if name not in automatic})


def check_complete(task_id: str, arguments: Mapping[str, Any]) -> None:
    for name, what in _NEEDED.items():
        if arguments.get(name) is None:
            raise TypeError(f"The task {task_id!r} has no {name}. Give {what}.")
    check_given(arguments)


def check_given(arguments: Mapping[str, Any]) -> None:
    """Raise what is wrong with those arguments that are there, and known before a run."""
    known = {name: value for name in PLACES if not ((value := arguments.get(name)) is None or comes_later(value))}
    _check_rows(known.get("rows", ()))
    paths = {name: known[name] for name in OUTPUTS if name in known}
    for name, path in paths.items():
        if not is_path(path):
            raise TypeError(f"{name} must be a path or a URI, not {type(path).__name__}.")
    check_suffixes(*map(paths.get, OUTPUTS))
    if len(set(map(text_of, paths.values()))) < len(paths):
        raise ValueError("result_path and failure_path are the same. Give each a file of its own.")
    if (row_type := unwrapped(arguments.get("row_type"))) is not None:
        RowType(row_type)
    check_encoding(arguments.get("encoding", "utf-8"), ValueError)


def _check_rows(rows: Any) -> None:
    if is_path(rows):
        if not (format_of(text := text_of(rows)) or has_magic(text) or has_jinja(text)):
            raise ValueError(f"rows is {text!r}, which is no table's file. Give {_NEEDED['rows']}.")
    elif not (isinstance(rows, Sequence) or is_frame(rows)):
        raise TypeError(f"rows must be {_NEEDED['rows']}, not {type(rows).__name__}.")


def checking_when_expanded(expandable: T) -> T:
    """Airflow constructs a mapped operator only to run it, and has no hook for the moment that it is expanded."""

    class Checking(type(expandable)):  # type: ignore[misc]
        __slots__ = ()

        def expand(self, **kwargs: Any) -> Any:
            return _checked(super().expand(**kwargs))

        def expand_kwargs(self, *args: Any, **kwargs: Any) -> Any:
            return _checked(super().expand_kwargs(*args, **kwargs))

    expandable.__class__ = Checking
    return expandable


def _checked(mapped: Any) -> Any:
    task = getattr(mapped, "operator", mapped)
    for arguments in arguments_of_each(task, PLACES):
        check_complete(task.task_id, arguments)
    return mapped
