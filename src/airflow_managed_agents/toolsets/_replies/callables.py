"""The user's ``build_payload`` and ``read_answer``. A fault in either is terminal: a retry would meet it again."""

import copy
import json
from collections import Counter
from collections.abc import Callable
from dataclasses import fields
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


def _watched(call: AgentCall, reads: Counter[str]) -> AgentCall:
    """Return a copy that counts how often each of its fields is read, as do the copies that are made of it."""

    class Watched(AgentCall):
        def __init__(self, **values: Any) -> None:
            super().__init__(**values)
            reads.subtract(values.keys())  # ``dataclasses.replace`` has read them, but only to hand them on.

        def __getattribute__(self, name: str) -> Any:
            reads[name] += 1
            return super().__getattribute__(name)

    watched = Watched(**_values(call) | {"data": copy.deepcopy(call.data)})
    reads.clear()
    return watched


def _values(call: AgentCall) -> dict[str, Any]:
    return {field.name: object.__getattribute__(call, field.name) for field in fields(call)}


def payload_of(call: AgentCall, build_payload: Callable[[AgentCall], Any] | None, default_key: str) -> Any:
    """Return text, bytes or JSON data. By default that is the prompt under ``default_key``, and the call's data."""
    if build_payload is not None:
        return _built(call, build_payload)
    if default_key in (data := call.data or {}):
        raise TerminalAgentError(
            f"data= has a field named {default_key!r}, which is where the prompt goes. Rename it, or set build_payload."
        )
    return {default_key: call.prompt, **data}


def _built(call: AgentCall, build_payload: Callable[[AgentCall], Any]) -> Any:
    given, reads = [name for name in ("data", "files") if getattr(call, name)], Counter[str]()
    before = _values(lent := _watched(call, reads) if given else call)
    try:
        if (payload := build_payload(lent)) is None:
            raise ValueError("it returned None")
        as_bytes(payload)
    except Exception as error:
        raise TerminalAgentError(
            f"build_payload failed ({type(error).__name__}: {error}). It gets an AgentCall, and must return "
            "JSON data, text or bytes."
        ) from error
    for name, value in _values(lent).items():
        if value is not before[name]:
            setattr(call, name, value)
    if ignored := [name for name in given if reads[name] <= 0]:
        raise TerminalAgentError(
            f"The call has {ignored[0]}=, which the agent would never see, since build_payload does not read "
            f"call.{ignored[0]}. Put it into the payload."
        )
    return payload


def as_bytes(payload: Any) -> bytes:
    if not isinstance(payload, str | bytes):
        payload = json.dumps(payload, allow_nan=False)
    return payload.encode() if isinstance(payload, str) else bytes(payload)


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
