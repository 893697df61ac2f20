"""The Claude Agent SDK's messages: its Python dataclasses as objects, or the lines of its TypeScript version."""

import re
from typing import Any

from airflow_managed_agents.exceptions import AgentFailed, AgentRejected, TransientAgentError
from airflow_managed_agents.toolsets._replies.frameworks.base import Reader
from airflow_managed_agents.toolsets._replies.shapes import (
    Json,
    as_count,
    as_list,
    as_object,
    as_objects,
    first_text,
    other_fields,
)
from airflow_managed_agents.toolsets._replies.signals import (
    at_a_limit,
    check_stop_reason,
    failure_in,
    several_results,
    unusable,
    waits_for_caller,
)
from airflow_managed_agents.toolsets._replies.throttles import throttled

_ENDINGS = re.compile("success|error_during_execution|error_max_.*")
_RESULT_KEYS = (
    {"type", "subtype", "is_error", "result", "structured_output", "errors", "api_error_status", "stop_reason"}
    | {"terminal_reason", "permission_denials", "deferred_tool_use", "duration_ms", "duration_api_ms", "num_turns"}
    | {"total_cost_usd", "usage", "model_usage", "modelUsage", "fast_mode_state", "session_id", "uuid", "origin"}
    | {"user_message_uuid", "user_message_uuids"}
)


def _is_result(event: Json) -> bool:
    subtype = first_text(event, "subtype") or ""
    known = _ENDINGS.fullmatch(subtype) is not None or (subtype.startswith("error") and "num_turns" in event)
    return known and isinstance(event.get("is_error"), bool)


def _is_message(event: Json) -> bool:
    return "parent_tool_use_id" in event and not event.keys().isdisjoint(("content", "message", "event"))


def _is_start(event: Json) -> bool:
    return event.get("subtype") == "init" and as_object(event.get("data", event)).get("type") == "system"


class ClaudeReader(Reader):
    judges_errors = lists_a_run = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._results: list[Json] = []
        self._running = False
        #: The main agent's last message, and the kind of API error if that is what it tells of.
        self._blocks: list[Json] = []
        self._api_error: str | None = None

    @staticmethod
    def opens(event: Any) -> bool:
        return isinstance(event, dict) and (_is_message(event) or _is_result(event) or _is_start(event))

    @classmethod
    def takes(cls, event: Any) -> bool:
        keys = as_object(event).keys()
        is_notice = "subtype" in keys and not keys.isdisjoint(("data", "uuid", "session_id"))
        return cls.opens(event) or is_notice or not keys.isdisjoint(("parent_tool_use_id", "rate_limit_info"))

    @classmethod
    def is_run(cls, events: list[Any]) -> bool:
        """A list of nothing but results is a batch. In any other, the SDK's messages show whose the result is."""
        if not all(map(cls.takes, events)):
            return False
        return not all(map(_is_result, events)) or (len(events) == 1 and super().is_run(events))

    @staticmethod
    def own_fields(event: Any) -> set[str]:
        return other_fields(event, _RESULT_KEYS) if _is_result(event) else set()

    def add(self, event: Any) -> None:
        message = as_object(event.get("message", event))
        if _is_result(event):
            self._results.append(event)
            self._running = False
            self._count(result.get("usage") for result in self._results)
            # At once: the SDK goes on to raise an error that gives only its program's exit code.
            self._check(event)
        elif _is_start(event):
            self._running = True
        elif "model" in message and not event.get("parent_tool_use_id"):
            self._blocks, self._api_error = as_objects(message.get("content")), first_text(event, "error")

    @property
    def error(self) -> Exception | None:
        return self._failure(self._text(), 0) if self._api_error and not self._results else None

    @property
    def cut_short(self) -> bool:
        return self._running and self.error is None

    def check_end(self) -> None:
        if error := self.error:
            raise error
        if not (self._results or self._concluded) and any("input" in block for block in self._blocks):
            raise waits_for_caller("a tool call")
        for result in self._results:
            if denied := {str(each.get("tool_name")) for each in as_objects(result.get("permission_denials"))}:
                self._warn(f"The agent was denied the use of {', '.join(sorted(denied))}.")

    def answer(self) -> Any:
        if len(self._results) > 1:
            raise several_results()
        if not self._results:
            return self._text()
        structured = self._results[0].get("structured_output")
        return self._results[0].get("result") if structured is None else structured

    def _text(self) -> str:
        return "".join(first_text(block, "text") or "" for block in self._blocks)

    def _check(self, result: Json) -> None:
        subtype, said = result["subtype"], first_text(result, "result") or ""
        if subtype == "error_max_structured_output_retries":
            raise AgentRejected(f"bad_output: the agent stopped with {subtype}.")
        if subtype.startswith("error_max_"):
            raise at_a_limit(subtype)
        if result.get("deferred_tool_use"):
            raise waits_for_caller("a deferred tool call")
        if result.get("structured_output") is None and (
            result.get("stop_reason") != "tool_use" or subtype == "success"
        ):
            check_stop_reason(result.get("stop_reason"), said)
        if result["is_error"] or subtype != "success":
            words = " ".join(filter(None, (said, *map(str, as_list(result.get("errors")))))) or subtype
            raise self._failure(words[:2000], as_count(result.get("api_error_status")))
        if (ending := result.get("terminal_reason")) not in (None, "completed"):
            raise AgentFailed(f"crashed: the agent stopped with {ending}.")

    def _failure(self, words: str, status: int) -> Exception:
        if status == 429 or self._api_error == "rate_limit":
            return throttled(words)
        if status >= 500 or self._api_error == "server_error":
            return TransientAgentError(f"The agent's model is down: {words}")
        if status in (401, 402, 403, 404) or self._api_error in ("authentication_failed", "billing_error"):
            return unusable(f"The agent's model refused it: {words} Check the model's name and the agent's account.")
        if "prompt is too long" in words.lower():
            return AgentRejected(f"too_long: {words}")
        return failure_in(words)
