"""
A Cortex response's content as one text: the agent's words, then its tables, then its sources.

A blank line parts them. Cells and quotations stay on one line each, so that no fenced block inside a
document or a row can pass for the JSON that an ``output_type`` asks for.
"""

from typing import Any

from airflow_managed_agents.toolsets.cortex._content import ResultTable, annotations, tables, words

_CELL_ESCAPES = str.maketrans({"\\": "\\\\", "|": "\\|", "\n": "\\n", "\r": "\\r"})


def write_answer(content: list[dict[str, Any]]) -> str:
    """Return the answer. Thinking, tool calls, charts and unknown types are left out."""
    text, found = words(content), tables(content)
    if not text and not any(table.columns or table.rows for table in found):
        return ""
    extras = list(filter(None, [*map(_table, found), _sources(content)]))
    return "\n\n".join(filter(None, [text.rstrip(), *extras])) if extras else text


def table_warnings(content: list[dict[str, Any]]) -> list[str]:
    """The text says what a table lacks, but neither a typed value nor ``details`` can."""
    return [f"{_heading(table)} is incomplete: {table.gap}." for table in tables(content) if table.gap]


def _table(table: ResultTable) -> str:
    lines = [_heading(table)]
    if table.columns or table.rows:
        lines += map(_row, [table.columns, ["---"] * len(table.columns), *table.rows])
    if table.gap:
        lines.append(f"({table.gap})")
    return "\n".join(lines)


def _heading(table: ResultTable) -> str:
    query = f" (query {query_id})" if (query_id := _one_line(table.query_id)) else ""
    return f"Table: {_one_line(table.title) or 'untitled'}{query}"


def _row(cells: list[Any]) -> str:
    return "| " + " | ".join("NULL" if c is None else str(c).translate(_CELL_ESCAPES) for c in cells) + " |"


def _sources(content: list[dict[str, Any]]) -> str:
    sources = dict.fromkeys(filter(None, map(_source, annotations(content))))
    return "\n".join(["Sources:", *(f"- {source}" for source in sources)]) if sources else ""


def _source(note: dict[str, Any]) -> str:
    title, doc_id, quote = (_one_line(note.get(name)) for name in ("doc_title", "doc_id", "text"))
    name = f"{title} ({doc_id})" if title and doc_id else title or doc_id
    return ": ".join(filter(None, (name, quote)))


def _one_line(value: Any) -> str:
    return "" if value is None else " ".join(str(value).split())
