"""Reads CSV. Every cell stays text, as it was typed."""

import csv
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

from airflow_managed_agents.tables.csv_header import SEPARATORS, TITLE, find_header, is_blank
from airflow_managed_agents.tables.errors import refusal
from airflow_managed_agents.tables.fields import Fields
from airflow_managed_agents.text import counted

_LONGEST_CELL = 2**26
#: How far the header is looked for.
_HEAD_LINES, _HEAD_CHARACTERS = 1000, 2**20
_QUOTING = 'Put a cell that holds a separator, a quote or a line break in quotes, and write a quote inside it as "".'


class CsvRows:
    def __init__(self, lines: Iterator[str], name: str, fields: Fields | None, *, tabs: bool) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        head, size = [], 0
        for line in lines:
            head.append(line)
            if (size := size + len(line)) > _HEAD_CHARACTERS or len(head) == _HEAD_LINES:
                break
        self.header = find_header(head, name, fields, tabs=tabs)
        self._name, self._is_typed = name, fields is not None
        self._lines: Iterator[str] = chain(head[self.header.start :], lines)
        self._not_a_header = f"Or line {self.header.start + 1} cannot be the header. {TITLE}"

    def __iter__(self) -> Iterator[tuple[dict[str, Any], str]]:
        names = self.header.names
        unnamed = [column for column, name in enumerate(names) if not name]
        needed = max((column for column, name in enumerate(names, 1) if name), default=1)
        width = None
        for cells, where in self._records():
            # Trailing separators must be on every row. On one alone, they show that its cells have shifted.
            width = width or max(len(cells), needed)
            if len(cells) != width or (width > len(names) and not is_blank(cells[len(names) :])):
                raise self._ragged(where, len(cells), width)
            if needed > 1 and cells[needed - 1].strip() == names[needed - 1] and self._is_header(cells):
                raise refusal(f"{where}: the header is repeated here. Remove the line, or split the file.")
            row = dict(zip(names, cells, strict=False))
            if unnamed:
                row.pop("", None)
                for column in (column for column in unnamed if column < width and cells[column].strip()):
                    if column or not self._is_typed:
                        raise self._fault(where, f"column {column + 1} has a value, but no name. Name it or drop it.")
                    row[""] = cells[0]  # As pandas writes its index.
            yield row, where

    def _records(self) -> Iterator[tuple[list[str], str]]:
        reader = self.header.reader(self._watched() if self.header.is_unsure else self._lines)
        next(reader)
        line = first = self.header.start + 1
        try:
            line = first + reader.line_num
            for cells in reader:
                if not is_blank(cells):
                    yield cells, f"{self._name}, line {line}"
                line = first + reader.line_num
        except csv.Error as error:
            problem = f"a quote is not closed, or text follows it ({error}). {_QUOTING}"
            raise self._fault(f"{self._name}, line {line}", problem) from None

    def _watched(self) -> Iterator[str]:
        """Refuse a file of one column in which, from some line on, most lines have the same other separator."""
        having: Counter[str] = Counter()
        since: Counter[str] = Counter()
        others = SEPARATORS.replace(self.header.separator, "")
        is_quoted = False
        for line in self._lines:
            if not (is_quoted or line.startswith('"') or line.isspace()):
                for separator in others:
                    having[separator] += separator in line
                    since[separator] += having[separator] > 0
            if is_quoted or line.startswith('"'):
                is_quoted ^= line.count('"') % 2 == 1
            yield line
        if found := [mark for mark, lines in having.items() if lines > 1 and 2 * lines > since[mark]]:
            raise refusal(
                f"{self._name}, line {self.header.start + 1}: this cannot be a header, since it has one column and "
                f"the lines below are split by {found[0]!r}. {TITLE} If it is the header, put the cells in quotes."
            )

    def _is_header(self, cells: list[str]) -> bool:
        return all(cell.strip("\ufeff").strip() == name for cell, name in zip(cells, self.header.names, strict=False))

    def _ragged(self, where: str, cells: int, width: int) -> Exception:
        columns = len(self.header.names)
        other = f"the header has {columns}" if width in (cells, columns) else f"the first row has {width}"
        return self._fault(where, f"it has {counted(cells, 'cell')}, but {other}. {_QUOTING}")

    def _fault(self, where: str, problem: str) -> Exception:
        return refusal(f"{where}: {problem}", "" if self._is_typed else f" {self._not_a_header}")
