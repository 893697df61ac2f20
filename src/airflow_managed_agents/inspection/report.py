"""A view as the lines that ``show`` prints. They hold agents' text, so whoever prints them must defuse it."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tabulate import tabulate

from airflow_managed_agents.inspection.account import cost_in_words, row_name, run_in_words
from airflow_managed_agents.inspection.export import failed_rows, open_calls
from airflow_managed_agents.inspection.progress import in_words
from airflow_managed_agents.inspection.runs import left_going
from airflow_managed_agents.inspection.settle import PLACEHOLDER, unanswered
from airflow_managed_agents.inspection.texts import whole
from airflow_managed_agents.inspection.tries import CallRow, ScriptRun, Try
from airflow_managed_agents.inspection.view import NOTHING_STORED, View
from airflow_managed_agents.journal.bodies import Bodies
from airflow_managed_agents.journal.store import TaskInstanceKey
from airflow_managed_agents.script.source import place_of
from airflow_managed_agents.text import counted, one_line

_MOST_CALLS = 50
_MOST_FAILED_ROWS = 20


def heading(key: TaskInstanceKey, state: str | None) -> str:
    index = f"[{key.map_index}]" if key.map_index >= 0 else ""
    return f"{key.dag_id} / {key.run_id} / {key.task_id}{index}: {state or 'no state'}"


def report(view: View, key: TaskInstanceKey, bodies: Bodies, *, every: bool) -> Iterator[str]:
    yield heading(key, view.task.state)
    if not view.tries and not view.damage:
        yield NOTHING_STORED
    yield from (f"Damaged: {problem}" for problem in view.damage)
    for one in view.tries:
        yield ""
        yield from _try_report(view, one, every=every)
    if (totals := view.totals).replayed:
        saved = cost_in_words(totals.saved_seconds, totals.saved_tokens)
        yield from ("", f"Replay saved {counted(totals.replayed, 'call')}: {saved}.")
    if view.next_try:
        yield from ("", view.next_try.summary)
    if view.task.at_rest and (left := left_going(view.runs, key.command("cancel"))):
        yield from (left, *_runs(view, every))
    yield from _to_settle(view, key, bodies, every)


def _runs(view: View, every: bool) -> Iterator[str]:
    yield from (f"    {run.in_words()}" for run in view.runs[: None if every else _MOST_CALLS])
    if not every and len(view.runs) > _MOST_CALLS:
        yield f"    --all lists the other {counted(len(view.runs) - _MOST_CALLS, 'run')}."


def waiting(view: View, key: TaskInstanceKey, bodies: Bodies, *, every: bool) -> dict[str, Any]:
    """What waits for a person: as in ``show --json``, and in ``lines``, of which there are none if nothing does."""
    lines = [*(f"Damaged: {problem}" for problem in view.damage[:_MOST_CALLS]), *_to_settle(view, key, bodies, every)]
    return {**open_calls(view), "lines": lines}


def _to_settle(view: View, key: TaskInstanceKey, bodies: Bodies, every: bool) -> Iterator[str]:
    most = None if every else _MOST_CALLS
    holds = view.holds[:most]
    if view.task.state == "failed" and (failed := unanswered(view)):
        call = f"--call={failed[0] if len(failed) == 1 else 'ID'}"
        yield f"To give up on a call that keeps failing: {key.command('settle', call, '--fail')}"
    for row in whole(view.unknown[:most], bodies):
        call = f"--call={row.call}"
        yield ""
        in_row = f", in row {row.row:,}" if row.row else ""
        yield f"Unknown outcome: call {row.number}, of {row.tool}{in_row}: {one_line(row.error or '')}"
        yield f"  {'It asks for' if row.source else 'It was sent'} {_shown(row.arguments)}"
        yield f"  If it happened:  {key.command('settle', call, '--answer', PLACEHOLDER)}"
        if schema := view.schema(row.tool):
            yield f"    The answer must fit {json.dumps(schema)}"
        if not view.history.records[row.call].happened:
            yield f"  If it did not:   {key.command('settle', call, '--resend')}"
            yield f"  If it did not, and is not to be sent: {key.command('settle', call, '--fail')}"
    if not every and len(view.unknown) > _MOST_CALLS:
        yield f"--all lists the other {len(view.unknown) - _MOST_CALLS:,} unknown outcomes."
    for before, (_, now) in zip(whole((hold.before for hold in holds), bodies), holds, strict=True):
        yield from ("", f"Held: call {now.number}, of {now.tool}, may be a recorded one in other words.")
        yield f"  Before: {before.tool} {_shown(before.arguments, before.key)}"
        yield f"  Now:    {now.tool} {_shown(now.arguments, now.key)}"
        yield f"  If it is another action: {key.command('settle', f'--call={before.call}', '--release')}"
    if not every and len(view.holds) > _MOST_CALLS:
        yield f"--all lists the other {len(view.holds) - _MOST_CALLS:,} calls that hold new ones back."


def _shown(arguments: Any, key: str | None = None) -> str:
    return one_line(json.dumps(arguments, ensure_ascii=False), 1000) + (f", key {key!r}" if key else "")


def _try_report(view: View, one: Try, *, every: bool) -> Iterator[str]:
    kind = "not durable" if not one.durable else "resumed" if one.resumed else "durable"
    yield f"Try {one.number} ({kind}): {one.outcome}, {one.ended_at - one.started_at:,.1f} s"
    if one.error:
        yield "  " + one_line(one.error.partition("\n")[0])
    yield from (f"  {line}" for line in view.deferral_in_words(one))
    if one.outcome == "deferred":
        yield from _runs(view, every)
    if one.wait_in_words:
        yield f"  {one.wait_in_words}"
    if one.progress:
        yield f"  {in_words(one.progress)}"
    for script in one.scripts:
        if place := _place(script, script.failing_line):
            yield f"  {place}"
        if script.cause:
            yield f"  {script.cause}"
    if one.table:
        yield from (f"  {line}" for line in (one.table.counts.in_words(), *one.table.notes))
    yield from (f"  {line}" for line in (*one.account.table(), *one.account.payers_in_words()))
    if not (every or one is view.tries[-1]):
        return
    failed = failed_rows(one, None if every else _MOST_FAILED_ROWS)
    yield from _failed_rows_report(one, failed)
    rows = one.calls
    if not every and len(rows) > _MOST_CALLS:
        named = {each["row"] for each in failed}
        rows = [row for row in rows if (row.state not in ("sent", "replayed") or row.row in named) and not row.probe]
        rows = sorted(rows, key=lambda row: row.row not in named)[:_MOST_CALLS]
    if rows:
        yield ""
        headers = ("#", *["row"] * bool(one.table), "tool", "state", "seconds", "tokens", "call", "request id", "note")
        cells = (_cells(row, in_table=bool(one.table)) for row in sorted(rows, key=lambda row: row.number))
        yield from _table(cells, headers, "llrrlll".rjust(len(headers), "r"))
    if len(rows) < len(one.calls):
        yield f"  --all lists the other {counted(len(one.calls) - len(rows), 'call')}."


def _place(script: ScriptRun, line: int | None) -> str | None:
    lines = script.source.split("\n")
    if not (line and 0 < line <= len(lines)):
        return None
    file, number = place_of(line, script.source, script.filename, script.first_line)
    return f"at {file}, line {number}: {one_line(lines[line - 1].strip())}"


def _failed_rows_report(one: Try, failed: list[dict[str, Any]]) -> Iterator[str]:
    if not (one.table and failed):
        return
    yield ""
    for row in failed:
        numbers = ", ".join(f"#{number}" for number in row["calls"])
        error = one_line((row["error"] or "").partition("\n")[0])
        yield f"  Failed {row_name(row['row'], row['where'])}: {error}"
        if one.scripts and (place := _place(one.scripts[-1], row["line"])):
            yield f"    {place}"
        if numbers:
            yield f"    Calls: {one_line(numbers)}"
    if more := len(one.table.failed) - len(failed):
        yield f"  --all lists {counted(more, 'more failed row')}."
    if more := one.table.counts.failed - len(one.table.failed):
        yield f"  Only counted: {counted(more, 'more failed row')}."


def _cells(row: CallRow, *, in_table: bool) -> Sequence[str]:
    notes = [f"settled ({row.settled.action})"] if row.settled else []
    if row.source and row.outcome == "answered":
        notes.append(
            f"paid for by {run_in_words(row.paid_by and row.paid_by['dag'], row.paid_by and row.paid_by['run'])}"
        )
    if row.why not in (None, "new") and not (row.reattached or row.source):
        notes.append(f"sent again ({row.why})")
    if row.status == "cancelled":
        notes.append("a timeout in the script was up" if row.cancelled == "timeout" else "by the script")
    if row.status == "waiting":
        notes.append("for its remote run" if row.waits_for == "run" else "for a quota")
    if row.told_to_stop:
        notes.append(f"{row.told_to_stop.by or 'a person'} asked for its run to be cancelled")
    if row.probe:
        notes.append(f"not the script's call, {'answered' if row.state in ('sent', 'rejected') else 'no answer'}")
    if row.earlier_sends:
        last = row.earlier_sends[-1]
        cause = "" if row.error else f" ({one_line(last.error or last.outcome, 100)})"
        notes.append(f"after {counted(len(row.earlier_sends), 'failed send')}{cause}")
    if row.strikes and not row.gave_up:
        notes.append(f"{counted(row.strikes, 'failure')} towards give_up_after")
    notes += [one_line(row.error, 100)] if row.error else []
    cost = f"{row.seconds:.2f}", f"{row.input_tokens + row.output_tokens:,}"
    state = row.status.replace("_", " ").replace("reattached", "re-attached").replace("gave up", "given up")
    which = str(row.number), *[str(row.row or "")] * in_table
    return *which, row.tool, state, *cost, row.call, row.request_id or "", "; ".join(notes)


def _table(rows: Iterable[Sequence[str]], headers: Sequence[str], alignment: str) -> Iterator[str]:
    cells = [[one_line(cell, 300) for cell in row] for row in rows]
    columns = [{"l": "left", "r": "right"}[letter] for letter in alignment]
    table = tabulate(cells, headers, colalign=columns, disable_numparse=True)
    return (f"  {line}" for line in table.split("\n"))
