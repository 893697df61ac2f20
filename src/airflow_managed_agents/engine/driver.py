"""One pass over a script: takes what it asks for, and gives it results until it ends or nothing can move."""

import asyncio
import math
from collections import Counter
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

from airflow_managed_agents.engine import explain, stashed
from airflow_managed_agents.engine.appetite import Appetite
from airflow_managed_agents.engine.broker import Broker, consumed
from airflow_managed_agents.engine.budgets import FailureCount
from airflow_managed_agents.engine.call import Call
from airflow_managed_agents.engine.clock import ScriptClock
from airflow_managed_agents.engine.deferral.lull import Rest
from airflow_managed_agents.engine.inbox import Inbox
from airflow_managed_agents.engine.outcome import (
    Deferring,
    Done,
    Failed,
    Outcome,
)
from airflow_managed_agents.engine.scope import Scope
from airflow_managed_agents.engine.timeouts import Timeouts
from airflow_managed_agents.engine.winding_down import WindingDown
from airflow_managed_agents.exceptions import ScriptError
from airflow_managed_agents.masking import masked
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.conversations import Conversation
from airflow_managed_agents.replay.identity import Identities, SleepId, digest, is_sleep
from airflow_managed_agents.replay.order import DeliveryOrder
from airflow_managed_agents.script.rewrite import Program
from airflow_managed_agents.script.steps import Ending, Raised, RawCall, Step, Stepper
from airflow_managed_agents.script.waits import Cancelled
from airflow_managed_agents.text import composed, counted, one_line
from airflow_managed_agents.tools.base import CallArguments, Tool

_GAP_WORTH_A_WARNING = 1.0

#: Values and exceptions for the script, by slot.
_Results = dict[int, Any]


