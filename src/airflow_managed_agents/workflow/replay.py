"""
The rules of durable replay. Events go in and decisions come out; nothing here does I/O or reads a clock.

A script is deterministic given its inputs, its seed and the deliveries that it gets. So a retry runs it from
its first line, repeats the recorded deliveries, and arrives where the last try was.

Invariants:

Identity
    A call's identity is its content (tool, agent, arguments, earlier turns) and which occurrence of that content
    it is, or else its tool and key. It is never its position.
Prefix
    Events are stored in order, and the script is given an answer only once it is stored. Whatever was stored is
    therefore a prefix of what happened, and holds every answer that the script had seen.
Order
    Recorded deliveries are repeated in their order. One is passed over only when the script does not ask for it
    and nothing else can move. An edit that is undone gets back the order that it had.
Time
    The seed and the clock's start come from the journal's first try; the clock moves only with deliveries.
Failures
    A failure that the script caught is replayed until a clear, or until an exception leaves the script. It is
    replayed for good once the script, having seen it, asked for an at-most-once call.
Side effects
    An at-most-once call is marked before it is sent. It is sent again only if it certainly did not reach the agent
    or a person allowed that, and no new one without a key is sent while a recorded one is unmatched.
Conversations
    A turn is sent only into a conversation whose history at the vendor is exactly the turns before it.
Damage
    A journal that cannot be read whole is never taken for an empty one.
"""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

from airflow_managed_agents.workflow import events as ev

OnClear = Literal["auto", "resume", "restart"]
#: Scope, tool and name.
Conversation = tuple[str, str, str]

_canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def digest(*content: Any) -> str:
    return hashlib.blake2b(_canonical(content).encode(), digest_size=12).hexdigest()


class Identities:
    """Names what one pass over a script asks for."""

    def __init__(self, scope: str) -> None:
        self._scope = scope
        self._counts: dict[str, int] = {}
        self._last_turns: dict[tuple[str, str], str] = {}

    def call(self, tool: str, agent: str, arguments: Any, conversation: str | None) -> tuple[str, str | None]:
        """Return the call's name, and that of the turn before it."""
        parent = None if conversation is None else self._last_turns.get((tool, conversation))
        name = self._next(digest(self._scope, tool, agent, arguments, conversation, parent))
        if conversation is not None:
            self._last_turns[tool, conversation] = name
        return name, parent

    def keyed(self, tool: str, key: str) -> tuple[str, str]:
        """Return this request's own name, and the one call that all requests with the key share."""
        content = digest(tool, key)
        return self._next(content), f"{content}.0"

    def sleep(self, seconds: float) -> str:
        return self._next(f"sleep-{self._scope}-{seconds!r}")

    def _next(self, content: str) -> str:
        first = f"{content}.0"  # As the key, it costs most calls no second string.
        occurrence = self._counts.get(first, 0)
        self._counts[first] = occurrence + 1
        return f"{content}.{occurrence}" if occurrence else first


def call_id(journal_id: str, call: str) -> str:
    """What an agent may use as an idempotency key."""
    return hashlib.blake2b(f"{journal_id}/{call}".encode(), digest_size=16).hexdigest()


def is_sleep(name: str) -> bool:
    return name.startswith("sleep-")


