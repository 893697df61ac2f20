"""Finds a CSV file's header and separator in its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice, takewhile, zip_longest
from typing import Any, NamedTuple

from airflow_managed_agents.tables.errors import refusal, shown
from airflow_managed_agents.tables.fields import Fields
from airflow_managed_agents.tables.spellings import is_number_or_date

SEPARATORS = ",;\t|"
TITLE = "If a title stands above the header, remove it, or give a row_type, by whose fields the header is found."
#: Stands in for the separator of a file that has none.
_NO_SEPARATOR = "\uffff"
_DECLARED = re.compile(r'"?sep=(.)"?[,;\t|]*\s*', re.IGNORECASE)
_YEAR = re.compile(r"(19|20)\d\d")
_ROWS_COMPARED = 20


class Header(NamedTuple):
    """
    :param start: The number of lines above it.
    :param names: An unnamed column has ``""``.
    :param height: The number of its own lines, which is more than one if a name has a line break.
    :param is_padded: A space follows each separator, and belongs to no cell.
    :param is_unsure: It has one column and nothing vouches for it, so it may be a title.
    """

    start: int
    separator: str
    names: list[str]
    height: int = 1
    is_padded: bool = False
    is_unsure: bool = False

    def reader(self, lines: Iterable[str]) -> Any:
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=self.is_padded, strict=True)


def is_blank(cells: list[str]) -> bool:
    return not any(map(str.strip, cells))


def find_header(head: list[str], name: str, fields: Fields | None, *, tabs: bool) -> Header:
    """:param tabs: The file's name promises tabs."""
    declared = _DECLARED.fullmatch(head[0]) if head else None
    separators = declared[1] if declared else SEPARATORS
    starts = [start for start in range(bool(declared), len(head)) if head[start].strip(f'{SEPARATORS}" \xa0\r\n')]
    if not starts:
        raise refusal(f"{name} is empty. A CSV file needs a header, even when it has no rows.")
    passed: list[Header] = []
    below = 0
    for start in starts:
        if start < below:  # It is inside a quoted cell.
            continue
        where = f"{name}, line {start + 1}"
        readings = [header for separator in separators if (header := _read(head, start, separator))]
        if fields is None:
            if not readings:
                raise refusal(f"{where}: this cannot be a header, since its quotes do not pair up. {TITLE}")
            header = _choose(readings, head, where, tabs)
            _check_is_no_row(header, where)
            return _unique(header._replace(is_unsure=len(header.names) == 1 and not declared), where)
        if fitting := [header for header in readings if fields.are_in(header.names)]:
            most = max(fields.count_in(header.names) for header in fitting)
            header = _choose([h for h in fitting if fields.count_in(h.names) == most], head, where, tabs)
            _check_are_titles(passed, header, readings, fields, where)
            if len(header.names) == 1 and not declared:
                header = header._replace(separator=_NO_SEPARATOR)
            return _unique(header, where)
        passed += readings
        below = start + max((header.height for header in readings), default=1)
    assert fields is not None
    nearest = max(passed, key=lambda header: fields.count_in(header.names), default=None)
    start, names = (nearest.start, nearest.names) if nearest else (starts[0], [])
    raise refusal(
        f"{name}: none of its first lines is a header with the fields of row_type. The nearest is line {start + 1}, ",
        shown(head[start].strip()),
        f", which lacks {', '.join(fields.lacking(names))}. Rename the columns or the fields.",
    )


def _read(head: list[str], start: int, separator: str) -> Header | None:
    line = head[start].rstrip()
    header = Header(start, separator, [], is_padded=0 < line.count(separator) == line.count(f"{separator} "))
    reader = header.reader(islice(head, start, None))
    try:
        return header._replace(names=[cell.strip() for cell in next(reader)], height=reader.line_num)
    except csv.Error:
        return None


def _choose(readings: list[Header], head: list[str], where: str, tabs: bool) -> Header:
    split = [header for header in readings if len(header.names) > 1]
    by_tabs = [header for header in split or readings if tabs and header.separator == "\t"]
    if by_tabs or len(split) < 2:
        return (by_tabs or split or readings)[0]
    even = [header for header in split if _is_even(header, head)]
    if len(even) > 1 and any(map(str.strip, head[even[0].start + 1 :])):
        raise refusal(
            f"{where}: the separator could be {' or '.join(repr(header.separator) for header in even)}. Put the "
            "header's names in quotes, or name the separator in a first line such as sep=;"
        )
    return max(even or split, key=lambda header: len(header.names))


def _is_even(header: Header, head: list[str]) -> bool:
    widths: list[int] = []
    with suppress(csv.Error):  # The first lines may end inside a cell.
        for cells in islice(header.reader(head[header.start :]), _ROWS_COMPARED):
            widths += [] if is_blank(cells) else [len(cells)]
    return len(widths) > 1 and len(set(widths)) == 1


def _check_are_titles(passed: list[Header], header: Header, readings: list[Header], fields: Fields, where: str) -> None:
    """
    Refuse a header that may be a row which happens to hold a field's name, or that has rows above it.

    :param passed: Each line above it, as read with each separator.
    :param readings: Its own line, likewise.
    """
    own = {reading.separator: reading for reading in readings}
    alike = [line for line in passed if line.separator in own and _fills(line, own[line.separator])]
    if len(alike) == 1 and fields.count_in(header.names) > 1 and not is_number_or_date(alike[0].names[0]):
        return  # Such as "By;Ann". A row hardly holds the names of two fields.
    if not alike and not any(header.names[1:]):  # In one column, only their number tells rows from a title.
        lines = {line.start: line for line in passed if line.separator == header.separator}
        above = list(takewhile(lines.__contains__, reversed(range(header.start))))
        alike = [lines[above[-1]]] if len(above) > 1 else []
    if alike:
        first = f"line {alike[0].start + 1}"
        raise refusal(
            f"{where}: this has the fields of row_type, but from {first} on, what stands above it looks like part of "
            f"the same table. If {first} is the header, it lacks {', '.join(fields.lacking(alike[0].names))}. Rename "
            f"the columns or the fields. If line {header.start + 1} is the header, remove the lines above it."
        )


def _fills(line: Header, header: Header) -> bool:
    """Whether a line has the columns of the header. The first may be empty, as above the index that pandas writes."""
    is_prose = line.is_padded and not header.is_padded
    cells, names = line.names[1:], header.names[1:]
    has_gap = any(name and not cell for cell, name in zip_longest(cells, names))
    return any(cells) and not (has_gap or any(cells[len(names) :]) or is_prose)


def _check_is_no_row(header: Header, where: str) -> None:
    for column, name in enumerate(header.names):
        if is_number_or_date(name) and not (column and _YEAR.fullmatch(name)):
            raise refusal(
                f"{where}: this cannot be a header, since ",
                shown(name),
                f" is a number or a date. Add a line that names the columns. {TITLE}",
            )


def _unique(header: Header, where: str) -> Header:
    if twice := [name for name, count in Counter(header.names).items() if name and count > 1]:
        raise refusal(f"{where}: the header has the name ", shown(twice[0]), " twice. Rename or drop one column.")
    return header
