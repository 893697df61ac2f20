"""The events of the AG-UI protocol, in camel case as on its wire, or in snake case as pydantic dumps them."""

import re
from typing import Any

from airflow_managed_agents.toolsets._replies.frameworks.adk_events import fields_of
from airflow_managed_agents.toolsets._replies.frameworks.transcript import Message, TranscriptReader
from airflow_managed_agents.toolsets._replies.shapes import (
    Json,
    as_list,
    as_object,
    as_objects,
    first_text,
    holds_field,
    other_fields,
)
from airflow_managed_agents.toolsets._replies.signals import (
    check_own_data,
    check_stop_reason,
    failure_in,
    waits_for_caller,
    went_well,
)

_OPENING = re.compile("RUN_(STARTED|FINISHED|ERROR)|TEXT_MESSAGE_(START|CONTENT|CHUNK)")
_ANY = re.compile("(RUN|STEP|TEXT|TOOL|STATE|MESSAGES|ACTIVITY|THINKING|REASONING|SUBAGENT)_[A-Z_]+|RAW|CUSTOM")
_SAYING = re.compile("TEXT_MESSAGE_(CONTENT|CHUNK)|TOOL_CALL_(START|CHUNK|RESULT)")
#: Those of the events that can open a run.
_KEYS = {
    "type",
    "timestamp",
    "raw_event",
    "metadata",
    "thread_id",
    "run_id",
    "parent_run_id",
    "subagent_run_id",
    "input",
} | {"protocol_version", "result", "outcome", "usage", "message", "code", "message_id", "role", "name", "delta"}
#: What a result may say about the run, and not as its answer.
_ABOUT_THE_RUN = {"status", "success", "error", "usage", "metrics", "model", "timestamp"} | {
    "request_id",
    "session_id",
    "stop_reason",
}


def _is_about_the_run(result: Any) -> bool:
    """Whether a result says no more than that the run went well."""
    fields = fields_of(result)
    bare = isinstance(result, dict | None) and fields.keys() <= _ABOUT_THE_RUN
    return bare and went_well(fields.get("status")) and fields.get("success", True) is True


class AgUiReader(TranscriptReader):
    lists_a_run = needs_its_end = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._running = self._interrupted = False
        self._result: Any = None
        self._report: Json = {}
        self._snapshot: list[Json] = []
        self._message_id: str | None = None

    @staticmethod
    def opens(event: Any) -> bool:
        if not _OPENING.fullmatch(kind := first_text(event, "type") or ""):
            return False
        # With fields of an author's own it needs a second mark.
        marks = {"message"} if kind == "RUN_ERROR" else {"message_id"} if "TEXT" in kind else {"thread_id", "run_id"}
        return marks <= fields_of(event).keys() or not AgUiReader.own_fields(event)

    @staticmethod
    def own_fields(event: Any) -> set[str]:
        return other_fields(fields_of(event), _KEYS) if _OPENING.fullmatch(event["type"]) else set()

    @classmethod
    def is_run(cls, events: list[Any]) -> bool:
        return super().is_run(events) or (all(map(cls.takes, events)) and "thread_id" in fields_of(events[0]))

    def speaks(self, event: Any) -> bool:
        if event["type"] == "MESSAGES_SNAPSHOT":
            return not self._closing()
        return _SAYING.fullmatch(event["type"]) is not None or not _is_about_the_run(event.get("result"))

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
        if self._result is not None:
            return self._result
        # A status that the type names is data, unless the message gives that field too.
        named = self._report.keys() & self._fields
        if named and not any(holds_field(self.last_words, name) for name in named):
            return self._report
        return super().answer()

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
        outcome = first_text(fields, "outcome") or first_text(fields.get("outcome"), "type")
        self._interrupted |= outcome == "interrupt"
        if not (self._interrupted or went_well(outcome)):
            raise failure_in(f"the run's outcome is {outcome}.")
        check_own_data(result := fields.get("result"), self._fields)
        if as_object(result).keys().isdisjoint(self._fields) and fields_of(result).keys() <= _ABOUT_THE_RUN:
            for key in ("status", "stop_reason"):
                check_stop_reason(fields_of(result).get(key))
        self._result, self._report = (None, result or {}) if _is_about_the_run(result) else (result, {})
        if not self._closing() and self._snapshot:  # A model that does not stream shows only here.
            last = fields_of(self._snapshot[-1])
            if last.get("role") == "assistant" and not last.get("tool_calls") and not self._ends_with("call"):
                self._add_from_snapshot(first_text(last, "content") or "", first_text(last, "id"))

    def _add_from_snapshot(self, text: str, message_id: str | None) -> None:
        if not any(isinstance(key, tuple) and key[0] == message_id for key in self._messages):
            self._messages[len(self._messages)] = Message(pieces=[text])
