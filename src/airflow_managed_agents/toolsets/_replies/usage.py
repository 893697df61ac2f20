"""Token counts, in the spellings of Bedrock, Anthropic, LangChain and Agent Framework."""

from typing import Any

from airflow_managed_agents.toolsets._replies.shapes import as_count, at
from airflow_managed_agents.toolsets.call import AgentCall

_CACHED = ("cacheReadInputTokens", "cacheWriteInputTokens", "cache_read_input_tokens", "cache_creation_input_tokens")


def tokens_in(usage: Any) -> tuple[int, int]:
    """Return the input tokens, with those that went through a cache, and the output tokens."""

    def count(*names: str) -> int:
        return next((n for name in names if (n := as_count(at(usage, name)))), 0)

    read = count("inputTokens", "input_tokens", "input_token_count")
    written = count("outputTokens", "output_tokens", "output_token_count")
    # Some providers count the cache inside the input and some beside it. Only the total shows which.
    if not read or read + written != count("totalTokens", "total_tokens"):
        read += sum(map(count, _CACHED))
    # Agent Framework's total does not show it, but an input cannot hold more than itself.
    if (cached := count("cache_read_input_token_count") + count("cache_creation_input_token_count")) > read:
        read += cached
    return read, written


def add_usage(usage: Any, call: AgentCall) -> None:
    read, written = tokens_in(usage)
    call.input_tokens += read
    call.output_tokens += written
