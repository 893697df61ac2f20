"""What a person may change in a journal, and the keys that this writes or deletes. Nothing here does I/O."""

import json
from collections.abc import Container, Iterable
from typing import Any, Literal, get_args

from airflow_managed_agents.inspection.forecast import conversation_of, mode_of
from airflow_managed_agents.inspection.runs import OpenRun, left_going
from airflow_managed_agents.inspection.view import NOTHING_STORED, TaskState, View
from airflow_managed_agents.journal import format, streams
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.record import CallRecord
from airflow_managed_agents.text import counted, one_line
from airflow_managed_agents.toolsets.answers import misfit
from airflow_managed_agents.values import to_plain

#: Cancelling is stored as a settlement too, but says nothing of a call's outcome. See :func:`cancellation`.
Action = Literal["answer", "resend", "release", "fail"]

#: What the error for an unknown outcome prints where the answer goes.
PLACEHOLDER = "THE ANSWER"
CANCEL = "managed-agents cancel"
ONE_ANSWER = "An answer belongs to one call, so it cannot settle several. Give each call its own, one at a time."
_NOT_DURABLE = "The task is not durable, so every try sends every call and reads no settlement. Set durable=True."
_MAX_ANSWER_BYTES = 32 * 2**20
_MOST_NAMED = 5
_MOST_RUNS_NAMED = 20


class Refused(Exception):
    """The change is not made. The text says why, and what to do."""


def check_at_rest(task: TaskState) -> None:
    if not task.at_rest:
        about_to = f"about to run (state: {task.state or 'none'})"
        state = f"is {task.state if task.state in ('running', 'deferred') else about_to}"
        raise Refused(f"The task {state}, so its journal is left alone. Wait for it to end, or mark it failed.")


def check_readable(view: View) -> None:
    if view.unreadable:
        raise Refused(view.unreadable)


def parse_json(text: str) -> Any:
    try:
        return to_plain(json.loads(text), "The answer")
    except (ValueError, RecursionError) as error:
        raise Refused(f"The answer is not valid JSON: {one_line(str(error))}.") from None


def check_is_an_answer(answer: Any) -> None:
    if isinstance(answer, str) and answer.strip() == PLACEHOLDER:
        raise Refused(f"{PLACEHOLDER!r} is a placeholder. Put what the agent would have answered in its place.")
    if isinstance(answer, str) and not answer.strip():
        raise Refused("The answer is empty. Give what the agent would have answered.")


def settlement(
    view: View, call: str | Iterable[str], action: Action, answer: Any = None, *, by: str | None, at: float
) -> dict[str, Any]:
    """
    Return the keys to store, in order and never to expire, or raise ``Refused``.

    ``call`` is one identity or several. They make one write, which counts only once its last key is stored, so either
    all are settled or none is.

    The answer is stored, and later given to the script, exactly as it is: it passes no secret masker.
    """
    calls = [call] if isinstance(call, str) else list(dict.fromkeys(call))
    if action not in get_args(Action):
        raise Refused(f"A call cannot be settled with {action!r}. To cancel its run, use `managed-agents cancel`.")
    if not calls:
        raise Refused("Name at least one call.")
    if action == "answer" and len(calls) > 1:
        raise Refused(ONE_ANSWER)
    _check_journal(view)
    chosen = set(calls)
    refusals = [why for one in calls if (why := _refusal(view, one, action) or _restart(view, one, action, chosen))]
    if refusals:
        more = [f"And {len(refusals) - _MOST_NAMED:,} more."] * (len(refusals) > _MOST_NAMED)
        opening = [f"Nothing is settled. Leave out {len(refusals):,} of the {len(calls):,} calls:"] * (len(calls) > 1)
        raise Refused("\n".join([*opening, *refusals[:_MOST_NAMED], *more]))
    if action == "answer":
        _check_answer(view, calls[0], answer)
    return _keys(view, calls, action, answer if action == "answer" else None, by, at)


def runs_to_cancel(view: View) -> list[OpenRun]:
    """Even those of a damaged journal, which nothing else could stop before its reset."""
    check_readable(view)
    check_at_rest(view.task)
    return view.runs


def cancellation(view: View, calls: Iterable[str], *, by: str | None, at: float) -> dict[str, Any]:
    """
    As :func:`settlement`, for calls whose runs are about to be cancelled. No ledger is told: a claim stays.

    The keys must be stored first, or a try could take what a cancelled run leaves behind for its answer.
    """
    known, chosen = {run.call for run in runs_to_cancel(view)}, list(dict.fromkeys(calls))
    if not chosen:
        raise Refused("Name at least one call.")
    if stray := [call for call in chosen if call not in known]:
        raise Refused(f"Call {one_line(stray[0], 80)!r} has no remote run that may be going, so nothing is cancelled.")
    return _keys(view, chosen, "cancel", None, by, at)


