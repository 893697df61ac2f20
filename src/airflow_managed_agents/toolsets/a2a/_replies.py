"""What an A2A agent's replies add up to. The SDK has turned those of 0.3 into 1.0. Nothing here does I/O."""

import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from a2a.types import Message, Part, StreamResponse, Task, TaskArtifactUpdateEvent, TaskState, TaskStatus

from airflow_managed_agents.exceptions import AgentFailed, AgentRejected, TerminalAgentError, TransientAgentError
from airflow_managed_agents.toolsets._replies.callables import pick_answer
from airflow_managed_agents.toolsets._replies.reader import require_answer
from airflow_managed_agents.toolsets._replies.signals import unusable
from airflow_managed_agents.toolsets._replies.throttles import is_throttle, throttled
from airflow_managed_agents.toolsets.a2a import _adk
from airflow_managed_agents.toolsets.a2a._agentcore import Session, split_run_id
from airflow_managed_agents.toolsets.a2a._errors import excerpt
from airflow_managed_agents.toolsets.a2a._parts import files_in, joined, plain, text_of, typed_text
from airflow_managed_agents.toolsets.call import AgentCall, RunStatus

_ENDINGS = {
    TaskState.TASK_STATE_COMPLETED: "completed",
    TaskState.TASK_STATE_FAILED: "failed",
    TaskState.TASK_STATE_CANCELED: "canceled",
    TaskState.TASK_STATE_REJECTED: "rejected",
    TaskState.TASK_STATE_INPUT_REQUIRED: "input-required",
    TaskState.TASK_STATE_AUTH_REQUIRED: "auth-required",
}


class Handle(NamedTuple):
    """Where a conversation stands. If the agent asked a question, the next turn answers it in that task."""

    context_id: str = ""
    task_id: str = ""
    question: str = ""
    session_id: str = ""

    def stored(self) -> str:
        return json.dumps(self if self.session_id else self[:-1])


