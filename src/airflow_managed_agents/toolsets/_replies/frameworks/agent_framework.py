"""Microsoft Agent Framework: the ``to_dict()`` of a response, or of each update of a streamed one."""

from typing import Any

from airflow_managed_agents.toolsets._replies.frameworks.transcript import Message, TranscriptReader
from airflow_managed_agents.toolsets._replies.shapes import Json, as_objects, at, first_text, other_fields
from airflow_managed_agents.toolsets._replies.signals import failure_in, several_results, unusable, waits_for_caller

_RESPONSES = ("agent_response", "agent_run_response", "chat_response")
_UPDATES = tuple(f"{name}_update" for name in _RESPONSES)
_RESPONSE_KEYS = {
    "type",
    "messages",
    "response_id",
    "agent_id",
    "conversation_id",
    "model",
    "model_id",
    "created_at",
} | {"finish_reason", "usage_details", "continuation_token", "additional_properties"}


class AgentFrameworkReader(TranscriptReader):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._results = 0
        self._usages: list[Any] = []
        #: The message that each author is writing, and its id.
        self._open: dict[str, tuple[Message, str | None]] = {}
        self._asks_a_person = self._in_background = False

    @staticmethod
    def opens(event: Any) -> bool:
        if at(event, "type") in _RESPONSES:
            return isinstance(event.get("messages"), list)
        return at(event, "type") in _UPDATES and isinstance(event.get("contents"), list)

    @staticmethod
    def own_fields(event: Any) -> set[str]:
        return other_fields(event, _RESPONSE_KEYS) if event["type"] in _RESPONSES else set()

    def speaks(self, event: Any) -> bool:
        contents = as_objects(event.get("contents"))
        return event["type"] in _RESPONSES or any(content.get("type") != "usage" for content in contents)

    def add(self, event: Any) -> None:
        self._in_background = bool(event.get("continuation_token"))
        if event["type"] in _UPDATES:
            self._add_contents(event, in_pieces=True)
        else:
            self._results += 1
            self._messages.clear()
            self._usages = [event.get("usage_details")]
            for message in as_objects(event["messages"]):
                self._open.clear()
                self._add_contents(message, in_pieces=False)
        if reason := _name(event.get("finish_reason")):
            self._stop(first_text(event, "author_name"), reason)
        self._count(self._usages)

    def check_end(self) -> None:
        if self._asks_a_person:
            raise waits_for_caller("a request for approval")
        if self._in_background:
            raise unusable("The agent's run goes on in the background. Have the agent wait for it before it replies.")
        super().check_end()

    def answer(self) -> Any:
        if self._results > 1:
            raise several_results()
        return super().answer()

    def _stop(self, author: str | None, reason: str) -> None:
        own = (message for message in reversed(self._messages.values()) if author in (None, message.author))
        if (message := next(own, None)) is None or message.kind == "result":  # The model stopped without a word.
            message = self._messages[len(self._messages)] = Message(author=author or "")
        message.stop_reason = reason
        self._open.pop(message.author, None)

    def _add_contents(self, message: Json, *, in_pieces: bool) -> None:
        author, role = first_text(message, "author_name") or "", _name(message.get("role"))
        for content in as_objects(message.get("contents")):
            self._asks_a_person |= content.get("user_input_request") is True
            match content.get("type"):
                case "error":
                    raise failure_in({key: content[key] for key in ("error_code", "message") if key in content})
                case "usage":
                    earlier = [] if content.get("merge_mode") == "replace" else self._usages
                    self._usages = [*earlier, content.get("usage_details")]
                case "function_call" | "function_result" as kind:
                    self._open.pop(author, None)
                    self._messages[len(self._messages)] = Message(
                        "call" if kind == "function_call" else "result", author, in_pieces=in_pieces
                    )
                case "text" if role in (None, "assistant"):
                    self._add_text(content, author, first_text(message, "message_id"), in_pieces)
                case "data" | "uri" | "hosted_file" if role in (None, "assistant"):
                    name = first_text(content, "name", "file_id")
                    self._attach(name, first_text(content, "media_type"), first_text(content, "uri"))

    def _add_text(self, content: Json, author: str, message_id: str | None, in_pieces: bool) -> None:
        for annotation in as_objects(content.get("annotations")):
            self._cite(annotation)
        if not (text := first_text(content, "text")):
            return
        # Agents that run side by side mix their updates, and not every update repeats its message's id.
        message, open_id = self._open.get(author, (None, None))
        if message is None or (message_id and open_id and message_id != open_id):
            message = self._messages[len(self._messages)] = Message("text", author, in_pieces=in_pieces)
        elif (last := self._last()) and last is not message:
            message.step = last.step = 0
        self._open[author] = (message, message_id or open_id)
        message.pieces.append(text)


def _name(value: Any) -> str | None:
    """Before version 1.0, a role or a finish reason was an object."""
    return value if isinstance(value, str) else first_text(value, "value")
