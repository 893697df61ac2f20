"""Strands: its stream, which passes on the events of Bedrock's ConverseStream, its messages and its results."""

import json
import re
from typing import Any

from airflow_managed_agents.toolsets._replies.frameworks.base import Reader
from airflow_managed_agents.toolsets._replies.shapes import (
    Json,
    as_list,
    as_object,
    as_objects,
    at,
    first_text,
    other_fields,
)
from airflow_managed_agents.toolsets._replies.signals import (
    METADATA_KEYS,
    check_stop_reason,
    failure_in,
    sent_a_repr,
    unreadable,
    went_well,
)
from airflow_managed_agents.toolsets._replies.usage import add_usage

_LOOP_KEYS = ("init_event_loop", "start_event_loop")
_MODEL_KEYS = ("messageStart", "contentBlockDelta", "messageStop")
# The result comes as a repr, and is the only event to say that a limit or an interrupt ended the run.
_RESULT = re.compile(r"\{'result': AgentResult\(stop_reason='(\w+)'")
_TEAM_RESULT = re.compile(r"\{'type': 'multiagent_result', 'result': \w+\(status=<Status\.\w+: '(\w+)'>")
_VALIDATED = re.compile(r"Successfully validated (\S+) structured output")
#: What Strands, and the APIs of Anthropic and OpenAI, put into a message and its blocks.
_MESSAGE_KEYS = (
    METADATA_KEYS
    | {"role", "content", "tracking_id", "id", "name", "stop_sequence", "stop_details", "container"}
    | {"context_management", "annotations", "tool_calls", "reasoning", "reasoning_content", "thinking"}
    | {"provider_specific_fields"}
)
_BLOCK_KEYS = {
    "text",
    "citationsContent",
    "reasoningContent",
    "guardContent",
    "toolUse",
    "toolResult",
    "searchResult",
} | {"audio", "document", "image", "video", "cachePoint", "summary", "injected", "offloaded"}
_BLOCK_TYPES = re.compile(r"(output_)?text|(redacted_)?thinking|reasoning|\w*tool_(use|result)")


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


def _is_block(block: Any) -> bool:
    if kind := first_text(block, "type"):
        return _BLOCK_TYPES.fullmatch(kind) is not None
    return isinstance(block, dict) and block.keys() <= _BLOCK_KEYS


class StrandsReader(Reader):
    needs_its_end = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._message: Json | None = None
        self._deltas: list[str] = []
        self._stop_reason: Any = None
        self._forced_stop: str | None = None
        self._structured: Any = None
        #: The tool that, as its result says, has taken the structured output.
        self._validated: str | None = None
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

    @staticmethod
    def own_fields(event: Any) -> set[str]:
        if at(event, "type") == "agent_result" or not is_message(message := _message_in(event)):
            return set()
        own = other_fields(message, _MESSAGE_KEYS)
        if not went_well(message.get("status")):
            own.add("status")
        return own if all(map(_is_block, as_list(message["content"]))) else own | {"content"}

    def add(self, event: Any) -> None:
        if isinstance(event, str):
            self._stop_reason, self._unfinished, self._has_result = event.split("'")[3], False, True
            return
        self._from_model, chunk = True, _chunk(event)
        if "messageStart" in chunk or any(key in event for key in _LOOP_KEYS):
            self._message, self._deltas, self._stop_reason, self._structured = None, [], None, None
            self._unfinished, self._has_result, self._validated = True, False, None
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
            for block in as_objects(at(message, "content")):
                for part in as_list(at(block, "toolResult", "content")):
                    if found := _VALIDATED.fullmatch(first_text(part, "text") or ""):
                        self._validated = found[1]

    @property
    def cut_short(self) -> bool:
        return self._unfinished and self._forced_stop is None

    def check_end(self) -> None:
        if self._forced_stop is not None:
            raise failure_in(self._forced_stop)
        reason = self._stop_reason or ("tool_use" if self._tool_uses() and not self._has_result else None)
        if reason != "tool_use" or not (self._concluded or self._structured is not None or self._class_use()):
            check_stop_reason(reason, self._text())

    def answer(self) -> Any:
        if self._stop_reason == "tool_use":
            return self._structure()
        if not self._from_model:
            raise sent_a_repr()
        if self._tool_uses():
            check_stop_reason("tool_use")
        if self._structured is not None:
            self._call.parts.last_message = json.dumps(self._structured, ensure_ascii=False)
        return self._text()

    def _structure(self) -> Any:
        if self._structured is not None:
            return self._structured
        use = self._class_use()
        given = as_object(use.get("input")).keys()
        if not use or not (use["name"] == self._validated or (given and given <= set(self._fields))):
            raise unreadable(
                "The agent stopped with tool_use, and nothing shows that the call is its structured output.",
                "If it is, set output_type to the same model. If not, have the agent end with text.",
            )
        return use.get("input")

    def _class_use(self) -> Json:
        """
        Strands takes structured output through a tool that is named after the model's class, and then stops.

        A tool that stops the loop by itself may have such a name too. AgentCore Gateway's are ``Target___tool``.
        """
        named = ((first_text(use, "name") or "", use) for use in self._tool_uses() if self._has_result)
        uses = [use for name, use in named if name.lstrip("_")[:1].isupper() and "___" not in name]
        return as_object(uses[0]) if len(uses) == 1 else {}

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
