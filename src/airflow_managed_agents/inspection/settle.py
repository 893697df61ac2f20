"""What a person may change in a journal, and the keys that this writes or deletes. Nothing here does I/O."""

import json
from collections.abc import Iterable
from typing import Any, Literal

from airflow_managed_agents.inspection.view import CUSTOM_BACKEND, NOTHING_STORED, TaskState, View
from airflow_managed_agents.journal import format, streams
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.text import counted, one_line
from airflow_managed_agents.toolsets.answers import misfit
from airflow_managed_agents.values import to_plain

Action = Literal["answer", "resend", "release"]

#: What the error for an unknown outcome prints where the answer goes.
PLACEHOLDER = "THE ANSWER"
_MAX_ANSWER_BYTES = 32 * 2**20


class Refused(Exception):
    """The change is not made. The text says why, and what to do."""


def check_at_rest(task: TaskState) -> None:
    if not task.at_rest:
        state = "is running" if task.state == "running" else f"is about to run (state: {task.state or 'none'})"
        raise Refused(f"The task {state}, so its journal is left alone. Wait for it to end, or mark it failed.")


def parse_json(text: str) -> Any:
    try:
        return to_plain(json.loads(text), "The answer")
    except (ValueError, RecursionError) as error:
        raise Refused(f"The answer is not valid JSON: {one_line(str(error))}.") from None


def settlement(
    view: View, call: str, action: Action, answer: Any = None, *, by: str | None, at: float
) -> dict[str, Any]:
    """
    Return the keys to store, in order and never to expire, or raise ``Refused``.

    The answer is stored, and later given to the script, exactly as it is: it passes no secret masker.
    """
    if view.custom_backend:
        raise Refused(CUSTOM_BACKEND)
    check_at_rest(view.task)
    if view.history.damage:
        raise Refused(
            f"The journal cannot be read whole ({one_line(view.history.damage[0])}), so no try would resume it. "
            "Check what the agents have done, then reset it."
        )
    if not view.tries:
        raise Refused(NOTHING_STORED)
    if call not in view.history.records:
        raise Refused(f"The journal has no call {one_line(call, 80)!r}. {_open_calls(view)}")
    if action == "release":
        _check_release(view, call)
    elif all(row.call != call for row in view.unknown):
        raise Refused(f"Call {call} needs no settling: {_why_known(view, call)}. {_open_calls(view)}")
    if action == "resend" and view.history.records[call].masked:
        raise Refused(f"Call {call} did happen: the agent answered it. Settle it with an answer.")
    if action == "answer":
        _check_answer(view, call, answer)
    answer = answer if action == "answer" else None
    event = ev.Settled(at=at, call=call, after_try=view.last_stream, action=action, answer=answer, by=by)
    parts = enumerate(format.encode([event], durable=True), view.next_settlement)
    return {streams.part_key(streams.SETTLEMENTS, index): part for index, part in parts}


def keys_to_reset(keys: Iterable[str]) -> list[str]:
    """The journal's own keys. Heads go last, so that a reset which is cut short reads as damage, not as a journal."""
    return sorted((key for key in keys if key.startswith(streams.PREFIX)), key=lambda key: key.endswith("/head"))


def what_reset_forgets(view: View) -> str:
    if view.custom_backend:
        return "A reset forgets the journal, and leaves its values in the custom state store backend."
    records = view.history.records.values()
    guarded = sum((record.start.at_most_once or record.flagged) and not record.never_arrived for record in records)
    text = f"A reset forgets {counted(len(records), 'recorded call')}, and the next try sends every call again."
    if guarded:
        text += f" That includes {counted(guarded, 'at-most-once call')}, whose side effects will happen again."
    if view.damage:
        return f"{text} The damaged part may have held {'more ' if guarded else ''}at-most-once calls."
    return text if guarded else f"{text} It holds no at-most-once calls."


def _check_release(view: View, call: str) -> None:
    if view.history.records[call].released:
        raise Refused(f"Call {call} is already released. Clear the task to go on.")
    if not view.can_release(call):
        raise Refused(f"Call {call} holds nothing back: only an at-most-once call that was sent does.")


def _check_answer(view: View, call: str, answer: Any) -> None:
    tool = view.history.records[call].start.tool
    if isinstance(answer, str):
        if answer.strip() == PLACEHOLDER:
            raise Refused(f"{PLACEHOLDER!r} is a placeholder. Put what the agent would have answered in its place.")
        if not answer.strip():
            raise Refused("The answer is empty. Give what the agent would have answered.")
    elif not view.returns_data(tool):
        raise Refused(f"{tool} is a managed agent, whose answer is text. Give it as text, even if it holds JSON.")
    text = answer if isinstance(answer, str) else json.dumps(answer)
    if len(text.encode("utf-8", "replace")) > _MAX_ANSWER_BYTES:
        raise Refused("The answer is larger than the limit of 32 MB.")
    if (schema := view.schema(tool)) and (problem := misfit(schema, text)):
        raise Refused(f"That is not what {tool} must answer: {problem} Give JSON of this schema: {json.dumps(schema)}")


def _why_known(view: View, call: str) -> str:
    row = next((row for one in reversed(view.tries) for row in reversed(one.calls) if row.call == call), None)
    if row and row.settled and row.settled.action != "release":
        by = f" by {one_line(row.settled.by, 80)}" if row.settled.by else ""
        return f"it was already settled{by} ({row.settled.action})"
    step = view.next_try.calls[call][0] if view.next_try and call in view.next_try.calls else "send"
    verb = {"replay": "replays", "reattach": "re-attaches to"}.get(step, "sends")
    return f"the next try {verb} it"


def _open_calls(view: View) -> str:
    if not view.unknown:
        return "No call has an unknown outcome."
    more = f" and {len(view.unknown) - 5:,} more" if len(view.unknown) > 5 else ""
    return f"The outcome is unknown for: {', '.join(row.call for row in view.unknown[:5])}{more}."
