"""
The one stream of events that a run produces. The log, metrics, spans and the journal all read it.

Text in an event has passed Airflow's secret masker. ``on_event`` shows users the names of kinds and fields, so add to
them, but never rename or remove one. ``journal/codec.py`` says how each is stored.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NotRequired, Protocol, TypedDict, dataclass_transform, runtime_checkable

Mode = Literal["default", "replayable", "at_most_once"]
OnClear = Literal["auto", "resume", "restart"]
Source = Literal["cache", "ledger"]
Settlement = Literal["answer", "resend", "release", "fail", "cancel"]
Due = Literal["sleep", "quota", "timeout"]
#: A task was ``unwatched`` if its trigger failed, or no triggerer ran it.
WhyWoken = Literal["ended", "deadline", "timer", "unwatched"]
#: A row that is ``waiting`` is left for a later round or try.
RowOutcome = Literal["succeeded", "skipped", "failed", "waiting"]
#: ``rejected`` and ``failed`` are what a script sees as AgentRejected and AgentFailed. A call is ``abandoned``
#: when the run stops waiting for it, ``lost`` when it cannot be re-attached, and ``unsent`` when it was marked
#: as started but never left.
FailedAs = Literal["rejected", "failed", "throttled", "transient", "terminal", "abandoned", "lost", "unsent"]


@dataclass_transform(kw_only_default=True, field_specifiers=(field,))
def _event(cls: type[Any]) -> Any:
    return dataclass(slots=True, kw_only=True)(cls)


class ToolInfo(TypedDict):
    platform: str
    agent: str
    mode: Mode
    #: For an at-most-once agent with an ``output_type``: what a person's answer must fit.
    schema: NotRequired[dict[str, Any]]
    #: The URI of its cache, or of its ledger.
    cache: NotRequired[str]
    ledger: NotRequired[str]
    #: For the toolset and each of its fallbacks, if any of them can be built outside its Dag: how. See ``remote.py``.
    recipes: NotRequired[list[dict[str, Any] | None]]


class Payer(TypedDict):
    """The task instance that sent a call."""

    dag: str
    run: str
    task: str
    map_index: int


@dataclass(slots=True, eq=False)
class Stashed:
    """In an event that was read back, it stands for a prompt or an answer that was left in the store."""

    write: Any
    row: int


@_event
class Event:
    """``at`` is seconds since the epoch. Unless it is given, the bus sets it."""

    kind: ClassVar[str]
    at: float = 0.0


@_event
class RunStarted(Event):
    """A try begins. With ``resumed`` false it opens a new journal, and earlier tries no longer count."""

    kind = "run_started"
    journal_id: str
    durable: bool
    resumed: bool
    try_number: int
    max_tries: int
    cleared: bool = False
    on_clear: OnClear = "auto"
    #: Whether the journal guards at-most-once calls, and so must never expire.
    keep: bool = False
    #: A clear has started the task over, so no cache answers it with what is older than this.
    asks_again: bool = False
    tools: dict[str, ToolInfo] = field(default_factory=dict)


@_event
class ScriptStarted(Event):
    """A script runs from its first line. Calls and deliveries are matched within one ``scope``."""

    kind = "script_started"
    scope: str = ""
    source: str
    filename: str
    first_line: int = 1


@_event
class EditionNamed(Event):
    """``edition`` is a digest of the script that has just started, its inputs and its agents."""

    kind = "edition_named"
    scope: str = ""
    edition: str


@_event
class TableRead(Event):
    """The script that has just started is to run once for each of so many rows."""

    kind = "table_read"
    rows: int
    files: int = 0


@_event
class RowStarted(Event):
    """The table's script runs for a row, from its first line. ``row`` counts from 1, in this try's table."""

    kind = "row_started"
    scope: str
    row: int


@_event
class RowEnded(Event):
    """A row that does not fit ``row_type`` ends without having started."""

    kind = "row_ended"
    scope: str
    row: int
    outcome: RowOutcome
    #: Whether its script was given a rejection or a failure.
    met_failure: bool = False
    #: For one that failed: why, its place in its file, and the script's line.
    error: str | None = None
    where: str | None = None
    line: int | None = None

    @property
    def is_clean(self) -> bool:
        return self.outcome in ("succeeded", "skipped") and not self.met_failure


@_event
class RowsReplayed(Event):
    """The stored form of rows that were replayed whole. No observer sees it, or the ``CallsReplayed`` before it."""

    kind = "rows_replayed"
    succeeded: int = 0
    skipped: int = 0


@_event
class CallsReplayed(Event):
    kind = "calls_replayed"
    tool: str
    count: int = 0
    seconds: float = 0.0
    input_tokens: int = 0
    output_tokens: int = 0


@_event
class CallEvent(Event):
    """``call`` is the call's identity in the journal; ``number`` counts the calls of one try from 1."""

    call: str
    number: int
    tool: str


