"""
What a try does with a journal, and with each call in it.

A script is deterministic given its inputs, its seed and the deliveries that it gets. So a retry runs it from
its first line, repeats the recorded deliveries, and arrives where the last try was.

Invariants:

Identity
    A call's identity is its content (tool, agent, arguments, earlier turns) and which occurrence of that content
    it is, or else its tool and key. It is never its position. A keyed call keeps it when its tool is renamed.
Prefix
    Events are stored in order, and the script is given an answer only once it is stored. Whatever was stored is
    therefore a prefix of what happened, and holds every answer that the script had seen.
Order
    Recorded deliveries are repeated in their order. One is passed over only when the script does not ask for it
    and nothing else can move. An edit that is undone gets back the order that it had.
Time
    The seed and the clock's start come from the journal's first try; the clock moves only with deliveries. The
    monotonic one leaves out the time between tries. A sleep keeps its first deadline, and a timeout starts again.
Secrets
    An answer that held a secret is stored masked, and what is stored is never given to a script as that answer.
Failures
    A failure that the script caught is replayed until a clear, or until an exception leaves the script. It is
    replayed for good once the script, having seen it, asked for an at-most-once call, or a person has given it up.
Side effects
    An at-most-once call is marked before it is sent. It is sent again only if it certainly did not reach the agent
    or a person allowed that, and no new one is sent while a recorded one that could be the same is unmatched.
Conversations
    A turn is sent only into a conversation whose history at the vendor is exactly the turns before it.
Segments
    A waking goes on with the same try. It repeats none of that try's sends, and adds none that it would not have made.
Damage
    A journal that cannot be read whole is never taken for an empty one.
"""

from enum import Enum, auto
from typing import Literal, NamedTuple

from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.history import History
from airflow_managed_agents.replay.record import CallRecord

HELD_A_SECRET = "its answer held a secret"


class Opening(NamedTuple):
    """How a try begins, and the sentence that tells the user."""

    action: Literal["first", "resume", "restart", "refuse"]
    cleared: bool
    reason: str


def open_try(history: History, try_number: int, max_tries: int, on_clear: ev.OnClear, guarded: bool) -> Opening:
    """Decide whether a durable try resumes. ``guarded`` says that it has at-most-once tools."""
    last = history.last_try
    goes_on = last is not None and history.paused and try_number == last.try_number
    made_again = last is not None and try_number <= last.try_number and not goes_on
    # A retry leaves max_tries alone; a clear raises it, and is the only way past it.
    cleared = made_again or (last is not None and (max_tries != last.max_tries or try_number > last.max_tries + 1))
    if history.out_of_reach:
        return Opening("refuse", cleared, f"This worker cannot read the journal: {history.out_of_reach}.")
    if history.damage:
        action: Literal["refuse", "restart"] = "refuse" if guarded or history.holds_at_most_once else "restart"
        return Opening(action, cleared, f"The journal cannot be read whole: {history.damage[0]}.")
    if history.first_try is None:
        return Opening("first", cleared, "There is no journal yet, so every call is sent.")
    state = "deleted and made again " if made_again else "cleared "
    state += "after it succeeded" if history.succeeded else "before it had succeeded"
    if not cleared:
        reason = "This is a retry, so it resumes the journal."
    elif history.holds_at_most_once:
        reason = f"The task was {state}. It resumes, as its journal holds at-most-once calls."
    elif on_clear == "resume" or (on_clear == "auto" and not history.succeeded):
        reason = f'The task was {state}, and resumes the journal; on_clear="restart" would not.'
    else:
        reason = f'The task was {state}, and starts afresh; on_clear="resume" would replay its calls.'
        return Opening("restart", cleared, reason)
    if goes_on:
        reason = "The task goes on after waiting, so it resumes the journal."
    return Opening("resume", cleared, reason)


