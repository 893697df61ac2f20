"""One pass over a script: takes what it asks for, and gives it results until it ends or nothing can move."""

import asyncio
from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from airflow_managed_agents.exceptions import AgentFailed, AgentRejected
from airflow_managed_agents.text import counted, one_line
from airflow_managed_agents.toolsets.common_ai import mask_secrets
from airflow_managed_agents.workflow import events as ev
from airflow_managed_agents.workflow import explain, replay
from airflow_managed_agents.workflow.broker import Broker, StartOver, Wish, consumed
from airflow_managed_agents.workflow.budgets import too_many_failures
from airflow_managed_agents.workflow.errors import JournalUnavailable, UnknownOutcome
from airflow_managed_agents.workflow.inbox import Inbox
from airflow_managed_agents.workflow.instrument import instrument
from airflow_managed_agents.workflow.sandbox import Ask, Sandbox, Step
from airflow_managed_agents.workflow.script import Script
from airflow_managed_agents.workflow.tools import Request, Tool

if TYPE_CHECKING:
    from airflow_managed_agents.workflow.run import Run

__all__ = ["Driver", "StartOver"]

# How long a stopped task waits for an at-most-once call to be stored, and for the others to be cancelled.
_AT_MOST_ONCE_GRACE = 30.0
_CANCEL_GRACE = 1.0


