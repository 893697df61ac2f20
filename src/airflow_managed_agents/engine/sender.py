"""One send of a call: the event that starts it, the request, and the event that says how it ended."""

import asyncio
import math
from dataclasses import replace
from typing import Any

from airflow_managed_agents.engine.budgets import Budget
from airflow_managed_agents.engine.bus import Bus
from airflow_managed_agents.engine.call import Call, State
from airflow_managed_agents.engine.lane import Lane
from airflow_managed_agents.engine.machine import Machine
from airflow_managed_agents.engine.resending import Resending
from airflow_managed_agents.engine.shared.lookups import Lookups
from airflow_managed_agents.exceptions import (
    JournalUnavailable,
    Reached,
    RunLost,
    TerminalAgentError,
    TransientAgentError,
    with_reason,
)
from airflow_managed_agents.masking import masked
from airflow_managed_agents.observe.privacy import outline_of
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.identity import call_id, digest
from airflow_managed_agents.sharing.files import Said
from airflow_managed_agents.sharing.found import Found
from airflow_managed_agents.sharing.ledger import key_name
from airflow_managed_agents.text import Quoting, composed
from airflow_managed_agents.tools.base import Tool
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.failures import Bucket, Failure, classify_by_type
from airflow_managed_agents.toolsets.sessions import SessionStopper

_LONGEST_ERROR = 4000
# A frozen worker may wake to find its task given to another. Airflow then refuses its writes, so no call leaves
# unless a write that began this recently was accepted. The monotonic clock would miss a paused machine.
_TRUSTED_SECONDS = 10.0
# A terminal failure while a run is collected, such as a 401, says nothing of the run. But if it is the run's own reply
# that cannot be read, no try will ever collect it.
_MOST_RUNS_KEPT = 3
_CLOCK_STEP = 0.001
_UNSENT: dict[str, Any] = {"outcome": "unsent", "reached": "no"}
_ABANDONED: dict[str, Any] = {"outcome": "abandoned", "reached": "maybe"}


