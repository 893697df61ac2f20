"""A view as the page's JSON. Only one try's calls are listed, briefly; a call's texts are fetched when it is opened."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from airflow_managed_agents.inspection.account import MODEL, Counts, total
from airflow_managed_agents.inspection.export import failed_rows
from airflow_managed_agents.inspection.progress import in_words
from airflow_managed_agents.inspection.runs import left_going
from airflow_managed_agents.inspection.settle import CANCEL, choices, what_reset_forgets
from airflow_managed_agents.inspection.texts import Previewed, whole
from airflow_managed_agents.inspection.tries import CALL_FIELDS, CallRow, Try
from airflow_managed_agents.inspection.view import View
from airflow_managed_agents.journal.bodies import Bodies
from airflow_managed_agents.plugin.previews import PREVIEW, as_text, previews, prompt_of
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.script.source import excerpted_lines

_LONGEST_TEXT = 100_000
_MOST_CARDS = 20
_MOST_FAILED_ROWS = 500
_MOST_WARNINGS = _MOST_SENDS = _MOST_RUNS = 50
#: For a view that has all its texts.
_NO_STORE = Bodies(lambda key: None)


def overview(
    view: View, try_number: int | None, since: int, bodies: Bodies = _NO_STORE, cancel: str = CANCEL
) -> dict[str, Any]:
    """
    :param try_number: The try to list. By default, or if there is no such try, the latest.
    :param since: Leave out the calls that have not changed since this ``revision`` of that try, if it still runs.
    :param cancel: The task instance's ``cancel`` command.
    """
    if view.unreadable:
        view = View(view.task, custom_backend=view.custom_backend, out_of_reach=view.out_of_reach)
    holds = view.holds[:_MOST_CARDS]
    holders = whole((hold.before for hold in holds), bodies)
    shown = next((one for one in view.tries if one.number == try_number), view.tries[-1] if view.tries else None)
    return {
        "state": view.task.state,
        "try_number": view.task.try_number,
        "at_rest": view.task.at_rest,
        "unreadable": view.unreadable,
        "damage": view.damage,
        "totals": view.totals.as_data(),
        "next_try": view.next_try and {"action": view.next_try.action, "summary": view.next_try.summary},
        "reset": None if view.unreadable else what_reset_forgets(view, cancel),
        "left_going": left_going(view.runs, cancel) if view.task.at_rest else None,
        "run_count": len(view.runs),
        "runs": [run.in_words() for run in view.runs[:_MOST_RUNS]],
        "unknown_count": len(view.unknown),
        "unknown": [details(view, row, 2000) for row in whole(view.unknown[:_MOST_CARDS], bodies)],
        "hold_count": len(view.holds),
        "holds": [_hold(view, before, hold.now) for before, hold in zip(holders, holds, strict=True)],
        "just_given_up": _just_given_up(view),
        "tries": [_summary(view, one) for one in view.tries],
        "shown": shown and _listing(view, shown, since),
    }


def details(view: View, row: CallRow, limit: int = _LONGEST_TEXT) -> dict[str, Any]:
    """The row must have its texts."""
    fields = {name: getattr(row, name) for name in CALL_FIELDS if name != "arguments"}
    step = view.next_try.calls.get(row.call) if view.next_try else None
    record = view.history.records.get(row.call)
    is_latest = (latest := view.latest.get(row.call)) and (latest.at, latest.number) == (row.at, row.number)
    return {
        **fields,
        "run_id": record.remote.run_id if is_latest and record and record.remote else None,
        "told_to_stop": row.told_to_stop and {"by": row.told_to_stop.by, "at": row.told_to_stop.at},
        "state": row.status,
        "prompt": _cut(prompt_of(row.arguments), limit),
        "answer": _cut(as_text(row.answer), limit),
        "parts": {name: _cut(as_text(part), limit) for name, part in (row.parts or {}).items()},
        "settled": row.settled and {"action": row.settled.action, "by": row.settled.by, "at": row.settled.at},
        "next": step and {"step": step[0], "why": step[1]},
        "earlier_sends": [asdict(send) for send in row.earlier_sends[-_MOST_SENDS:]],
        "earlier_send_count": len(row.earlier_sends),
        **_offer(view, row),
        "takes_json": view.returns_data(row.tool),
        "schema": as_text(view.schema(row.tool)),
    }


def _offer(view: View, row: CallRow) -> dict[str, Any]:
    """What a person ``can`` do with the row's call, and how that call ``stands`` now, whichever try the row is of."""
    record = view.history.records.get(row.call)
    stands = "unknown" if row.call in view.unknown_calls else "given_up" if record and record.written_off else None
    return {"can": choices(view, row.call), "stands": stands}


