"""The user's ``build_payload`` and ``read_answer``. A fault in either is terminal: a retry would meet it again."""

import json
from collections.abc import Callable
from typing import Any

from airflow_managed_agents.exceptions import TerminalAgentError
from airflow_managed_agents.toolsets._replies.reader import require_answer
from airflow_managed_agents.toolsets._replies.signals import unusable
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.failures import Bucket, classify_by_type


def check_callables(**functions: object) -> None:
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise ValueError(f"{name} must be a function of one argument, not {function!r}.")


def write_payload(call: AgentCall, build_payload: Callable[[AgentCall], Any] | None, default_key: str) -> bytes:
    if build_payload is None:
        return json.dumps({default_key: call.prompt}).encode()
    try:
        if (payload := build_payload(call)) is None:
            raise ValueError("it returned None")
        if not isinstance(payload, str | bytes):
            payload = json.dumps(payload, allow_nan=False)
        return payload.encode() if isinstance(payload, str) else bytes(payload)
    except Exception as error:
        raise TerminalAgentError(
            f"build_payload failed ({type(error).__name__}: {error}). It gets an AgentCall, and must return "
            "JSON data, text or bytes."
        ) from error


def pick_answer(read_answer: Callable[[Any], Any], reply: Any) -> Any:
    try:
        return require_answer(read_answer(reply))
    except Exception as error:
        failure = classify_by_type(error)
        if failure.bucket is Bucket.REPHRASE or failure.agent_failed:
            raise
        raise unusable(
            f"read_answer failed on the reply, a {type(reply).__name__} ({type(error).__name__}: {error})."
        ) from error
