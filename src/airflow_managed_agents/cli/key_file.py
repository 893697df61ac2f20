"""The keys that a person has put into a file. One that is misread stays free, so any doubt is a refusal."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import Field, create_model

from airflow_managed_agents.inspection.settle import Refused
from airflow_managed_agents.tables.formats import format_of
from airflow_managed_agents.tables.lines import check_encoding, read_lines
from airflow_managed_agents.tables.source import Source
from airflow_managed_agents.tools.base import is_key

_NOT_ONE_KEY = re.compile(r"""[,;|\x00-\x1f\x7f]|^["'{\[]""")
_RESPELT = re.compile(r"[-+]?\d+(?:[.,]\d+)+(?:[eE][-+]?\d+)?|\d+[eE][-+]\d+|\s.*|.*\s", re.DOTALL)


def read_keys(file: Path, column: str | None, encoding: str) -> list[str]:
    """Each key once, in the file's order. Raises ``Refused`` or ``WorkflowError``."""
    check_encoding(encoding, Refused)
    if bool(column) != bool(format_of(file.name)):
        if column:
            raise Refused(f"--column needs a table, but {file.name} does not end with .csv, .tsv, .jsonl or .parquet.")
        raise Refused(f"{file.name} is a table. Name its keys' field with --column, or save the keys alone as .txt.")
    keys = list(dict.fromkeys(_of_column(file, column, encoding) if column else _of_lines(file, encoding)))
    if not keys:
        raise Refused(f"{file.name} has no keys.")
    return keys


def _of_lines(file: Path, encoding: str) -> Iterator[str]:
    with file.open("rb") as stream:
        for number, key in enumerate(map(str.strip, read_lines(stream, file.name, encoding)), 1):
            if found := _NOT_ONE_KEY.search(key):
                raise Refused(
                    f"{file.name}, line {number}: {found[0]!r} makes this look like more than a key. Put one bare key "
                    "on each line, or save the file as a table and give --column."
                )
            if key:
                yield _as_it_was(key, f"{file.name}, line {number}")


def _of_column(file: Path, column: str, encoding: str) -> Iterator[str]:
    for row in Source(file, row_type=create_model("Keys", key=(Any, Field(alias=column))), encoding=encoding):
        key = next(iter(row.value.values())) if row.value else None
        if not is_key(key):
            raise Refused(f"{row.where}: {column} must be text or a whole number, as a call's key is, and not empty.")
        yield str(key) if format_of(file.name) in ("jsonl", "parquet") else _as_it_was(str(key), row.where)


def _as_it_was(key: str, where: str) -> str:
    if _RESPELT.fullmatch(key):
        raise Refused(
            f"{where}: {key!r} may be a spreadsheet's spelling of another key. Export the keys as text, with no "
            "padding. If it is right as it is, give the keys as strings in JSON Lines."
        )
    return key
