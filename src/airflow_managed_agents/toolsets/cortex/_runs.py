"""One call to a Cortex agent, from its thread to its answer. Everything here blocks."""

import logging
import math
import random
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
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.cortex._errors import classify_error, status_of
from airflow_managed_agents.toolsets.cortex._replies import ID_PAIR, Reply
from airflow_managed_agents.toolsets.failures import Bucket

if TYPE_CHECKING:
    from airflow_managed_agents.toolsets.cortex._client import CortexClient

log = logging.getLogger(__name__)

#: How long attaching to a background run may keep failing before the try is given up.
PATIENCE_SECONDS = 120.0
FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 10.0


class Run:
    """Serves one call, by :meth:`start` or by :meth:`collect`."""

    def __init__(self, client: "CortexClient", call: AgentCall, timeout: float | None) -> None:
        self._client = client
        self._call = call
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._reply = Reply()
        self._background = False
        self._thread_id: str | None = None
        #: Set only for a background run, since no other outlives its connection.
        self._run_id: str | None = None
        self._events = 0

    def start(self, background: bool) -> str:
        """Send the prompt, once, and return the answer."""
        self._background = background
        try:
            self._send()
            if self._run_id and not self._reply.ended:
                self._follow_own(self._run_id)
        finally:
            self._report()
        return self._answer()

    def collect(self, run_id: str) -> str:
        """Return the answer of a run that an earlier try started, or raise ``RunLost``."""
        if not (ids := ID_PAIR.fullmatch(run_id)):
            raise RunLost(f"{run_id!r} is not the id of a Cortex run.")
        self._thread_id, self._run_id = ids[1], run_id
        try:
            self._follow(run_id)
        finally:
            self._report()
        try:
            return self._answer()
        except AgentFailed as failure:
            raise RunLost(f"Run {run_id} has no answer: {failure}") from failure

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
            if not self._call.abandoned:
                self._call.started(run_id)
            if self._call.abandoned:  # The id came too late for the caller to cancel or store it.
                self._cancel(run_id)

    def _follow_own(self, run_id: str) -> None:
        try:
            self._follow(run_id)
        except RunLost as lost:
            raise TransientAgentError(str(lost)) from lost
        except Exception:
            if not self._call.durable and not self._call.abandoned:  # No later try will collect it.
                self._cancel(run_id)
            raise

    def _follow(self, run_id: str) -> None:
        """Attach until the run has ended. The agent was reached, whatever fails here."""
        pause, seen, alive_at = FIRST_PAUSE_SECONDS, self._events, time.monotonic()
        while not self._call.abandoned:
            self._events, attached_at = 0, time.monotonic()
            trouble = self._poll(run_id)
            if self._reply.ended:
                return
            now = time.monotonic()
            if self._events > seen or (self._events and now - attached_at > _LONGEST_PAUSE_SECONDS):
                pause, seen, alive_at = FIRST_PAUSE_SECONDS, self._events, now
            asked = classify_error(trouble).retry_after if trouble else None
            wait = max(pause * random.uniform(0.5, 1), asked or 0)
            spent = now + wait > alive_at + PATIENCE_SECONDS
            if spent and not trouble:
                raise RunLost(f"Run {run_id} cannot be attached to, and its thread holds no answer.")
            # An outage must not run into the call's timeout, which a script can catch.
            if spent or (trouble and now + wait + FIRST_PAUSE_SECONDS > self._deadline):
                raise TransientAgentError(f"Lost touch with run {run_id}: {trouble}") from trouble
            time.sleep(wait)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        raise TransientAgentError("The call was abandoned.")

    def _poll(self, run_id: str) -> Exception | None:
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

    def _report(self) -> None:
        call, reply = self._call, self._reply
        call.request_id = reply.request_id or call.request_id
        call.input_tokens += reply.input_tokens
        call.output_tokens += reply.output_tokens
        call.warnings += reply.warnings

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
