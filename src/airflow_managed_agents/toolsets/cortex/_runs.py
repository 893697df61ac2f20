"""One call to a Cortex agent, from its thread to its answer."""

import logging
import time
from typing import TYPE_CHECKING, Any

from airflow_managed_agents.exceptions import (
    AgentFailed,
    AgentRejected,
    Reached,
    RunLost,
    TerminalAgentError,
    TransientAgentError,
)
from airflow_managed_agents.threads import in_thread
from airflow_managed_agents.toolsets._http.polling import Pace, Poll, RunState, deadline_in, poll_until_ended
from airflow_managed_agents.toolsets._http.wire import end_if_abandoned
from airflow_managed_agents.toolsets.call import AgentCall, RunStatus
from airflow_managed_agents.toolsets.cortex._errors import classify_error, status_of
from airflow_managed_agents.toolsets.cortex._replies import ID_PAIR, Reply
from airflow_managed_agents.toolsets.failures import Bucket

if TYPE_CHECKING:
    from airflow_managed_agents.toolsets.cortex._client import CortexClient

log = logging.getLogger(__name__)

_PACE = Pace(shortest_pause=0.5, longest_pause=10.0, patience=120.0, growth=2.0, jitter=0.5)


def look_at(client: "CortexClient", run_id: str) -> RunStatus:
    """Blocking. It reads the run's thread: the run's own address is a stream, which lasts as long as the run."""
    if not ID_PAIR.fullmatch(run_id):
        return "ended"
    reply = Reply()
    try:
        client.look_up(AgentCall(), run_id, reply)
    except Exception as error:
        if status_of(error) != 404:
            raise
        return "ended"
    return "completed" if reply.completed else "ended" if reply.ended else "running"