@dataclass(slots=True)
class Record:
    """What is known of one call."""

    start: ev.CallStarted
    ending: ev.CallAnswered | ev.CallFailed | None = None
    remote: ev.RemoteRunStarted | None = None
    #: When the request left, which re-attaching does not change.
    sent_at: float = 0.0
    #: How often it met an outage.
    outages: int = 0
    #: The script has seen the ending, and nothing since says that a failure should be tried again.
    stands: bool = False
    #: The script had seen the ending when it asked for an at-most-once call.
    pinned: bool = False
    released: bool = False
    #: A try stopped because the outcome was unknown.
    flagged: bool = False
    #: It was started by the try that is the last one so far.
    this_try: bool = True

    @property
    def never_arrived(self) -> bool:
        return isinstance(self.ending, ev.CallFailed) and self.ending.reached == "no"

    @property
    def catchable(self) -> bool:
        return isinstance(self.ending, ev.CallFailed) and self.ending.outcome in ("rejected", "failed")

    @property
    def finished(self) -> bool:
        """Whether there is something to give the script."""
        return isinstance(self.ending, ev.CallAnswered) or self.catchable

    @property
    def run_is_over(self) -> bool:
        """Whether re-attaching to its remote run could only fail the same way."""
        return isinstance(self.ending, ev.CallFailed) and self.ending.outcome in ("lost", "terminal")

    @property
    def last_heard_of(self) -> float:
        """When the vendor's session was last certainly in use. A run may be collected long after it ended."""
        return self.sent_at if self.start.reattached or self.ending is None else self.ending.at

    @property
    def unsettled(self) -> bool:
        """Whether this is an at-most-once call that may have acted and has no usable answer."""
        usable = isinstance(self.ending, ev.CallAnswered) and self.ending.misfit is None
        return self.flagged or (self.start.at_most_once and not usable and not self.never_arrived)