def _just_given_up(view: View) -> int:
    """How many calls a person has given up since the last try."""
    words = (row.settled for call in view.written_off if (row := view.latest.get(call)))
    return sum(settled is not None and settled.after_try == view.last_stream for settled in words)


def _hold(view: View, before: CallRow, held: ev.CallHeld) -> dict[str, Any]:
    now = {"number": held.number, "tool": held.tool, "key": held.key, "prompt": _cut(prompt_of(held.arguments), 2000)}
    return {"before": details(view, before, 2000), "now": now}


def _summary(view: View, one: Try) -> dict[str, Any]:
    names = ("number", "durable", "resumed", "outcome", "started_at", "ended_at", "error", "retryable")
    last = one.scripts[-1] if one.scripts else None
    return {name: getattr(one, name) for name in names} | {
        "totals": total([one.account]).as_data(),
        "states": Counter(row.status for row in one.calls),
        "progress": one.progress and in_words(one.progress),
        "wait": one.wait_in_words,
        "deferral": view.deferral_in_words(one),
        "never_woke": bool(one.deferrals.open) and not one.goes_on,
        "cause": last and last.cause,
        "failed_call": last and last.failed_call,
        "failing_line": last and last.failing_line,
        "rows": one.table and asdict(one.table.counts) | {"in_words": one.table.counts.in_words()},
    }


def _listing(view: View, one: Try, since: int) -> dict[str, Any]:
    # When a try ends, rows change with no event of their own.
    since = since if one.outcome == "running" else 0
    counts = {tool: Counts() for tool in one.tools} | one.account.by_tool
    prompts = _previews(one.calls)
    return {
        **_summary(view, one),
        "agents": [
            {"tool": tool, **one.tools.get(tool, {}), "is_model": tool == MODEL, "totals": own.as_data()}
            for tool, own in counts.items()
        ],
        "scripts": [asdict(script) | {"excerpted": excerpted_lines(script.source)} for script in one.scripts],
        "warnings": one.warnings[:_MOST_WARNINGS],
        "warning_count": len(one.warnings),
        "failed_rows": [
            row | {"error": (row["error"] or "")[:1000], "calls": len(row["calls"])}
            for row in failed_rows(one, _MOST_FAILED_ROWS)
        ],
        "notes": one.table.notes if one.table else [],
        "payers": one.account.payers_in_words(),
        "since": since,
        "revision": max((row.revision for row in one.calls), default=0),
        "calls": [_brief(view, i, row, prompts[i]) for i, row in enumerate(one.calls) if row.revision > since],
    }


def _previews(rows: list[CallRow]) -> list[str]:
    at_hand = (row.arguments for row in rows if not isinstance(row.arguments, Previewed))
    made = iter(previews([prompt_of(arguments, indent=None) or "" for arguments in at_hand]))
    return [row.arguments.preview if isinstance(row.arguments, Previewed) else next(made) for row in rows]


def _brief(view: View, index: int, row: CallRow, prompt: str) -> dict[str, Any]:
    fields = {
        "index": index,
        "number": row.number,
        "call": row.call,
        "tool": row.tool,
        "state": row.status,
        "at": round(row.at, 3),
        "seconds": round(row.seconds, 3),
        "tokens": row.input_tokens + row.output_tokens,
    }
    optional = {
        "row": row.row,
        "prompt": prompt,
        "error": (row.error or "")[:PREVIEW],
        "request_id": row.request_id,
        "key": row.key,
        "waits_for": row.waits_for,
        "told_to_stop": bool(row.told_to_stop),
        "sends": len(row.earlier_sends) and len(row.earlier_sends) + 1,
        "ended_at": row.earlier_sends and row.ended_at,
        # While a try runs, a row is sent only when it changes, so an offer would go stale.
        **(_offer(view, row) if view.next_try else {}),
    }
    return fields | {name: value for name, value in optional.items() if value}


def _cut(text: str | None, limit: int) -> str | None:
    if text is None or len(text) <= limit:
        return text
    return f"{text[:limit]}\n... ({len(text):,} characters; `managed-agents show --json` prints them all)"
