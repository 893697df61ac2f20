"""What the next try will do, by the same rules that it will follow. Nothing here does I/O."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Literal

from airflow_managed_agents.inspection.tries import CallRow, Try
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.conversations import Conversation
from airflow_managed_agents.replay.history import History
from airflow_managed_agents.replay.record import CallRecord
from airflow_managed_agents.replay.rules import Action, decide, open_try
from airflow_managed_agents.text import counted

#: ``cancel``: the script cancels it again, before it is sent.
Step = Literal["replay", "send", "reattach", "settle", "cancel"]

MAY_BE_CANCELLED = "may have been cancelled"
_STEPS: dict[Action, Step] = {
    Action.REPLAY: "replay",
    Action.SEND: "send",
    Action.REATTACH: "reattach",
    Action.SETTLE: "settle",
}


@dataclass
class Forecast:
    """It holds if the script, its inputs and its agents stay as they are."""

    action: Literal["resume", "restart", "stop"]
    summary: str
    #: For each recorded call, what becomes of it and why.
    calls: dict[str, tuple[Step, str]] = field(default_factory=dict)
    #: The conversations that begin again and lose their records, each with the turns that cause that.
    restarts: dict[Conversation, list[str]] = field(default_factory=dict)


def not_durable(tools: Mapping[str, ev.ToolInfo]) -> Forecast:
    cached = " A retry still takes answers from the cache." * any("cache" in info for info in tools.values())
    return Forecast("restart", f"The task is not durable, so another try sends every call again.{cached}")


def forecast(history: History, tries: Sequence[Try], latest: Mapping[str, CallRow], *, cleared: bool) -> Forecast:
    """
    :param tries: Those of this journal.
    :param latest: Each call's row in the latest try that has it.
    :param cleared: The next try comes from a clear, not from a retry.
    """
    last = history.last_try
    who = "After a clear, the next try" if cleared else "A retry"
    tools = last.tools if last else {}
    guarded = any(info["mode"] == "at_most_once" for info in tools.values())
    has_ledger = any("ledger" in info for info in tools.values())
    max_tries = last.max_tries + cleared if last else 0
    opening = open_try(
        history, last.try_number + 1 if last else 1, max_tries, last.on_clear if last else "auto", guarded
    )
    if history.out_of_reach:
        return Forecast("stop", f"The journal cannot be read here: {history.out_of_reach}.")
    if opening.action == "refuse":
        text = "sends nothing, since the damaged journal may have held at-most-once calls."
        return Forecast("stop", f"{who} {text} Check what the agents have done, then reset the journal.")
    if history.damage:
        unless = "" if last else ", or stops if the task has at-most-once agents"
        return Forecast("restart", f"{who} sends every call again, since the journal is damaged{unless}.")
    if opening.action != "resume":
        but = ", but for the keys that a ledger has" * has_ledger
        return Forecast("restart", f"{who} starts afresh and sends every call again{but}.")

    calls = _decide_each(history, cleared)
    restarts = _start_conversations_over(history, calls)
    _cancel_again(history, calls, latest, cleared)
    tables = [one for one in tries if one.table]
    unasked = _left_behind(history, tables[-1]) if tables else _edited_away(history)
    unasked |= {call for names in history.unasked.values() for call in names}
    asked = {call: each for call, each in calls.items() if call not in unasked}
    steps = Counter(step for step, _ in asked.values())
    reasons = Counter(why for step, why in asked.values() if step == "send")
    caveat = _add_counted_calls(tables, steps, reasons) if tables else ""
    text = f"{who} {_describe(steps, reasons)}.{caveat}"
    if doubted := sum(why == MAY_BE_CANCELLED for _, why in asked.values()):
        text += (
            f" {counted(doubted, 'run')} may have been cancelled: such a run is collected only if it completed, and "
            "otherwise its call is sent again."
        )
    if steps["cancel"]:
        text += f" It does not send the {counted(steps['cancel'], 'call')} that the script cancelled."
    if given_up := sum(step == "replay" and history.records[call].written_off for call, (step, _) in asked.items()):
        text += f" The script gets AgentFailed for {counted(given_up, 'call')} that a person gave up."
    if held := sum(map(len, history.held.values())):
        new, holders = counted(held, "new at-most-once call"), counted(len(history.holders), "recorded call")
        text += (
            f" It stops at {new}, held by {holders} that the script no longer makes."
            if history.holders
            else f" It also sends {new}."
        )
    if steps["settle"]:
        text += f" It stops at {counted(steps['settle'], 'call')} whose outcome is unknown, until that is settled."
        text += " It goes on if a ledger has the outcome by then." * has_ledger
    return Forecast("stop" if steps["settle"] or history.holders else "resume", text, calls, restarts)


def mode_of(history: History, record: CallRecord) -> ev.Mode:
    """The mode that the call's tool had in the last try."""
    tools = history.last_try.tools if history.last_try else {}
    if info := tools.get(history.renames.current(record.start.tool)):
        return info["mode"]
    return "at_most_once" if record.start.at_most_once else "default"


def conversation_of(record: CallRecord) -> Conversation | None:
    start = record.start
    return None if start.conversation is None else (start.scope, start.tool, start.conversation)


