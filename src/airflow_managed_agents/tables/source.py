"""A table's rows, from wherever ``rows`` says that they are."""

import io
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from airflow.sdk import ObjectStoragePath

from airflow_managed_agents.exceptions import WorkflowError
from airflow_managed_agents.tables.csv_rows import CsvRows
from airflow_managed_agents.tables.errors import refusal, shown
from airflow_managed_agents.tables.formats import format_of, need_pyarrow
from airflow_managed_agents.tables.json_rows import read_json_lines
from airflow_managed_agents.tables.lines import check_encoding, read_lines
from airflow_managed_agents.tables.list_rows import as_sequence, items, read_list
from airflow_managed_agents.tables.parquet_rows import read_parquet
from airflow_managed_agents.tables.place import Place, is_path, text_of
from airflow_managed_agents.tables.row import Row
from airflow_managed_agents.tables.row_type import RowType
from airflow_managed_agents.tables.spellings import SEMICOLONS
from airflow_managed_agents.text import one_line

_SUFFIXES = "A file's name must end with .jsonl, .ndjson, .json, .csv or .tsv, perhaps with .gz, or with .parquet."
#: What each store calls the things that change with a file.
_VERSION = ("size", "mtime", "ino", "ETag", "etag", "generation", "last_modified", "created")


class Source:
    """
    Lists the files once. Raises ``WorkflowError`` for bad input, and ``TableUnavailable`` where a retry can help.

    :param rows: Dicts or records in a sequence, a DataFrame, a path or a glob, or a sequence of paths and globs.
    :param listed: What :meth:`listing` returned earlier in this try. Only those files are read.
    """

    def __init__(
        self, rows: Any, *, row_type: Any = None, encoding: str = "utf-8", listed: Mapping[str, str] | None = None
    ) -> None:
        check_encoding(encoding)
        self._encoding = encoding
        self._type = row_type if row_type is None or isinstance(row_type, RowType) else RowType(row_type)
        self._rows: Sequence[Any] = [rows] if is_path(rows) else as_sequence(rows)
        self._patterns: list[Place] = []
        if is_path(next(items(self._rows), None)):
            self._patterns, self._rows = [_pattern(path) for path in items(self._rows)], ()
        found: dict[object, tuple[Place, object]] = {}
        for pattern in self._patterns:
            for file, version in _matches(pattern):
                found.setdefault(file.identity, (file, version))
        self._files = sorted(found.values(), key=lambda one: (one[0].path.protocol, one[0].key))
        if listed is not None:
            self._files = [one for one in self._files if one[0].uri in listed]
            if changed := sorted(listed.items() - self.listing().items()):
                raise Place(changed[0][0], "rows").changed()
        self.files: list[ObjectStoragePath] = [file.path for file, _ in self._files]

    def __iter__(self) -> Iterator[Row]:
        yield from self._typed(read_list(self._rows))
        shared = posixpath.commonprefix([file.key for file, _ in self._files]).rfind("/") + 1
        for file, _ in self._files:
            try:
                with file.opened() as stream:
                    yield from self._read(stream, one_line(file.key[shared:]))
            except WorkflowError:
                self.check_unchanged()  # A file that is still being written is not a bad one.
                raise

    def listing(self) -> dict[str, str]:
        """Each file's URI and version."""
        return {file.uri: repr(version) for file, version in self._files}

    def as_data(self) -> list[Any]:
        """The paths as text, or the rows as JSON data."""
        return [pattern.uri for pattern in self._patterns] or [row for row, _ in read_list(self._rows)]

    def check_unchanged(self) -> None:
        """Raise ``TableUnavailable`` if a file has changed or gone since it was listed."""
        now = {(p.path.protocol, key): _version(info) for p in self._patterns for key, info in p.listing().items()}
        for file, version in self._files:
            if now.get((file.path.protocol, file.key)) != version:
                raise file.changed()

    def would_read(self, place: Place) -> bool:
        """Whether this is one of the files, or would be one if it existed."""
        is_listed = any(file.identity == place.identity for file, _ in self._files)
        return is_listed or any(pattern.would_match(place) for pattern in self._patterns)

    def _read(self, stream: io.BufferedReader, name: str) -> Iterator[Row]:
        if (kind := format_of(name)) == "parquet":
            return self._typed(read_parquet(stream, name))
        lines = read_lines(stream, name, self._encoding)
        if kind == "jsonl":
            return self._typed(read_json_lines(lines, name))
        table = CsvRows(lines, name, self._type.fields if self._type else None, tabs=kind == "tsv")
        return self._typed(table, semicolons=table.header.separator == ";")

    def _typed(self, rows: Iterable[tuple[dict[str, Any], str]], *, semicolons: bool = False) -> Iterator[Row]:
        for given, where in rows:
            error = given.pop("_error", "")
            if self._type is None:
                yield Row(given, given, where)
            else:
                yield self._type.row(given, where, semicolons=semicolons or SEMICOLONS in str(error))


def _pattern(path: Any) -> Place:
    if not is_path(path):
        raise refusal(f"rows has both paths and a value of type {type(path).__name__}. Give only paths, or only rows.")
    text = text_of(path)
    if not format_of(text) and ("/" not in text or text.startswith(("[", "{"))) and "*" not in text[-2:]:
        raise refusal(
            "rows has the text ",
            shown(text),
            f", which is no table's path. {_SUFFIXES} Rows themselves are dicts in a list. A template renders a list "
            "as text, so pass a task's output itself.",
        )
    return Place(path, "rows")


def _matches(pattern: Place) -> Iterator[tuple[Place, object]]:
    if not (listing := pattern.listing()):
        raise refusal(f"rows: no file matches {one_line(pattern.uri)}. Check the path, and that the worker can see it.")
    for key, info in listing.items():
        file = pattern.at(key)
        if info["type"] == "directory":
            raise refusal(f"rows: {file.uri} is a folder. Name its files with a glob, such as {file.uri}/*.parquet.")
        if (kind := format_of(key)) is None:
            raise refusal(f"rows: the format of {file.uri} is unknown. {_SUFFIXES}")
        if kind == "parquet":
            need_pyarrow("rows")
        yield file, _version(info)


def _version(info: dict[str, Any]) -> object:
    # A local file's `created` also changes with its permissions and links.
    return [info.get(name) for name in _VERSION if name != "created" or "mtime" not in info]