class Driver:
    """
    Steps the sandbox. The script's calls go to a :class:`Broker`, and its results come from an :class:`Inbox`.

    :param paid: The calls that this script has already been answered for in this try, over all its passes.
    """

    _inbox: Inbox
    _broker: Broker

    def __init__(self, run: "Run", script: Script, scope: str, sandbox: Sandbox, paid: set[str]) -> None:
        self._run, self._script, self._scope, self._sandbox, self._paid = run, script, scope, sandbox, paid
        self._history, self._dispatcher = run.history, run.dispatcher
        self._identities = replay.Identities(scope)
        self._finished = self._failures = 0
        self._latest_failure: Exception | None = None
        self._ending: ev.ScriptEnded | None = None
        #: The calls that this pass took from the budget.
        self.spent: Counter[str] = Counter()

    async def drive(self, inputs: dict[str, Any]) -> Any:
        broker = self._open(inputs)
        try:
            try:
                result = await self._converse(inputs)
            except Exception as error:
                broker.halt(error)
                self._run.emit(self._ending or ev.ScriptEnded(scope=self._scope, outcome="halted"))
                await self._wind_down(finish=self._run.keeps_results or isinstance(error, StartOver))
                if (worse := broker.worst(error)) and worse is not error:
                    raise worse from (None if isinstance(error, StartOver | UnknownOutcome) else error)
                raise
            await self._wind_down(finish=False)
            if failure := broker.worst(None):
                self._run.emit(ev.ScriptEnded(scope=self._scope, outcome="halted"))
                raise failure
            self._run.emit(ev.ScriptEnded(scope=self._scope, outcome="returned"))
            return result
        except asyncio.CancelledError:
            await self._stop()
            raise

    def _open(self, inputs: dict[str, Any]) -> Broker:
        run = self._run
        if run.keeps_results:
            tools = {name: [tool.agent, tool.returns] for name, tool in run.catalog.tools.items()}
            edition = replay.digest(self._script.source, repr(inputs), repr(tools))
            run.emit(ev.EditionNamed(scope=self._scope, edition=edition))
        order = replay.DeliveryOrder(self._history.order(self._scope), self._will_be_replayed)
        self._inbox = Inbox(order, run.started_at, self._history.slept, run.emit)
        self._broker = Broker(run, self._script, self._scope, self._inbox, self._paid)
        return self._broker

    def _will_be_replayed(self, name: str) -> bool:
        if (record := self._history.record_behind(name)) is None:
            return replay.is_sleep(name)
        tool = self._run.catalog.tools.get(record.start.tool)
        return record.start.call in self._paid or (tool is not None and tool.mode != "default")

    async def _converse(self, inputs: dict[str, Any]) -> Any:
        run, inbox = self._run, self._inbox
        program = instrument(self._script, sorted(run.catalog.names))
        step = await self._sandbox.start(program, inputs, run.seed + self._scope, inbox.clock, run.budget.calls_left)
        while True:
            if step.printed:
                run.emit(ev.Printed(text=mask_secrets(step.printed)))
            self._raise_if_halted()
            if step.raised:
                # An `except` clause that does not match takes the blame in Monty's traceback.
                if origin := self._broker.failed_on.get(step.raised.message):
                    step.raised.lines = [*step.raised.lines, origin]
                line = step.raised.lines[-1] if step.raised.lines else None
                self._ending = ev.ScriptEnded(scope=self._scope, outcome="raised", line=line)
                raise explain.raised(self._script, step.raised)
            self._take(step)
            if step.done:
                return await self._conclude(step.result)
            self._dispatcher.pump()
            results = await (self._next_delivery() if step.blocked_for is None else self._block(step.blocked_for))
            step = await self._sandbox.deliver(results, inbox.clock, run.budget.calls_left)

    def _raise_if_halted(self) -> None:
        if self._broker.halted:
            raise self._broker.halted

    def _take(self, step: Step) -> None:
        """Accept all of a step's requests or none, so that a wrong one costs nothing."""
        requests = [(ask.ticket, ask.line, *self._bind(ask)) for ask in consumed(step.asks)]
        self._run.budget.check(Counter(tool for _, _, tool, _ in requests))
        for sleep in step.sleeps:
            self._inbox.sleep(self._identities.sleep(sleep.seconds), sleep.ticket, sleep.seconds)
        self._broker.accept([self._wish(*request) for request in consumed(requests)])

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

    def _wish(self, ticket: int, line: int | None, tool: Tool, request: Request) -> Wish:
        parent = None
        if request.key is not None:
            name, call = self._identities.keyed(tool.name, request.key)
        else:
            name, parent = self._identities.call(tool.name, tool.agent, request.arguments, request.conversation)
            call = name
        wish = Wish(name, call, self._run.next_number(), tool, request, line, self._inbox.deliveries, parent)
        self._inbox.expect(name, ticket)
        self._run.budget.calls[tool.name] += 1
        self.spent[tool.name] += 1
        self._run.emit(ev.CallQueued(call=call, number=wish.number, tool=tool.name))
        return wish

    async def _block(self, seconds: float) -> dict[int, Any]:
        if (name := self._identities.sleep(seconds)) not in self._history.slept:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while not self._broker.halted:
                        await self._inbox.wait()
            self._raise_if_halted()
            self._run.emit(ev.Slept(sleep=name))
        self._inbox.clock += seconds
        return {}

    async def _next_delivery(self) -> dict[int, Any]:
        inbox, broker = self._inbox, self._broker
        inbox.drop_sleeps_except(self._sandbox.pending)
        while True:
            self._raise_if_halted()
            if delivery := inbox.take(broker.coming, broker.busy):
                break
            # The sleeps that led to a recorded call have all finished. So no other can lift a hold, and a loop
            # that polls for the held call would never end.
            if not broker.busy and (broker.held or not inbox.sleeping):
                stuck = "RuntimeError: the script's tasks all wait for each other."
                raise broker.worst(None) or self._script.error(stuck, None)
            await inbox.wait()
        failures = [result for result in delivery.results.values() if isinstance(result, Exception)]
        self._finished += sum(not replay.is_sleep(name) for name in delivery.names)
        self._failures += len(failures)
        self._judge_failures(failures[-1] if failures else None)
        self._run.emit(ev.Delivered(scope=self._scope, at=inbox.clock, calls=delivery.names, failures=len(failures)))
        if delivery.unstored:
            await self._run.commit()
        return delivery.results

    def _judge_failures(self, latest: Exception | None, *, final: bool = False) -> None:
        self._latest_failure = latest or self._latest_failure
        if self._latest_failure is None:
            return
        if problem := too_many_failures(self._run.options, self._failures, self._finished, final=final):
            self._ending = ev.ScriptEnded(scope=self._scope, outcome="raised")
            kind = AgentRejected if isinstance(self._latest_failure, AgentRejected) else AgentFailed
            raise kind(f"{one_line(str(self._latest_failure))}\n{problem}")

    async def _conclude(self, value: Any) -> Any:
        self._broker.halt(RuntimeError("The script has ended."), recall=False)
        result = await explain.checked_result(self._script, self._sandbox, value)
        self._judge_failures(None, final=True)
        for text in await explain.crashed_tasks(self._script, self._sandbox):
            self._run.emit(ev.Notice(text=text, warning=True))
        if left := self._inbox.unanswered_calls:
            text = f"The script ended without waiting for {counted(left, 'call')}, which may not have been sent."
            self._run.emit(ev.Notice(text=text, warning=True))
        if unmatched := len(self._broker.unmatched):
            text = f"The script no longer makes {counted(unmatched, 'recorded at-most-once call')}."
            self._run.emit(ev.Notice(text=text, warning=True))
        return result

    async def _wind_down(self, *, finish: bool) -> None:
        """Deal with the calls in flight. With ``finish`` they all end and are stored, else only those that must."""
        calls = self._broker.in_flight()
        dropped = [call for call in calls if not (finish or call.start.at_most_once)]
        for call in dropped:
            self._dispatcher.abandon(call, for_good=True)
        await self._dispatcher.wait(dropped, _CANCEL_GRACE)
        await self._dispatcher.wait([call for call in calls if finish or call.start.at_most_once])

    async def _stop(self) -> None:
        self._broker.halt(RuntimeError("The task was stopped."))
        calls, kept = self._broker.in_flight(), []
        for call in calls:
            # One that a later try can collect needs no waiting for.
            if call.start.at_most_once and not self._history.can_reattach(call.start.call):
                kept.append(call)
            else:
                self._dispatcher.abandon(call, for_good=False)
        if kept:
            text = f"Stopping, once {counted(len(kept), 'at-most-once call')} in flight can be stored."
            self._run.emit(ev.Notice(text=text, warning=True))
            with suppress(TimeoutError, JournalUnavailable):
                async with asyncio.timeout(_AT_MOST_ONCE_GRACE):
                    await self._dispatcher.wait(kept)
                    await self._run.commit()
            for call in self._broker.in_flight():
                self._dispatcher.abandon(call, for_good=False)
        await self._dispatcher.wait(calls, _CANCEL_GRACE)
