"""The errors that end a script, in words that say what happened, where, and what to do."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from airflow_managed_agents.engine.bus import Bus
from airflow_managed_agents.engine.call import Call, State
from airflow_managed_agents.engine.outcome import Failed, Restart, Waiting
from airflow_managed_agents.exceptions import (
    AgentFailed,
    AgentRejected,
    ReplayError,
    ScriptError,
    TransientAgentError,
    UnknownCall,
    UnknownOutcome,
    with_reason,
)
from airflow_managed_agents.masking import masked
from airflow_managed_agents.options import EXCEPTION_NAMES
from airflow_managed_agents.replay.conversations import Conversation
from airflow_managed_agents.replay.record import CallRecord
from airflow_managed_agents.replay.rules import Opening
from airflow_managed_agents.replay.runs import RemoteRun
from airflow_managed_agents.script.findings import never_awaited
from airflow_managed_agents.script.mistakes import field_as_attribute
from airflow_managed_agents.script.rewrite.calls import STRAY_COROUTINE
from airflow_managed_agents.script.source import Script
from airflow_managed_agents.script.steps import Ending, Raised
from airflow_managed_agents.text import Quoting, composed, counted, one_line, quoted

_MOST_CALLS = 20
_MOST_FRAMES = 6


def raised(script: Script, error: Raised) -> Exception:
    lines = list(dict.fromkeys(filter(script.is_authors, reversed(error.lines))))[:_MOST_FRAMES]
    trace = composed(*map(script.quote, lines)) or script.quote(None)
    message = one_line(masked(error.message), 2000)
    if error.kind in ("AgentRejected", "AgentFailed"):
        kind = AgentRejected if error.kind == "AgentRejected" else AgentFailed
        return kind(composed(Quoting(with_reason(message)), f"\nThe script did not catch this {error.kind}.", trace))
    hint = " Is an `await` missing?" if "coroutine" in message and "await" not in message else ""
    said = error.message if isinstance(error.message, Quoting) else Quoting(message + hint)
    text = ": ".join(filter(None, (error.kind, message + hint)))
    if of_dict := re.fullmatch(r"AttributeError: 'dict' object has no attribute '(\w+)'", text):
        text = field_as_attribute(of_dict[1])
    return ScriptError(composed(Quoting(text, f"{error.kind}: ", said), trace), lines[0] if lines else None)


def timed_out(call: Call) -> AgentFailed:
    return AgentFailed(f"timeout: a timeout in the script ended call {call.number}, of {call.tool.name}.")


def stray_coroutine(script: Script, value: Any, used_on: int | None) -> ScriptError | None:
    if found := STRAY_COROUTINE.search(repr(value)):
        return script.error(never_awaited("A call"), int(found[1]) if found[1] else used_on)
    return None


def checked_result(script: Script, ending: Ending) -> Any:
    """Return the finished script's value as JSON data, unless it left a call out or the value is not JSON."""
    if ending.unawaited:
        raise script.error(never_awaited("A call"), min(filter(None, ending.unawaited), default=None))
    if ending.problem:
        raise script.error(ending.problem, script.tree.body[-1].lineno)
    return ending.result


def crashed_tasks(script: Script, ending: Ending) -> list[str]:
    """Warn of each task that ended with an exception that nothing read. An agent's failures are in the log already."""
    return [
        f"{script.where(line)}: a task ended with {kind}. Nothing read its result, so that work is missing."
        for line, kind in ending.crashed[:_MOST_CALLS]
        if kind not in EXCEPTION_NAMES
    ]


def no_longer_made(count: int) -> str:
    return f"The script no longer makes {counted(count, 'recorded at-most-once call')}."


def runs_going(runs: Sequence[RemoteRun], bus: Bus) -> str:
    tools = Counter(run.record.start.tool for run in runs)
    which = ", ".join(f"{count:,} of {tool}" for tool, count in tools.items())
    return (
        f"This try ends with {counted(len(runs), 'remote run')} that may still be going ({which}). If no later try "
        f"is to collect that work, cancel it: {bus.command('cancel')}"
    )


def reworded(keys: Sequence[str]) -> str:
    return composed(
        f"The answer to other arguments was given to {counted(len(keys), 'at-most-once call')} with a known key, ",
        "such as ",
        quoted(repr(one_line(keys[0]))),
        ", and nothing was sent. If that is another action, it needs another key.",
    )


def error_of(outcome: Failed | Waiting, script: Script, bus: Bus) -> Exception:
    """What a script that did not finish ends its try with. Nothing outranks an unknown outcome."""
    failure = outcome.error if isinstance(outcome, Failed) else None
    parked = [call for call in outcome.calls if call.state is State.PARKED]
    error = failure or (parked[0].error if parked else None)
    # The calls that were left for an agent that is down share one error, which is noted for the first of them.
    if error and (call := next((call for call in parked if call.error is error), None)):
        error.add_note(composed(f"In call {call.number}, of {call.tool.name}", script.quote(call.line)))
        if call.advice:
            error.add_note(composed(call.advice))
    if unknown := [call for call in outcome.calls if call.state is State.UNKNOWN]:
        error = _unknown_outcome(unknown, bus)
        error.__cause__ = failure
    return error or _diverged(outcome.calls[0], outcome.unmatched if isinstance(outcome, Waiting) else (), bus)