class Run:
    """Serves one call, by :meth:`start` or by :meth:`collect`."""

    def __init__(self, client: "CortexClient", call: AgentCall, timeout: float | None) -> None:
        self._client = client
        self._call = call
        self._deadline = deadline_in(call.seconds_left or timeout)
        self._reply = Reply()
        self._background = False
        self._thread_id: str | None = None
        #: Set only for a background run, since no other outlives its connection.
        self._run_id: str | None = None
        #: How many events the latest stream has brought. Each stream repeats the run's events from the first.
        self._events = 0
        #: How many it had brought when the run last showed that it is alive.
        self._events_seen = 0

    async def start(self, background: bool) -> str:
        """Send the prompt, once, and return the answer."""
        self._background = background
        try:
            await in_thread(self._send)
            if self._run_id and not self._reply.ended:
                await self._follow_own(self._run_id)
            return self._answer()
        finally:
            self._finish()

    async def collect(self, run_id: str) -> str:
        """Return the answer of a run that another worker started, or raise ``RunLost``."""
        if not (ids := ID_PAIR.fullmatch(run_id)):
            raise RunLost(f"{run_id!r} is not the id of a Cortex run.")
        self._thread_id, self._run_id = ids[1], run_id
        try:
            await self._follow(run_id)
            if self._call.may_be_cancelled and not self._reply.completed:
                self._reply.warnings.clear()  # They are about an answer that is not used.
                raise RunLost(f"Run {run_id} may have been cancelled, and Snowflake does not say that it completed.")
            try:
                return self._answer()
            except (AgentFailed, TransientAgentError) as failure:  # The run has ended, so waiting cannot mend it.
                if self._call._resumes:
                    raise
                raise RunLost(f"Run {run_id} has no answer: {failure}") from failure
        finally:
            self._finish()

    def _send(self) -> None:
        call = self._call
        message = {"role": "user", "content": [{"type": "text", "text": call.prompt}]}
        body: dict[str, Any] = {"messages": [message], "stream": True}
        if self._background or call.in_conversation:
            self._thread_id, parent_id = self._place_in_thread()
            body |= {"thread_id": int(self._thread_id), "parent_message_id": int(parent_id)}
        if self._background:
            body["background"] = True
        try:
            self._client.run(call, body, self._reply, self._on_news)
        except (OSError, TransientAgentError):  # The errors of requests are OSErrors.
            if not self._run_id:
                raise

    def _place_in_thread(self) -> tuple[str, str]:
        if not self._call.in_conversation or self._call.handle is None:
            return self._client.create_thread(self._call), "0"
        if not (ids := ID_PAIR.fullmatch(self._call.handle)):
            raise TerminalAgentError(f"{self._call.handle!r} is not a place in a Cortex thread.")
        return ids[1], ids[2]

    def _on_news(self) -> None:
        self._events += 1
        if self._background and not self._run_id and (run_id := self._reply.run_id):
            self._run_id = run_id
            if not (too_late := self._call.abandoned):
                self._call.started(run_id)
            # The caller could neither cancel nor store it. A task that defers, though, abandons a run that it knows.
            if too_late or (self._call.abandoned and not (self._call.deferrable and self._call.durable)):
                self._cancel(run_id)

    async def _follow_own(self, run_id: str) -> None:
        """Follow the run that this call has started."""
        try:
            await self._follow(run_id)
        except RunLost as lost:
            raise TransientAgentError(str(lost)) from lost

    async def _follow(self, run_id: str) -> None:
        """Attach until the run has ended. The agent was reached, whatever fails here."""
        self._events_seen = self._events
        last = await poll_until_ended(lambda: in_thread(self._poll, run_id), _PACE, deadline=self._deadline)
        if last.outage:
            raise TransientAgentError(f"Lost touch with run {run_id}: {last.outage}") from last.outage
        if last.state is not RunState.ENDED:
            raise RunLost(f"Run {run_id} cannot be attached to, and its thread holds no answer.")

    def _poll(self, run_id: str) -> Poll:
        end_if_abandoned(self._call)
        self._events, attached_at = 0, time.monotonic()
        outage = self._read(run_id)
        if self._reply.ended:
            return Poll(RunState.ENDED)
        state = RunState.UNKNOWN
        stayed_open = self._events and time.monotonic() - attached_at > _PACE.longest_pause
        if self._events > self._events_seen or stayed_open:
            state, self._events_seen = RunState.ADVANCING, self._events
        return Poll(state, outage, classify_error(outage).retry_after if outage else None)

    def _read(self, run_id: str) -> Exception | None:
        """Read the run's stream, or else its thread. Return an error that may pass."""
        try:
            unknown = self._attach(run_id) == 404
            if not self._reply.ended:
                self._client.look_up(self._call, run_id, self._reply)
        except Exception as error:
            failure = classify_error(error)
            if status_of(error) == 404:
                raise RunLost(f"The thread of run {run_id} is gone.") from error
            if failure.bucket is Bucket.TRANSIENT:
                return error
            raise TerminalAgentError(
                f"Run {run_id} cannot be read. {failure.message or error}", reached=Reached.YES
            ) from error
        # A run that this call has only just started may not be known everywhere yet.
        if unknown and not self._reply.ended and not self._background:
            raise RunLost(f"Snowflake does not know run {run_id}.")
        return None

    def _attach(self, run_id: str) -> int | None:
        try:
            self._client.attach(self._call, run_id, self._reply, self._on_news)
        except Exception as error:
            if status_of(error) not in (404, 409):  # A stream is kept for five minutes after the run ends.
                raise
            return status_of(error)
        return None

    def _cancel(self, run_id: str) -> None:
        try:
            self._client.cancel(run_id)
        except Exception as error:
            log.warning("Could not cancel Cortex run %s: %r", run_id, error)

    def _finish(self) -> None:
        call, reply = self._call, self._reply
        if self._run_id:  # Until then the stream is needed, to learn which run to cancel.
            self._client.hang_up(call)
        call.request_id = reply.request_id or call.request_id
        call.input_tokens += reply.input_tokens
        call.output_tokens += reply.output_tokens
        call.warnings += reply.warnings
        call.parts = reply.parts

    def _answer(self) -> str:
        try:
            answer = self._reply.answer()
        except AgentRejected:
            self._advance_conversation()  # The agent asked a question, which the next turn may answer.
            raise
        self._advance_conversation()
        return answer

    def _advance_conversation(self) -> None:
        if not self._call.in_conversation:
            return
        if self._reply.message_id is None:
            raise TransientAgentError("Snowflake did not save the agent's reply in the conversation's thread.")
        self._call.handle = f"{self._thread_id}-{self._reply.message_id}"
