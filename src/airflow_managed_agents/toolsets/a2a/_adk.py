"""
The tasks of Google's ADK. Nothing here does I/O.

ADK's new executor makes an artifact of every event, tool calls and their results included. They are turned back
into events here, so that the reader which every host of ADK shares can say where the answer is.
"""

from collections.abc import Iterable, Sequence

from a2a.types import Artifact, Part, Task, TaskStatus

from airflow_managed_agents.exceptions import AgentFailed, TransientAgentError
from airflow_managed_agents.toolsets._replies.frameworks.adk import AdkReader
from airflow_managed_agents.toolsets._replies.frameworks.adk_errors import error_in_event
from airflow_managed_agents.toolsets._replies.shapes import Json, at
from airflow_managed_agents.toolsets.a2a._parts import plain, text_of, typed_text
from airflow_managed_agents.toolsets.answers import OutputType
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.serializing import as_text

_NO_ANSWER = "other: the agent finished with no final answer."
_EVENT_FIELDS = ("author", "branch", "actions", "usage_metadata", "grounding_metadata", "citation_metadata")
_TRAFFIC = {
    *("function_call", "function_response", "tool_call", "tool_response"),
    *("executable_code", "code_execution_result"),
}


def are_events(artifacts: Sequence[Artifact]) -> bool:
    return any("adk_author" in artifact.metadata for artifact in artifacts)


def answering_parts(groups: Sequence[Sequence[Part]], task: Task) -> Sequence[Sequence[Part]]:
    """Leave out the work with tools, unless the run ended on a result that is not to be summarised."""
    if "adk_actions" in task.metadata:  # The older executor gives the last event's actions to the task.
        actions = at(plain(task.metadata), "adk_actions")
        if at(actions, "skipSummarization") and not at(actions, "escalate"):
            return groups
    kept = [_without_traffic(parts) for parts in groups]
    if any(groups) and not any(kept) and not are_events(task.artifacts):
        raise AgentFailed(_NO_ANSWER)
    return kept


def error_in(status: TaskStatus, words: str) -> Exception | None:
    """The error of a failed task that gives ADK's code, which tells a throttle or a filter from a crash."""
    code = dict(status.message.metadata.items()).get("adk_error_code")
    return error_in_event({"error_code": code, "error_message": words}) if code else None


class AdkRun:
    """A completed task. Reading it gives the call its usage and citations, and raises if it stops short."""

    def __init__(self, artifacts: Sequence[Artifact], call: AgentCall) -> None:
        self._artifacts, self._call = artifacts, call
        self._reader = AdkReader(call)
        events = [event for artifact in artifacts if (event := _event(artifact, call.output))]
        self._has_events = bool(events)
        for event in events:
            self._reader.add(event)
        if events:
            try:
                self._reader.check_end()
            except TransientAgentError as error:  # No stream broke: the task says that this is all.
                raise AgentFailed(_NO_ANSWER) from error

    def text(self) -> str:
        """All that the agents said, but for their work with tools."""
        return "\n\n".join(filter(None, map(_said, self._artifacts)))

    def last_message(self) -> str:
        return _bare_answer(self._reader, self._call) if self._has_events else ""


def _traffic(part: Part) -> str | None:
    kind = str(dict(part.metadata.items()).get("adk_type"))
    return kind if part.HasField("data") and kind in _TRAFFIC else None


def _without_traffic(parts: Iterable[Part]) -> list[Part]:
    return [part for part in parts if not _traffic(part)]


def _event(artifact: Artifact, output: OutputType | None = None) -> Json | None:
    """``None`` for an artifact that holds only thoughts or binary files."""
    said = typed_text([_without_traffic(artifact.parts)], "", output)
    parts: list[Json] = [{kind: plain(part.data)} for part in artifact.parts if (kind := _traffic(part))]
    if said.strip():
        # Code that ran is the end of an event only if no text follows it.
        parts.insert(0 if _traffic(artifact.parts[-1]) else len(parts), {"text": said})
    metadata = plain(artifact.metadata)
    fields = {name: metadata.get(f"adk_{name}") for name in _EVENT_FIELDS}
    return {**fields, "content": {"parts": parts}} if parts else None


def _said(artifact: Artifact) -> str:
    if not any(map(_traffic, artifact.parts)):
        return text_of(artifact.parts, "")
    # Work with a tool counts only where it could end a run, as a result that is not to be summarised does.
    reader = AdkReader(call := AgentCall())
    reader.add(_event(artifact))
    try:
        return _bare_answer(reader, call)
    except (AgentFailed, TransientAgentError):
        return ""


def _bare_answer(reader: AdkReader, call: AgentCall) -> str:
    answer = reader.answer()
    return call.parts.last_message or as_text(answer)
