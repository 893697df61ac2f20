"""A view as the page's JSON. Only one try's calls are listed, briefly; a call's texts are fetched when it is opened."""

import json
from dataclasses import asdict
from typing import Any

from airflow_managed_agents.inspection.account import CallRow, Totals, Try
from airflow_managed_agents.inspection.settle import what_reset_forgets
from airflow_managed_agents.inspection.view import CUSTOM_BACKEND, View

_PREVIEW = 100
_LONGEST_TEXT = 100_000
_MOST_UNKNOWN = 20
_MOST_WARNINGS = 50


def overview(view: View, try_number: int | None, since: int) -> dict[str, Any]:
    """
    :param try_number: The try to list. By default, or if there is no such try, the latest.
    :param since: Leave out the calls that have not changed since this ``revision`` of that try, if it still runs.
    """
    shown = next((one for one in view.tries if one.number == try_number), view.tries[-1] if view.tries else None)
    return {
        "state": view.task.state,
        "try_number": view.task.try_number,
        "at_rest": view.task.at_rest,
        "unreadable": CUSTOM_BACKEND if view.custom_backend else None,
        "damage": view.damage,
        "totals": asdict(view.totals),
        "next_try": view.next_try and {"action": view.next_try.action, "summary": view.next_try.summary},
        "reset": what_reset_forgets(view),
        "unknown_count": len(view.unknown),
        "unknown": [details(view, row, 2000) for row in view.unknown[:_MOST_UNKNOWN]],
        "tries": [_summary(one) for one in view.tries],
        "shown": shown and _listing(shown, since),
    }


def details(view: View, row: CallRow, limit: int = _LONGEST_TEXT) -> dict[str, Any]:
    fields = {name: getattr(row, name) for name in CallRow.__slots__ if name not in ("arguments", "revision")}
    step = view.next_try.calls.get(row.call) if view.next_try else None
    return {
        **fields,
        "prompt": _cut(_prompt(row), limit),
        "answer": _cut(_text(row.answer), limit),
        "settled": row.settled and {"action": row.settled.action, "by": row.settled.by, "at": row.settled.at},
        "next": step and {"step": step[0], "why": step[1]},
        "can_settle": any(other.call == row.call for other in view.unknown),
        "can_release": view.can_release(row.call),
        "takes_json": view.returns_data(row.tool),
    }


def _summary(one: Try) -> dict[str, Any]:
    names = ("number", "durable", "resumed", "outcome", "started_at", "ended_at", "error", "retryable")
    return {name: getattr(one, name) for name in names} | {"totals": asdict(Totals.of(one.calls))}


def _listing(one: Try, since: int) -> dict[str, Any]:
    # When a try ends, rows change with no event of their own.
    since = since if one.outcome == "running" else 0
    return {
        **_summary(one),
        "agents": [
            {"tool": tool, **one.tools.get(tool, {}), "totals": asdict(totals)}
            for tool, totals in one.totals_by_tool().items()
        ],
        "scripts": [asdict(script) for script in one.scripts],
        "warnings": one.warnings[:_MOST_WARNINGS],
        "warning_count": len(one.warnings),
        "since": since,
        "revision": max((row.revision for row in one.calls), default=0),
        "calls": [_brief(index, row) for index, row in enumerate(one.calls) if row.revision > since],
    }


def _brief(index: int, row: CallRow) -> dict[str, Any]:
    fields = {
        "index": index,
        "number": row.number,
        "call": row.call,
        "tool": row.tool,
        "state": row.state,
        "at": round(row.at, 3),
        "seconds": round(row.seconds, 3),
        "tokens": row.input_tokens + row.output_tokens,
    }
    optional = {
        "prompt": (_prompt(row, indent=None) or "")[:_PREVIEW],
        "error": (row.error or "")[:_PREVIEW],
        "request_id": row.request_id,
        "key": row.key,
        "settled": row.settled is not None and row.settled.action != "release",
    }
    return fields | {name: value for name, value in optional.items() if value}


def _prompt(row: CallRow, indent: int | None = 2) -> str | None:
    if row.arguments and list(row.arguments) == ["prompt"]:
        return _text(row.arguments["prompt"], indent)
    return _text(row.arguments, indent)


def _text(value: Any, indent: int | None = 2) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=indent)


def _cut(text: str | None, limit: int) -> str | None:
    if text is None or len(text) <= limit:
        return text
    return f"{text[:limit]}\n... ({len(text):,} characters; `managed-agents show --json` prints them all)"