def _decide_each(history: History, cleared: bool) -> dict[str, tuple[Step, str]]:
    calls: dict[str, tuple[Step, str]] = {}
    watched = {record.start.call for record in history.left_to_trigger()}
    for call, record in history.records.items():
        ending, mode = record.ending, mode_of(history, record)
        misfit = isinstance(ending, ev.CallAnswered) and (record.flagged or ending.misfit is not None)
        if cleared and record.stands:
            record = replace(record, stands=False)
        action, why = decide(record, mode, misfit=misfit)
        if action is Action.REATTACH and mode == "replayable" and (record.may_be_cancelled or call in watched):
            why = MAY_BE_CANCELLED
        calls[call] = _STEPS[action], why or ""
    return calls


def _start_conversations_over(history: History, calls: dict[str, tuple[Step, str]]) -> dict[Conversation, list[str]]:
    """Mark each turn of a conversation that begins again as sent, and return ``Forecast.restarts``."""
    turns = [(call, record, name) for call, record in history.records.items() if (name := conversation_of(record))]
    broken = {name for scope in {name[0] for *_, name in turns} for name in history.conversations.broken(scope)}
    restarts: dict[Conversation, list[str]] = {name: [] for name in broken}
    for call, record, name in turns:
        spoilt = record.finished or (name in broken and not record.never_arrived)
        if calls[call][0] == "send" and spoilt:
            restarts.setdefault(name, []).append(call)
    for call, record, name in turns:
        # The turns of an unmarked agent are sent again anyway, and keep that reason.
        if name in broken or (name in restarts and (record.written_off or mode_of(history, record) != "default")):
            calls[call] = "send", "its conversation starts over"
    return restarts


def _cancel_again(
    history: History, calls: dict[str, tuple[Step, str]], latest: Mapping[str, CallRow], cleared: bool
) -> None:
    """A cancelled call stays unsent while its timeout is replayed, or else all that its script was given before."""
    unsent = [call for call, (step, _) in calls.items() if step in ("send", "reattach")]
    if not (cancelled := [row for call in unsent if (row := latest.get(call)) and row.status == "cancelled"]):
        return
    sleeps = history.sleeps
    if cleared:
        cancellations, sleeps = deepcopy((history.cancellations, sleeps))
        cancellations.reopen()
    strays_at: dict[str, float] = {}
    for record in (history.records[call] for call in unsent):
        if record.ending and record.finished:
            strays_at[record.start.scope] = min(strays_at.get(record.start.scope, math.inf), record.ending.at)
    for row in cancelled:
        on_path = (row.ended_at or row.at) < strays_at.get(row.scope, math.inf)
        if any(name in sleeps.ended for name in row.timeouts) if row.timeouts else on_path:
            calls[row.call] = "cancel", "cancelled"
        elif calls[row.call][0] == "send":
            calls[row.call] = "send", "timed out before" if row.timeouts else "cancelled before"


def _left_behind(history: History, last: Try) -> set[str]:
    """The recorded calls that a table's rows no longer make. Only a try that has reached every row shows which."""
    if not (last.table and last.table.reached_every_row):
        return set()
    asked, waiting = {row.call for row in last.calls}, last.table.waiting
    return {
        call
        for call, record in history.records.items()
        if call not in asked
        and record.start.scope not in waiting
        and not (record.start.scope in last.table.numbers and call in history.cancellations.calls(record.start.scope))
    }


def _add_counted_calls(tries: Sequence[Try], steps: Counter[Step], reasons: Counter[str]) -> str:
    """Add the calls of a table that are known only by their number. Return what makes the sum inexact, if anything."""
    last, tables = tries[-1], [one.table for one in tries if one.table]
    is_whole = tables[-1].reached_every_row
    steps["replay"] += tables[-1].echoed_calls * is_whole
    for table in tables[-1:] if is_whole else tables:
        for tool, counts in table.unlisted.by_tool.items() if table.unlisted else ():
            if tool in last.tools and last.tools[tool]["mode"] != "default":
                steps["replay"] += counts.answered + counts.from_cache + counts.from_ledger + counts.replayed * is_whole
            elif table is tables[-1]:
                steps["send"] += counts.answered
                reasons["not replayable"] += counts.answered
    if any(table.unlisted for table in tables):
        return " These numbers are approximate, since not every call is listed."
    return "" if is_whole or len(tries) == 1 else " That includes any recorded call that the table no longer makes."


def _edited_away(history: History) -> set[str]:
    """The recorded calls that an edited script has gone past. It may yet ask for those that it has not reached."""
    reached = max((record.start.number for record in history.records.values() if record.this_try), default=0)
    return {
        call
        for call, record in history.records.items()
        if history.edited(record.start.scope)
        and record.start.number <= reached
        and not (record.this_try or record.replayed or record.unsettled)
    }


def _describe(steps: Counter[Step], reasons: Counter[str]) -> str:
    parts = [f"replays {counted(steps['replay'], 'call')}"]
    if steps["reattach"]:
        parts.append(f"re-attaches to {steps['reattach']:,}")
    why = ", ".join(f"{number:,} {reason}" for reason, number in (+reasons).most_common())
    return f"{', '.join(parts)} and sends " + (f"{steps['send']:,} again ({why})" if why else "none again")