class Sender:
    """Serves every script of one run."""

    def __init__(
        self,
        bus: Bus,
        budget: Budget,
        machine: Machine,
        stopper: SessionStopper,
        lookups: Lookups,
        *,
        durable: bool,
        deferrable: bool = False,
        private: bool = False,
    ) -> None:
        self._deferrable = deferrable
        #: A script has an answer that the journal has only masked, and that a waking would have to ask for again.
        self.holds_unstored_answer = False
        self._stopper, self.lookups, self._private = stopper, lookups, private
        self._bus, self._budget, self._machine, self.durable = bus, budget, machine, durable
        self.resending = Resending(budget.options, machine.chance.random)
        self._trusted_until = machine.now() + _TRUSTED_SECONDS
        self._warned_of_secrets: set[str] = set()
        self._sending = 0

    def agent_call(self, call: Call) -> AgentCall:
        """What the toolset sees of the call, and reports back on, for one send."""
        agent_call = AgentCall(
            call_id=call_id(self._bus.first_try.journal_id, call.identity),
            key=call.key,
            durable=self.durable and call.tool.mode != "default" and not call.probe,
            deferrable=self._deferrable and not call.probe,
            waited=call.waited,
            in_conversation=call.conversation is not None,
            at_most_once=call.at_most_once,
            handle=call.handle,
        )
        if call.remote:
            agent_call.run_id, agent_call.served_by = call.remote.run_id, call.remote.served_by
            record = self._bus.history.records.get(call.identity)
            agent_call.may_be_cancelled = record is not None and record.may_be_cancelled
            if call.waited and call.remote.served_by:  # A fallback has a timeout of its own.
                agent_call.waited = min(call.waited, self._machine.now() - call.remote.at)
        return agent_call

    async def send(self, call: Call, agent_call: AgentCall, lane: Lane) -> None:
        """Set the call's ``ending``, and its ``result`` or ``error``."""
        if call.is_remembered and not await self.lookups.claim(call):
            return
        clock, now = asyncio.get_running_loop().time, self._machine.now()
        if call.look is None:  # Otherwise it is the send that was in flight when the try deferred.
            call.starts += 1
            earlier = self._bus.history.records.get(call.identity) if call.remote else None
            self._bus.emit(_start_of(call, now, claim=earlier.start.claim if earlier else call.claim))
        call.backoff = None
        began = clock() - call.waited
        self._sending += 1
        try:
            if self.durable and self._needs_a_write(call, now):
                await self._bus.commit()
                self._trusted_until = now + _TRUSTED_SECONDS
            if call.state is State.STARTING:
                if lane.ration:
                    while (early := lane.ration.departures.ready_at - clock()) > _CLOCK_STEP:
                        await asyncio.sleep(early)
                    lane.ration.departures.take(clock())
                if call.parent and self._machine.now() > call.expires_at:
                    self._end(call, agent_call, ev.CallFailed, 0.0, **_UNSENT)
                    return
                call.move(State.SENT)
            began = clock() - call.waited
            try:
                answer = await call.tool.send(call.arguments, agent_call)
            except SystemExit as leaving:  # It would end the event loop, with other calls in flight.
                raise RuntimeError(f"The tool called sys.exit({leaving.code!r}).") from None
        except asyncio.CancelledError:
            if call.state is not State.DETACHED:
                self._end(call, agent_call, ev.CallFailed, clock() - began, **(_ABANDONED if _left(call) else _UNSENT))
            raise
        except Exception as error:
            if call.state is State.DETACHED:
                return
            call.error = error
            if isinstance(error, JournalUnavailable) and not _left(call):
                self._end(call, agent_call, ev.CallFailed, 0.0, **_UNSENT)
            else:
                self._fail(call, agent_call, lane, error, clock() - began)
        else:
            if call.state is State.DETACHED:
                return
            self._responded(call, lane)
            self._answered(call, agent_call, {"answer": answer, "parts": agent_call.parts.stored()}, clock() - began)
        finally:
            self._sending -= 1

    def take(self, call: Call, found: Found) -> None:
        """Record what a cache or a ledger has for a call as its ending, as if that had just come from its agent."""
        agent_call, said, record = self.agent_call(call), found.said, self._bus.history.records.get(call.identity)
        if said is None and record and record.unsettled and not record.start.source:
            return  # Its own send is what needs settling.
        self._bus.emit(_start_of(call, self._machine.now(), claim=found.claim, source=found.source))
        origin: dict[str, Any] = {"source": found.source, "paid_by": found.by}
        if said is None:
            self._end(
                call, agent_call, ev.CallFailed, 0.0, outcome="transient", reached="maybe", error=found.why, **origin
            )
            return
        origin |= {"request_id": said.request_id, "agent": said.agent}
        if said.masked:
            self._end(call, agent_call, ev.CallAnswered, 0.0, answer=said.answer, masked=True, **origin)
        else:
            self._answered(call, agent_call, {"answer": said.answer, "parts": said.parts}, 0.0, **origin)

    def _answered(self, call: Call, agent_call: AgentCall, said: dict[str, Any], seconds: float, **origin: Any) -> None:
        tool = call.tool
        hidden = masked(said)
        call.result = tool.result_of(ev.CallAnswered(call="", number=0, tool="", **said))
        misfit = str(call.result) if isinstance(call.result, Exception) else None
        shown = hidden is not said and tool.shows_secrets
        read = [said["answer"], (said["parts"] or {}).get("last_message")]
        secret = shown and (call.details or masked(read) is not read)
        flags = {"masked": secret, "masked_parts": shown and not secret}
        ending = self._end(call, agent_call, ev.CallAnswered, seconds, **hidden, misfit=misfit, **flags, **origin)
        call.said = Said.of(ending, **said) if call.is_remembered else None
        if shown:
            self._bus.emit(ev.Unmasked(call=call.identity, **said))
        if secret and not self._bus.encrypts and self._deferrable and not self.holds_unstored_answer:
            self.holds_unstored_answer = True
            self._bus.tell(
                f"This try will not defer: the answer to call {call.number} holds a secret, and is stored only masked. "
                "With [managed_agents] encryption_keys it would be stored whole.",
                warning=True,
            )
        if secret and agent_call.durable and not self._bus.encrypts and tool.name not in self._warned_of_secrets:
            self._warned_of_secrets.add(tool.name)
            fate = "need settling" if call.at_most_once else "be sent again"
            self._bus.tell(
                f"Call {call.number} ({tool.name}): the answer holds a secret that Airflow knows. The script gets it "
                f"whole, but it is stored masked, so in another try each such call would {fate}.",
                warning=True,
            )

    def _needs_a_write(self, call: Call, now: float) -> bool:
        # A later try must know of an at-most-once call or a turn that may have arrived.
        marked = call.at_most_once or call.conversation is not None
        # So a kill costs at most as many slow calls as may be in flight.
        exposed = self._sending + self._bus.costly_unstored > self._budget.options.max_concurrency
        return marked or exposed or now > self._trusted_until or self._bus.unstored > self._machine.most_unstored

    def _responded(self, call: Call, lane: Lane) -> None:
        if lane.health.down:
            self._bus.tell(f"{lane.tool.name} responds again.")
        lane.responded(call)

    def _fail(self, call: Call, agent_call: AgentCall, lane: Lane, error: Exception, seconds: float) -> None:
        if isinstance(error, RunLost) and call.remote and call.tool.mode == "default":  # Only a retry may repeat it.
            call.error = error = TransientAgentError(f"Its run was lost while the task was deferred: {error}")
        failure, name = _classify(call.tool, error, agent_call), call.tool.name
        if failure.malformed and self.resending.may_give_up(call):
            call.error = TransientAgentError(masked(failure.message or str(error)), reached=failure.reached)
            call.error.__cause__ = error
            error, failure = call.error, Failure(Bucket.TRANSIENT, failure.reached)
        text = f"{type(error).__name__}: {error}"
        outcome: ev.FailedAs
        if isinstance(error, RunLost) and call.remote:
            outcome = "lost"
            if call.look is not None and not call.at_most_once:
                call.lost_while_away = True
                self._bus.tell(f"The task keeps its worker until call {call.number} has an answer.", warning=True)
            if call.starts > 1:  # This pass has seen the run end, and has counted what it reported.
                agent_call.input_tokens, agent_call.output_tokens, agent_call.warnings = 0, 0, []
        elif failure.bucket is Bucket.TERMINAL:
            outcome = "terminal"
            if classify_by_type(error).bucket is not Bucket.TERMINAL:
                text = f"{name}: {failure.message or text}"
                call.error = TerminalAgentError(masked(text), reached=failure.reached)
                call.error.__cause__ = error
        elif not failure.is_outage:
            outcome = "failed" if failure.agent_failed else "rejected"
            text, call.error = with_reason(failure.message or str(error)), None
            self._responded(call, lane)
        else:
            outcome = self._outage(call, lane, failure, error)
        if outcome in ("transient", "failed"):
            call.backoff = self.resending.backoff(call, failure)
        if failure.is_outage and not call.probe:
            lane.advice = self.resending.advice(call, failure)
        if outcome == "transient":
            call.met_outage, call.advice = not call.probe, lane.advice + self._way_out(call, failure)
        text = masked(text)[:_LONGEST_ERROR]
        if self._private and call.error:
            text = Quoting(text, f"{type(error).__name__}: {outline_of(call.error)}")
        details = {"outcome": outcome, "reached": failure.reached.value, "error": text}
        kept = outcome == "terminal" and self._keeps_run(call, agent_call, error)
        throttle = outcome == "transient" and failure.throttled
        ending = self._end(call, agent_call, ev.CallFailed, seconds, **details, run_kept=kept, throttle=throttle)
        if call.error is None:
            call.result = call.tool.result_of(ending)

    def _way_out(self, call: Call, failure: Failure) -> str:
        record, last = self._bus.history.records.get(call.identity), self._bus.history.last_try
        if not (record and record.outages >= call.starts and last and last.resumed):
            return ""
        unset = call.tool.mode == "replayable" and not (failure.throttled or self.resending.may_give_up(call))
        command = self._bus.command("settle", f"--call={call.identity}", "--fail")
        option = "set give_up_after, or " * unset
        return f"\nThis call has failed before. If its agent is up, {option}give the call up: {command}"

    def _outage(self, call: Call, lane: Lane, failure: Failure, error: Exception) -> ev.FailedAs:
        now, name = asyncio.get_running_loop().time(), call.tool.name
        if failure.throttled:
            if not lane.pace.was_throttled:
                self._bus.tell(f"{name} was throttled, so its calls are paced from here on.")
            if lane.waits_out(call, failure, error, now):
                return "throttled"
        if lane.met_outage(call, failure, error, now):
            more = "no more calls in this try" if lane.health.probe_at == math.inf else "only probes until it responds"
            self._bus.tell(f"{name} failed {lane.health.outages} times in a row, so it gets {more}.", warning=True)
        return "transient"

    def _keeps_run(self, call: Call, agent_call: AgentCall, error: Exception) -> bool:
        if not (agent_call.durable and agent_call.run_id):
            return False
        if call.remote is None:
            return classify_by_type(error).reached is not Reached.YES
        record = self._bus.history.records.get(call.identity)
        return record is not None and record.runs_kept < _MOST_RUNS_KEPT

    def _end(
        self,
        call: Call,
        agent_call: AgentCall,
        kind: type[ev.CallAnswered | ev.CallFailed],
        seconds: float,
        **rest: Any,
    ) -> ev.CallAnswered | ev.CallFailed:
        for warning in agent_call.warnings:
            self._bus.tell(composed(f"Call {call.number} ({call.tool.name}): ", Quoting(warning)), warning=True)
        self._budget.tokens += agent_call.input_tokens + agent_call.output_tokens
        turn = agent_call.in_conversation
        rest |= {"run_cancelled": True} if agent_call.cancelled and kind is ev.CallFailed else {}
        for session in () if turn else agent_call.used:
            self._stopper.release(session)
        call.ending = kind(
            call=call.identity,
            number=call.number,
            tool=call.tool.name,
            seconds=round(seconds, 4),
            input_tokens=agent_call.input_tokens,
            output_tokens=agent_call.output_tokens,
            handle=agent_call.handle if turn else None,
            session=agent_call.used[-1].id if turn and agent_call.used else None,
            **{"agent": call.tool.stand_in(agent_call), "request_id": agent_call.request_id, **rest},
        )
        self._bus.emit(call.ending)
        return call.ending


