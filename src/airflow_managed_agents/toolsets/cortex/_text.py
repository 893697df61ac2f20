"""
A Cortex response's content as one text: the agent's words, then its tables, then its sources.

A blank line parts them. Cells and quotations stay on one line each, so that no fenced block inside a
document or a row can pass for the JSON that an ``output_type`` asks for.
"""

from itertools import groupby
from typing import Any

from airflow_managed_agents.toolsets._replies.shapes import as_list, as_object
from airflow_managed_agents.toolsets._replies.signals import unusable

_CELL_ESCAPES = str.maketrans({"\\": "\\\\", "|": "\\|", "\n": "\\n", "\r": "\\r"})


def write_answer(content: list[dict[str, Any]]) -> str:
    """Return the answer. Thinking, tool calls, charts and unknown types are left out."""
    runs = groupby(content, lambda item: item.get("type") == "text")
    passages = ["".join(map(_text, items)) for is_text, items in runs if is_text]
    text = "\n\n".join(passage for passage in passages if passage.strip())
    tables = [_table(as_object(item.get("table"))) for item in content if item.get("type") == "table"]
    if not text and not tables:
        return ""
    extras = list(filter(None, [*tables, _sources(content)]))
    return "\n\n".join(filter(None, [text.rstrip(), *extras])) if extras else text


def _text(item: dict[str, Any]) -> str:
    if not isinstance(text := item.get("text", ""), str):
        raise _malformed("text")
    return text


def _table(table: dict[str, Any]) -> str:
    result = as_object(table.get("result_set"))
    about = as_object(result.get("resultSetMetaData"))
    names = [as_object(column).get("name", "") for column in as_list(about.get("rowType"))]
    rows = result.get("data") or []
    if not isinstance(rows, list) or not all(isinstance(row, list) for row in rows) or not (names or rows):
        raise _malformed("table")
    names = names or [""] * len(rows[0])
    lines = [f"Table: {_one_line(table.get('title')) or 'untitled'}"]
    if query_id := _one_line(table.get("query_id")):
        lines[0] += f" (query {query_id})"
    lines += map(_row, [names, ["---"] * len(names), *rows])
    if isinstance(total := about.get("numRows"), int) and total > len(rows):
        lines.append(f"(only {len(rows)} of {total} rows)")
    return "\n".join(lines)


def _row(cells: list[Any]) -> str:
    return "| " + " | ".join("NULL" if c is None else str(c).translate(_CELL_ESCAPES) for c in cells) + " |"


def _sources(content: list[dict[str, Any]]) -> str:
    notes = (note for item in content if item.get("type") == "text" for note in as_list(item.get("annotations")))
    sources = dict.fromkeys(filter(None, (_source(as_object(note)) for note in notes)))
    return "\n".join(["Sources:", *(f"- {source}" for source in sources)]) if sources else ""


def _source(note: dict[str, Any]) -> str:
    title, doc_id, quote = (_one_line(note.get(name)) for name in ("doc_title", "doc_id", "text"))
    name = f"{title} ({doc_id})" if title and doc_id else title or doc_id
    return ": ".join(filter(None, (name, quote)))


def _one_line(value: Any) -> str:
    return "" if value is None else " ".join(str(value).split())


def _malformed(kind: str) -> Exception:
    return unusable(f"Snowflake's reply holds a {kind} in a form that cannot be read. Upgrade this provider.")
