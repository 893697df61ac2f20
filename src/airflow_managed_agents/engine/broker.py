"""Gets each call of a script its result: from the journal, from an agent, or in a later try."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from airflow_managed_agents.engine import explain
from airflow_managed_agents.engine.call import UNDER_WAY, Call, State
from airflow_managed_agents.engine.inbox import Inbox
from airflow_managed_agents.engine.outcome import Failed, Outcome, Restart, Waiting
from airflow_managed_agents.engine.scope import Scope
from airflow_managed_agents.engine.stashed import Unread, is_stashed, recorded_result
from airflow_managed_agents.exceptions import AgentRejected, Reached, TransientAgentError
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay import rules
from airflow_managed_agents.replay.conversations import Conversation
from airflow_managed_agents.replay.holds import Group, Unmatched, is_reworded
from airflow_managed_agents.replay.identity import digest
from airflow_managed_agents.replay.record import CallRecord
from airflow_managed_agents.replay.rules import Action
from airflow_managed_agents.tools.prompt import Details, details_of
from airflow_managed_agents.toolsets.failures import Bucket, classify_by_type

T = TypeVar("T")
_UNSENT = (State.LOOKING, State.QUEUED, State.STARTING)


def consumed(items: list[T]) -> Iterator[T]:
    """Empty a list while iterating over it. A large fan-out's memory peaks while its calls are taken in."""
    items.reverse()
    while items:
        yield items.pop()


def _can_be_stopped(call: Call) -> bool:
    if call.conversation or call.followers or call.met_outage or call.in_doubt:
        return False
    if call.at_most_once:
        return call.state in (State.WITHHELD, State.LOOKING) or (call.state is State.QUEUED and not call.remote)
    return call.state in (State.WITHHELD, State.LOOKING, State.QUEUED, State.STARTING, State.SENT)


def holders_of(held: Iterable[Call], unmatched: Unmatched) -> list[CallRecord]:
    return unmatched.records(g for call in held for g in unmatched.holding(call.tool.name, call.arguments, call.key))


