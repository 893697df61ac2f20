"""The JSON envelopes in which agents commonly put an answer."""

import json
from collections.abc import Collection
from typing import Any

from airflow_managed_agents.toolsets._replies.shapes import as_count, at
from airflow_managed_agents.toolsets._replies.signals import (
    ANSWER_KEYS,
    METADATA_KEYS,
    check_report,
    check_stop_reason,
    is_repr,
    sent_a_repr,
)
from airflow_managed_agents.toolsets.call import AgentCall


def unwrap(value: Any, call: AgentCall, fields: Collection[str] = (), *, inner: bool = False) -> Any:
    """Take the answer out of its envelope. Data that is no known envelope is returned whole."""
    check_report(value, inner=inner)
    if isinstance(value, str) and not inner and is_repr(value):
        raise sent_a_repr()
    if isinstance(value, str) and value.startswith("[{'id': 'v1:"):  # An interrupted Strands result, as text.
        check_stop_reason("interrupt")
    if not isinstance(value, dict):
        return value
    keys = [key for key in ANSWER_KEYS if key in value]
    if is_message(value):
        answer: Any = message_text(value)
        add_usage(at(value, "metadata", "usage"), call)
    elif len(keys) == 1 and (not inner or is_message(value[keys[0]])):
        answer = unwrap(value[keys[0]], call, inner=True)
        # If output_type has the field "answer", then {"answer": "42"} is the data itself. It is an envelope only
        # if that field comes again inside it, as in {"answer": {"answer": "42"}}.
        is_field = keys[0] in fields and f'"{keys[0]}"' not in (str(answer) + json.dumps(answer))
        if is_field or not value.keys() - keys <= METADATA_KEYS:
            answer = value
    else:
        answer = value
    if not (call.input_tokens or call.output_tokens):
        add_usage(value.get("usage"), call)
    check_stop_reason(value.get("stop_reason") or value.get("stopReason"), answer)
    return answer


def is_message(value: Any) -> bool:
    return at(value, "role") == "assistant" and isinstance(value.get("content"), list | str)


def message_text(message: dict[str, Any]) -> str:
    if isinstance(content := message["content"], str):
        return content
    if any(at(block, "toolUse") for block in content):
        check_stop_reason("tool_use")
    texts = []
    for block in content:
        cited = at(block, "citationsContent", "content")
        texts += [at(part, "text") for part in (cited if isinstance(cited, list) else [block])]
    return "".join(text for text in texts if isinstance(text, str))


def add_usage(usage: Any, call: AgentCall) -> None:
    def count(*names: str) -> int:
        return next((n for name in names if (n := as_count(at(usage, name)))), 0)

    call.input_tokens += count("inputTokens", "input_tokens")
    call.output_tokens += count("outputTokens", "output_tokens")
