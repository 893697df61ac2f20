"""Sends calls: within the caps on concurrency, around throttles, and not into an agent that is down."""

import asyncio
import heapq
import random
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from airflow_managed_agents.exceptions import (
    Reached,
    RunLost,
    TerminalAgentError,
    TransientAgentError,
    with_reason,
)
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.common_ai import mask_secrets
from airflow_managed_agents.toolsets.failures import Bucket, Failure, classify_by_type
from airflow_managed_agents.workflow import events as ev
from airflow_managed_agents.workflow.budgets import Budget
from airflow_managed_agents.workflow.errors import JournalUnavailable
from airflow_managed_agents.workflow.options import Options
from airflow_managed_agents.workflow.replay import call_id
from airflow_managed_agents.workflow.tools import Tool

#: This many outages in a row, and the agent's remaining calls are left for the next try.
OUTAGES_IN_A_ROW = 5
_LONGEST_ERROR = 4000
_LONGEST_BACKOFF = 20.0
# A frozen worker may wake to find its task given to another. Airflow then refuses its writes, so no call leaves
# unless a write that began this recently was accepted. The monotonic clock would miss a paused machine.
_TRUSTED_SECONDS = 10.0
# No call leaves while more events than this, about two for each call, wait for a write. Tools that answer at once
# would otherwise keep the journal's thread from ever running, and a kill would lose all of their answers.
MOST_UNSTORED = 2000


@dataclass(slots=True, eq=False)
class Call:
    """
    A call that has to be sent or re-attached.

    When it is over, each of ``listeners`` is called with it. Then ``ending`` is its last event, or ``None`` if
    it was held back, and ``error`` is set unless the script can be given ``result``.
    """

    tool: Tool
    #: Emitted, with the time, each time that the call is sent.
    start: ev.CallStarted
    arguments: dict[str, Any]
    key: str | None
    listeners: list[Callable[["Call"], None]]
    handle: str | None = None
    remote: ev.RemoteRunStarted | None = None
    earlier_outages: int = 0

    ending: ev.CallAnswered | ev.CallFailed | None = None
    result: Any = None
    error: Exception | None = None
    #: The agent may have the request. Until then an abandoned call is certainly unsent.
    left: bool = False
    abandoned: bool = False
    throttles: int = 0
    throttled_until: float | None = None


@dataclass
class _Lane:
    """One tool's queue. Calls that met an outage on an earlier try go last."""

    queue: list[tuple[int, int, Call]] = field(default_factory=list)
    in_flight: int = 0
    paused: asyncio.TimerHandle | None = None
    outages: int = 0
    down: Exception | None = None