class Broker:
    """
    Serves one pass over a script. :func:`rules.decide` says what to do with a call, and this class does it.

    :param paid: The identities that this script has had a result for in this try, over all its passes.
    """

    def __init__(self, scope: Scope, inbox: Inbox, paid: set[str]) -> None:
        self._scope, self._inbox, self._paid = scope, inbox, paid
        self._bus, self._history, self._dispatcher = scope.bus, scope.bus.history, scope.dispatcher
        self._asked: set[str] = set()
        self._occurrences: Counter[str] = Counter()
        #: The latest turn of each conversation, and each call that is parked or unknown. Both by identity.
        self._last_turns: dict[str | None, Call] = {}
        self._stuck: dict[str, Call] = {}
        #: The calls that are held, by a group of recorded calls that holds them.
        self.held: dict[Group, list[Call]] = {}
        self.withheld: dict[str, Call] = {}
        self._postponed: list[Call] = []
        #: The names of the calls that are under way.
        self.coming: set[str] = set()
        self.unmatched = scope.row.unmatched if scope.row else self._recorded_side_effects()
        #: Whether one of its at-most-once calls has reached its agent, in this try or another, and no ledger knows.
        self.acted = False
        #: Whether an agent has given it a result in this pass.
        self._is_under_way = False
        #: The keys of the at-most-once calls that were given the answer to other arguments.
        self.reworded: list[str] = []
        #: Once a conversation has to start over, nothing more is sent. Replay goes on, to find the others that must.
        self.restart: Restart | None = None
        #: The conversations that a failure in this pass has broken, and why. They start over together, once nothing
        #: else can move, since each new pass replays the whole script.
        self._broken: dict[Conversation, str] = {}
        #: A tool that has run in this pass, and that another pass might run again.
        self._unreplayable: str | None = None
        #: What the pass ends with, once it starts nothing new.
        self.halted: Outcome | None = None
        #: The number and line of each failure that the script was given. The sandbox names one only by its text.
        self.failed_on: dict[str, tuple[int, int | None]] = {}

    def _recorded_side_effects(self) -> Unmatched:
        catalog = self._scope.catalog
        return Unmatched(self._history.must_match(self._scope.name, catalog.at_most_once).values(), catalog.agents)

    def accept(self, calls: list[Call]) -> None:
        """Take all that the script asked for between two deliveries."""
        self._asked.update(call.identity for call in calls)
        for group in [group for call in calls for group in self.unmatched.match(call.identity, call.arguments)]:
            for call in self.held.pop(group, ()):
                self._reconsider(call)
        cancelled = self._history.cancellations.calls(self._scope.name)
        for call in consumed(calls):
            if call.is_remembered and not call.at_most_once:
                call.occurrence = self._occurrences[content := digest(call.tool.name, call.arguments, call.key)]
                self._occurrences[content] += 1
            before = self._last_turns.pop(call.parent, None)
            if call.conversation:
                self._last_turns[call.identity] = call
            if call.name in cancelled:
                self._move(call, State.WITHHELD)
                self.withheld[call.name] = call
            elif before is None or before.state in (State.ANSWERED, State.REPLAYED):
                self._consider(call)
            else:
                before.next_turn = call
                self._move(call, State.BEHIND if before.state in UNDER_WAY else State.PARKED)

    def cancel(self, calls: Collection[Call]) -> list[Call]:
        """
        Return those for which the script is to wait no longer: all but the at-most-once calls that may act.

        Some of them go on all the same. The next turn of a conversation must know what its history holds, another call
        may want the answer to a key, and a resend decides whether an outage has passed.
        """
        for call in calls:
            call.cancelled = call.cancelled or _can_be_stopped(call)
        ended = [call for call in calls if call.cancelled or not call.at_most_once]
        for call in ended:
            if call.state is State.WITHHELD:
                self._move(self.withheld.pop(call.name), State.DROPPED)
        self._dispatcher.cancel([call for call in ended if call.cancelled])
        return ended

    def release_withheld(self, *, but: Callable[[Call], bool]) -> bool:
        """The script has left its recorded path, so it may not cancel them this time. Return whether there were any."""
        released = [call for call in self.withheld.values() if not but(call)]
        for call in released:
            self._reconsider(self.withheld.pop(call.name))
        return bool(released)

    def release_postponed(self) -> None:
        postponed, self._postponed = self._postponed, []
        for call in postponed:
            self._reconsider(call)

    @property
    def can_defer(self) -> bool:
        return not (self.halted or self.restart or self._broken)

    def halt(self, outcome: Outcome, *, recall: bool = True) -> None:
        """Start nothing new. ``recall`` also keeps back the calls that only wait for their start to be stored."""
        self.halted = self.halted or outcome
        if self._has_calls_out:
            self._dispatcher.withdraw(self)
        self._inbox.stop_time()
        for call in self.left_behind() if recall else ():
            if call.state is State.STARTING:
                self._dispatcher.abandon(call, for_good=False)

    async def outwait_doubts(self) -> None:
        if self._has_calls_out:
            await self._dispatcher.outwait_doubts(self)

    def left_behind(self) -> list[Call]:
        return self._dispatcher.left_behind(self) if self._has_calls_out else []

    @property
    def _has_calls_out(self) -> bool:
        """Looking for them takes time for each call of the run, which a table's every row would spend."""
        return bool(self.coming) or self._dispatcher.is_probing

    def start_broken_over(self) -> bool:
        """Return whether any conversation was broken."""
        broken, self._broken = self._broken, {}
        for conversation, why in () if self.halted or self._stuck else broken.items():
            self._start_over(conversation, why)
        return bool(broken)

    def waiting(self) -> Waiting | None:
        """The calls that cannot get a result in this try, if there are any."""
        held = sorted((call for calls in self.held.values() for call in calls), key=lambda call: call.number)
        holders = [] if self._scope.row else holders_of(held, self.unmatched)  # Other rows may yet ask for them.
        return Waiting([*self._stuck.values(), *held], holders) if self._stuck or held else None

    def verdict(self, outcome: Outcome) -> Outcome:
        """The pass's outcome, given the calls that it leaves. No script can hide an outage or a hold by ending."""
        if isinstance(outcome, Failed):
            return replace(outcome, calls=list(self._stuck.values()))
        if isinstance(outcome, Restart) and not self._stuck:  # The next pass may lift a hold.
            return Failed(explain.no_rerun(outcome, self._unreplayable)) if self._unreplayable else outcome
        return self.waiting() or outcome

    @property
    def never_made(self) -> int:
        """How many of the script's calls have been neither sent nor replayed."""
        left = self.left_behind()
        sent = sum(call.state in (State.SENT, State.ABANDONED) for call in left if not call.probe)
        tried = sum(call.ending is not None or call.state is State.UNKNOWN for call in self._stuck.values())
        return max(self._inbox.unanswered_calls - sent - tried, 0)

    @property
    def met_an_outage(self) -> bool:
        """Whether an agent has failed in a way that no script can catch or mend."""
        return any(call.ending for call in self._stuck.values())

    def delayed(self, call: Call) -> None:
        self._inbox.hold_sleeps_for(call.name)

    def shared(self, call: Call) -> None:
        self.acted |= call.at_most_once and not call.tool.has_ledger

    def landed(self, call: Call) -> None:
        self._inbox.wake()
        found, call.found = call.found, None
        record = self._history.records.get(call.identity) if call.ending or found else None
        if found and found.sent is not None and found.sent != digest(call.arguments):
            self.reworded.append(call.key or "")
        kept = call.backoff is not None or (call.state is State.DOUBTED and call.error is not None)
        if call.tool.mode == "default" and call.ending and not (record and record.never_arrived):
            self._unreplayable = call.tool.name
        if record and ((found and found.is_unknown) or rules.needs_settling(record, call.tool.mode)):
            call.why = (found and call.ending and found.why) or rules.why_unknown(record)
            self._leave_unknown(call)
        elif call.failed_as("lost") or (call.error is None and call.state in _UNSENT and not found):
            self._reconsider(call)
        elif self.restart and kept and call.state is not State.ABANDONED:
            self._reconsider(call)  # The next pass has its retry, or judges it.
        elif call.ending and call.error is None:
            self._resolve(call, State.ANSWERED, call.result, stored=False)
        elif call.error is None or call.state in (State.RECALLED, State.ABANDONED):
            self._move(call, State.DROPPED)
        else:
            self._fail(call, call.error)

    def rejoin(self, call: Call, leader: Call) -> None:
        if leader.state is State.PARKED and leader.error:
            self._fail(call, leader.error)
            return
        if leader.state is State.ANSWERED:
            self._paid.add(call.identity)
        self._reconsider(call)

    def _move(self, call: Call, state: State) -> None:
        call.move(state)
        (self.coming.add if state in UNDER_WAY else self.coming.discard)(call.name)
        if state is State.DROPPED:
            self._inbox.hold_no_sleeps_for(call.name)

    def _reconsider(self, call: Call) -> None:
        self._move(call, State.ASKED)
        self._consider(call)

    def _consider(self, call: Call) -> None:
        if self.halted or call.cancelled:
            self._move(call, State.DROPPED)
        elif call.identity in self._stuck:
            self._park(call)
        elif leader := self._dispatcher.active.get(call.identity):
            leader.followers = leader.followers or []
            leader.followers.append(call)
            for each in leader, call:
                each.owner.shared(each)
            self._move(call, State.FOLLOWING)
        else:
            self._decide(call, self._history.records.get(call.identity))

    def _decide(self, call: Call, record: CallRecord | None) -> None:
        tool, turns = call.tool, self._history.conversations
        conversation = (call.scope, tool.name, call.conversation or "")
        result = recorded_result(call, record.ending) if record and record.ending and record.finished else None
        holding = self._holding(call)
        answered = record is not None and isinstance(record.ending, ev.CallAnswered)
        was_queued = record is not None and record.ending is not None and call.identity in self._scope.waking.sends
        action, call.why = rules.decide(
            record.as_seen_with_details() if record and call.details else record,
            tool.mode,
            misfit=answered and isinstance(result, Exception),
            paid_for=call.identity in self._paid or bool(answered and record and record.this_try and call.key),
            carried=record is not None and self._scope.carries(record) and not was_queued,
            could_repeat=bool(holding),
            cannot_continue=call.parent
            and turns.why_start_over(conversation, call.parent, tool.conversation_lifetime, self._bus.now()),
        )
        if action is Action.REPLAY and record:
            self._replay(call, record, result)
        elif action is Action.SETTLE and (self.restart or not call.tool.has_ledger):
            self._leave_unknown(call)
        elif action is Action.HOLD:
            self._move(call, State.HELD)
            self.held.setdefault(holding[0], []).append(call)
        elif action is Action.PARK and record and isinstance(ending := record.ending, ev.CallFailed):
            call.ending, text = ending, ending.error.removeprefix("TransientAgentError: ")
            self._fail(call, TransientAgentError(text, reached=Reached(ending.reached)))
        elif self._scope.recap.is_on and action is not Action.SETTLE:
            self._move(call, State.POSTPONED)
            self._postponed.append(call)
        elif action is Action.START_OVER and call.was_kept and not self.restart:
            self._broken[conversation] = "a turn failed, and may have arrived"
            self._set_aside(call, State.PARKED)
        elif action is Action.START_OVER or self.restart:
            # It still counts as coming, so that no recorded delivery is passed over for lack of it.
            call.move(State.DROPPED)
            self.coming.add(call.name)
            if action is Action.START_OVER:
                self._start_over(conversation, call.why or "")
        else:
            if call.parent:
                call.handle = turns.handle_after(call.parent)
                call.expires_at = turns.expiry(conversation, tool.conversation_lifetime)
            self._dispatch(call, record, action)

    def _dispatch(self, call: Call, record: CallRecord | None, action: Action) -> None:
        if self._scope.recap.is_woken and record and record.start.number == call.number and not call.starts:
            # It has borrowed the number of a record that it was expected to replay, or to go on with.
            call.number = call.number if self._scope.carries(record) else self._bus.next_number()
        call.why = call.why or self._history.why_unrecorded(call.tool.name, call.number, self._asked)
        call.remote = record.remote if record and action in (Action.REATTACH, Action.RESUME) else None
        call.setbacks = record.outages if record else 0
        call.continues = self._is_under_way if self._scope.row else call.continues
        if sent := self._scope.waking.sends.pop(call.identity, None):
            call.starts, call.met_outage, call.why = sent[0], bool(sent[2]), None
            call.backoff = 0.0 if sent[1] else None
            if call.met_outage:
                self.delayed(call)
        if record and action is Action.RESUME:
            call.waited, call.look = (
                max(self._bus.now() - record.start.at, 0.0),
                self._scope.waking.look_at(call.identity),
            )
            self._inbox.look_first_at(call.name, call.look)
            self._move(call, State.QUEUED)
            self._dispatcher.resume(call)
            return
        looks, call.in_doubt = call.is_remembered and not call.remote, action is Action.SETTLE
        self._move(call, State.LOOKING if looks else State.QUEUED)
        (self._dispatcher.look_up if looks else self._dispatcher.submit)(call)

    def _holding(self, call: Call) -> list[Group]:
        if not (call.at_most_once and self.unmatched):
            return []
        return self.unmatched.holding(call.tool.name, call.arguments, call.key)

    def _start_over(self, conversation: Conversation, why: str) -> None:
        scope, tool, name = conversation
        self._bus.emit(ev.ConversationRestarted(scope=scope, tool=tool, conversation=name, why=why))
        if self.restart:
            self.restart.conversations.append(conversation)
        else:
            self.restart = Restart([conversation], why)
            self._dispatcher.withdraw(self)
            self._inbox.stop_time()

    def _replay(self, call: Call, record: CallRecord, result: Any) -> None:
        event = ev.CallReplayed(call=call.identity, number=call.number, tool=call.tool.name, line=call.line)
        if isinstance(result, Exception):
            event.outcome = "rejected" if isinstance(result, AgentRejected) else "failed"
        is_saved = not (record.this_try or call.identity in self._paid or self._scope.recap.is_on)
        if is_saved and (ending := record.ending):
            event.seconds = ending.seconds
            event.input_tokens, event.output_tokens = ending.input_tokens, ending.output_tokens
            self._scope.budget.replayed(call, ending.input_tokens + ending.output_tokens)
        if call.key and call.at_most_once and is_reworded(record, call.arguments):
            self.reworded.append(call.key)
        if call.tool.mode == "default" and self._history.is_carried(record) and not record.never_arrived:
            self._unreplayable = call.tool.name
        event.scope = call.scope if self._scope.row else ""
        self._scope.recap.emit(event, repeats=True)
        self._resolve(call, State.REPLAYED, result, stored=not record.this_try or self._history.is_carried(record))

    def _resolve(self, call: Call, state: State, result: Any, *, stored: bool) -> None:
        self._move(call, state)
        if isinstance(result, Exception):
            self.failed_on[str(result)] = call.number, call.line
        elif call.details:
            result = self._with_details(call, result)
        self._paid.add(call.identity)
        self._is_under_way |= state is State.ANSWERED
        arrived = getattr(result, "reached", None) is not Reached.NO
        self.acted |= call.at_most_once and arrived and not call.tool.has_ledger
        if not (self._scope.policy.rereads or call.key):
            self._history.records.pop(call.identity, None)
        self._inbox.put(call.name, result, stored=stored)
        if not isinstance(result, Exception):
            self._dispatcher.note_answer(call)
        if call.next_turn:
            self._reconsider(call.next_turn)

    def _with_details(self, call: Call, output: Any) -> Details | Unread:
        record = self._history.records.get(call.identity)
        answered = record.ending if record else call.ending  # A conversation that starts over loses its records.
        assert isinstance(answered, ev.CallAnswered)
        agent = (record and record.agent) or call.tool.agent
        return Unread(call.tool, answered, agent) if is_stashed(answered) else details_of(output, answered, agent)

    def _fail(self, call: Call, error: Exception) -> None:
        """With a journal, the other branches go on after a transient failure, since the retry replays their work."""
        call.error = error
        self._park(call)
        if not self._scope.policy.durable or classify_by_type(error).bucket is Bucket.TERMINAL:
            self.halt(Failed(error, call.line, failed_call=call.number))

    def _leave_unknown(self, call: Call) -> None:
        why = call.why or ""
        event = ev.OutcomeUnknown(call=call.identity, number=call.number, tool=call.tool.name, reason=why)
        self._scope.recap.emit(event)
        self._park(call, State.UNKNOWN)

    def _park(self, call: Call, state: State = State.PARKED) -> None:
        """Leave a call, and the turns behind it, for another try."""
        self._stuck.setdefault(call.identity, call)
        self._set_aside(call, state)

    def _set_aside(self, call: Call, state: State) -> None:
        self._move(call, state)
        while call.next_turn:
            self._move(call := call.next_turn, State.PARKED)
        # If sleeps went on ending, a loop that polls for this call would never stop, and a timeout on it would turn
        # the outage into a result.
        self._inbox.stop_time()
