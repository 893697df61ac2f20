"""One call to a managed agent: its timeout, its fallbacks, and the answer as text that can be stored."""

import asyncio
import json
import logging
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, Protocol

from airflow_managed_agents.exceptions import AgentFailed, Reached, RunLost
from airflow_managed_agents.masking import masked
from airflow_managed_agents.toolsets.answers import OutputType, check_size
from airflow_managed_agents.toolsets.call import AgentCall, RunStatus, current_call
from airflow_managed_agents.toolsets.common_ai import ref_of
from airflow_managed_agents.toolsets.failures import Bucket, Failure
from airflow_managed_agents.toolsets.parts import Parts
from airflow_managed_agents.toolsets.serializing import as_text
from airflow_managed_agents.toolsets.sessions import Keeper, Session, SessionStopper

log = logging.getLogger("airflow_managed_agents.toolsets.base")

_CANCEL_SECONDS = 5.0
#: A task may wake after the timeout of a run that ended in time. It still gets this long to collect it.
_COLLECT_SECONDS = 30.0


class Agent(Keeper, Protocol):
    """What a call uses of the contract."""

    output_type: Any
    send_schema: bool
    replayable: bool
    takes_data: bool
    end_sessions: bool | None
    _confirms_completion: ClassVar[bool]

    @property
    def timeout(self) -> float | None: ...
    @property
    def fallback(self) -> Sequence["Agent"]: ...
    async def invoke(self, prompt: str) -> Any: ...
    async def reattach(self, run_id: str) -> Any: ...
    async def cancel(self, run_id: str) -> bool | None: ...
    async def poll(self, run_id: str) -> RunStatus: ...
    def _offers(self, method: str) -> bool: ...


def with_data(prompt: str, data: dict[str, Any] | None) -> str:
    """The prompt for an agent that has no other place for a call's data."""
    return f"{prompt}\n\nData, as JSON:\n{json.dumps(data, ensure_ascii=False)}" if data else prompt


class Caller:
    """Calls one toolset, and its fallbacks when it is down. ``replayable`` overrules the toolset's own word."""

    def __init__(self, toolset: Agent, replayable: bool | None = None) -> None:
        self._replayable = toolset.replayable if replayable is None else replayable
        self._members = (toolset, *toolset.fallback)
        self.output = None if toolset.output_type is None else OutputType(toolset.output_type)
        self._schema_to_send = self.output if toolset.send_schema else None

    def member(self, call: AgentCall) -> Agent:
        """The toolset that has, or last had, this call. After a failure, it is the one to classify it."""
        return self._members[call.served_by]

    def session(self, member: int, session_id: str) -> Session:
        return Session(agent := self._members[member], session_id, self._ends_sessions(agent))

    def _ends_sessions(self, agent: Agent) -> bool:
        return self._replayable if agent.end_sessions is None else agent.end_sessions

    def read(self, answer: str, last_message: str | None = None) -> Any:
        return answer if self.output is None else self.output.read(answer if last_message is None else last_message)

    async def consult(self, prompt: str, *, for_a_model: bool) -> Any:
        """Make one call outside the engine, and return its value."""
        call = AgentCall()
        try:
            answer, last_message = await self.send(prompt, call), call.parts.last_message
            if for_a_model and (hidden := masked(answer)) is not answer:
                call.warnings.append("The answer held a secret that Airflow knows, and is passed on with *** for it.")
                answer = hidden
            return self.read(answer, masked(last_message) if for_a_model else last_message)
        finally:
            ref = ref_of(self.member(call))
            log.info("Consulted managed agent %s on %s", ref.name, ref.platform)
            for warning in call.warnings:
                log.warning("%s: %r", self._members[0].tool_name, masked(warning))
            if ending := [session for session in call.used if session.ends]:
                stopper = SessionStopper(partial(log.warning, "%s"))
                for session in ending:
                    stopper.release(session)
                await stopper.finish(_CANCEL_SECONDS)

    async def send(self, prompt: str, call: AgentCall) -> str:
        """Return the answer as text. If ``call.run_id`` is set, that run is collected and nothing is sent."""
        attempt = partial(self._attempt, call, prompt, call.data)
        if call.served_by >= len(self._members):
            call.served_by = 0
            raise RunLost("The fallback that had the call has been removed.")
        if call.run_id is not None or call.in_conversation or len(self._members) == 1:
            return await attempt()
        failures: list[tuple[int, Exception, Failure, str | None]] = []
        for call.served_by, member in enumerate(self._members):
            call.run_id = call.request_id = None
            try:
                return await attempt()
            except Exception as error:
                failure = member.classify(error)
                broken_standby = call.served_by > 0 and failure.bucket is Bucket.TERMINAL
                may_have_acted = call.at_most_once and (call.run_id or failure.reached is not Reached.NO)
                if may_have_acted or not (failure.is_outage or broken_standby):
                    raise
                if call.durable and member is not self._members[-1]:  # Otherwise it is cancelled, or will be collected.
                    await _cancel(member, call)
                failures.append((call.served_by, error, failure, call.request_id))
                call.warnings.append(f"{ref_of(member).name} did not answer ({type(error).__name__}: {error})")
        # A throttle is waited out and sent again, so it must not stand for an agent that was reached.
        reached = (f for f in failures if f[2].is_outage and f[2].reached is not Reached.NO)
        call.served_by, first, _, call.request_id = next(reached, failures[0])
        call.own_failure = failures[0][2]
        raise first

    async def _attempt(self, call: AgentCall, prompt: str, data: dict[str, Any] | None) -> str:
        agent = self.member(call)
        prompt, call.data = (prompt, data) if agent.takes_data else (with_data(prompt, data), None)
        call.prompt = self._schema_to_send.add_schema(prompt) if self._schema_to_send else prompt
        call.ends_session, call.output = self._ends_sessions(agent), self.output
        if call.served_by:
            call.parts, call.session, call.handle, call.detachable = Parts(), None, None, True
        # Each agent counts from zero: a toolset may set its figures, or count only if nothing has yet.
        read, written, call.input_tokens, call.output_tokens = call.input_tokens, call.output_tokens, 0, 0
        served = True
        try:
            return await _attempt(agent, call)
        except BaseException as error:
            served = call.session is not None and _has_served(agent, call, error)
            raise
        finally:
            call.input_tokens += read
            call.output_tokens += written
            if call.session and served:
                call.used += (self.session(call.served_by, call.session),)