class History:
    """All that a journal's events add up to. It also takes the running try's events, as they happen."""

    def __init__(self, events: Iterable[ev.Event] = ()) -> None:
        self.last_try: ev.RunStarted | None = None
        self.succeeded = False
        self._forget()
        for event in events:
            self.apply(event)

    def _forget(self) -> None:
        self.first_try: ev.RunStarted | None = None
        self.damage: list[str] = []
        self.too_new = False
        self.records: dict[str, Record] = {}
        self.slept: set[str] = set()
        self.remembered: dict[str, Any] = {}
        self._agents: dict[str, set[str]] = {}
        self._by_position: dict[int, ev.CallStarted] = {}
        self._turns: dict[Conversation, list[str]] = {}
        self._orders: dict[str, list[ev.Delivered]] = {}
        self._passes: dict[str, list[ev.Delivered]] = {}
        self._pinned_to: dict[str, int] = {}
        self._editions: dict[str, str] = {}
        self._earlier_orders: dict[tuple[str, str], list[ev.Delivered]] = {}

    def apply(self, event: ev.Event) -> None:
        match event:
            case ev.CallStarted():
                self._start(event)
            case ev.CallAnswered() | ev.CallFailed():
                self._end(event)
            case ev.Delivered():
                self._passes.setdefault(event.scope, []).append(event)
                for record in self._records_in(event):
                    record.stands = True
            case ev.RemoteRunStarted() if event.call in self.records and not self.records[event.call].run_is_over:
                self.records[event.call].remote = event
            case ev.OutcomeUnknown() if event.call in self.records:
                self.records[event.call].flagged = True
            case ev.CallReplayed(outcome="answered") if event.call in self.records:
                self._accept(self.records[event.call])
            case ev.Settled() if event.call in self.records:
                self._settle(self.records[event.call], event)
            case ev.Slept():
                self.slept.add(event.sleep)
            case ev.Remembered():
                self.remembered[event.name] = event.value
            case ev.ConversationRestarted():
                self._drop_turns((event.scope, event.tool, event.conversation))
            case ev.ScriptStarted():
                self._begin_pass(event.scope)
            case ev.EditionNamed():
                self._change_edition(event.scope, event.edition)
            case ev.ScriptEnded(outcome="raised"):
                self._reopen_failures(r for r in self.records.values() if r.start.scope == event.scope)
            case ev.RunStarted():
                self._begin_try(event)
            case ev.RunEnded():
                self.succeeded = event.outcome == "succeeded"
            case ev.Damaged():
                self.damage.append(event.problem)
                self.too_new |= event.too_new

    def _begin_try(self, event: ev.RunStarted) -> None:
        if not event.resumed:
            self._forget()
            self.first_try = event
        self.last_try, self.succeeded = event, False
        for record in self.records.values():
            record.this_try = False
        if event.cleared:
            self._reopen_failures(self.records.values())
        for name, info in event.tools.items():
            self._agents.setdefault(name, set()).add(info["agent"])

    def _begin_pass(self, scope: str) -> None:
        """The order to repeat is the last pass's, then whatever of the older order it did not get to."""
        self._orders[scope] = _followed_by(self._passes.pop(scope, []), self.order(scope))
        self._pinned_to[scope] = 0

    def _change_edition(self, scope: str, edition: str) -> None:
        """An edited script records an order of its own, which may not lead to the at-most-once calls before it."""
        before, self._editions[scope] = self._editions.get(scope, edition), edition
        if before != edition:
            self._earlier_orders[scope, before] = self.order(scope)
            self._orders[scope] = _followed_by(self._earlier_orders.pop((scope, edition), []), self.order(scope))

    def _start(self, event: ev.CallStarted) -> None:
        before = self.records.get(event.call)
        if event.conversation is not None and not event.reattached:
            conversation = (event.scope, event.tool, event.conversation)
            if event.parent is None:
                self._drop_turns(conversation)
            self._turns.setdefault(conversation, []).append(event.call)
        record = self.records[event.call] = Record(event, sent_at=event.at)
        if before:
            record.outages = before.outages
            if event.reattached:
                record.remote, record.sent_at = before.remote, before.sent_at
        self._by_position[event.number] = event
        if event.at_most_once and event.seen > (pinned_to := self._pinned_to.get(event.scope, 0)):
            for delivery in self._passes.get(event.scope, [])[pinned_to : event.seen]:
                for seen in self._records_in(delivery):
                    seen.pinned = True
            self._pinned_to[event.scope] = event.seen

    def _end(self, event: ev.CallAnswered | ev.CallFailed) -> None:
        if (record := self.records.get(event.call)) is None:
            return
        record.ending = event
        if isinstance(event, ev.CallFailed):
            record.outages += event.outcome == "transient"
        if record.run_is_over:
            record.remote = None

    @staticmethod
    def _accept(record: Record) -> None:
        """The answer fits ``output_type`` as it now is."""
        record.flagged = False
        if isinstance(record.ending, ev.CallAnswered) and record.ending.misfit is not None:
            record.ending = replace(record.ending, misfit=None)

    @staticmethod
    def _settle(record: Record, event: ev.Settled) -> None:
        if event.action == "release":
            record.released = True
            return
        # A stopped worker can still store the answer after a person has spoken, and it knows better.
        if not record.unsettled or (isinstance(record.ending, ev.CallAnswered) and record.ending.at > event.at):
            return
        which: dict[str, Any] = {"call": event.call, "number": record.start.number, "tool": record.start.tool}
        record.remote, record.flagged = None, False
        if event.action == "answer":
            record.ending = ev.CallAnswered(**which, at=event.at, answer=event.answer)
        else:
            record.ending = ev.CallFailed(**which, at=event.at, outcome="unsent", reached="no")

    @staticmethod
    def _reopen_failures(records: Iterable[Record]) -> None:
        for record in records:
            record.stands = False

    def _records_in(self, delivery: ev.Delivered) -> Iterable[Record]:
        return filter(None, map(self.records.get, delivery.calls))

    def _drop_turns(self, conversation: Conversation) -> None:
        for call in self._turns.pop(conversation, ()):
            self.records.pop(call, None)

    def drop_arguments(self, *, but: Container[str]) -> None:
        """Free the recorded prompts. Replay needs none, and errors quote only those of at-most-once tools."""
        for record in self.records.values():
            if not record.start.at_most_once and record.start.tool not in but:
                record.start.arguments = None

    def order(self, scope: str) -> list[ev.Delivered]:
        return self._orders.get(scope, [])

    @property
    def holds_at_most_once(self) -> bool:
        return any(record.start.at_most_once for record in self.records.values())

    def record_behind(self, name: str) -> Record | None:
        """The record that answers a request. Those that share a key all have the first one's."""
        first = self.records.get(f"{name.rpartition('.')[0]}.0")
        return first if first and first.start.key is not None else self.records.get(name)

    def can_reattach(self, call: str) -> bool:
        return call in self.records and self.records[call].remote is not None

    def handle_after(self, turn: str) -> str | None:
        ending = self.records[turn].ending if turn in self.records else None
        return ending.handle if ending else None

    def must_match(self, scope: str, tools: Container[str]) -> dict[str, Record]:
        """The recorded calls that hold back any new at-most-once call with no key."""
        return {
            call: record
            for call, record in self.records.items()
            if (record.start.at_most_once or record.start.tool in tools)
            and (record.start.scope, record.start.key) == (scope, None)
            and not (record.released or record.never_arrived)
        }

    def why_unrecorded(self, tool: str, number: int, asked: Container[str]) -> str | None:
        """Explain, for the log only, why a resumed run has no record of a call."""
        if self.last_try is None or not self.last_try.resumed:
            return None
        if (earlier := self._by_position.get(number)) is None or earlier.tool != tool or earlier.call in asked:
            return "new"
        if earlier.call not in self.records:
            return "its conversation started over"
        return "other agent" if len(self._agents.get(tool, ())) > 1 else "changed prompt"

    def _last_turn(self, conversation: Conversation) -> Record | None:
        """The last turn that the vendor may know of, or that the script saw fail."""
        turns = (self.records[call] for call in reversed(self._turns.get(conversation, ())))
        return next((turn for turn in turns if turn.finished or not turn.never_arrived), None)

    def broken_conversations(self, scope: str) -> list[Conversation]:
        """Those with a turn that may have arrived, has no ending and cannot be re-attached."""
        last = {c: self._last_turn(c) for c in self._turns if c[0] == scope}
        return [c for c, turn in last.items() if turn and not turn.finished and not turn.remote]

    def why_start_over(self, conversation: Conversation, parent: str, lifetime: float | None, now: float) -> str | None:
        """Say why the turn after ``parent`` cannot be sent, if it cannot."""
        last = self._last_turn(conversation)
        if last is None or last.ending is None or last.start.call != parent:
            return "the agent's history holds a turn that the script has not seen"
        turns = (self.records[call] for call in reversed(self._turns[conversation]))
        used_at = next((turn.last_heard_of for turn in turns if not turn.never_arrived), now)
        if lifetime is not None and now - used_at > lifetime:
            return f"it was idle for over {lifetime:g} s, so the agent may have forgotten it"
        return None