@_event
class CallQueued(CallEvent):
    kind = "call_queued"


@_event
class CallStarted(CallEvent):
    """A request is about to leave. For an at-most-once call this is the start mark."""

    kind = "call_started"
    scope: str = ""
    line: int | None = None
    #: A dict or ``None``, unless it is stashed.
    arguments: Any = None
    #: For an at-most-once call whose ``arguments`` were masked: the digest of those that were sent.
    sent: str | None = None
    key: str | None = None
    conversation: str | None = None
    #: The turn before this one in its conversation.
    parent: str | None = None
    at_most_once: bool = False
    #: How many deliveries the script had seen when it asked for the call.
    seen: int = 0
    reattached: bool = False
    #: Why a resumed run did not replay the call.
    why: str | None = None
    #: It follows a failure in this try, by ``call_retries``.
    resend: bool = False
    #: It repeats an answered call under a name of its own, only to learn whether the agent is up.
    probe: bool = False
    #: No request leaves: its ending, which follows at once, is what was found there.
    source: Source | None = None
    #: For a ledger: the name of the key's log, and the token of the claim that the call holds or has met.
    entry: str | None = None
    claim: str | None = None


@_event
class RemoteRunStarted(Event):
    """The vendor named the run, so a later try can collect it."""

    kind = "remote_run_started"
    call: str
    run_id: str
    served_by: int = 0


@_event
class CallEnded(CallEvent):
    #: Who had the call, if that was a fallback.
    agent: str | None = None
    seconds: float = 0.0
    request_id: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    #: What the conversation's next turn goes on from.
    handle: str | None = None
    #: The billed session that the conversation goes on in.
    session: str | None = None
    #: Where it was found instead of being sent, and who had sent it.
    source: Source | None = None
    paid_by: Payer | None = None


@_event
class CallAnswered(CallEnded):
    """``answer`` is the agent's, unread. ``misfit`` is the rejection that ``output_type`` made of it."""

    kind = "call_answered"
    answer: Any = None
    #: Its citations, tables, files and last message, of which those that it has.
    parts: dict[str, Any] | None = None
    misfit: str | None = None
    #: The script was given a secret that this event lacks, so it cannot be replayed from this.
    masked: bool = False
    #: Only ``parts`` lacks a secret, and the script did not ask for them.
    masked_parts: bool = False

    @property
    def outcome(self) -> Literal["answered", "rejected"]:
        """What the script sees."""
        return "rejected" if self.misfit else "answered"


@_event
class CallFailed(CallEnded):
    kind = "call_failed"
    outcome: FailedAs
    reached: Literal["no", "maybe", "yes"]
    error: str = ""
    #: The failure is terminal, but says nothing of the remote run, which a later try may still collect.
    run_kept: bool = False
    #: The failure is transient because it is a throttle that was not waited out.
    throttle: bool = False
    #: Its remote run was asked to stop.
    run_cancelled: bool = False

    def given_up(self, error: str) -> "CallFailed":
        """The same ending, as one that the script may catch."""
        return replace(self, outcome="failed", error=error, run_kept=False, throttle=False)


