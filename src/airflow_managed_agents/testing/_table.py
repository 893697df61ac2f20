"""Puts a test's rows and folder in the place of a table's, and reads back what the task wrote."""

import gzip
import json
import os
from collections.abc import Mapping
from contextlib import nullcontext
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from airflow.sdk import XComArg

from airflow_managed_agents.operators.instances import arguments_of_each, comes_later
from airflow_managed_agents.operators.table_arguments import OUTPUTS, PLACES
from airflow_managed_agents.tables.formats import format_of, is_zipped
from airflow_managed_agents.tables.place import is_path, text_of
from airflow_managed_agents.testing._triggerer import over_all_segments
from airflow_managed_agents.text import one_line


class TableXCom(dict[str, Any]):
    """A table's XCom, with the rows of its two files."""

    results: list[dict[str, Any]]
    failures: list[dict[str, Any]]

    def change_to(self, other: "TableXCom") -> str | None:
        """The first difference, if any. Rows are compared as text, where 1 is not 1.0 and keys have an order."""
        for name in ("results", "failures"):
            for old, new in zip_longest(*(map(repr, getattr(one, name)) for one in (self, other)), fillvalue="nothing"):
                if old != new:
                    return f"in the {name}, {one_line(old, 200)} became {one_line(new, 200)}"
        return None


class TableStandIn:
    """:param task: As its Dag holds it. Its first instance says which files there are, unless ``expanded`` does."""

    def __init__(
        self, task: Any, rows: Any, folder: str | os.PathLike[str] | None, expanded: Mapping[str, Any]
    ) -> None:
        each = arguments_of_each(task, PLACES) or [{}]
        if rows is None and not _is_written_out([arguments.get("rows") for arguments in each]):
            raise ValueError(
                f"The rows of {task.task_id} come from a file, an XCom or expand, which a test does not read unasked. "
                "Give rows=[{...}], or the path of a file."
            )
        self._rows, self._folder = rows, folder
        result, failure = ({**each[0], **expanded}.get(name) for name in OUTPUTS)
        self._names = f"results{_suffix(result)}", None if failure is None else f"failures{_suffix(failure)}"

    def clear_paths(self, task: Any) -> None:
        """Before rendering, so that the test need not give what their templates read."""
        task.result_path = task.failure_path = None
        if self._rows is not None:
            task.rows = None

    def execute(self, task: Any, context: Any) -> TableXCom:
        with TemporaryDirectory() if self._folder is None else nullcontext(self._folder) as folder:
            task.result_path, task.failure_path = paths = [Path(folder, name) if name else None for name in self._names]
            if self._rows is not None:
                task.rows = self._rows
            xcom = TableXCom(over_all_segments(task, context))
            xcom.results, xcom.failures = map(_read, paths)
        return xcom


def _is_written_out(each: list[Any]) -> bool:
    rows = each[0]
    if rows is None or is_path(rows) or comes_later(rows) or any(other is not rows for other in each):
        return False
    if not isinstance(rows, list | tuple):
        return True
    return not (any(is_path(row) or comes_later(row) for row in rows) or any(XComArg.iter_xcom_references(rows)))


def _suffix(path: Any) -> str:
    text = text_of(path) if is_path(path) else ""
    return ".parquet" if format_of(text) == "parquet" else ".jsonl" + ".gz" * is_zipped(text)


def _read(path: Path | None) -> list[dict[str, Any]]:
    if path is None:
        return []
    if path.suffix == ".parquet":
        import pyarrow.parquet

        return list(pyarrow.parquet.ParquetFile(path).read().to_pylist())
    data = gzip.decompress(path.read_bytes()) if is_zipped(path.name) else path.read_bytes()
    return [json.loads(line) for line in data.splitlines()]