def _followed_by(order: list[ev.Delivered], other: list[ev.Delivered]) -> list[ev.Delivered]:
    done = {call for delivery in order for call in delivery.calls}
    rest = (replace(delivery, calls=[call for call in delivery.calls if call not in done]) for delivery in other)
    return order + [delivery for delivery in rest if delivery.calls]


class Opening(NamedTuple):
    """How a try begins, and the sentence that tells the user."""

    action: Literal["first", "resume", "restart", "refuse"]
    cleared: bool
    reason: str


def open_try(history: History, try_number: int, max_tries: int, on_clear: OnClear, guarded: bool) -> Opening:
    """Decide whether a durable try resumes. ``guarded`` says that it has at-most-once tools."""
    last = history.last_try
    # A retry leaves max_tries alone; a clear raises it, and is the only way past it.
    cleared = last is not None and (max_tries != last.max_tries or try_number > last.max_tries + 1)
    if history.damage:
        action: Literal["refuse", "restart"] = "refuse" if guarded or history.holds_at_most_once else "restart"
        return Opening(action, cleared, f"The journal cannot be read whole: {history.damage[0]}.")
    if history.first_try is None:
        return Opening("first", cleared, "There is no journal yet, so every call is sent.")
    if not cleared:
        return Opening("resume", cleared, "This is a retry, so it resumes the journal.")
    state = "after it succeeded" if history.succeeded else "before it had succeeded"
    if history.holds_at_most_once:
        reason = f"The task was cleared {state}. It resumes, as its journal holds at-most-once calls."
        return Opening("resume", cleared, reason)
    if on_clear == "resume" or (on_clear == "auto" and not history.succeeded):
        reason = f'The task was cleared {state}, and resumes the journal; on_clear="restart" would not.'
        return Opening("resume", cleared, reason)
    reason = f'The task was cleared {state}, and starts afresh; on_clear="resume" would replay its calls.'
    return Opening("restart", cleared, reason)