@_event
class GaveUp(CallEvent):
    """The call has failed ``give_up_after`` times, so the script is given ``error`` as an ``AgentFailed``."""

    kind = "gave_up"
    error: str


@_event
class LedgerTold(Event):
    """The ledger with this digest has the call's answer, so no later try need look."""

    kind = "ledger_told"
    call: str
    ledger: str


@_event
class Unmasked(Event):
    """What the agent really said, for a masked answer. No observer is shown it, and it is stored only encrypted."""

    kind = "unmasked"
    call: str
    answer: Any = None
    parts: dict[str, Any] | None = None


@_event
class CallReplayed(CallEvent):
    """The journal answered. The seconds and tokens are what that saved."""

    kind = "call_replayed"
    outcome: Literal["answered", "rejected", "failed"] = "answered"
    #: Set for a table's row.
    scope: str = ""
    line: int | None = None
    seconds: float = 0.0
    input_tokens: int = 0
    output_tokens: int = 0


@_event
class Repeated(Event):
    """The stored form of ``CallReplayed`` and ``Delivered`` events. Nothing outside ``journal/`` sees one."""

    kind = "repeated"
    #: Each range is a stream, how far the calls' numbers have shifted, a first position and a count.
    calls: list[list[int]]
    deliveries: list[list[int]]


@_event
class OutcomeUnknown(CallEvent):
    """An at-most-once call needs settling."""

    kind = "outcome_unknown"
    reason: str


@_event
class CallHeld(CallEvent):
    """A new at-most-once call was not sent, since it could be a recorded one in other words."""

    kind = "call_held"
    scope: str = ""
    line: int | None = None
    arguments: dict[str, Any] | None = None
    key: str | None = None


@_event
class Unasked(Event):
    """The recorded calls that hold back a script's held ones. Each needs a release, unless the edit is undone."""

    kind = "unasked"
    scope: str = ""
    calls: list[str]


@_event
class Settled(Event):
    """A person's word on a call. It takes effect after try ``after_try``."""

    kind = "settled"
    call: str
    after_try: int
    action: Settlement
    answer: Any = None
    by: str | None = None


@_event
class Delivered(Event):
    """The script is given these results, in this order, and its clock moves to ``at``."""

    kind = "delivered"
    scope: str = ""
    calls: list[str]
    #: How many of them are failures that the script may catch.
    failures: int = 0
    #: How far the script's monotonic clock is behind ``at``, since it leaves out the time between tries.
    gap: float = 0.0


@_event
class SleepBegan(Event):
    """A long sleep ends at ``until``, in whichever try that is."""

    kind = "sleep_began"
    sleep: str
    until: float
    #: What it follows in the script, by which it is known after an edit.
    place: str | None = None


@_event
class Slept(Event):
    kind = "slept"
    sleep: str
    place: str | None = None


@_event
class ConversationRestarted(Event):
    kind = "conversation_restarted"
    scope: str = ""
    tool: str
    conversation: str
    why: str


@_event
class SessionsEnded(Event):
    """These conversations' sessions are about to be stopped, so no later turn may go to one."""

    kind = "sessions_ended"
    sessions: list[str]
    #: Set if they are one row's.
    scope: str | None = None


@_event
class TurnRepeated(Event):
    """A turn of a model's earlier script was sent again, to give a new session its history."""

    kind = "turn_repeated"
    tool: str
    seconds: float = 0.0
    input_tokens: int = 0
    output_tokens: int = 0


@_event
class Remembered(Event):
    """A named value, such as a model's turn, that later tries can read back."""

    kind = "remembered"
    name: str
    value: Any = None


@_event
class ModelTurn(Event):
    """The model that writes the scripts has spoken. If that was ``replayed``, the tokens are what it saved."""

    kind = "model_turn"
    number: int
    model: str = ""
    replayed: bool = False
    seconds: float = 0.0
    input_tokens: int = 0
    output_tokens: int = 0


