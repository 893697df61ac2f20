"""Writes results as Parquet, with a schema that grows to hold them all."""

import json
from collections.abc import Iterable, Iterator
from tempfile import TemporaryFile
from typing import IO, Any

from airflow_managed_agents.tables.errors import refusal, shown

_MOST_KEYS = 2000
_GROUP_ROWS, _GROUP_BYTES = 10_000, 4 * 2**20
_NOUNS = {bool: "booleans", int: "numbers", float: "numbers", str: "text", list: "lists", dict: "dicts"}


class Column:
    """The one type that all values so far fit without change. pyarrow's own guess would turn ``True`` into ``1.0``."""

    def __init__(self, name: str = "") -> None:
        self._name = name
        self._kind: Any = None
        self._has_long_integers = False
        self.inner: dict[str, Column] = {}

    def add(self, value: Any) -> None:
        if value is None:
            return
        kind = type(value)
        if kind is not self._kind:
            if self._kind and _NOUNS[kind] != _NOUNS[self._kind]:
                raise self._refusal(f"has both {_NOUNS[self._kind]} and {_NOUNS[kind]}", "Return one type")
            self._kind = float if self._kind else kind
        if kind is dict:
            for key, item in value.items():
                (self.inner.get(key) or self._new(key, f"{self._name}.{key}" if self._name else key)).add(item)
        elif kind is list:
            items = self.inner.get("") or self._new("", f"{self._name}[]")
            for item in value:
                items.add(item)
        elif kind is int and abs(value) > 2**53:
            if not -(2**63) <= value < 2**63:
                raise self._refusal("has an integer of more than 64 bits", "Return it as a string")
            self._has_long_integers = True
        if self._has_long_integers and self._kind is float:
            raise self._refusal("has floats, and integers that a float would round", "Return one type")

    def _new(self, key: str, name: str) -> "Column":
        if len(self.inner) == _MOST_KEYS:
            raise self._refusal(f"has over {_MOST_KEYS:,} different keys", "Return a list of pairs")
        return self.inner.setdefault(key, Column(name))

    def _refusal(self, problem: str, fix: str) -> Exception:
        subject = ("the column ", shown(self._name)) if self._name else ("the table",)
        return refusal(
            "result_path: ", *subject, f" {problem}, which Parquet cannot hold. {fix}, or write to a .jsonl file."
        )

    def arrow_type(self) -> Any:
        import pyarrow as pa

        if self._kind is list:
            return pa.list_(self.inner[""].arrow_type())
        if self._kind is dict:
            fields = [(key, column.arrow_type()) for key, column in self.inner.items()]
            return pa.struct(fields) if fields else pa.map_(pa.string(), pa.string())  # Parquet has no empty struct.
        return {None: pa.null(), bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}[self._kind]


def write_parquet(results: Iterable[dict[str, Any]], file: IO[bytes]) -> None:
    """It goes over the results twice, so that the columns' order follows the rows' and not their timing."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = Column()
    with TemporaryFile() as spool:
        for result in results:
            table.add(result)
            spool.write(f"{json.dumps(result)}\n".encode())
        if spool.tell() and not table.inner:
            raise refusal("result_path: every result is an empty dict, and Parquet has no rows without a column.")
        spool.seek(0)
        schema = pa.schema([(key, column.arrow_type()) for key, column in table.inner.items()])
        with pq.ParquetWriter(file, schema) as writer:
            for group in _groups(spool):
                writer.write_table(pa.Table.from_pylist(group, schema))


def _groups(lines: Iterable[bytes]) -> Iterator[list[Any]]:
    group, size = [], 0
    for line in lines:
        group.append(json.loads(line))
        if (size := size + len(line)) >= _GROUP_BYTES or len(group) == _GROUP_ROWS:
            yield group
            group, size = [], 0
    if group:
        yield group
