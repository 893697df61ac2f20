"""The events of the AG-UI protocol, in camel case as on its wire, or in snake case as pydantic dumps them."""

import re
from typing import Any

from airflow_managed_agents.toolsets._replies.frameworks.adk_events import fields_of
from airflow_managed_agents.toolsets._replies.frameworks.transcript import Message, TranscriptReader
from airflow_managed_agents.toolsets._replies.shapes import Json, as_list, as_objects, at, first_text
from airflow_managed_agents.toolsets._replies.signals import METADATA_KEYS, failure_in, waits_for_caller

_OPENING = re.compile("RUN_(STARTED|FINISHED|ERROR)|TEXT_MESSAGE_(START|CONTENT|CHUNK)")
_ANY = re.compile("(RUN|STEP|TEXT|TOOL|STATE|MESSAGES|ACTIVITY|THINKING|REASONING|SUBAGENT)_[A-Z_]+|RAW|CUSTOM")


class AgUiReader(TranscriptReader):
    lists_a_run = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._running = self._interrupted = False
        self._result: Any = None
        self._snapshot: list[Json] = []
        self._message_id: str | None = None

    @staticmethod
    def opens(event: Any) -> bool:
        return _OPENING.fullmatch(first_text(event, "type") or "") is not None

    @classmethod
    def takes(cls, event: Any) -> bool:
        return _ANY.fullmatch(first_text(event, "type") or "") is not None

    def add(self, event: Any) -> None:
        fields = fields_of(event)
        if fields.get("subagent_run_id"):  # What a subagent says is for the agent that called it.
            return
        if usages := as_list(fields.get("usage")):
            self._count(usages)
        match fields["type"]:
            case "RUN_STARTED":
                self._running = True
            case "RUN_ERROR":
                raise failure_in({key: fields[key] for key in ("code", "message") if key in fields})
            case "RUN_FINISHED":
                self._finish_run(fields)
            case "TEXT_MESSAGE_START" | "TEXT_MESSAGE_CONTENT" | "TEXT_MESSAGE_CHUNK":
                self._add_text(fields)
            case "TOOL_CALL_START" | "TOOL_CALL_CHUNK":
                self._messages[len(self._messages)] = Message("call")
            case "TOOL_CALL_RESULT":
                self._messages[len(self._messages)] = Message("result")
            case "MESSAGES_SNAPSHOT":
                self._snapshot = as_objects(fields.get("messages"))
            case "CUSTOM" if fields.get("name") == "usage":  # Agent Framework's running total.
                self._count([fields.get("value")])
            case "CUSTOM" if fields.get("name") == "on_interrupt":  # LangGraph's, from before runs had an outcome.
                self._interrupted = True

    @property
    def cut_short(self) -> bool:
        return self._running

    def check_end(self) -> None:
        if self._interrupted:
            raise waits_for_caller("an interrupt")
        if self._result is None:
            super().check_end()

    def answer(self) -> Any:
        return super().answer() if self._result is None else self._result

    def _add_text(self, fields: Json) -> None:
        self._message_id = first_text(fields, "message_id") or self._message_id
        if not (delta := first_text(fields, "delta")) and fields.get("role", "assistant") == "assistant":
            return
        # Some adapters keep one message open for the whole run, so a tool call ends a message too.
        tools = sum(message.kind in ("call", "result") for message in self._messages.values())
        new = Message("text" if fields.get("role", "assistant") == "assistant" else "prompt")
        self._messages.setdefault((self._message_id, tools), new).pieces.append(delta or "")

    def _finish_run(self, fields: Json) -> None:
        self._running = False
        self._interrupted |= "interrupt" in (fields.get("outcome"), at(fields, "outcome", "type"))
        if not (isinstance(result := fields.get("result"), dict) and result.keys() <= METADATA_KEYS):
            self._result = result
        if not self._closing() and self._snapshot:  # A model that does not stream shows only here.
            last = fields_of(self._snapshot[-1])
            if last.get("role") == "assistant" and not last.get("tool_calls") and not self._ends_with("call"):
                self._add_from_snapshot(first_text(last, "content") or "", first_text(last, "id"))

    def _add_from_snapshot(self, text: str, message_id: str | None) -> None:
        if not any(isinstance(key, tuple) and key[0] == message_id for key in self._messages):
            self._messages[len(self._messages)] = Message(pieces=[text])
