"""Gets each call of a script its result: from the journal, from an agent, or in a later try."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from airflow_managed_agents.exceptions import AgentRejected
from airflow_managed_agents.toolsets.common_ai import mask_secrets
from airflow_managed_agents.toolsets.failures import Bucket, classify_by_type
from airflow_managed_agents.workflow import events as ev
from airflow_managed_agents.workflow import explain, replay
from airflow_managed_agents.workflow.dispatch import Call
from airflow_managed_agents.workflow.inbox import Inbox
from airflow_managed_agents.workflow.replay import Action
from airflow_managed_agents.workflow.script import Script
from airflow_managed_agents.workflow.tools import Request, Tool

if TYPE_CHECKING:
    from airflow_managed_agents.workflow.run import Run


T = TypeVar("T")


def consumed(items: list[T]) -> Iterator[T]:
    """Empty a list while iterating over it. A large fan-out's memory peaks while its requests are taken."""
    items.reverse()
    while items:
        yield items.pop()


class StartOver(Exception):
    """A conversation had to be forgotten, so the script must run again from its first line."""


@dataclass(slots=True, eq=False)
class Wish:
    """A call that the script awaits. ``name`` is the same as ``call`` unless an earlier wish has its key."""

    name: str
    call: str
    number: int
    tool: Tool
    request: Request
    line: int | None
    #: How many deliveries the script had seen.
    seen: int
    parent: str | None = None
    next_turn: "Wish | None" = None
    resolved: bool = False