def _keys(
    view: View, calls: list[str], action: ev.Settlement, answer: Any, by: str | None, at: float
) -> dict[str, Any]:
    events = [
        ev.Settled(at=at, call=one, after_try=view.last_stream, action=action, answer=answer, by=by) for one in calls
    ]
    parts = format.encode(
        events, durable=True, sizes=format.SIZES._replace(write=len(events)), shelf=view.shelf, keep=True
    )
    return {streams.part_key(streams.SETTLEMENTS, i): part for i, part in enumerate(parts, view.next_settlement)}


def choices(view: View, call: str) -> list[Action]:
    """What a person is offered for a call, once its task is at rest."""
    if (record := view.history.records.get(call)) is None or view.history.damage:
        return []
    release: list[Action] = ["release"] if call in view.holding_calls else []
    if isinstance(record.ending, ev.CallAnswered) and call not in view.unknown_calls:
        return release
    actions: tuple[Action, ...] = "answer", "resend", "fail"
    return [action for action in actions if not _refusal(view, call, action)] + release


def unanswered(view: View) -> list[str]:
    """The calls that a person may give up, apart from those whose outcome is unknown."""
    return [call for call in view.history.records if call not in view.unknown_calls and "fail" in choices(view, call)]


def keys_to_reset(keys: Iterable[str]) -> list[str]:
    """The journal's own keys. Heads go last, so that a reset which is cut short reads as damage, not as a journal."""
    return sorted((key for key in keys if key.startswith(streams.PREFIX)), key=lambda key: key.endswith("/head"))


def what_reset_forgets(view: View, cancel: str = CANCEL) -> str:
    """:param cancel: The task instance's ``cancel`` command."""
    if not (left := left_going(view.runs, cancel)):
        return _calls_forgotten(view)
    named = ", ".join(one_line(f"{run.run_id} of {run.tool}", 200) for run in view.runs[:_MOST_RUNS_NAMED])
    more = f" and {len(view.runs) - _MOST_RUNS_NAMED:,} more" * (len(view.runs) > _MOST_RUNS_NAMED)
    return f"{_calls_forgotten(view)} No try or command will then know of these runs: {named}{more}. {left}"


def _calls_forgotten(view: View) -> str:
    if view.custom_backend:
        return "A reset forgets the journal, and leaves its values in the custom state store backend."
    if view.out_of_reach:
        return (
            f"{view.unreadable} A reset forgets it unread, so any at-most-once calls in it will happen again. It "
            "deletes no objects but those beneath the journal_path that the API server has."
        )
    records = view.history.records.values()
    acted = [record for record in records if (record.start.at_most_once or record.flagged) and not record.never_arrived]
    guarded = sum(not (view.ledger_of(each.start.tool) and (each.start.claim or each.told)) for each in acted)
    tools = view.history.last_try.tools if view.history.last_try else {}
    ledgers = [info["ledger"] for info in tools.values() if "ledger" in info]
    over = "at least " * view.lacks_calls
    text = f"A reset forgets {over}{counted(len(records), 'recorded call')}, and the next try sends every call again."
    if guarded:
        text += f" That includes {over}{counted(guarded, 'at-most-once call')}, whose side effects will happen again."
    if given_up := view.written_off:
        text += f" It also sends the {counted(len(given_up), 'call')} that a person gave up."
    if ledgers:
        text += (
            f" It leaves the ledger alone ({', '.join(ledgers)}), so no key that is there is sent again. "
            "`managed-agents ledger allow` frees one."
        )
    if view.damage:
        return f"{text} The damaged part may have held {'more ' if guarded else ''}at-most-once calls."
    return text if guarded or given_up or ledgers else f"{text} It holds no at-most-once calls."


def _check_journal(view: View) -> None:
    check_readable(view)
    check_at_rest(view.task)
    if view.history.damage:
        raise Refused(
            f"The journal cannot be read whole ({one_line(view.history.damage[0])}), so no try would resume it. "
            "Check what the agents have done, then reset it."
        )
    if not view.tries:
        raise Refused(NOTHING_STORED)
    if not view.tries[-1].durable and not view.history.records:
        raise Refused(_NOT_DURABLE)