async def _attempt(agent: Agent, call: AgentCall) -> str:
    token = current_call.set(call)
    call.seconds_left = _seconds_left(agent.timeout, call.waited if call.run_id else 0.0)
    if call.waited and call.seconds_left is not None and call.seconds_left <= _COLLECT_SECONDS:
        call.detachable = False  # Every waking would grant this time anew, and the timeout would never come.
    in_doubt, handle = call.may_be_cancelled and call.run_id is not None and agent._offers("cancel"), call.handle
    try:
        async with asyncio.timeout(call.seconds_left) as deadline:
            if not call.run_id:
                answer = await agent.invoke(call.prompt)
            else:
                answer = await (_completed(agent, call, call.run_id) if in_doubt else agent.reattach(call.run_id))
    except TimeoutError:
        if not deadline.expired():
            raise
        call.abandoned = True
        fate = "Its run was cancelled" if await _cancel(agent, call) else "The agent may still be running"
        if in_doubt:
            call.handle = handle
            raise RunLost(f"Run {call.run_id} may have been cancelled, and has not completed in time.") from None
        raise AgentFailed(
            f"timeout: {agent.tool_name} gave no answer within {agent.timeout:g} s. {fate}.", reached=Reached.MAYBE
        ) from None
    except asyncio.CancelledError:
        call.abandoned = True
        if not call.durable:  # A durable task cannot tell a stop from an eviction, after which it collects the run.
            await _cancel(agent, call)
        raise
    except Exception as error:
        if in_doubt and isinstance(error, RunLost):
            call.handle = handle  # The turn is sent again, and must not follow its own remains.
        if call.run_id and not call.durable and _may_go_on(agent.classify(error)):  # No later try will collect it.
            await _cancel(agent, call)
        raise
    finally:
        current_call.reset(token)
    if parts := call.parts.stored():
        check_size(json.dumps(parts, ensure_ascii=False))
    return check_size(as_text(answer))


def _seconds_left(timeout: float | None, waited: float) -> float | None:
    return None if timeout is None else max(timeout - waited, min(timeout, _COLLECT_SECONDS))


async def _completed(agent: Agent, call: AgentCall, run_id: str) -> Any:
    """Collect a run that may have been cancelled. What that leaves can look like an answer, a refusal or a crash."""
    doubt = f"Run {run_id} may have been cancelled"
    if not (agent._confirms_completion or agent._offers("poll")):
        await _cancel(agent, call)
        raise RunLost(f"{doubt}, and {type(agent).__name__} has no poll() to tell whether it completed.")
    try:
        answer = await agent.reattach(run_id)
    except Exception as error:
        if isinstance(error, RunLost) or _may_go_on(agent.classify(error)):
            raise
        raise RunLost(f"{doubt}, and has no answer: {error}") from error
    if not agent._confirms_completion and await agent.poll(run_id) != "completed":
        raise RunLost(f"{doubt}, and its vendor does not say that it completed.")
    return answer


def _has_served(agent: Agent, call: AgentCall, error: BaseException) -> bool:
    """Whether a failed call has a session, in which nothing goes on that a stop would spoil."""
    if isinstance(error, RunLost):
        return True
    failure = agent.classify(error) if isinstance(error, Exception) else Failure(Bucket.TRANSIENT)
    if failure.reached is Reached.NO and not call.run_id:
        return False
    # A later try may collect the run, and an action should not be cut off because its connection was.
    return not (_may_go_on(failure) and (call.at_most_once or (call.durable and call.run_id)))


def _may_go_on(failure: Failure) -> bool:
    """A refusal or a crash is the run's own last word. Any other failure may be only that of a poll."""
    return failure.is_outage or failure.bucket is Bucket.TERMINAL


async def _cancel(agent: Agent, call: AgentCall) -> bool:
    if call.run_id is None:
        return False
    call.detachable = False  # Its task must not defer to wait for a run that is being stopped.
    try:
        stopped = await asyncio.wait_for(agent.cancel(call.run_id), _CANCEL_SECONDS)
    except Exception as error:
        log.warning("Could not cancel run %r of %s: %r", call.run_id, agent.tool_name, error)
        return False
    call.cancelled = stopped is not False and agent._offers("cancel")
    return call.cancelled