class Driver:
    """
    Steps the sandbox. The script's calls go to a :class:`Broker`, and its results come from an :class:`Inbox`.

    :param paid: The identities that this script has had a result for in this try, over all its passes.
    :param restarts: How often each of its conversations has started over in this try.
    """

    def __init__(
        self,
        scope: Scope,
        program: Program,
        inputs: dict[str, Any],
        sandbox: Stepper,
        paid: set[str],
        restarts: Mapping[Conversation, int],
    ) -> None:
        self._restarts = restarts
        self._scope, self._program, self._inputs, self._sandbox, self._paid = scope, program, inputs, sandbox, paid
        self._script = program.script
        self._bus, self._history, self._dispatcher = scope.bus, scope.bus.history, scope.dispatcher
        self._identities, self._names = Identities(scope.name), scope.catalog.names
        self.failures = FailureCount(None if scope.row else scope.budget.options.max_failures)
        self._appetite = Appetite(scope.budget.options.limits.get("max_memory", math.inf))
        #: The calls that this pass took from the budget, by tool.
        self.spent: Counter[str] = Counter()
        order, first = self._history.order(scope.name), self._bus.first_try
        is_new = scope.row.is_new if scope.row else self._history.last_try is first
        began = self._history.began(scope.name) or first.at
        self._recap = recap = scope.recap
        earlier = order if recap.began is None else [each for each in order if each.at <= recap.began]
        self._clock = ScriptClock(began, earlier, None if is_new else recap.began or self._bus.now())
        #: When the ``time.sleep`` ends that the script is in.
        self._blocked_until: float | None = None
        #: The clock's gap when the script first read the wall clock.
        self._gap_when_read: float | None = None
        self._timeouts = Timeouts(scope.name, asyncio.get_running_loop().time)
        deliveries = DeliveryOrder(order, self._will_be_replayed)
        self._inbox = Inbox(deliveries, self._bus, self._clock, self._dispatcher, self._timeouts, woken=recap.is_on)
        self.broker = Broker(scope, self._inbox, paid)

    async def drive(self) -> Outcome:
        winding_down = WindingDown(self._scope, self.broker, self._script)
        try:
            try:
                outcome = await self._step_through()
            except Exception as error:
                outcome = Failed(error, error.line if isinstance(error, ScriptError) else None)
            return outcome if isinstance(outcome, Deferring) else await winding_down.after(outcome)
        except asyncio.CancelledError:
            await winding_down.stop()
            raise

    def rest(self) -> Rest | None:
        if not self.broker.can_defer:
            return None
        rest = self._inbox.rest()
        if self._restarts:
            rest.restarts[self._scope.name] = [(tool, name, count) for (_, tool, name), count in self._restarts.items()]
        if self._blocked_until is not None:  # It can be given nothing sooner.
            rest.sleep_ends, rest.timeout_ends = self._blocked_until, math.inf
        return rest

    def leave(self, outcome: Deferring) -> None:
        self.broker.halted = outcome
        self._inbox.stop_time()

    def _go_on(self) -> None:
        """A woken script is where it was, or can follow its record no further."""
        self._recap.end()
        self.broker.release_postponed()
        self._inbox.take_over(self._scope.waking.deferred)
        self._dispatcher.pump()

    def _warn(self, text: str) -> None:
        if not self._recap.is_on:
            (self._scope.row.warn if self._scope.row else partial(self._bus.tell, warning=True))(text)

    def _will_be_replayed(self, name: str) -> bool:
        if (record := self._history.record_behind(name)) is None:
            return is_sleep(name)
        tool = self._scope.catalog.tools.get(self._history.renames.current(record.start.tool))
        is_paid = record.start.call in self._paid or self._scope.carries(record)
        return is_paid or (tool is not None and tool.mode != "default")

    async def _step_through(self) -> Outcome:
        scope, clock = self._scope, self._clock
        seed = self._bus.first_try.journal_id + scope.name
        step = await self._sandbox.start(self._program, self._inputs, seed, clock.moment, self._room)
        while True:
            for text, level in step.output:
                self._recap.emit(printed := ev.Printed(text=masked(text), level=level))
                if scope.on_print:
                    scope.on_print(printed.text if level is None else f"{printed.text}\n")
            if step.read_wall_clock:
                self._watch_wall_clock()
            if step.raised or step.done:
                self.broker.start_broken_over()
            if ended := self.broker.halted or ((step.raised or step.done) and self.broker.restart):
                return ended
            if step.raised:
                return self._raised(step.raised)
            await self._take(step)
            results = self._cancel(step.cancelled) if step.cancelled else {}
            if step.done and isinstance(results, dict):
                return self._conclude(step.done)
            if not results:
                self._dispatcher.pump()
                results = await (self._next_delivery() if step.blocked_for is None else self._block(step.blocked_for))
            if not isinstance(results, dict):
                return results
            with self._timeouts.standing_still() if scope.row else nullcontext():
                step = await self._sandbox.deliver(results, clock.moment, self._room)

    @property
    def _room(self) -> int:
        """More calls than this are certain to be refused. Other rows can give theirs back while one waits its turn."""
        return self._scope.budget.max_calls if self._scope.row else self._scope.budget.calls_left

    def _watch_wall_clock(self) -> None:
        if self._gap_when_read is None:
            self._gap_when_read = self._clock.gap
        elif (jump := self._clock.gap - self._gap_when_read) > _GAP_WORTH_A_WARNING:
            self._gap_when_read = math.inf
            self._warn(
                f"The script read the wall clock before and after the {jump:,.0f} s between two tries. If it measures "
                "how long it has run, use time.monotonic(), which leaves that time out."
            )

    def _raised(self, raised: Raised) -> Failed:
        # When a call's failure passes an `except` clause that does not match, Monty's traceback ends at that clause.
        # The line of the call is the one to show.
        number, origin = self.broker.failed_on.get(raised.message, (None, None))
        if str(raised) == "TimeoutError" and self._timeouts.any_expired:  # Airflow retries this.
            raised.kind, raised.message = "AgentFailed", "timeout: a timeout in the script was up."
        if raised.kind == "MemoryError" and self._appetite.advice:
            raised.message = self._appetite.advice
        if origin:
            raised.lines = [*raised.lines, origin]
        line = raised.lines[-1] if raised.lines else None
        return Failed(explain.raised(self._script, raised), line, raised=True, failed_call=number)

    def _too_many(self, error: Exception) -> Failed:
        return Failed(error, raised=True, max_failures=self._scope.budget.options.max_failures)

    async def _take(self, step: Step) -> None:
        """Accept all of a step's calls or none, so that a wrong one costs nothing."""
        self._appetite.asked(step.calls)
        bound = [(raw.slot, raw.line, *self._bind(raw)) for raw in consumed(step.calls)]
        self._scope.budget.check(Counter(tool for _, _, tool, _ in bound))
        calls = [self._new_call(*each) for each in consumed(bound)]
        for sleep in step.sleeps:
            which = self._name_timeout(sleep.seconds) if sleep.is_timeout else self._name_sleep(sleep.seconds)
            self._inbox.sleep(which, sleep)
            if self._program.has_tasks:
                self._timeouts.start(sleep, which.name)
        for slot, timeout in step.limits:
            self._timeouts.limit(slot, timeout)
        self._inbox.repeat_timeouts()
        await stashed.try_types(calls, self._bus)
        self.broker.accept(calls)

    def _cancel(self, slots: list[int]) -> _Results | Outcome:
        """Return what to give the script at once. That is no delivery: a replay comes to the same cancellations."""
        waits = self._timeouts
        sleeps = [slot for slot in slots if slot in waits.sleeps]
        asked = {waits.calls[slot]: slot for slot in slots if slot in waits.calls}
        ended = {asked[call]: call for call in self.broker.cancel(asked)}
        timed_out = [call for call in ended.values() if waits.has_timed_out(call)]
        self._inbox.drop([*(waits.sleeps[slot] for slot in sleeps), *(call.name for call in ended.values())])
        waits.end([*sleeps, *ended])
        if ended:
            stopped = [call.name for call in ended.values() if call.cancelled]
            counts: dict[str, Any] = {"count": len(ended), "timed_out": len(timed_out)}
            self._recap.emit(ev.CallsCancelled(scope=self._scope.name, calls=stopped, **counts))
        if too_many := self.failures.add(len(timed_out), list(map(explain.timed_out, timed_out))):
            return self._too_many(too_many)
        return dict.fromkeys(ended, Cancelled())

    def _bind(self, raw: RawCall) -> tuple[Tool, CallArguments]:
        if error := explain.stray_coroutine(self._script, (raw.args, raw.kwargs), raw.line):
            raise error
        if (tool := self._scope.catalog.tools.get(raw.tool)) is None:
            message = f"NameError: {one_line(raw.tool)} is not available in this run: its `when` said no."
            raise self._script.error(message, raw.line)
        try:
            given = tool.bind(raw.args, raw.kwargs)
            if given.key is None and (why := tool.why_a_key(in_table=bool(self._scope.row))):
                raise TypeError(why)
            return tool, given
        except (TypeError, ValueError) as error:
            raise self._script.error(f"TypeError: {tool.name}: {one_line(str(error))}.", raw.line) from None

    def _new_call(self, slot: int, line: int | None, tool: Tool, given: CallArguments) -> Call:
        values, key, conversation, details = given
        if key is not None:
            recorded_as = self._history.name_for_key(tool.name, key, self._names)
            (name, identity), parent = self._identities.keyed(recorded_as, key), None
        else:
            identity, parent = self._identities.call(tool.name, tool.agent, values, conversation)
            name = identity
        number, conversation = self._number_for(identity), conversation and masked(conversation)
        place = self._scope.name, line, self._inbox.deliveries
        call = Call(self.broker, identity, name, number, tool, values, key, conversation, parent, *place, details)
        self._inbox.expect(name, slot)
        if self._program.has_tasks:
            self._timeouts.watch(slot, call)
        self._scope.budget.charge(call)
        self.spent[tool.name] += 1
        self._recap.emit(ev.CallQueued(call=identity, number=number, tool=tool.name))
        return call

    def _number_for(self, identity: str) -> int:
        """A call that this try has sent or replayed before it deferred uses up no other number."""
        record = self._history.records.get(identity) if self._recap.is_on else None
        if record and (self._scope.carries(record) or record.finished):
            return record.start.number
        return self._bus.next_number()

    def _name_timeout(self, seconds: float) -> SleepId:
        as_a_sleep, own = self._identities.timeout(seconds)
        if self._history.edited(self._scope.name):  # Its place says nothing then, so it gets a name that is new.
            assert self._history.last_try
            return SleepId(f"{own}-{digest(self._history.last_try.at, self._history.edition(self._scope.name))}", None)
        return SleepId(as_a_sleep if as_a_sleep in self._history.sleeps.ended else own, None)

    def _name_sleep(self, seconds: float) -> SleepId:
        sleep = self._identities.sleep(seconds)
        return self._history.sleeps.in_edited_script(sleep) if self._history.edited(self._scope.name) else sleep

    async def _block(self, seconds: float) -> _Results | Outcome:
        """Wait out a ``time.sleep``, during which the script can be given nothing."""
        if (sleep := self._name_sleep(seconds)).name not in self._history.sleeps.ended:
            if self._recap.is_on:
                self._go_on()
            self._blocked_until = self._bus.now() + (left := self._inbox.left_of_sleep(sleep, seconds))
            with suppress(TimeoutError):
                async with asyncio.timeout(left):
                    while not (self.broker.halted or self.broker.restart):
                        await self._wait()
            self._blocked_until = None
            if ended := self.broker.halted or self.broker.restart:
                return ended
            self._bus.emit(ev.Slept(sleep=sleep.name, place=sleep.place))
        self._clock.wall += seconds
        return {}

    async def _wait(self) -> None:
        with self._scope.lull.waiting(self):
            await self._inbox.wait()

    async def _next_delivery(self) -> _Results | Outcome:
        inbox, broker, recap = self._inbox, self.broker, self._recap
        while True:
            if recap.is_on and recap.has_arrived:
                self._go_on()
            if broker.halted:
                return broker.halted
            astray = broker.withheld and not inbox.follows_the_record(broker.coming)
            if astray and broker.release_withheld(but=self._timeouts.is_ending):
                self._dispatcher.pump()
                continue
            delivery = inbox.take(broker.coming)
            if recap.is_on and not (delivery and delivery.repeats):
                self._go_on()
                if not delivery:
                    continue
            if delivery:
                break
            if broker.restart:
                return broker.restart
            # A running sleep is worth waiting for, but not while a call is held. Only asking for the recorded calls
            # lifts a hold, and any sleep that once led to them is in the journal, so it has ended at once. A script
            # that polls for the held call would otherwise sleep for ever.
            if not broker.coming and (broker.held or not inbox.sleeping):
                if broker.start_broken_over():
                    continue
                deadlock = "RuntimeError: the script's tasks all wait for each other."
                return broker.waiting() or Failed(self._script.error(deadlock, None))
            await self._wait()
        await stashed.read(delivery.results, self._bus)
        if news := self._appetite.answered(delivery.results):
            advice, is_certain = news
            if is_certain:
                line = self._appetite.line
                return Failed(self._script.error(composed("MemoryError: ", advice), line), line)
            self._warn(f"{self._script.where(self._appetite.line)}: {advice}")
        self._identities.delivered(delivery.names)
        if self._program.has_tasks:
            self._timeouts.end(delivery.results, delivered=True)
        failures = [result for result in delivery.results.values() if isinstance(result, Exception)]
        if too_many := self.failures.add(sum(not is_sleep(name) for name in delivery.names), failures):
            return self._too_many(too_many)
        scope, at, gap = self._scope.name, self._clock.wall, self._clock.gap
        event = ev.Delivered(scope=scope, at=at, gap=gap, calls=delivery.names, failures=len(failures))
        self._recap.emit(event, repeats=delivery.repeats)
        if delivery.unstored:
            await self._bus.commit()
        return delivery.results

    def _conclude(self, ending: Ending) -> Outcome:
        self.broker.halt(Done(None), recall=False)
        result = explain.checked_result(self._script, ending)
        if too_many := self.failures.add(0, [], final=True):
            return self._too_many(too_many)
        warnings = explain.crashed_tasks(self._script, ending)
        if left := self._inbox.unanswered_calls:
            warnings += [f"The script ended without waiting for {counted(left, 'call')}, which may not have been sent."]
        if self.broker.unmatched.unasked and not self._scope.row:
            warnings += [explain.no_longer_made(self.broker.unmatched.unasked)]
        if self.broker.reworded:
            warnings += [explain.reworded(self.broker.reworded)]
        for warning in warnings:
            self._warn(warning)
        return Done(result)
