"""What the next try will do, by the same rules that it will follow. Nothing here does I/O."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Literal

from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.conversations import Conversation
from airflow_managed_agents.replay.history import History
from airflow_managed_agents.replay.record import CallRecord
from airflow_managed_agents.replay.rules import Action, decide, open_try
from airflow_managed_agents.text import counted

Step = Literal["replay", "send", "reattach", "settle"]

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


NOT_DURABLE = Forecast("restart", "The task is not durable, so another try sends every call again.")


def forecast(history: History, *, cleared: bool) -> Forecast:
    """``cleared`` says that the next try comes from a clear, not from a retry."""
    last = history.last_try
    who = "After a clear, the next try" if cleared else "A retry"
    tools = last.tools if last else {}
    guarded = any(info["mode"] == "at_most_once" for info in tools.values())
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
        return Forecast("restart", f"{who} starts afresh and sends every call again.")

    calls = _decide_each(history, cleared)
    restarts = _start_conversations_over(history, calls)
    unasked = {call for names in history.unasked.values() for call in names} | _edited_away(history)
    asked = {call: each for call, each in calls.items() if call not in unasked}
    steps = Counter(step for step, _ in asked.values())
    text = f"{who} {_describe(steps, Counter(why for step, why in asked.values() if step == 'send'))}."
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
    for call, record in history.records.items():
        ending, mode = record.ending, mode_of(history, record)
        misfit = isinstance(ending, ev.CallAnswered) and (record.flagged or ending.misfit is not None)
        if cleared and record.stands:
            record = replace(record, stands=False)
        action, why = decide(record, mode, misfit=misfit)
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
    why = ", ".join(f"{number:,} {reason}" for reason, number in reasons.most_common())
    return f"{', '.join(parts)} and sends " + (f"{steps['send']:,} again ({why})" if why else "none again")