class Action(Enum):
    REPLAY = auto()
    SEND = auto()
    REATTACH = auto()
    ASK_A_PERSON = auto()


def decide(record: Record, mode: ev.Mode, *, misfit: bool, paid_for: bool) -> tuple[Action, str]:
    """
    Decide what to do with a call that has a record, and say why.

    :param misfit: The recorded answer does not fit today's ``output_type``.
    :param paid_for: This very run got the ending, and may reuse it whatever the mode.
    """
    if record.finished and mode == "default" and not paid_for:
        return Action.SEND, "not replayable"
    if isinstance(record.ending, ev.CallAnswered) and not misfit:
        return Action.REPLAY, "answered"
    if record.remote and not record.finished and mode != "default":
        return Action.REATTACH, "in flight"
    if mode == "at_most_once" and not record.never_arrived:
        return Action.ASK_A_PERSON, why_unknown(record)
    if record.finished and (record.stands or record.pinned or paid_for):
        return Action.REPLAY, "caught"
    outcome = record.ending.outcome if isinstance(record.ending, ev.CallFailed) else None
    if record.ending is None or outcome in ("abandoned", "lost"):
        return Action.SEND, "in flight"
    return Action.SEND, "not sent before" if outcome in ("unsent", "throttled") else "failed before"


def needs_a_person(record: Record, mode: ev.Mode) -> bool:
    """Whether a call that has just ended leaves an at-most-once outcome unknown."""
    if mode != "at_most_once" or record.never_arrived:
        return False
    if isinstance(record.ending, ev.CallFailed):
        return not (record.remote and record.ending.outcome in ("transient", "abandoned"))
    return record.ending is None or record.ending.misfit is not None


def why_unknown(record: Record) -> str:
    if isinstance(record.ending, ev.CallAnswered):
        return "it answered, but not as output_type asks. If the type is at fault, correct it and settle nothing"
    if record.ending is None or record.ending.outcome == "abandoned":
        return "it was in flight when its try ended"
    return record.ending.error


class DeliveryOrder:
    """Chooses which of the results that are ready the script gets next."""

    def __init__(self, recorded: Iterable[ev.Delivered], worth_keeping: Callable[[str], bool]) -> None:
        self._recorded = deque(recorded)
        # Past the last result that will be replayed, the old order would only make fresh answers wait.
        while self._recorded and not any(map(worth_keeping, self._recorded[-1].calls)):
            self._recorded.pop()
        self._expected = {call for delivery in self._recorded for call in delivery.calls}
        self._ready: set[str] = set()
        self._unordered: list[str] = []
        self._checked = 0  # How many calls of the first recorded delivery are known to be ready.

    def offer(self, call: str) -> None:
        if call in self._expected:
            self._ready.add(call)
        else:
            self._unordered.append(call)

    def take(self, coming: Container[str], busy: bool) -> tuple[list[str], float | None] | None:
        """
        Return the next delivery and its recorded time, if it has one. ``None`` means that there is none yet.

        :param coming: The calls that were asked for and may still end in this try.
        :param busy: Whether any call is queued or in flight.
        """
        while self._recorded:
            head = self._recorded[0]
            while self._checked < len(head.calls) and head.calls[self._checked] in self._ready:
                self._checked += 1
            if busy and any(head.calls[i] in coming for i in range(self._checked, len(head.calls))):
                return None
            here = [call for call in head.calls if call in self._ready]
            if not here and (self._unordered or busy or not self._ready):
                break
            self._recorded.popleft()
            self._checked = 0
            if not here:
                self._expected.difference_update(head.calls)
                continue
            if len(here) < len(head.calls):
                self._recorded.appendleft(replace(head, calls=[c for c in head.calls if c not in self._ready]))
            self._ready.difference_update(here)
            return here, head.at
        calls, self._unordered = self._unordered, []
        return (calls, None) if calls else None