def no_rerun(restart: Restart, unreplayable: str) -> TransientAgentError:
    _, tool, name = restart.conversations[0]
    rest = (
        f" with {tool} has to start over: {restart.why}. So has the script. That is left to a retry, since "
        f"{unreplayable} has run and cannot be replayed. To start over within a try, mark every tool replayable=True "
        "or at_most_once=True."
    )
    return TransientAgentError(composed("The conversation ", quoted(repr(one_line(name))), rest))


def lost_too_often(conversation: Conversation, times: int) -> TransientAgentError:
    _, tool, name = conversation
    often = "twice" if times == 2 else f"{times} times"
    rest = f" with {tool} was lost {often} in one try. Each of call_retries allows once more."
    return TransientAgentError(composed("The conversation ", quoted(repr(name)), rest))


def unreadable_journal(opening: Opening, bus: Bus) -> ReplayError:
    if bus.history.out_of_reach:
        return ReplayError(f"{opening.reason} Nothing is sent, and nothing is lost. Clear the task once that is done.")
    return ReplayError(
        f"{opening.reason} It may have held at-most-once calls, so nothing is sent. Check what the agents have done, "
        f"then discard the journal and clear the task:\n  {bus.command('reset')}"
    )


def _unknown_outcome(calls: Sequence[Call], bus: Bus) -> UnknownOutcome:
    parts = [
        f"The outcome of {counted(len(calls), 'at-most-once call')} is unknown, so nothing is sent again. Look in "
        "the system that the agent changes, settle each call, then clear the task."
    ]
    for call in calls[:_MOST_CALLS]:
        start = (record := bus.history.records[call.identity]).start
        why = Quoting(one_line(call.why or ""), *(call.why.parts if isinstance(call.why, Quoting) else ()))
        parts.append(composed(f"Call {call.number}, of {call.tool.name}", _keyed(start.key), ": ", why))
        parts.append(composed("  It asks for " if start.source else "  It was sent ", _shown(start.arguments)))
        parts.append(f"  If it happened:  {bus.command('settle', f'--call={call.identity}', '--answer', 'THE ANSWER')}")
        if not record.happened:
            parts.append(f"  To give it up:   {bus.command('settle', f'--call={call.identity}', '--fail')}")
            parts.append(f"  If it did not:   {bus.command('settle', f'--call={call.identity}', '--resend')}")
    if len(calls) > _MOST_CALLS:
        parts.append(f"For the others, see: {bus.command('show')}")
    return UnknownOutcome(composed(*parts, between="\n"), calls=[_unknown_call(call, bus) for call in calls])


def _unknown_call(call: Call, bus: Bus) -> UnknownCall:
    start = bus.history.records[call.identity].start
    return UnknownCall(
        call=call.identity,
        number=call.number,
        tool=call.tool.name,
        line=call.line,
        settle_command=bus.command("settle", f"--call={call.identity}"),
        key=start.key,
        arguments=start.arguments,
        reason=call.why or "",
    )


def _diverged(held: Call, unmatched: Sequence[CallRecord], bus: Bus) -> ReplayError:
    parts = [
        f"The script asks for a new at-most-once call, but no longer for {counted(len(unmatched), 'call')} that an "
        "earlier try sent. It may be the same action in other words, so it is not sent.",
        composed(f"  Now:    {held.tool.name}", _keyed(held.key), " ", _shown(masked(held.arguments))),
    ]
    advice = "Otherwise undo the change to the script, its inputs or the agent. Then clear the task."
    return ReplayError(
        composed(*parts, *_to_release(unmatched, "If this is another action", bus), advice, between="\n")
    )


def forgotten(script: str, records: Sequence[CallRecord], bus: Bus) -> ReplayError:
    cause = (
        f"The model's {script} no longer gets as far as {counted(len(records), 'at-most-once call')} that it sent in "
        "an earlier try. The model would go on without knowing of that, and might repeat it."
    )
    advice = "Otherwise undo the change to the tools. Then clear the task."
    return ReplayError(composed(cause, *_to_release(records, "If it may be done again", bus), advice, between="\n"))


def _to_release(records: Sequence[CallRecord], condition: str, bus: Bus) -> Iterator[str]:
    for start in (record.start for record in records[:_MOST_CALLS]):
        yield composed(f"  Before: {start.tool}", _keyed(start.key), " ", _shown(start.arguments))
        yield f"    {condition}: {bus.command('settle', f'--call={start.call}', '--release')}"
    if len(records) > _MOST_CALLS:
        yield f"For the others, see: {bus.command('show')}"


def _keyed(key: str | None) -> str:
    return composed(", key ", quoted(repr(one_line(key)))) if key else ""


def _shown(arguments: Any) -> str:
    return quoted(one_line(json.dumps(arguments, ensure_ascii=False), 1000))
