"""What an A2A agent's replies add up to. The SDK has turned those of 0.3 into 1.0. Nothing here does I/O."""

import hashlib
import json
from collections.abc import Iterable
from typing import NamedTuple

from a2a.types import Part, StreamResponse, Task, TaskArtifactUpdateEvent, TaskState, TaskStatus
from google.protobuf.json_format import MessageToDict

from airflow_managed_agents.exceptions import AgentFailed, AgentRejected, TerminalAgentError, TransientAgentError
from airflow_managed_agents.toolsets._replies.reader import require_answer
from airflow_managed_agents.toolsets._replies.signals import unusable
from airflow_managed_agents.toolsets._replies.throttles import is_throttle, throttled
from airflow_managed_agents.toolsets.a2a._errors import excerpt
from airflow_managed_agents.toolsets.call import AgentCall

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


class Turn:
    """One message's replies. It announces the task and keeps the conversation's handle in ``call``."""

    def __init__(self, call: AgentCall, task_id: str = "") -> None:
        self._call = call
        self._message: list[Part] | None = None
        self.task = Task(id=task_id)
        self.previous = Handle()
        if call.in_conversation and call.handle:
            self.previous = Handle(*json.loads(call.handle))
            if not self.previous.context_id:
                raise TerminalAgentError(
                    "The agent's last reply had no contextId, so this turn would lose the conversation's "
                    "history. Have the agent set one, or call it outside a conversation."
                )

    def take(self, reply: StreamResponse) -> None:
        context_id = ""
        match reply.WhichOneof("payload"):
            case "message":
                self._message, context_id = list(reply.message.parts), reply.message.context_id
                self._call.request_id = self._call.request_id or reply.message.message_id or None
            case "task":
                if not reply.task.id:
                    raise unusable("The agent sent a task with no id. Check that it speaks A2A.")
                self.task.CopyFrom(reply.task)
                context_id = reply.task.context_id
            case "status_update":
                self.task.id = self.task.id or reply.status_update.task_id
                self.task.status.CopyFrom(reply.status_update.status)
                context_id = reply.status_update.context_id
            case "artifact_update":
                self.task.id = self.task.id or reply.artifact_update.task_id
                self._add_artifact(reply.artifact_update)
                context_id = reply.artifact_update.context_id
        self.task.context_id = context_id or self.task.context_id or self.previous.context_id
        if self._call.in_conversation and self.is_over:
            asks = self.task.status.state == TaskState.TASK_STATE_INPUT_REQUIRED and self._message is None
            question = (self.task.id, _fingerprint(self.task.status)) if asks else ()
            self._call.handle = json.dumps(Handle(self.task.context_id, *question))
        elif self._call.in_conversation and self.task.context_id:
            # Should this turn time out, the next one can still go on in the same context.
            self._call.handle = json.dumps(Handle(self.task.context_id))
        if self.task.id:
            self._call.request_id = self.task.id
            self._call.started(self.task.id)

    @property
    def is_over(self) -> bool:
        if self._message is not None:
            return True
        if self.task.status.state not in _ENDINGS:
            return False
        # A task that has been given its answer may go on showing the question for a moment.
        return not self.previous.question or self.previous.question != _fingerprint(self.task.status)

    @property
    def is_lost(self) -> bool:
        return self.task.status.state in (TaskState.TASK_STATE_FAILED, TaskState.TASK_STATE_CANCELED)

    def describe(self) -> str:
        words = excerpt(self._text(self.task.status.message.parts, "\n")) or "no reason given"
        return f"task {self.task.id} is {_ENDINGS[self.task.status.state]}: {words}"

    def answer(self) -> str:
        """Return the answer of a turn that is over, or raise the error that it ended in."""
        if self._message is not None:
            return self._not_empty(self._text(self._message, "\n"))
        match self.task.status.state:
            case TaskState.TASK_STATE_COMPLETED:
                # An artifact's parts are the chunks in which it was streamed.
                texts = [self._text(artifact.parts, "") for artifact in self.task.artifacts]
                parts = () if texts else self.task.status.message.parts
                return self._not_empty("\n\n".join(filter(None, texts)) or self._text(parts, "\n"))
            case TaskState.TASK_STATE_INPUT_REQUIRED:
                raise AgentRejected(f"needs_input: {self.describe()}")
            case TaskState.TASK_STATE_REJECTED:
                raise AgentRejected(f"other: {self.describe()}")
            case TaskState.TASK_STATE_FAILED:
                raise task_failed(self.describe())
            case TaskState.TASK_STATE_AUTH_REQUIRED:
                raise unusable(f"{self.describe()}. Give the agent or the connection the credentials that it asks for.")
        raise TransientAgentError(self.describe())

    def _add_artifact(self, update: TaskArtifactUpdateEvent) -> None:
        known = next((a for a in self.task.artifacts if a.artifact_id == update.artifact.artifact_id), None)
        if known is None:
            self.task.artifacts.append(update.artifact)
        elif update.append:
            known.parts.extend(update.artifact.parts)
        else:
            known.CopyFrom(update.artifact)

    def _text(self, parts: Iterable[Part], separator: str) -> str:
        pieces: list[str] = []
        after_text = False
        for part in parts:
            if dict(part.metadata.items()).get("adk_thought"):
                continue
            if piece := self._part_text(part):
                is_text = part.HasField("text")
                pieces += [separator if is_text and after_text else "\n", piece]
                after_text = is_text
        return "".join(pieces[1:])

    def _part_text(self, part: Part) -> str:
        if part.HasField("data"):
            try:
                return _json_text(MessageToDict(part.data))
            except ValueError as error:
                raise AgentFailed(f"other: the agent sent data that is not JSON: {error}") from error
        if not part.raw:
            return part.text or part.url
        if part.media_type.startswith(("text/", "application/json")):
            try:
                return part.raw.decode()
            except UnicodeDecodeError:
                pass
        raise unusable(
            f"The agent sent a binary file ({excerpt(part.filename or part.media_type)!r}), and an answer is "
            "text. Have it store the file and send its URL."
        )

    def _not_empty(self, answer: str) -> str:
        return str(require_answer(answer, f"the agent finished {self.task.id or 'its reply'} with no answer."))


def task_failed(words: str) -> Exception:
    """Return the error for a task that has failed with these words."""
    return throttled(words) if is_throttle(words) else AgentFailed(f"crashed: {words}")


def _json_text(data: object) -> str:
    # The SDK holds every number as a float, which would turn claim 17 into claim 17.0.
    whole = json.loads(json.dumps(data), parse_float=lambda n: int(n[:-2]) if n.endswith(".0") else float(n))
    return json.dumps(whole, ensure_ascii=False, sort_keys=True)


def _fingerprint(status: TaskStatus) -> str:
    """Tell one question from the next, if the agent gives anything to tell them apart by."""
    if not (status.message.message_id or status.HasField("timestamp")):
        return ""
    marks = f"{status.state} {status.message.message_id} {status.timestamp.seconds} {status.timestamp.nanos}"
    return hashlib.sha256(marks.encode()).hexdigest()[:16]