class Broker:
    """
    Serves one pass over a script. What to do is decided in :mod:`replay`; this class carries it out.

    A wish ends with its result in the inbox, or is parked for the next try, or is held behind a recorded
    at-most-once call that the script has not asked for yet.

    :param paid: The calls that this script has already been answered for in this try, over all its passes.
    """

    def __init__(self, run: "Run", script: Script, scope: str, inbox: Inbox, paid: set[str]) -> None:
        self._run, self._script, self._scope, self._inbox, self._paid = run, script, scope, inbox, paid
        self._history, self._dispatcher = run.history, run.dispatcher
        self._listener = self._on_call_over  # One bound method for all calls.
        self._asked: set[str] = set()
        self._live: dict[str, list[Wish]] = {}
        self._last_turns: dict[tuple[str, str], Wish] = {}
        self._parked: dict[str, Exception] = {}
        self._unknown: list[ev.OutcomeUnknown] = []
        #: The wishes that may still get a result in this try.
        self.coming: set[str] = set()
        self.unmatched = run.history.must_match(scope, run.catalog.at_most_once)
        self.held: list[Wish] = []
        self.halted: Exception | None = None
        #: The line of each catchable failure, by its text.
        self.failed_on: dict[str, int | None] = {}

    @property
    def busy(self) -> bool:
        """Whether any call is queued or in flight."""
        return bool(self._live)

    def accept(self, wishes: list[Wish]) -> None:
        """Take all that the script asked for between two deliveries."""
        for wish in wishes:
            self._asked.add(wish.call)
            self.unmatched.pop(wish.call, None)
        if not self.unmatched:
            held, self.held = self.held, []
            self._consider_all(held)
        for wish in consumed(wishes):
            conversation = wish.request.conversation
            before = conversation and self._last_turns.get((wish.tool.name, conversation))
            if conversation:
                self._last_turns[wish.tool.name, conversation] = wish
            if before and not before.resolved:
                before.next_turn = wish
                if before.name in self.coming:
                    self.coming.add(wish.name)
            else:
                self._consider(wish)

    def halt(self, error: Exception, *, recall: bool = True) -> None:
        """Start nothing new. ``recall`` also keeps back the calls that only wait for their mark to be stored."""
        self.halted = self.halted or error
        self._dispatcher.withdraw(self._on_call_over)
        self._inbox.stop_time()
        if recall:
            for call in self.in_flight():
                if not call.left:
                    self._dispatcher.abandon(call, for_good=False)

    def in_flight(self) -> list[Call]:
        """The calls in flight that no other script waits for."""
        return self._dispatcher.in_flight(self._on_call_over)

    def worst(self, error: Exception | None) -> Exception | None:
        """The error to end with. Nothing outranks an unknown outcome, and no script can hide an outage or a hold."""
        if self._unknown:
            return explain.unknown_outcome(self._unknown, self._history, self._run.command)
        if error is None or isinstance(error, StartOver):
            error = next(iter(self._parked.values()), error)
        if error is None and self.held:
            tool, arguments = self.held[0].tool.name, mask_secrets(self.held[0].request.arguments)
            return explain.diverged(tool, arguments, list(self.unmatched.values()), self._run.command)
        return error

    def _consider_all(self, wishes: Iterable[Wish]) -> None:
        for wish in wishes:
            self.coming.discard(wish.name)
            self._consider(wish)

    def _consider(self, wish: Wish) -> None:
        """Answer a wish from the journal, or get its call under way."""
        if self.halted:
            return
        if wish.call in self._parked:
            self._park(wish)
        elif call := self._dispatcher.active.get(wish.call):
            if wish.call not in self._live:
                call.listeners.append(self._on_call_over)
            self._expect(wish)
        elif record := self._history.records.get(wish.call):
            self._consider_recorded(wish, record)
        else:
            self._send(wish, self._history.why_unrecorded(wish.tool.name, wish.number, self._asked))

    def _consider_recorded(self, wish: Wish, record: replay.Record) -> None:
        result = wish.tool.result_of(record.ending) if record.ending and record.finished else None
        answered = isinstance(record.ending, ev.CallAnswered)
        action, why = replay.decide(
            record,
            wish.tool.mode,
            misfit=answered and isinstance(result, Exception),
            paid_for=wish.call in self._paid or (answered and record.this_try and wish.request.key is not None),
        )
        if action is Action.REPLAY:
            self._replay(wish, record, result)
        elif action is Action.ASK_A_PERSON:
            self._ask_a_person(wish, why)
        else:
            self._send(wish, why, record.outages, record.remote if action is Action.REATTACH else None)

    def _replay(self, wish: Wish, record: replay.Record, result: Any) -> None:
        event = ev.CallReplayed(call=wish.call, number=wish.number, tool=wish.tool.name, line=wish.line)
        if isinstance(result, Exception):
            event.outcome = "rejected" if isinstance(result, AgentRejected) else "failed"
        if not record.this_try and wish.call not in self._paid and (ending := record.ending):
            event.seconds = ending.seconds
            event.input_tokens, event.output_tokens = ending.input_tokens, ending.output_tokens
            self._run.budget.tokens += ending.input_tokens + ending.output_tokens
        self._run.emit(event)
        self._resolve(wish, result, stored=not record.this_try)

    def _send(self, wish: Wish, why: str | None, outages: int = 0, remote: ev.RemoteRunStarted | None = None) -> None:
        tool, request = wish.tool, wish.request
        at_most_once = tool.mode == "at_most_once"
        if at_most_once and request.key is None and remote is None and self.unmatched:
            self.held.append(wish)
            return
        conversation = request.conversation and mask_secrets(request.conversation)
        handle = None
        if conversation and wish.parent:
            key = (self._scope, tool.name, conversation)
            lifetime = tool.conversation_lifetime
            if not remote and (cause := self._history.why_start_over(key, wish.parent, lifetime, time.time())):
                self._run.emit(ev.ConversationRestarted(scope=key[0], tool=key[1], conversation=key[2], why=cause))
                self.halt(StartOver(key))
                return
            handle = self._history.handle_after(wish.parent)
        masked = {name: mask_secrets(value) for name, value in request.arguments.items()}
        start = ev.CallStarted(
            call=wish.call,
            number=wish.number,
            tool=tool.name,
            scope=self._scope,
            line=wish.line,
            arguments=request.arguments if masked == request.arguments else masked,
            key=request.key and mask_secrets(request.key),
            conversation=conversation,
            parent=wish.parent,
            at_most_once=at_most_once,
            seen=wish.seen,
            reattached=remote is not None,
            why=why,
        )
        call = Call(tool, start, request.arguments, request.key, [self._listener], handle, remote, outages)
        self._dispatcher.submit(call)
        self._expect(wish)

    def _expect(self, wish: Wish) -> None:
        self._live.setdefault(wish.call, []).append(wish)
        self.coming.add(wish.name)

    def _on_call_over(self, call: Call) -> None:
        first, *sharing = self._live.pop(call.start.call)
        self._inbox.wake()
        record = self._history.records.get(first.call) if call.ending else None
        if record and replay.needs_a_person(record, first.tool.mode):
            self._ask_a_person(first, replay.why_unknown(record))
        elif isinstance(call.ending, ev.CallFailed) and call.ending.outcome == "lost":
            self._consider(first)
        elif call.error is None:
            self._resolve(first, call.result, stored=False)
        elif not (call.abandoned and self.halted):
            self._on_error(first, call.error)
        self._consider_all(sharing)

    def _on_error(self, wish: Wish, error: Exception) -> None:
        # The calls that were left for an agent that is down all share its last error.
        if not any(note.startswith("In call ") for note in getattr(error, "__notes__", ())):
            error.add_note(f"In call {wish.number}, of {wish.tool.name}{self._script.quote(wish.line)}")
        self._parked[wish.call] = error
        self._park(wish)
        if not self._run.keeps_results or classify_by_type(error).bucket is Bucket.TERMINAL:
            self.halt(error)

    def _ask_a_person(self, wish: Wish, reason: str) -> None:
        event = ev.OutcomeUnknown(call=wish.call, number=wish.number, tool=wish.tool.name, reason=reason)
        self._run.emit(event)
        self._unknown.append(event)
        self._parked[wish.call] = RuntimeError(reason)
        self._park(wish)

    def _resolve(self, wish: Wish, result: Any, *, stored: bool) -> None:
        wish.resolved = True
        if isinstance(result, Exception):
            self.failed_on[str(result)] = wish.line
        self._paid.add(wish.call)
        self.coming.discard(wish.name)
        self._inbox.put(wish.name, result, stored=stored)
        if wish.next_turn:
            self._consider(wish.next_turn)

    def _park(self, wish: Wish | None) -> None:
        """Leave a branch for the next try."""
        while wish:
            self.coming.discard(wish.name)
            wish = wish.next_turn
        # Otherwise a loop that polls for the parked branch would never end, and a timeout on it would turn the
        # outage into a result.
        self._inbox.stop_time()
