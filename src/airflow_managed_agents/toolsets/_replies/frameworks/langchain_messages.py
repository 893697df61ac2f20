"""One of LangChain's messages, as pydantic dumps it or as LangChain's own ``dumpd`` does."""

from typing import Any

from airflow_managed_agents.toolsets._replies.shapes import Json, as_list, as_object, at, first_text

_KINDS = {
    **dict.fromkeys(("ai", "AIMessageChunk"), "text"),
    **dict.fromkeys(("tool", "function", "ToolMessageChunk"), "result"),
    **dict.fromkeys(("human", "system", "chat", "remove"), "prompt"),
}
MESSAGE_KEYS = (
    {"type", "content", "id", "name", "role", "additional_kwargs", "response_metadata", "usage_metadata", "example"}
    | {"tool_calls", "invalid_tool_calls", "tool_call_chunks", "chunk_position", "tool_call_id", "artifact", "status"}
    | {"lc", "kwargs"}
)


def unpacked(message: Any) -> Json:
    return as_object(at(message, "kwargs") if at(message, "lc") == 1 else message)


def is_langchain_message(value: Any) -> bool:
    fields = unpacked(value)
    marked = at(value, "lc") == 1 or "additional_kwargs" in fields
    return marked and "content" in fields and first_text(fields, "type") in _KINDS


def kind_of(fields: Json) -> Any:
    asks = any(fields.get(key) for key in ("tool_calls", "tool_call_chunks", "invalid_tool_calls"))
    return "call" if asks else _KINDS[fields["type"]]


def blocks_of(content: Any) -> list[Json]:
    blocks = [content] if isinstance(content, str) else as_list(content)
    return [{"type": "text", "text": block} if isinstance(block, str) else as_object(block) for block in blocks]


def stop_reason_of(fields: Json) -> str | None:
    """Each model's provider has its own key for it."""
    about = fields.get("response_metadata")
    cut = first_text(at(about, "incomplete_details"), "reason")
    return cut or first_text(about, "finish_reason", "stop_reason", "stopReason", "done_reason")