class Action(Enum):
    """What is done with a call that a script asks for."""

    REPLAY = auto()
    SEND = auto()
    REATTACH = auto()
    #: It was in flight when its try deferred.
    RESUME = auto()
    #: It met an outage before its try deferred, and is left for the next try as it was then.
    PARK = auto()
    #: It may have acted, and needs settling.
    SETTLE = auto()
    #: It could be a recorded at-most-once call in other words.
    HOLD = auto()
    #: It is a turn that its conversation cannot take, so that conversation begins again.
    START_OVER = auto()


def decide(
    record: CallRecord | None,
    mode: ev.Mode,
    *,
    misfit: bool = False,
    paid_for: bool = False,
    carried: bool = False,
    could_repeat: bool = False,
    cannot_continue: str | None = None,
) -> tuple[Action, str | None]:
    """
    Decide what to do with a call, and say why. Sending a call that has no record needs no reason.

    :param misfit: The recorded answer does not fit today's ``output_type``.
    :param paid_for: This very try got the ending, and may reuse it whatever the mode.
    :param carried: An earlier segment of this try left the record so, and was not about to send the call again.
    :param could_repeat: The script has yet to ask for a recorded at-most-once call that this one could be.
    :param cannot_continue: For a turn, why its conversation cannot take another.
    """
    if record and carried and record.ending is None and record.remote:
        return Action.RESUME, None
    if record and carried and getattr(record.ending, "outcome", None) == "transient":
        return (Action.SETTLE, why_unknown(record)) if needs_settling(record, mode) else (Action.PARK, None)
    action, why = _by_its_record(record, mode, misfit, paid_for or carried) if record else (Action.SEND, None)
    if action is Action.SEND and could_repeat and mode == "at_most_once":
        return Action.HOLD, why
    if action is Action.SEND and cannot_continue:
        return Action.START_OVER, cannot_continue
    return action, why


def _by_its_record(record: CallRecord, mode: ev.Mode, misfit: bool, paid_for: bool) -> tuple[Action, str]:
    if record.written_off:
        return Action.REPLAY, "given up"
    if record.finished and mode == "default" and not paid_for:
        return Action.SEND, "not replayable"
    if isinstance(record.ending, ev.CallAnswered) and record.masked and not record.ending.misfit:
        return (Action.SETTLE, why_unknown(record)) if mode == "at_most_once" else (Action.SEND, HELD_A_SECRET)
    if isinstance(record.ending, ev.CallAnswered) and not misfit:
        return Action.REPLAY, "answered"
    if record.remote and not record.finished and mode != "default":
        return Action.REATTACH, "in flight"
    if mode == "at_most_once" and not record.never_arrived:
        return Action.SETTLE, why_unknown(record)
    if record.finished and (record.stands or record.pinned or paid_for):
        return Action.REPLAY, "caught"
    outcome = record.ending.outcome if isinstance(record.ending, ev.CallFailed) else None
    if record.ending is None or outcome in ("abandoned", "lost"):
        return Action.SEND, "in flight"
    unsent = outcome in ("unsent", "throttled") and record.never_arrived
    return Action.SEND, "not sent before" if unsent else "failed before"


def needs_settling(record: CallRecord, mode: ev.Mode) -> bool:
    """Whether a call that has just ended leaves an at-most-once outcome unknown."""
    if mode != "at_most_once" or record.never_arrived:
        return False
    if isinstance(record.ending, ev.CallFailed):
        return not (record.remote and record.ending.outcome in ("transient", "abandoned", "terminal"))
    return record.ending is None or record.ending.misfit is not None


def why_unknown(record: CallRecord) -> str:
    if record.masked:
        return "it did happen, but its answer held a secret, which is not stored. Settle it with an answer"
    if record.may_be_cancelled and not record.finished:
        return "its run was cancelled, and may have acted before that"
    if record.happened:
        return (
            "its key is done, but the ledger's answer is not as output_type asks. Settle it with one, or mend the type"
        )
    if isinstance(record.ending, ev.CallAnswered):
        return "it answered, but not as output_type asks. If the type is at fault, correct it and settle nothing"
    if record.ending is None or record.ending.outcome == "abandoned":
        return "it was in flight when its try ended"
    return record.ending.error
