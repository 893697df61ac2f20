"""The errors that end a script, in words that say what happened, where, and what to do."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from airflow_managed_agents.exceptions import AgentFailed, AgentRejected
from airflow_managed_agents.text import counted, one_line
from airflow_managed_agents.toolsets.common_ai import mask_secrets
from airflow_managed_agents.workflow import events as ev
from airflow_managed_agents.workflow.analysis import never_awaited
from airflow_managed_agents.workflow.errors import ReplayError, ScriptError, UnknownOutcome
from airflow_managed_agents.workflow.instrument import (
    CHECK_RESULT,
    CRASHED_TASKS,
    STAND_INS,
    STRAY_COROUTINE,
    UNAWAITED_LINES,
)
from airflow_managed_agents.workflow.plain import NotPlain, to_plain
from airflow_managed_agents.workflow.replay import History, Record
from airflow_managed_agents.workflow.sandbox import Raised, Sandbox
from airflow_managed_agents.workflow.script import Script

Command = Callable[..., str]

_MOST_CALLS = 20
_MOST_FRAMES = 6


def raised(script: Script, error: Raised) -> Exception:
    lines = list(dict.fromkeys(filter(script.is_authors, reversed(error.lines))))[:_MOST_FRAMES]
    trace = "".join(map(script.quote, lines)) or script.quote(None)
    message = one_line(mask_secrets(error.message), 2000)
    if error.kind in ("AgentRejected", "AgentFailed"):
        kind = AgentRejected if error.kind == "AgentRejected" else AgentFailed
        return kind(f"{message}\nThe script did not catch this {error.kind}.{trace}")
    hint = " Is an `await` missing?" if "coroutine" in message and "await" not in message else ""
    text = f"{error.kind}: {message}{hint}" if message else error.kind
    return ScriptError(text + trace, lines[0] if lines else None)


def stray_coroutine(script: Script, value: Any, used_on: int | None) -> ScriptError | None:
    if found := STRAY_COROUTINE.search(repr(value)):
        return script.error(never_awaited("A call"), int(found[1]) if found[1] else used_on)
    return None


async def checked_result(script: Script, sandbox: Sandbox, value: Any) -> Any:
    """Return the finished script's value as JSON data, unless it left a call out or the value is not JSON."""
    last_line = script.tree.body[-1].lineno
    try:
        if lines := await sandbox.evaluate(UNAWAITED_LINES):
            raise script.error(never_awaited("A call"), min(filter(None, lines), default=None))
        result = to_plain(value, "The result", strict=True)
        await sandbox.evaluate(CHECK_RESULT)
    except NotPlain as error:
        raise script.error(f"TypeError: {one_line(str(error))}.", last_line) from None
    except Raised as error:
        message = f"TypeError: The result cannot be JSON ({one_line(error.message)}). Convert it, as with list(...)."
        raise script.error(message, last_line) from None
    return result


async def crashed_tasks(script: Script, sandbox: Sandbox) -> list[str]:
    """Nothing shows whether a task's exception was read, so each is warned of. An agent's own are in the log."""
    ours = {stand_in.__name__ for stand_in in STAND_INS.values()}
    try:
        crashes = sorted({(int(line), str(kind)) for line, kind in await sandbox.evaluate(CRASHED_TASKS)})
    except (Raised, TypeError, ValueError):  # The script has overwritten the list.
        return []
    return [
        f"{script.where(line)}: a task ended with {kind}. Unless the script read its result, that work is missing."
        for line, kind in crashes[:_MOST_CALLS]
        if kind not in ours
    ]


def unknown_outcome(calls: Sequence[ev.OutcomeUnknown], history: History, command: Command) -> UnknownOutcome:
    parts = [
        f"The outcome of {counted(len(calls), 'at-most-once call')} is unknown, so nothing is sent again. Look in "
        "the system that the agent changes, settle each call, then clear the task."
    ]
    for call in calls[:_MOST_CALLS]:
        start = history.records[call.call].start
        key = f", key {one_line(start.key)!r}" if start.key else ""
        parts.append(
            f"Call {call.number}, of {call.tool}{key}: {one_line(call.reason)}\n"
            f"  It was sent {_shown(start.arguments)}\n"
            f"  If it happened:  {command('settle', f'--call={call.call}', '--answer', 'THE ANSWER')}\n"
            f"  If it did not:   {command('settle', f'--call={call.call}', '--resend')}"
        )
    if len(calls) > _MOST_CALLS:
        parts.append(f"For the others, see: {command('show')}")
    return UnknownOutcome("\n".join(parts))


def diverged(tool: str, arguments: Any, unmatched: Sequence[Record], command: Command) -> ReplayError:
    parts = [
        f"The script asks for a new at-most-once call, but no longer for {counted(len(unmatched), 'call')} that an "
        "earlier try sent. It may be the same action in other words, so it is not sent.",
        f"  Now:    {tool} {_shown(arguments)}",
    ]
    for record in unmatched[:_MOST_CALLS]:
        parts.append(f"  Before: {record.start.tool} {_shown(record.start.arguments)}")
        parts.append(f"    If this is another action: {command('settle', f'--call={record.start.call}', '--release')}")
    parts.append("Otherwise undo the change to the script, its inputs or the agent. Then clear the task.")
    return ReplayError("\n".join(parts))


def _shown(arguments: Any) -> str:
    return one_line(json.dumps(arguments, ensure_ascii=False), 1000)
