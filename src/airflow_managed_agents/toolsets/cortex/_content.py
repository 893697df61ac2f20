"""The items of a Cortex response, read as the agent's words, its tables and its sources."""

from itertools import groupby
from typing import Any, NamedTuple

from airflow_managed_agents.toolsets._replies.shapes import Json, as_list, as_object, as_objects
from airflow_managed_agents.toolsets._replies.signals import unusable

#: Threads that were stored long ago have ``tool_results``.
_TOOL_TRAFFIC = ("tool_use", "tool_result", "tool_results")


class ResultTable(NamedTuple):
    title: Any
    query_id: Any
    #: Empty if Snowflake sent no result set.
    columns: list[Any]
    rows: list[list[Any]]
    #: What the rows lack, in words.
    gap: str | None


def words(content: list[Json]) -> str:
    """All that the agent wrote, with a blank line wherever another item came between."""
    runs = groupby(content, lambda item: item.get("type") == "text")
    passages = ["".join(map(_text, items)) for is_text, items in runs if is_text]
    return "\n\n".join(passage for passage in passages if passage.strip())


def last_message(content: list[Json]) -> str | None:
    """The agent's last words. A tool call ends a message; a table or a chart only illustrates one."""
    messages = [words(list(items)) for _, items in groupby(content, lambda item: item.get("type") in _TOOL_TRAFFIC)]
    return next(filter(None, reversed(messages)), None)


def annotations(content: list[Json]) -> list[Json]:
    return [note for item in content if item.get("type") == "text" for note in as_objects(item.get("annotations"))]


def tables(content: list[Json]) -> list[ResultTable]:
    return [_table(item.get("table")) for item in content if item.get("type") == "table"]


def _text(item: Json) -> str:
    if not isinstance(text := item.get("text", ""), str):
        raise _malformed("text")
    return text


def _table(table: object) -> ResultTable:
    if not isinstance(table, dict):
        raise _malformed("table")
    title, query_id = table.get("title"), table.get("query_id")
    if table.get("result_set") is None:
        return ResultTable(title, query_id, [], [], "its rows were not sent")
    result = as_object(table["result_set"])
    about = as_object(result.get("resultSetMetaData"))
    names = [as_object(column).get("name", "") for column in as_list(about.get("rowType"))]
    rows = result.get("data") or []
    if not isinstance(rows, list) or not all(isinstance(row, list) for row in rows) or not (names or rows):
        raise _malformed("table")
    is_cut = isinstance(total := about.get("numRows"), int) and total > len(rows)
    gap = f"only {len(rows)} of {total} rows" if is_cut else None
    return ResultTable(title, query_id, names or [""] * len(rows[0]), rows, gap)


def _malformed(kind: str) -> Exception:
    return unusable(f"Snowflake's reply holds a {kind} in a form that cannot be read. Upgrade this provider.")
