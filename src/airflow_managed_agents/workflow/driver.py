"""One pass over a script: takes what it asks for, and gives it results until it ends or nothing can move."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from airflow_managed_agents.exceptions import AgentFailed, AgentRejected
from airflow_managed_agents.text import counted, one_line
from airflow_managed_agents.toolsets.common_ai import mask_secrets
from airflow_managed_agents.toolsets.failures import Bucket, classify_by_type
from airflow_managed_agents.workflow import events as ev
from airflow_managed_agents.workflow import explain, replay
from airflow_managed_agents.workflow.budgets import too_many_failures
from airflow_managed_agents.workflow.dispatch import Call
from airflow_managed_agents.workflow.errors import JournalUnavailable
from airflow_managed_agents.workflow.instrument import instrument
from airflow_managed_agents.workflow.replay import Action
from airflow_managed_agents.workflow.sandbox import Ask, Sandbox, Sleep, Step
from airflow_managed_agents.workflow.script import Script
from airflow_managed_agents.workflow.tools import Request, Tool

if TYPE_CHECKING:
    from airflow_managed_agents.workflow.run import Run

# How long a stopped task waits for an at-most-once call to be stored, and for the others to be cancelled.
_AT_MOST_ONCE_GRACE = 30.0
_CANCEL_GRACE = 1.0


class StartOver(Exception):
    """A conversation had to be forgotten, so the script must run again from its first line."""


@dataclass(slots=True, eq=False)
class _Wish:
    """A call that the script awaits. ``name`` is the same as ``call`` unless an earlier wish has its key."""

    name: str
    call: str
    number: int
    tool: Tool
    request: Request
    line: int | None
    seen: int
    parent: str | None = None
    next_turn: "_Wish | None" = None
    resolved: bool = False


class Driver:
    """
    Holds the state of one pass. What to do is decided in :mod:`replay`; this class carries it out.

    :param paid: The calls that this script has already been answered for in this try, over all its passes.
    """

    def __init__(self, run: "Run", script: Script, scope: str, sandbox: Sandbox, paid: set[str]) -> None:
        self._run, self._script, self._scope, self._sandbox, self._paid = run, script, scope, sandbox, paid
        self._history, self._dispatcher = run.history, run.dispatcher
        self._identities = replay.Identities(scope)
        self._order = replay.DeliveryOrder(run.history.order(scope), self._will_be_replayed)
        self._clock = run.started_at
        self._deliveries = self._finished = self._failures = 0
        self._latest_failure: Exception | None = None
        self._failed_on: dict[str, int | None] = {}  # The line of each catchable failure, by its text.
        #: The calls that this pass took from the budget.
        self.spent: Counter[str] = Counter()

        self._futures: dict[str, int] = {}  # All that the script still waits for.
        self._results: dict[str, Any] = {}  # Those of them that are ready,
        self._unstored: set[str] = set()  # and of these, the ones that may not be in the journal yet.
        self._coming: set[str] = set()
        self._asked: set[str] = set()
        self._live: dict[str, list[_Wish]] = {}
        self._sleeps: dict[str, asyncio.TimerHandle] = {}
        self._last_turns: dict[tuple[str, str], _Wish] = {}
        self._unmatched = run.history.must_match(scope, run.catalog.at_most_once)
        self._held: list[_Wish] = []

        self._parked: dict[str, Exception] = {}
        self._unknown: list[ev.OutcomeUnknown] = []
        self._halted: Exception | None = None
        self._ending: ev.ScriptEnded | None = None
        self._changed = asyncio.Event()

    async def drive(self, inputs: dict[str, Any]) -> Any:
        try:
            try:
                result = await self._converse(inputs)
            except Exception as error:
                self._halt(error)
                self._run.emit(self._ending or ev.ScriptEnded(scope=self._scope, outcome="halted"))
                await self._wind_down(finish=self._run.keeps_results or isinstance(error, StartOver))
                if (worse := self._worst(error)) and worse is not error:
                    raise worse from (None if isinstance(error, StartOver) else error)
                raise
            self._halt(None)
            await self._wind_down(finish=False)
            if failure := self._worst(None):
                raise failure
            self._run.emit(ev.ScriptEnded(scope=self._scope, outcome="returned"))
            return result
        except asyncio.CancelledError:
            await self._stop()
            raise

    # The script's side.

    async def _converse(self, inputs: dict[str, Any]) -> Any:
        run = self._run
        program = instrument(self._script, sorted(run.catalog.names))
        step = await self._sandbox.start(program, inputs, run.seed + self._scope, self._clock, run.budget.calls_left)
        while True:
            if step.printed:
                run.emit(ev.Printed(text=mask_secrets(step.printed)))
            if self._halted:
                raise self._halted
            if step.raised:
                # An `except` clause that does not match takes the blame in Monty's traceback.
                if origin := self._failed_on.get(step.raised.message):
                    step.raised.lines = [*step.raised.lines, origin]
                line = step.raised.lines[-1] if step.raised.lines else None
                self._ending = ev.ScriptEnded(scope=self._scope, outcome="raised", line=line)
                raise explain.raised(self._script, step.raised)
            self._take(step)
            if step.done:
                return await self._conclude(step.result)
            self._dispatcher.pump()
            results = await (self._next_delivery() if step.blocked_for is None else self._block(step.blocked_for))
            step = await self._sandbox.deliver(results, self._clock, run.budget.calls_left)

    def _take(self, step: Step) -> None:
        """Accept all of a step's requests or none, so that a wrong one costs nothing."""
        requests = [(ask, *self._bind(ask)) for ask in step.asks]
        self._run.budget.check(Counter(tool for _, tool, _ in requests))
        for sleep in step.sleeps:
            self._sleep(sleep)
        for wish in [self._wish(*request) for request in requests]:
            conversation = wish.request.conversation
            before = conversation and self._last_turns.get((wish.tool.name, conversation))
            if conversation:
                self._last_turns[wish.tool.name, conversation] = wish
            if before and not before.resolved:
                before.next_turn = wish
                if before.name in self._coming:
                    self._coming.add(wish.name)
            else:
                self._consider(wish)
        if self._held and not self._unmatched:
            held, self._held = self._held, []
            for wish in held:
                self._consider(wish)

    def _bind(self, ask: Ask) -> tuple[Tool, Request]:
        if error := explain.stray_coroutine(self._script, (ask.args, ask.kwargs), ask.line):
            raise error
        if (tool := self._run.catalog.tools.get(ask.tool)) is None:
            message = f"NameError: {one_line(ask.tool)} is not available in this run: its `when` said no."
            raise self._script.error(message, ask.line)
        try:
            return tool, tool.bind(ask.args, ask.kwargs)
        except (TypeError, ValueError) as error:
            raise self._script.error(f"TypeError: {tool.name}: {one_line(str(error))}.", ask.line) from None

    def _wish(self, ask: Ask, tool: Tool, request: Request) -> _Wish:
        parent = None
        if request.key is not None:
            name, call = self._identities.keyed(tool.name, request.key)
        else:
            name, parent = self._identities.call(tool.name, tool.agent, request.arguments, request.conversation)
            call = name
        wish = _Wish(name, call, self._run.next_number(), tool, request, ask.line, self._deliveries, parent)
        self._futures[name] = ask.future
        self._asked.add(call)
        self._unmatched.pop(call, None)
        self._run.budget.calls[tool.name] += 1
        self.spent[tool.name] += 1
        self._run.emit(ev.CallQueued(call=call, number=wish.number, tool=tool.name))
        return wish

    def _sleep(self, sleep: Sleep) -> None:
        name = self._identities.sleep(sleep.seconds)
        self._futures[name] = sleep.future
        if name in self._history.slept:
            self._offer(name, None)
        elif not self._parked:
            self._sleeps[name] = asyncio.get_running_loop().call_later(sleep.seconds, self._wake, name)

    def _wake(self, name: str) -> None:
        del self._sleeps[name]
        self._run.emit(ev.Slept(sleep=name))
        self._offer(name, None)

    async def _block(self, seconds: float) -> dict[int, Any]:
        if (name := self._identities.sleep(seconds)) not in self._history.slept:
            until = asyncio.get_running_loop().time() + seconds
            with suppress(TimeoutError):
                async with asyncio.timeout_at(until):
                    while not self._halted:
                        await self._wait_for_change()
                    raise self._halted
            self._run.emit(ev.Slept(sleep=name))
        self._clock += seconds
        return {}

    async def _next_delivery(self) -> dict[int, Any]:
        while True:
            if self._halted:
                raise self._halted
            if delivery := self._order.take(self._coming, busy=bool(self._live)):
                break
            if not self._live and not self._sleeps:
                raise self._worst(None) or self._diverged()
            await self._wait_for_change()
        names, recorded_at = delivery
        results = {self._futures.pop(name): self._results.pop(name) for name in names}
        failures = [result for result in results.values() if isinstance(result, Exception)]
        self._finished += sum(not replay.is_sleep(name) for name in names)
        self._failures += len(failures)
        self._judge_failures(failures[-1] if failures else None)
        self._clock = max(self._clock, time.time() if recorded_at is None else recorded_at)
        self._deliveries += 1
        self._run.emit(ev.Delivered(scope=self._scope, at=self._clock, calls=names, failures=len(failures)))
        if not self._unstored.isdisjoint(names):
            self._unstored.clear()
            await self._run.commit()
        return results

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _judge_failures(self, latest: Exception | None, *, final: bool = False) -> None:
        self._latest_failure = latest or self._latest_failure
        if self._latest_failure is None:
            return
        if problem := too_many_failures(self._run.options, self._failures, self._finished, final=final):
            self._ending = ev.ScriptEnded(scope=self._scope, outcome="raised")
            kind = AgentRejected if isinstance(self._latest_failure, AgentRejected) else AgentFailed
            raise kind(f"{one_line(str(self._latest_failure))}\n{problem}")

    async def _conclude(self, value: Any) -> Any:
        self._dispatcher.withdraw(self._on_call_over)
        result = await explain.checked_result(self._script, self._sandbox, value)
        self._judge_failures(None, final=True)
        if left := sum(not replay.is_sleep(name) and name not in self._results for name in self._futures):
            text = f"The script ended without waiting for {counted(left, 'call')}, which may not have been sent."
            self._run.emit(ev.Notice(text=text, warning=True))
        if self._unmatched:
            text = f"The script no longer makes {counted(len(self._unmatched), 'recorded at-most-once call')}."
            self._run.emit(ev.Notice(text=text, warning=True))
        return result

    # The calls' side.

    def _will_be_replayed(self, name: str) -> bool:
        if (record := self._history.records.get(name)) is None:
            return False
        tool = self._run.catalog.tools.get(record.start.tool)
        return name in self._paid or (tool is not None and tool.mode != "default")

    def _consider(self, wish: _Wish) -> None:
        """Answer a wish from the journal, or get its call under way."""
        if self._halted:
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

    def _consider_recorded(self, wish: _Wish, record: replay.Record) -> None:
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
            self._send(wish, why, record, record.remote if action is Action.REATTACH else None)

    def _replay(self, wish: _Wish, record: replay.Record, result: Any) -> None:
        event = ev.CallReplayed(call=wish.call, number=wish.number, tool=wish.tool.name, line=wish.line)
        if isinstance(result, Exception):
            event.outcome = "rejected" if isinstance(result, AgentRejected) else "failed"
        if record.this_try:
            self._unstored.add(wish.name)
        elif wish.call not in self._paid and (ending := record.ending):
            event.seconds = ending.seconds
            event.input_tokens, event.output_tokens = ending.input_tokens, ending.output_tokens
            self._run.budget.tokens += ending.input_tokens + ending.output_tokens
        self._run.emit(event)
        self._resolve(wish, result)

    def _send(
        self,
        wish: _Wish,
        why: str | None,
        record: replay.Record | None = None,
        remote: ev.RemoteRunStarted | None = None,
    ) -> None:
        tool, request = wish.tool, wish.request
        at_most_once = tool.mode == "at_most_once"
        if at_most_once and request.key is None and remote is None and self._unmatched:
            self._held.append(wish)
            return
        conversation = request.conversation and mask_secrets(request.conversation)
        handle = None
        if conversation and wish.parent:
            key = (self._scope, tool.name, conversation)
            now = time.time()
            if not remote and (
                cause := self._history.why_start_over(key, wish.parent, tool.conversation_lifetime, now)
            ):
                self._run.emit(ev.ConversationRestarted(scope=key[0], tool=key[1], conversation=key[2], why=cause))
                self._halt(StartOver(key))
                return
            handle = self._history.handle_after(wish.parent)
        start = ev.CallStarted(
            call=wish.call,
            number=wish.number,
            tool=tool.name,
            scope=self._scope,
            line=wish.line,
            arguments=mask_secrets(request.arguments),
            key=request.key and mask_secrets(request.key),
            conversation=conversation,
            parent=wish.parent,
            at_most_once=at_most_once,
            seen=wish.seen,
            reattached=remote is not None,
            why=why,
        )
        call = Call(tool, start, request.arguments, request.key, [self._on_call_over], handle, remote)
        call.earlier_outages = record.outages if record else 0
        self._dispatcher.submit(call)
        self._expect(wish)

    def _expect(self, wish: _Wish) -> None:
        self._live.setdefault(wish.call, []).append(wish)
        self._coming.add(wish.name)

    def _on_call_over(self, call: Call) -> None:
        first, *sharing = self._live.pop(call.start.call)
        self._changed.set()
        record = self._history.records.get(first.call) if call.ending else None
        outcome = call.ending.outcome if isinstance(call.ending, ev.CallFailed) else "answered"
        if record and replay.needs_a_person(record, first.tool.mode):
            self._ask_a_person(first, replay.why_unknown(record))
        elif outcome == "lost":
            self._consider(first)
        elif call.error is None:
            self._unstored.add(first.name)
            self._resolve(first, call.result)
        elif outcome != "abandoned" or not self._halted:
            self._on_error(first, call.error)
        for wish in sharing:
            self._coming.discard(wish.name)
            self._consider(wish)

    def _on_error(self, wish: _Wish, error: Exception) -> None:
        if not getattr(error, "__notes__", None):
            error.add_note(f"In call {wish.number}, of {wish.tool.name}{self._script.quote(wish.line)}")
        self._parked[wish.call] = error
        self._park(wish)
        if not self._run.keeps_results or classify_by_type(error).bucket is Bucket.TERMINAL:
            self._halt(error)

    def _ask_a_person(self, wish: _Wish, reason: str) -> None:
        event = ev.OutcomeUnknown(call=wish.call, number=wish.number, tool=wish.tool.name, reason=reason)
        self._run.emit(event)
        self._unknown.append(event)
        self._parked[wish.call] = RuntimeError(reason)
        self._park(wish)

    def _resolve(self, wish: _Wish, result: Any) -> None:
        wish.resolved = True
        if isinstance(result, Exception):
            self._failed_on[str(result)] = wish.line
        self._paid.add(wish.call)
        self._coming.discard(wish.name)
        self._offer(wish.name, result)
        if wish.next_turn:
            self._consider(wish.next_turn)

    def _offer(self, name: str, result: Any) -> None:
        self._results[name] = result
        self._order.offer(name)
        self._changed.set()

    def _park(self, wish: _Wish | None) -> None:
        """Leave a branch for the next try."""
        while wish:
            self._coming.discard(wish.name)
            wish = wish.next_turn
        # Time stands still from here on. Otherwise a loop that polls for the parked branch would never end,
        # and a timeout on it would turn the outage into a result.
        self._cancel_sleeps()

    def _cancel_sleeps(self) -> None:
        for timer in self._sleeps.values():
            timer.cancel()
        self._sleeps.clear()

    # The end.

    def _halt(self, error: Exception | None) -> None:
        """Start nothing new."""
        self._halted = self._halted or error or RuntimeError("The script has ended.")
        self._dispatcher.withdraw(self._on_call_over)
        self._cancel_sleeps()
        self._changed.set()

    def _worst(self, error: Exception | None) -> Exception | None:
        """The error to end with. Nothing outranks an unknown outcome, and no script can hide an outage."""
        if self._unknown:
            return explain.unknown_outcome(self._unknown, self._history, self._run.command)
        if error is None or isinstance(error, StartOver):
            return next(iter(self._parked.values()), error)
        return error

    def _diverged(self) -> Exception:
        if not self._held:
            return self._script.error("RuntimeError: the script's tasks all wait for each other.", None)
        held = self._held[0]
        arguments = mask_secrets(held.request.arguments)
        return explain.diverged(held.tool.name, arguments, list(self._unmatched.values()), self._run.command)

    async def _wind_down(self, *, finish: bool) -> None:
        """Deal with the calls in flight. With ``finish`` they all end and are stored, else only those that must."""
        calls = self._dispatcher.in_flight(self._on_call_over)
        kept = [call for call in calls if finish or call.start.at_most_once]
        dropped = [call for call in calls if not (finish or call.start.at_most_once)]
        for call in dropped:
            self._dispatcher.abandon(call, for_good=True)
        await self._dispatcher.wait(dropped, _CANCEL_GRACE)
        await self._dispatcher.wait(kept)

    async def _stop(self) -> None:
        self._halt(None)
        calls = self._dispatcher.in_flight(self._on_call_over)
        # One that a later try can collect needs no waiting for.
        kept = [call for call in calls if call.start.at_most_once and not self._history.can_reattach(call.start.call)]
        for call in set(calls).difference(kept):
            self._dispatcher.abandon(call, for_good=False)
        if kept:
            text = f"Stopping, once {counted(len(kept), 'at-most-once call')} in flight can be stored."
            self._run.emit(ev.Notice(text=text, warning=True))
            with suppress(TimeoutError, JournalUnavailable):
                async with asyncio.timeout(_AT_MOST_ONCE_GRACE):
                    await self._dispatcher.wait(kept)
                    await self._run.commit()
            for call in set(kept).intersection(self._dispatcher.in_flight(self._on_call_over)):
                self._dispatcher.abandon(call, for_good=False)
        await self._dispatcher.wait(calls, _CANCEL_GRACE)