def _left(call: Call) -> bool:
    return call.state in (State.SENT, State.ABANDONED)


def _start_of(call: Call, now: float, *, claim: str | None, source: ev.Source | None = None) -> ev.CallStarted:
    arguments = masked(call.arguments)
    return ev.CallStarted(
        at=now,
        call=call.identity,
        number=call.number,
        tool=call.tool.name,
        scope=call.scope,
        line=call.line,
        arguments=arguments,
        sent=digest(call.arguments) if call.at_most_once and arguments is not call.arguments else None,
        key=call.key and masked(call.key),
        conversation=call.conversation,
        parent=call.parent,
        at_most_once=call.at_most_once,
        seen=call.seen,
        reattached=call.remote is not None,
        why=call.why,
        resend=call.backoff is not None,
        probe=call.probe,
        source=source,
        entry=key_name(call.key) if call.key and call.tool.has_ledger else None,
        claim=claim,
    )


def _classify(tool: Tool, error: Exception, agent_call: AgentCall) -> Failure:
    try:
        failure = tool.classify(error, agent_call)
    except Exception:  # A faulty classifier must not hide the error that it was given.
        failure = classify_by_type(error)
    if failure.retry_after is not None:  # It may be anybody's word, even NaN.
        failure = replace(failure, retry_after=min(failure.retry_after, 1e9) if failure.retry_after > 0 else None)
    # Once the vendor has named a run, the agent has the call, even if a later poll never reached the vendor.
    return replace(failure, reached=Reached.YES) if agent_call.run_id else failure
