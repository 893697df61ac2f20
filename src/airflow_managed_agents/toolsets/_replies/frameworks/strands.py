"""Strands: its stream, which passes on the events of Bedrock's ConverseStream, its messages and its results."""

import json
import re
from typing import Any

from airflow_managed_agents.toolsets._replies.frameworks.base import Reader
from airflow_managed_agents.toolsets._replies.shapes import Json, as_list, as_object, as_objects, at, first_text
from airflow_managed_agents.toolsets._replies.signals import check_stop_reason, failure_in, sent_a_repr
from airflow_managed_agents.toolsets._replies.usage import add_usage

_LOOP_KEYS = ("init_event_loop", "start_event_loop")
_MODEL_KEYS = ("messageStart", "contentBlockDelta", "messageStop")
# The result comes as a repr, and is the only event to say that a limit or an interrupt ended the run.
_RESULT = re.compile(r"\{'result': AgentResult\(stop_reason='(\w+)'")
_TEAM_RESULT = re.compile(r"\{'type': 'multiagent_result', 'result': \w+\(status=<Status\.\w+: '(\w+)'>")


def is_message(value: Any) -> bool:
    return at(value, "role") == "assistant" and isinstance(value.get("content"), list | str)


def check_team(value: Any) -> None:
    """Raise if this is the result of a graph or a swarm that did not complete. It has no one answer to pick."""
    if isinstance(value, str) and (printed := _TEAM_RESULT.match(value)):
        value = {"type": "multiagent_result", "status": printed[1]}
    if at(value, "type") == "multiagent_result" and (status := value.get("status", "completed")) != "completed":
        check_stop_reason(status)
        results = (at(node, "result") for node in as_object(value.get("results")).values())
        causes = [first_text(result, "message") for result in results if at(result, "type") == "exception"]
        raise failure_in(" ".join(filter(None, causes)) or f"the agents' run has the status {status}.")


def _chunk(event: Any) -> Json:
    return as_object(event["event"] if isinstance(at(event, "event"), dict) else event)


def _message_in(event: Any) -> Any:
    return as_object(event).get("message", event)


class StrandsReader(Reader):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._message: Json | None = None
        self._deltas: list[str] = []
        self._stop_reason: Any = None
        self._forced_stop: str | None = None
        self._structured: Any = None
        self._unfinished = self._counted = self._has_result = self._from_model = False

    @staticmethod
    def opens(event: Any) -> bool:
        if isinstance(event, str):
            return _RESULT.match(event) is not None
        if any(key in _chunk(event) for key in _MODEL_KEYS) or any(key in as_object(event) for key in _LOOP_KEYS):
            return True
        message = _message_in(event)
        return bool(at(event, "force_stop")) or (is_message(message) and isinstance(message["content"], list))

    @classmethod
    def takes(cls, event: Any) -> bool:
        follows = at(_chunk(event), "metadata", "usage") or at(_message_in(event), "role") == "user"
        return cls.opens(event) or bool(follows) or as_object(event).keys() == {"structured_output"}

    def add(self, event: Any) -> None:
        if isinstance(event, str):
            self._stop_reason, self._unfinished, self._has_result = event.split("'")[3], False, True
            return
        self._from_model, chunk = True, _chunk(event)
        if "messageStart" in chunk or any(key in event for key in _LOOP_KEYS):
            self._message, self._deltas, self._stop_reason, self._structured = None, [], None, None
            self._unfinished, self._has_result = True, False
        elif "contentBlockDelta" in chunk:
            self._deltas.append(first_text(at(chunk, "contentBlockDelta", "delta"), "text") or "")
            self._add_citation(at(chunk, "contentBlockDelta", "delta", "citation"))
        elif "messageStop" in chunk:
            self._stop_reason, self._unfinished = at(chunk, "messageStop", "stopReason"), False
        elif event.get("force_stop"):  # Not raised yet: an error event with the cause's type may follow.
            self._forced_stop = str(event.get("force_stop_reason"))
        elif "structured_output" in event:
            self._structured = event["structured_output"]
        elif is_message(message := _message_in(event)):
            self._add_message(message)
            self._stop_reason = first_text(event, "stop_reason", "stopReason") or self._stop_reason
            self._has_result = event.get("type") == "agent_result"
        elif usage := at(chunk, "metadata", "usage"):
            add_usage(usage, self._call)
            self._counted = True
        else:  # A tool's result: the model goes on, unless that tool took the structured output.
            self._unfinished = self._structured is None

    @property
    def cut_short(self) -> bool:
        return self._unfinished and self._forced_stop is None

    def finish(self, *, has_result: bool = False) -> None:
        self._has_result |= has_result
        super().finish(has_result=has_result)

    def check_end(self) -> None:
        if self._forced_stop is not None:
            raise failure_in(self._forced_stop)
        if not self._ends_in_structure():
            asks = self._tool_uses() and not self._has_result
            check_stop_reason(self._stop_reason or ("tool_use" if asks else None), self._text())

    def answer(self) -> Any:
        if self._ends_in_structure():
            return self._structure()
        if not self._from_model:
            raise sent_a_repr()
        if self._tool_uses():
            check_stop_reason("tool_use")
        if self._structured is not None:
            self._call.parts.last_message = json.dumps(self._structured, ensure_ascii=False)
        return self._text()

    def _ends_in_structure(self) -> bool:
        return self._stop_reason == "tool_use" and self._structure() is not None

    def _structure(self) -> Any:
        """
        Strands takes structured output through a tool that is named after the model's class, and then stops.

        Only the capital letter tells that tool from one that stops the agent's loop by itself.
        """
        if self._structured is not None or not self._has_result:
            return self._structured
        classes = [use for use in self._tool_uses() if (first_text(use, "name") or "").lstrip("_")[:1].isupper()]
        return classes[0].get("input") if len(classes) == 1 else None

    def _blocks(self) -> list[Json]:
        return as_objects(at(self._message, "content"))

    def _tool_uses(self) -> list[Any]:
        return [block["toolUse"] for block in self._blocks() if block.get("toolUse")]

    def _text(self) -> str:
        if self._message is None:
            return "".join(self._deltas)
        if isinstance(content := self._message["content"], str):
            return content
        parts = (as_list(at(block, "citationsContent", "content")) or [block] for block in self._blocks())
        return "".join(first_text(part, "text") or "" for cited in parts for part in cited)

    def _add_message(self, message: Json) -> None:
        self._message, self._unfinished = message, False
        if not self._counted:
            add_usage(at(message, "metadata", "usage"), self._call)
        for block in self._blocks():
            for citation in as_list(at(block, "citationsContent", "citations")):
                self._add_citation(citation)
            for kind in ("image", "video", "document"):
                if file := as_object(block.get(kind)):
                    self._add_file(kind, file)

    def _add_citation(self, citation: Any) -> None:
        passage = "".join(first_text(part, "text") or "" for part in as_list(at(citation, "sourceContent")))
        self._cite({"title": at(citation, "title"), "url": at(citation, "location", "web", "url"), "text": passage})

    def _add_file(self, kind: str, file: Json) -> None:
        source, form = file.get("source"), first_text(file, "format")
        media_type = f"{kind}/{form}" if form and kind != "document" else None
        url = first_text(at(source, "location") or at(source, "s3Location"), "uri")
        self._attach(first_text(file, "name"), media_type, url, first_text(at(source, "bytes"), "data"))