@_event
class Progress(Event):
    """How far the try has got. ``per_second`` calls finished of late, and the share ``refused`` of requests did not."""

    kind = "progress"
    finished: int
    asked: int
    in_flight: int
    per_second: float = 0.0
    refused: float = 0.0
    #: For a table. The pace leaves out the rows that needed no agent.
    rows: int = 0
    rows_done: int = 0
    rows_failed: int = 0
    rows_per_second: float = 0.0


@_event
class Printed(Event):
    kind = "printed"
    text: str
    #: Set if it came through ``logging``.
    level: int | None = None


@_event
class CallsCancelled(Event):
    """The script stopped waiting for ``count`` calls, ``timed_out`` of them because one of its timeouts was up."""

    kind = "calls_cancelled"
    scope: str = ""
    #: The names of those that were stopped. A replay does not send them.
    calls: list[str]
    count: int
    timed_out: int


@_event
class Notice(Event):
    """Something that the reader of the log should know."""

    kind = "notice"
    text: str
    warning: bool = False


@_event
class ScriptEnded(Event):
    """``raised``: an exception left the script, or it went past ``max_failures``. ``halted``: the host ended it."""

    kind = "script_ended"
    scope: str = ""
    outcome: Literal["returned", "raised", "halted"]
    line: int | None = None
    #: The number of the call whose failure ended it, if one did.
    failed_call: int | None = None
    #: The value of ``max_failures``, if going past that ended it.
    max_failures: float | None = None
    #: How many calls it had asked for that were neither sent nor replayed.
    never_made: int = 0


@_event
class RunEnded(Event):
    kind = "run_ended"
    outcome: Literal["succeeded", "failed", "stopped", "paused"]
    error: str | None = None
    #: Whether another try could help.
    retryable: bool = False
    #: The seconds that are left of the longest Retry-After.
    retry_after: float | None = None


@_event
class Deferred(Event):
    """
    The try gives up its worker. Its calls in flight and its scripts have no ending, since they go on at the waking.

    Times are seconds since the epoch. The last six fields are what the try knows that no other event holds.
    """

    kind = "deferred"
    #: The calls whose remote runs it waits for.
    runs: list[str]
    #: The first moment at which time alone gives it work, and what comes then.
    until: float | None = None
    due: Due | None = None
    tokens: int = 0
    #: The number of the last row that a table has opened.
    rows: int | None = None
    #: By name: when each sleep ends, and when at the latest if it waits for what an earlier try left.
    sleeps: dict[str, list[float]] | None = None
    #: By name: each timeout's age, the seconds that it has used, and 1 if its clock runs.
    timeouts: dict[str, list[float]] | None = None
    #: By tool.
    quotas: dict[str, "QuotaState"] | None = None
    #: For each open call that has been sent: how often, its resends, and 1 if it has met an outage.
    sends: dict[str, list[int]] | None = None


class QuotaState(TypedDict):
    #: When the requests left that ``rate_limit`` still counts.
    left: list[float]
    #: The end of the agent's Retry-After or of the pace's pause, and of ``throttle_wait``.
    not_before: float
    patient_until: float | None


@_event
class Woke(Event):
    """The try goes on in another worker. Of what it had done by then, nothing is emitted again."""

    kind = "woke"
    why: WhyWoken


@_event
class Damaged(Event):
    """Stands where a part of the journal could not be read."""

    kind = "damaged"
    problem: str
    #: The part is whole: a later release wrote it, or reading it takes a key or a path that is not set.
    out_of_reach: bool = False


Observer = Callable[[Event], object]


@runtime_checkable
class Recalling(Protocol):
    """An observer that needs to know what the try did before a waking."""

    def recall(self, event: Event) -> None:
        """Take note of a stored event, and report nothing."""


def recalls_of(observers: Iterable[object]) -> list[Observer]:
    return [each.recall for each in observers if isinstance(each, Recalling)]
