"""LlamaIndex: a query's response with its sources, a chat message, or an agent's output that holds one."""

from typing import Any

from airflow_managed_agents.exceptions import AgentFailed
from airflow_managed_agents.toolsets._replies.frameworks.base import Reader
from airflow_managed_agents.toolsets._replies.shapes import (
    Json,
    as_list,
    as_objects,
    at,
    first_text,
    load_json,
    other_fields,
)
from airflow_managed_agents.toolsets._replies.signals import several_results

_OUTPUT_KEYS = ("response", "structured_response", "current_agent_name", "raw", "tool_calls", "retry_messages")


def _is_message(value: Any) -> bool:
    blocks = as_list(at(value, "blocks"))
    return at(value, "role") == "assistant" and bool(blocks) and all(at(block, "block_type") for block in blocks)


def _node(source: Any) -> Any:
    return at(load_json(source) if isinstance(source, str) else source, "node")  # Google's are JSON text.


def _is_response(value: Json) -> bool:
    """Its ``sources`` are the outputs of tools, and its ``metadata`` is that of each node."""
    return (
        "response" in value
        and value.keys() <= {"response", "source_nodes", "sources", "metadata"}
        and all(map(_node, value["source_nodes"]))
        and isinstance(sources := value.get("sources") or [], list)
        and all(at(source, "tool_name") for source in sources)
        and isinstance(metadata := value.get("metadata") or {}, dict)
        and all(isinstance(about, dict) for about in metadata.values())
    )


class LlamaIndexReader(Reader):
    _results = 0
    _result: Json

    @staticmethod
    def opens(event: Any) -> bool:
        if isinstance(at(event, "source_nodes"), list):
            return _is_response(event)
        return _is_message(event) or (_is_message(at(event, "response")) and "current_agent_name" in event)

    @staticmethod
    def own_fields(event: Any) -> set[str]:
        if not _is_message(message := event if _is_message(event) else event["response"]):
            return set()
        own = other_fields(message, ("role", "blocks", "additional_kwargs"))
        if any(block["block_type"] not in ("text", "thinking", "tool_call") for block in message["blocks"]):
            own.add("blocks")
        return own if message is event else own | other_fields(event, (*_OUTPUT_KEYS, "source_nodes", "metadata"))

    def add(self, event: Any) -> None:
        self._results += 1
        self._result = event
        for source in as_list(event.get("source_nodes")):
            about = at(node := _node(source), "metadata")
            title, url = first_text(about, "title", "file_name"), first_text(about, "url", "URL")
            self._cite({"title": title, "url": url, "text": first_text(node, "text")})

    def check_end(self) -> None:
        if self._result.get("response") == "Empty Response":
            raise AgentFailed("other: the agent found nothing to answer from.")

    def answer(self) -> Any:
        if self._results > 1:
            raise several_results()
        if (structured := self._result.get("structured_response")) is not None:
            return structured
        if not _is_message(response := self._result.get("response", self._result)):
            return response
        texts = (block for block in as_objects(response["blocks"]) if block["block_type"] == "text")
        return "\n".join(first_text(block, "text") or "" for block in texts)