class Turn:
    """One message's replies. It announces the task and keeps the conversation's handle in ``call``."""

    def __init__(self, call: AgentCall, run_id: str = "", *, on_runtime: bool = False) -> None:
        self._call, self._run_id = call, run_id
        self._message: Message | None = None
        task_id, session_id = split_run_id(run_id)
        self.task = Task(id=task_id)
        self.previous = Handle()
        if call.in_conversation and call.handle:
            self.previous = Handle(*json.loads(call.handle))
            if not self.previous.context_id:
                raise TerminalAgentError(
                    "The agent's last reply had no contextId, so this turn would lose the conversation's "
                    "history. Have the agent set one, or call it outside a conversation."
                )
        self.session = Session(call, session_id or self.previous.session_id, on_runtime=on_runtime)

    def take(self, reply: StreamResponse) -> None:
        context_id = ""
        match reply.WhichOneof("payload"):
            case "message":
                self._message, context_id = reply.message, reply.message.context_id
                self._call.request_id = self._call.request_id or reply.message.message_id or None
            case "task":
                if not reply.task.id:
                    raise unusable("The agent sent a task with no id. Check that it speaks A2A.")
                self.task.CopyFrom(reply.task)
                context_id = reply.task.context_id
            case "status_update":
                self.task.id = self.task.id or reply.status_update.task_id
                self.task.status.CopyFrom(reply.status_update.status)
                self.task.metadata.MergeFrom(reply.status_update.metadata)
                context_id = reply.status_update.context_id
            case "artifact_update":
                self.task.id = self.task.id or reply.artifact_update.task_id
                self._add_artifact(reply.artifact_update)
                context_id = reply.artifact_update.context_id
        self.task.context_id = context_id or self.task.context_id or self.previous.context_id
        if self._call.in_conversation and self.is_over:
            asks = self.task.status.state == TaskState.TASK_STATE_INPUT_REQUIRED and self._message is None
            question = (self.task.id, _fingerprint(self.task.status)) if asks else ("", "")
            self._call.handle = Handle(self.task.context_id, *question, self.session.id).stored()
        elif self._call.in_conversation and self.task.context_id:
            # Should this turn time out, the next one can still go on in the same context.
            self._call.handle = Handle(self.task.context_id, session_id=self.session.id).stored()
        if self.task.id:
            self._call.request_id = self.task.id
            self._call.started(self._run_id or self.session.run_id(self.task.id))

    @property
    def is_over(self) -> bool:
        if self._message is not None:
            return True
        if self.task.status.state not in _ENDINGS:
            return False
        # A task that has been given its answer may go on showing the question for a moment.
        return not self.previous.question or self.previous.question != _fingerprint(self.task.status)

    @property
    def status(self) -> RunStatus:
        if not self.is_over:
            return "running"
        return "completed" if self.task.status.state == TaskState.TASK_STATE_COMPLETED else "ended"

    @property
    def is_lost(self) -> bool:
        return self.task.status.state in (TaskState.TASK_STATE_FAILED, TaskState.TASK_STATE_CANCELED)

    def describe(self) -> str:
        words = excerpt(text_of(self.task.status.message.parts, "\n")) or "no reason given"
        return f"task {self.task.id} is {_ENDINGS[self.task.status.state]}: {words}"

    def answer(self, read_answer: Callable[[Any], Any] | None = None) -> Any:
        """Return the answer of a turn that is over, or raise the error that it ended in."""
        if self._message is None and self.task.status.state != TaskState.TASK_STATE_COMPLETED:
            raise self._error()
        groups, separator = self._output()
        groups = _adk.answering_parts(groups, self.task)
        is_adk = self._message is None and _adk.are_events(self.task.artifacts)
        run = _adk.AdkRun(self.task.artifacts, self._call) if is_adk else None
        self._call.parts.files += files_in(part for parts in groups for part in parts)
        if read_answer:
            return pick_answer(read_answer, plain(self.task if self._message is None else self._message))
        text = run.text() if run else joined(groups, separator)
        require_answer(text, f"the agent finished {self.task.id or 'its reply'} with no answer.")
        typed = run.last_message() if run else typed_text(groups, separator, self._call.output)
        self._call.parts.last_message = None if typed == text else typed
        return text

    def _output(self) -> tuple[Sequence[Sequence[Part]], str]:
        """Return the parts of each message or artifact that answers, and what goes between their texts."""
        if self._message is None and self.task.artifacts:
            # An artifact's parts are the chunks in which it was streamed.
            return [artifact.parts for artifact in self.task.artifacts], ""
        message = self.task.status.message if self._message is None else self._message
        return [message.parts], "\n"

    def _error(self) -> Exception:
        match self.task.status.state:
            case TaskState.TASK_STATE_INPUT_REQUIRED:
                return AgentRejected(f"needs_input: {self.describe()}")
            case TaskState.TASK_STATE_REJECTED:
                return AgentRejected(f"other: {self.describe()}")
            case TaskState.TASK_STATE_FAILED:
                return _adk.error_in(self.task.status, self.describe()) or task_failed(self.describe())
            case TaskState.TASK_STATE_AUTH_REQUIRED:
                return unusable(
                    f"{self.describe()}. Give the agent or the connection the credentials that it asks for."
                )
        return TransientAgentError(self.describe())

    def _add_artifact(self, update: TaskArtifactUpdateEvent) -> None:
        known = next((a for a in self.task.artifacts if a.artifact_id == update.artifact.artifact_id), None)
        if known is None:
            self.task.artifacts.append(update.artifact)
        elif update.append:
            known.parts.extend(update.artifact.parts)
        else:
            known.CopyFrom(update.artifact)


def task_failed(words: str) -> Exception:
    """Return the error for a task that has failed with these words."""
    return throttled(words) if is_throttle(words) else AgentFailed(f"crashed: {words}")


def _fingerprint(status: TaskStatus) -> str:
    """Tell one question from the next, if the agent gives anything to tell them apart by."""
    if not (status.message.message_id or status.HasField("timestamp")):
        return ""
    marks = f"{status.state} {status.message.message_id} {status.timestamp.seconds} {status.timestamp.nanos}"
    return hashlib.sha256(marks.encode()).hexdigest()[:16]