def _refusal(view: View, call: str, action: Action) -> str | None:
    """Why the call cannot be settled in this way, if it cannot."""
    if (record := view.history.records.get(call)) is None:
        if (row := view.latest.get(call)) and row.probe:
            return f"{call} is a probe, which only showed whether the agent was up. No try needs it settled."
        if view.lacks_calls:
            return f"No listed call is {one_line(call, 80)!r}, and no other needs settling. {_open_calls(view)}"
        return f"The journal has no call {one_line(call, 80)!r}. {_open_calls(view)}"
    if action == "release":
        if record.released:
            return f"Call {call} is already released. Clear the task to go on."
        if not view.can_release(call):
            return f"Call {call} holds nothing back: only an at-most-once call that was sent does."
        return None
    if call in view.unknown_calls:
        happened = record.happened and action != "answer"
        return f"Call {call} did happen: the agent answered it. Settle it with an answer." if happened else None
    if record.written_off:
        return _why_it_stays_given_up(view, record, action)
    if action == "fail":
        return _why_not_fail(view, record)
    return f"Call {call} needs no settling: {_why_known(view, call)}. {_open_calls(view)}"


def _why_it_stays_given_up(view: View, record: CallRecord, action: Action) -> str | None:
    call = record.start.call
    if action == "fail":
        return f"Call {call} is already given up. Clear the task to go on."
    if record.pinned:
        return (
            f"Call {call} stays given up: the script saw it fail and then asked for an at-most-once call, which "
            "another result could contradict. Make the call in another run."
        )
    if action == "answer" and mode_of(view.history, record) != "at_most_once":
        return f"Call {call} is not at-most-once, so only its agent can answer it. To have it sent, use --resend."
    return None


def _why_not_fail(view: View, record: CallRecord) -> str | None:
    call = record.start.call
    if isinstance(record.ending, ev.CallAnswered):
        if record.ending.misfit:
            return f"Call {call} has an answer, which does not fit output_type. Catch AgentRejected, or mend the type."
        return f"Call {call} has an answer, so there is nothing to give up. Check the id with `show`."
    if view.tries and not view.tries[-1].durable:
        return _NOT_DURABLE
    if view.next_try is None or call not in view.next_try.calls:
        return (
            f"Call {call} cannot be given up: a clear starts this task afresh, which forgets what was settled. "
            'Set on_clear="resume", and let one try run with that first.'
        )
    step = view.next_try.calls[call][0]
    if step == "replay":
        return f"Call {call} needs no giving up: the next try replays its failure, and does not send it."
    if step == "cancel":
        return f"Call {call} needs no giving up: the script cancelled it, and the next try does not send it."
    if step == "reattach" and (record.start.at_most_once or mode_of(view.history, record) == "at_most_once"):
        return (
            f"Call {call} did reach its agent, which may still be acting on it. Clear the task: the next try "
            "re-attaches to it, and sends nothing."
        )
    if record.start.parent and record.ending is None:  # Only an ending holds the handle that the next turn needs.
        return (
            f"Call {call} is a turn that recorded no end, so its conversation could not go on after it. Clear the "
            "task, and give up on the turn if it fails then."
        )
    return None


def _restart(view: View, call: str, action: Action, chosen: Container[str]) -> str | None:
    """A conversation that starts over loses its records, and with them a person's word on a turn."""
    name = conversation_of(view.history.records[call])
    if action != "fail" or name is None or view.next_try is None:
        return None
    if cause := next((turn for turn in view.next_try.restarts.get(name, ()) if turn not in chosen), None):
        fix = "Give up on both" if "fail" in choices(view, cause) else "Mark the agent replayable=True"
        return f"Call {call} would still be sent: its conversation starts over to send {cause} again. {fix}."
    return None


def _check_answer(view: View, call: str, answer: Any) -> None:
    tool = view.history.records[call].start.tool
    check_is_an_answer(answer)
    if not isinstance(answer, str) and not view.returns_data(tool):
        raise Refused(f"{tool} is a managed agent, whose answer is text. Give it as text, even if it holds JSON.")
    text = answer if isinstance(answer, str) else json.dumps(answer)
    if len(text.encode("utf-8", "replace")) > _MAX_ANSWER_BYTES:
        raise Refused("The answer is larger than the limit of 32 MB.")
    if (schema := view.schema(tool)) and (problem := misfit(schema, text)):
        raise Refused(f"That is not what {tool} must answer: {problem} Give JSON of this schema: {json.dumps(schema)}")


def _why_known(view: View, call: str) -> str:
    row = view.latest.get(call)
    if row and row.settled and row.settled.action != "release":
        by = f" by {one_line(row.settled.by, 80)}" if row.settled.by else ""
        return f"it was already settled{by} ({row.settled.action})"
    step = view.next_try.calls[call][0] if view.next_try and call in view.next_try.calls else "send"
    verb = {"replay": "replays", "reattach": "re-attaches to", "cancel": "does not send"}.get(step, "sends")
    return f"the next try {verb} it"


def _open_calls(view: View) -> str:
    if not view.unknown:
        return "No call has an unknown outcome."
    more = f" and {len(view.unknown) - _MOST_NAMED:,} more" if len(view.unknown) > _MOST_NAMED else ""
    return f"The outcome is unknown for: {', '.join(row.call for row in view.unknown[:_MOST_NAMED])}{more}."
