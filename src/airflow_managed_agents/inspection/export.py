"""A view as the JSON that ``show --json`` prints. It is made piece by piece, since it holds every text."""

import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from airflow_managed_agents.inspection.account import Account
from airflow_managed_agents.inspection.settle import unanswered
from airflow_managed_agents.inspection.texts import whole
from airflow_managed_agents.inspection.tries import CALL_FIELDS, CallRow, Totals, Try
from airflow_managed_agents.inspection.view import View
from airflow_managed_agents.journal.bodies import Bodies
from airflow_managed_agents.journal.store import TaskInstanceKey

#: The last characters of a document, which are nowhere else in it.
END = "\n}\n"


def export(view: View, key: TaskInstanceKey, bodies: Bodies) -> Iterator[str]:
    """The view may change once this has returned. Only the texts are read later."""
    data = {
        **asdict(key),
        "state": view.task.state,
        "totals": asdict(Totals.of((), *(Totals.of(one.calls, one.only_counted) for one in view.tries))),
        "account": view.totals.as_data(),
        **open_calls(view),
        "runs": [{name: value for name, value in vars(run).items() if name != "recipe"} for run in view.runs],
        "tries": iter([_try(one, bodies, copy=view.next_try is None) for one in view.tries]),
    }
    return _pieces(data, "\n", "\n")


def open_calls(view: View) -> dict[str, Any]:
    return {
        "next_try": view.next_try and {"action": view.next_try.action, "summary": view.next_try.summary},
        "unknown": [row.call for row in view.unknown],
        "unanswered": unanswered(view),
        "given_up": view.written_off,
        "holds": [{"recorded": before.call, "held": now.call} for before, now in view.holds],
        "owed_to_ledgers": view.owed_to_ledgers,
        "damage": view.damage,
    }


def _try(one: Try, bodies: Bodies, *, copy: bool) -> dict[str, Any]:
    # While a try runs, a row that has no answer can still change.
    rows = [replace(row) if copy and row.state not in ("sent", "replayed") else row for row in one.calls]
    plain = asdict(replace(one, calls=[], account=Account(), table=None))
    return {
        **{name: value for name, value in plain.items() if name not in ("table", "only_counted")},
        "calls": map(_call, whole((row for row in rows if not row.probe), bodies)),
        "account": {tool: counts.as_data() for tool, counts in one.account.by_tool.items()},
        "totals": asdict(Totals.of(rows, one.only_counted)),
        "probes": map(_call, whole((row for row in rows if row.probe), bodies)),
        "rows": one.table and asdict(one.table.counts),
        "failed_rows": iter(failed_rows(one, None)),
        "unlisted_calls": one.table.echoed_calls + one.table.unlisted_calls if one.table else 0,
    }


def failed_rows(one: Try, most: int | None) -> list[dict[str, Any]]:
    """The first by their number, each with the numbers of its calls."""
    rows = one.table.first_failed(most) if one.table else []
    calls: dict[int | None, list[int]] = {row.row: [] for row in rows}
    for call in one.calls if rows else ():
        if call.row in calls:
            calls[call.row].append(call.number)
    return [
        {"row": row.row, "where": row.where, "error": row.error, "line": row.line, "calls": sorted(calls[row.row])}
        for row in rows
    ]


def _call(row: CallRow) -> dict[str, Any]:
    data = {name: getattr(row, name) for name in CALL_FIELDS if name != "probe"}
    return {**data, "status": row.status}


def _pieces(value: Any, newline: str, after: str = "") -> Iterator[str]:
    """As ``json.dumps`` with an indent of 2, where an iterator stands for a list."""
    inner = newline + "  "
    if isinstance(value, Iterator):
        before = "["
        for item in value:
            yield before + inner
            yield from _pieces(item, inner)
            before = ","
        yield "[]" if before == "[" else f"{newline}]"
    elif isinstance(value, dict) and any(isinstance(item, Iterator) for item in value.values()):
        for position, (name, item) in enumerate(value.items()):
            yield f"{',' if position else '{'}{inner}{json.dumps(name)}: "
            yield from _pieces(item, inner)
        yield f"{newline}}}{after}"
    else:
        # NaN and infinity are spelled as strings: an answer may hold them, and JSON may not.
        strict = json.loads(json.dumps(value, default=asdict), parse_constant=lambda name: str(float(name)))
        yield json.dumps(strict, indent=2).replace("\n", newline)
