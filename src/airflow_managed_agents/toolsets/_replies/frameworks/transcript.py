"""The answer among a run's messages, for the frameworks that mark none of them as the last."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Literal

from airflow_managed_agents.toolsets._replies.frameworks.base import Reader
from airflow_managed_agents.toolsets._replies.frameworks.branches import as_one_object
from airflow_managed_agents.toolsets._replies.signals import check_stop_reason, unreadable, waits_for_caller


@dataclass(slots=True)
class Message:
    """
    :param kind: ``call`` is a model's message that asks for a tool, and ``result`` is the tool's.
    :param step: Messages of several authors that share a step were written side by side.
    :param in_pieces: Whether it was streamed, and so may lack its end.
    """

    kind: Literal["text", "call", "result", "prompt"] = "text"
    author: str = ""
    pieces: list[str] = field(default_factory=list)
    stop_reason: str | None = None
    usages: list[Any] = field(default_factory=list)
    step: int | None = None
    in_pieces: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def check_stop_reason(self) -> None:
        """That a call stopped for its tool is no failure: whether the run waits for that is the reader's to say."""
        if self.kind != "result" and (self.kind, self.stop_reason) != ("call", "tool_use"):
            check_stop_reason(self.stop_reason, self.text)


class TranscriptReader(Reader):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._messages: dict[Hashable, Message] = {}

    @property
    def cut_short(self) -> bool:
        # Not every model gives a stop reason, so one is due only if an earlier message had one.
        last, messages = self._last(), self._messages.values()
        lacks_end = last is not None and last.in_pieces and last.kind == "text" and last.stop_reason is None
        return lacks_end and any(message.in_pieces and message.stop_reason for message in messages)

    def check_end(self) -> None:
        self._check_stop_reasons()
        if self._ends_with("call") and not self._concluded:
            raise waits_for_caller("a tool call")

    @property
    def last_words(self) -> str:
        return closing[-1].text if (closing := self._closing()) else ""

    def answer(self) -> Any:
        if self._ends_with("call"):
            raise unreadable("The agent's run ends with a tool call, not with a message: it waits for its caller.")
        if self._ends_with("result"):
            raise unreadable("The agent's run ends with a tool's result, not with a message.")
        if not (closing := [message for message in self._closing() if message.text.strip()]):
            return None
        branches = {m.author: m.text for m in closing if m.step is not None and m.step == closing[-1].step}
        if earlier := len(closing) - max(len(branches), 1):
            self._warn(
                f"The answer is the last of {earlier + 1} messages in a row. If they come from branches that ran "
                "side by side, join them in the agent, or set read_answer."
            )
        if len(branches) < 2:
            return closing[-1].text
        branches = dict(sorted(branches.items()))
        self._call.parts.last_message = as_one_object(branches)
        return branches

    def _check_stop_reasons(self) -> None:
        """Check the last message, and those that may have been written side by side with it."""
        if last := self._last():
            beside = self._closing() if last.step is None else self._messages.values()
            for message in (*beside, last):
                if message.step == last.step:
                    message.check_stop_reason()

    def _last(self) -> Message | None:
        return next(reversed(self._messages.values()), None)

    def _ends_with(self, kind: str) -> bool:
        return (last := self._last()) is not None and last.kind == kind

    def _closing(self) -> list[Message]:
        """What was said after the last use of a tool."""
        return list(takewhile(lambda message: message.kind == "text", reversed(self._messages.values())))[::-1]
