"""What a table's run is given, and its rows once they have been read."""

from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, NamedTuple

from airflow_managed_agents.journal.scratch import Spool
from airflow_managed_agents.replay.identity import digest, row_scope
from airflow_managed_agents.replay.maps import Map
from airflow_managed_agents.tables.outputs import Outputs
from airflow_managed_agents.tables.row import Row
from airflow_managed_agents.tables.row_type import RowType
from airflow_managed_agents.tables.source import Source

_BATCH = 32


@dataclass(frozen=True, kw_only=True)
class TableJob:
    """``AgentForEachOperator`` describes the fields. ``"auto"`` is a limit that follows the number of rows."""

    rows: Any
    row_type: RowType | None = None
    encoding: str = "utf-8"
    result_path: Any
    failure_path: Any = None
    max_calls: int | Literal["auto"] = "auto"
    max_failures: float | Literal["auto"] | None = "auto"
    #: After a waking, the files as the try first listed them.
    listed: dict[str, str] | None = None


class Item(NamedTuple):
    """A row, with its number from 1 and the scope that it is known by."""

    number: int
    scope: str
    row: Row
    #: An earlier segment of this try has recorded its end.
    is_told: bool = False

    @property
    def where(self) -> str | None:
        """Its place in a file."""
        return None if self.row.where == f"row {self.number}" else self.row.where


class Table:
    """Reads a table whole, to the worker's disk. Its methods block."""

    def __init__(self, job: TableJob, occurrences: Map[str, int]) -> None:
        self.source = Source(job.rows, row_type=job.row_type, encoding=job.encoding, listed=job.listed)
        self.outputs = Outputs(job.result_path, job.failure_path)
        self.outputs.prepare(self.source)
        #: Those that fit ``row_type``, and those that do not.
        self.items, self.misfits = Spool[Item](), Spool[Item]()
        numbered = enumerate(self.source, 1)
        while batch := [_item(number, row, occurrences) for number, row in islice(numbered, _BATCH)]:
            self.items.extend(item for item in batch if item.row.value is not None)
            self.misfits.extend(item for item in batch if item.row.value is None)
        self.source.check_unchanged()

    def __len__(self) -> int:
        return len(self.items) + len(self.misfits)


def _item(number: int, row: Row, occurrences: Map[str, int]) -> Item:
    earlier = occurrences.get(content := digest(row.given), 0)
    occurrences[content] = earlier + 1
    return Item(number, row_scope(content, earlier), row)
