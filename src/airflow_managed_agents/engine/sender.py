"""One send of a call: the event that starts it, the request, and the event that says how it ended."""

import asyncio
from dataclasses import replace
from typing import Any

from airflow_managed_agents.engine.budgets import Budget
from airflow_managed_agents.engine.bus import Bus
from airflow_managed_agents.engine.call import Call, State
from airflow_managed_agents.engine.machine import Machine
from airflow_managed_agents.engine.pacing import Pace
from airflow_managed_agents.exceptions import JournalUnavailable, Reached, RunLost, TerminalAgentError, with_reason
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.identity import call_id
from airflow_managed_agents.tools.base import Tool
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.common_ai import mask_secrets
from airflow_managed_agents.toolsets.failures import Bucket, Failure, classify_by_type

_LONGEST_ERROR = 4000
# A frozen worker may wake to find its task given to another. Airflow then refuses its writes, so no call leaves
# unless a write that began this recently was accepted. The monotonic clock would miss a paused machine.
_TRUSTED_SECONDS = 10.0
_UNSENT: dict[str, Any] = {"outcome": "unsent", "reached": "no"}
_ABANDONED: dict[str, Any] = {"outcome": "abandoned", "reached": "maybe"}


class Sender:
    """Serves every script of one run."""

    def __init__(self, bus: Bus, budget: Budget, machine: Machine, *, durable: bool) -> None:
        self._bus, self._budget, self._machine, self._durable = bus, budget, machine, durable
        self._trusted_until = machine.now() + _TRUSTED_SECONDS

    def agent_call(self, call: Call) -> AgentCall:
        """What the toolset sees of the call, and reports back on, for one send."""
        agent_call = AgentCall(
            call_id=call_id(self._bus.first_try.journal_id, call.identity),
            key=call.key,
            durable=self._durable and call.tool.mode != "default",
            in_conversation=call.conversation is not None,
            handle=call.handle,
        )
        if call.remote:
            agent_call.run_id, agent_call.served_by = call.remote.run_id, call.remote.served_by
        return agent_call

    async def send(self, call: Call, agent_call: AgentCall, pace: Pace) -> None:
        """Set the call's ``ending``, and its ``result`` or ``error``."""
        clock, now = asyncio.get_running_loop().time, self._machine.now()
        call.starts += 1
        self._bus.emit(_start_of(call, now))
        began = clock()
        try:
            if self._durable and self._needs_a_write(call, now):
                await self._bus.commit()
                self._trusted_until = now + _TRUSTED_SECONDS
            if call.state is State.STARTING:
                call.move(State.SENT)
            began = clock()
            answer = await call.tool.send(call.arguments, agent_call)
        except asyncio.CancelledError:
            self._end(call, agent_call, ev.CallFailed, clock() - began, **(_ABANDONED if _left(call) else _UNSENT))
            raise
        except Exception as error:
            call.error = error
            if isinstance(error, JournalUnavailable) and not _left(call):
                self._end(call, agent_call, ev.CallFailed, 0.0, **_UNSENT)
            else:
                self._fail(call, agent_call, pace, error, clock() - began)
        else:
            pace.responded()
            call.result = call.tool.result_of(ev.CallAnswered(call="", number=0, tool="", answer=answer))
            misfit = str(call.result) if isinstance(call.result, Exception) else None
            self._end(call, agent_call, ev.CallAnswered, clock() - began, answer=answer, misfit=misfit)

    def _needs_a_write(self, call: Call, now: float) -> bool:
        # A later try must know of an at-most-once call or a turn that may have arrived.
        marked = call.at_most_once or call.conversation is not None
        return marked or now > self._trusted_until or self._bus.unstored > self._machine.most_unstored

    def _fail(self, call: Call, agent_call: AgentCall, pace: Pace, error: Exception, seconds: float) -> None:
        failure, name = _classify(call.tool, error, agent_call), call.tool.name
        text = f"{type(error).__name__}: {error}"
        outcome: ev.FailedAs
        if isinstance(error, RunLost):
            outcome = "lost"
        elif failure.bucket is Bucket.TERMINAL:
            outcome = "terminal"
            if classify_by_type(error).bucket is not Bucket.TERMINAL:
                text = f"{name}: {failure.message or text}"
                call.error = TerminalAgentError(mask_secrets(text), reached=failure.reached)
                call.error.__cause__ = error
        elif not failure.is_outage:
            outcome = "failed" if failure.agent_failed else "rejected"
            text, call.error = with_reason(failure.message or str(error)), None
            pace.responded()
        elif self._waits_out(call, pace, failure):
            outcome = "throttled"
        else:
            outcome = "transient"
            if pace.met_outage(error):
                notice = f"{name} failed {pace.outages} times in a row, so it gets no more calls in this try."
                self._bus.tell(notice, warning=True)
        details = {"outcome": outcome, "reached": failure.reached.value, "error": mask_secrets(text)[:_LONGEST_ERROR]}
        ending = self._end(call, agent_call, ev.CallFailed, seconds, **details)
        if call.error is None:
            call.result = call.tool.result_of(ending)

    def _waits_out(self, call: Call, pace: Pace, failure: Failure) -> bool:
        if not (failure.throttled and failure.reached is Reached.NO and call.wanted):
            return False
        now = asyncio.get_running_loop().time()
        if call.patient_until is None:
            call.patient_until = now + self._budget.options.throttle_wait
        jitter = self._machine.chance.random()
        return pace.throttled(now, call.patient_until, call.starts - 1, failure.retry_after, jitter)

    def _end(
        self,
        call: Call,
        agent_call: AgentCall,
        kind: type[ev.CallAnswered | ev.CallFailed],
        seconds: float,
        **rest: Any,
    ) -> ev.CallAnswered | ev.CallFailed:
        for warning in agent_call.warnings:
            self._bus.tell(f"Call {call.number} ({call.tool.name}): {warning}", warning=True)
        self._budget.tokens += agent_call.input_tokens + agent_call.output_tokens
        call.ending = kind(
            call=call.identity,
            number=call.number,
            tool=call.tool.name,
            agent=call.tool.stand_in(agent_call),
            seconds=round(seconds, 4),
            request_id=agent_call.request_id,
            input_tokens=agent_call.input_tokens,
            output_tokens=agent_call.output_tokens,
            handle=agent_call.handle if agent_call.in_conversation else None,
            **rest,
        )
        self._bus.emit(call.ending)
        return call.ending


def _left(call: Call) -> bool:
    return call.state in (State.SENT, State.ABANDONED)


def _start_of(call: Call, now: float) -> ev.CallStarted:
    masked = {name: mask_secrets(value) for name, value in call.arguments.items()}
    return ev.CallStarted(
        at=now,
        call=call.identity,
        number=call.number,
        tool=call.tool.name,
        scope=call.scope,
        line=call.line,
        arguments=call.arguments if masked == call.arguments else masked,  # So that most are in memory only once.
        key=call.key and mask_secrets(call.key),
        conversation=call.conversation,
        parent=call.parent,
        at_most_once=call.at_most_once,
        seen=call.seen,
        reattached=call.remote is not None,
        why=call.why,
    )


def _classify(tool: Tool, error: Exception, agent_call: AgentCall) -> Failure:
    try:
        failure = tool.classify(error, agent_call)
    except Exception:  # A faulty classifier must not hide the error that it was given.
        failure = classify_by_type(error)
    # Once the vendor has named a run, the agent has the call, even if a later poll never reached the vendor.
    return replace(failure, reached=Reached.YES) if agent_call.run_id else failure