class Dispatcher:
    """Serves every script of one run."""

    def __init__(
        self,
        options: Options,
        budget: Budget,
        emit: Callable[[ev.Event], None],
        commit: Callable[[], Awaitable[None]],
        unstored: Callable[[], int],
        journal_id: str,
        *,
        durable: bool,
    ) -> None:
        self._options, self._budget = options, budget
        self._emit, self._commit, self._unstored = emit, commit, unstored
        self._journal_id, self._durable = journal_id, durable
        self._lanes: dict[Tool, _Lane] = {}
        self._flights: dict[Call, tuple[asyncio.Task[None], AgentCall]] = {}
        self._closed: Exception | None = None
        self._trusted_until = time.time() + _TRUSTED_SECONDS
        #: Queued or in flight, by identity.
        self.active: dict[str, Call] = {}

    def submit(self, call: Call) -> None:
        """Queue a call. It can start at the next :meth:`pump`."""
        self.active[call.start.call] = call
        lane = self._lanes.get(call.tool) or self._lanes.setdefault(call.tool, _Lane())
        heapq.heappush(lane.queue, (call.earlier_outages, call.start.number, call))

    def pump(self) -> None:
        """Start as many calls as the caps allow."""
        while True:
            refusal = self._closed or self._budget.out_of_tokens()
            lanes = [lane for tool, lane in self._lanes.items() if self._can_move(tool, lane, refusal)]
            if not lanes:
                return
            lane = min(lanes, key=lambda lane: lane.queue[0][:2])
            call = heapq.heappop(lane.queue)[2]
            if error := refusal or lane.down:
                call.ending, call.error = None, error
                self._finish(call)
            else:
                lane.in_flight += 1
                call.ending, call.error, call.left = None, None, call.start.reattached
                remote = self._remote_call(call)
                task = asyncio.create_task(self._fly(call, remote))
                self._flights[call] = task, remote
                task.add_done_callback(partial(self._landed, call, lane))

    def close(self, error: Exception) -> None:
        """Start no more calls: they end with ``error``."""
        self._closed = self._closed or error
        self.pump()

    def withdraw(self, listener: Callable[[Call], None]) -> None:
        """Take this listener off the calls that are still queued, and drop those that then have none."""
        for lane in self._lanes.values():
            for _, _, call in lane.queue:
                call.listeners[:] = [other for other in call.listeners if other != listener]
                if not call.listeners:
                    del self.active[call.start.call]
            lane.queue = sorted(entry for entry in lane.queue if entry[2].listeners)
        for call in self._flights:
            if all(other == listener for other in call.listeners):
                call.throttled_until = 0.0  # Nobody is left to wait out a throttle for.

    def in_flight(self, listener: Callable[[Call], None]) -> list[Call]:
        """The calls in flight that only this listener waits for."""
        return [call for call in self._flights if all(other == listener for other in call.listeners)]

    def abandon(self, call: Call, *, for_good: bool) -> None:
        """Stop waiting for a call. ``for_good`` also cancels a remote run that a later try could collect."""
        task, remote = self._flights[call]
        # A second cancellation would cut short the clean-up after the first.
        if not call.abandoned:
            call.abandoned = True
            remote.durable = remote.durable and not for_good
            task.cancel()

    async def wait(self, calls: Collection[Call], timeout: float | None = None) -> None:
        if tasks := [self._flights[call][0] for call in calls if call in self._flights]:
            await asyncio.wait(tasks, timeout=timeout)

    def _can_move(self, tool: Tool, lane: _Lane, refusal: Exception | None) -> bool:
        if not lane.queue or refusal or lane.down:
            return bool(lane.queue)
        has_room = tool.max_concurrency is None or lane.in_flight < tool.max_concurrency
        return has_room and not lane.paused and len(self._flights) < self._options.max_concurrency

    def _remote_call(self, call: Call) -> AgentCall:
        remote = AgentCall(
            call_id=call_id(self._journal_id, call.start.call),
            key=call.key,
            durable=self._durable and call.tool.mode != "default",
            in_conversation=call.start.conversation is not None,
            handle=call.handle,
        )
        if call.remote:
            remote.run_id, remote.served_by = call.remote.run_id, call.remote.served_by
        loop = asyncio.get_running_loop()

        def announce() -> None:
            event = ev.RemoteRunStarted(call=call.start.call, run_id=remote.run_id or "", served_by=remote.served_by)
            with suppress(RuntimeError):  # An abandoned thread can outlive the loop.
                loop.call_soon_threadsafe(self._announce, call, event)

        remote.on_started = announce
        return remote

    def _announce(self, call: Call, event: ev.RemoteRunStarted) -> None:
        if call in self._flights:
            self._emit(event)

    async def _fly(self, call: Call, remote: AgentCall) -> None:
        start, clock = call.start, asyncio.get_running_loop().time
        now = time.time()
        if call.throttles:  # The first send's event must stay as it was emitted.
            start = replace(start)
        start.at = now
        self._emit(start)
        began = clock()
        try:
            if self._durable and self._needs_a_write(start):
                await self._commit()
                self._trusted_until = now + _TRUSTED_SECONDS
            began, call.left = clock(), True
            answer = await call.tool.send(call.arguments, remote)
        except asyncio.CancelledError:
            outcome: dict[str, Any] = {"outcome": "abandoned", "reached": "maybe"}
            if not call.left:
                outcome = {"outcome": "unsent", "reached": "no"}
            self._end(call, remote, ev.CallFailed, clock() - began, **outcome)
            raise
        except Exception as error:
            call.error = error
            if isinstance(error, JournalUnavailable) and not call.left:
                self._end(call, remote, ev.CallFailed, 0.0, outcome="unsent", reached="no")
            else:
                self._fail(call, remote, error, clock() - began)
        else:
            self._lanes[call.tool].outages = 0
            call.result = call.tool.result_of(ev.CallAnswered(call="", number=0, tool="", answer=answer))
            misfit = str(call.result) if isinstance(call.result, Exception) else None
            self._end(call, remote, ev.CallAnswered, clock() - began, answer=answer, misfit=misfit)

    def _needs_a_write(self, start: ev.CallStarted) -> bool:
        marked = start.at_most_once or start.conversation is not None
        return marked or start.at > self._trusted_until or self._unstored() > MOST_UNSTORED

    def _fail(self, call: Call, remote: AgentCall, error: Exception, seconds: float) -> None:
        failure = _classify(call.tool, error, remote)
        lane = self._lanes[call.tool]
        text = f"{type(error).__name__}: {error}"
        outcome: ev.FailedAs
        if isinstance(error, RunLost):
            outcome = "lost"
        elif failure.bucket is Bucket.TERMINAL:
            outcome = "terminal"
            if classify_by_type(error).bucket is not Bucket.TERMINAL:
                text = f"{call.tool.name}: {failure.message or text}"
                call.error = TerminalAgentError(mask_secrets(text), reached=failure.reached)
                call.error.__cause__ = error
        elif not failure.is_outage:
            outcome = "failed" if failure.agent_failed else "rejected"
            text, call.error, lane.outages = with_reason(failure.message or str(error)), None, 0
        elif self._wait_out(call, lane, failure):
            outcome = "throttled"
        else:
            outcome = "transient"
            lane.outages += 1
            if lane.outages >= OUTAGES_IN_A_ROW and lane.down is None:
                lane.down = error
                notice = f"{call.tool.name} failed {lane.outages} times in a row, so it gets no more calls in this try."
                self._emit(ev.Notice(text=notice, warning=True))
        details = {
            "outcome": outcome,
            "reached": failure.reached.value,
            "error": mask_secrets(text)[:_LONGEST_ERROR],
        }
        ending = self._end(call, remote, ev.CallFailed, seconds, **details)
        if call.error is None:
            call.result = call.tool.result_of(ending)

    def _wait_out(self, call: Call, lane: _Lane, failure: Failure) -> bool:
        """Pause the lane if this is a throttle that the call still has time for."""
        if not failure.throttled or failure.reached is not Reached.NO:
            return False
        loop = asyncio.get_running_loop()
        if call.throttled_until is None:
            call.throttled_until = loop.time() + self._options.throttle_wait
        left = call.throttled_until - loop.time()
        backoff = min(0.5 * 2 ** min(call.throttles, 8), _LONGEST_BACKOFF) * random.uniform(0.5, 1)
        seconds = failure.retry_after or min(backoff, left)
        if left <= 0 or seconds > left:
            return False
        call.throttles += 1
        if lane.paused is None or lane.paused.when() < loop.time() + seconds:
            if lane.paused:
                lane.paused.cancel()
            lane.paused = loop.call_later(seconds, self._unpause, lane)
        return True

    def _unpause(self, lane: _Lane) -> None:
        lane.paused = None
        self.pump()

    def _end(
        self,
        call: Call,
        remote: AgentCall,
        kind: type[ev.CallAnswered | ev.CallFailed],
        seconds: float,
        **rest: Any,
    ) -> ev.CallAnswered | ev.CallFailed:
        start = call.start
        for warning in remote.warnings:
            self._emit(ev.Notice(text=f"Call {start.number} ({start.tool}): {mask_secrets(warning)}", warning=True))
        self._budget.tokens += remote.input_tokens + remote.output_tokens
        call.ending = kind(
            call=start.call,
            number=start.number,
            tool=start.tool,
            agent=call.tool.stand_in(remote),
            seconds=round(seconds, 4),
            request_id=remote.request_id,
            input_tokens=remote.input_tokens,
            output_tokens=remote.output_tokens,
            handle=remote.handle if remote.in_conversation else None,
            **rest,
        )
        self._emit(call.ending)
        return call.ending

    def _landed(self, call: Call, lane: _Lane, task: asyncio.Task[None]) -> None:
        del self._flights[call]
        lane.in_flight -= 1
        if task.cancelled():
            call.error = TransientAgentError(f"The call of {call.tool.name} was cancelled.", reached=Reached.MAYBE)
        elif crash := task.exception():
            call.error = crash if isinstance(crash, Exception) else RuntimeError(repr(crash))
        throttled = isinstance(call.ending, ev.CallFailed) and call.ending.outcome == "throttled"
        if throttled and call.throttled_until and not call.abandoned:
            self.submit(call)
        else:
            self._finish(call)
        self.pump()

    def _finish(self, call: Call) -> None:
        del self.active[call.start.call]
        for listener in call.listeners:
            listener(call)


def _classify(tool: Tool, error: Exception, remote: AgentCall) -> Failure:
    try:
        failure = tool.classify(error, remote)
    except Exception:  # A faulty classifier must not hide the error that it was given.
        failure = classify_by_type(error)
    # Once the vendor has named a run, a later request that fails says nothing about the agent.
    return replace(failure, reached=Reached.YES) if remote.run_id else failure
