"""AG2's result of a chat, as its ``ChatResult`` or as Google's template returns it."""

from typing import Any

from airflow_managed_agents.toolsets._replies.frameworks.base import Reader
from airflow_managed_agents.toolsets._replies.shapes import Json, as_objects, at, first_text, other_fields
from airflow_managed_agents.toolsets._replies.signals import at_a_limit, several_results

_KEYS = ("summary", "cost", "messages", "chat_history", "chat_id", "human_input", "last_speaker")


class Ag2Reader(Reader):
    """It counts no tokens: AG2 reports an agent's total since it was built, not one chat's."""

    _results = 0
    _summary: Any
    _messages: list[Json]

    @staticmethod
    def opens(event: Any) -> bool:
        return at(event, "cost", "usage_including_cached_inference") is not None and "summary" in event

    @staticmethod
    def own_fields(event: Any) -> set[str]:
        """Its ``context_variables`` are the author's, if there are any."""
        variables = event.get("context_variables")
        return other_fields(event, (*_KEYS, "context_variables") if variables in ({}, {"data": {}}) else _KEYS)

    def add(self, event: Any) -> None:
        self._results += 1
        self._summary = event["summary"]
        self._messages = as_objects(event.get("messages", event.get("chat_history")))

    def check_end(self) -> None:
        # Its summary is then what the model said before it asked for the tool.
        if self._messages and (self._messages[-1].get("tool_calls") or self._messages[-1].get("function_call")):
            raise at_a_limit("no turns left")

    def answer(self) -> Any:
        if self._results > 1:
            raise several_results()
        if len(self._messages) == 1:  # Nobody replied, and the summary is the prompt.
            return None
        if self._summary or not self._messages:
            return self._summary
        # The summary is empty when the last message only ends the chat.
        for message in reversed(self._messages[1:]):
            if message.get("role") == "tool" or message.get("tool_calls"):
                break
            text = (first_text(message, "content") or "").strip().removesuffix("TERMINATE").strip()
            if text and message.get("name") != self._messages[0].get("name"):
                return text
        return None
