"""The ways in which an agent says, inside a 200, that it has no answer."""

import json
import re
from collections.abc import Collection
from typing import Any

from airflow_managed_agents.exceptions import (
    AgentFailed,
    AgentRejected,
    Reached,
    TerminalAgentError,
    TransientAgentError,
)
from airflow_managed_agents.toolsets._replies.throttles import is_throttle, throttled

ANSWER_KEYS = ("result", "response", "output", "answer", "completion", "text", "content", "message")
#: What may stand beside an answer without being part of it.
METADATA_KEYS = frozenset(
    {"checkpoint", "error", "metadata", "metrics", "model", "status", "success", "timestamp", "type", "usage"}
    | {"requestId", "request_id", "sessionId", "session_id", "stopReason", "stop_reason"}
)
_REPORT_KEYS = METADATA_KEYS.union(ANSWER_KEYS, ("code", "details", "error_type", "reason"))

#: Where a report gives its cause. Its other fields may repeat the prompt, or hold part of an answer.
_CAUSE_KEY = re.compile("error|exception|^(code|status_?code|status|type|message|reason|details?|body)$", re.IGNORECASE)

_FILTERED = re.compile(
    "guardrail_intervened|content_filter(ed)?|refusal|(image_)?(safety|prohibited_content|recitation)|blocklist|spii"
)
_AT_A_LIMIT = re.compile(r"length|max_(output_)?tokens|limit_.*|.*_exceeded")
#: The stop reasons that mean the same in an author's own data, where "safety" or "length" may be about anything.
_PLAINLY_A_MODELS = re.compile(
    "guardrail_intervened|content_filtered|refusal|max_tokens|limit_.*|.*_exceeded|interrupt(ed)?|checkpoint|tool_use"
    "|cancelled|malformed_.*"
)
_WENT_WELL = ("complete", "completed", "done", "finished", "ok", "succeeded", "success")
_TOO_LONG = re.compile("MaxTokensReachedException|ContextWindowOverflowException")
_OUTAGE = re.compile("Throttl(ing|ed)Exception|ServiceUnavailableException|ModelNetworkException|overloaded_error")
#: How LangGraph's result, a message of the Claude Agent SDK and an event of ADK print.
_FRAMEWORK_REPR = re.compile(
    r"GraphOutput\(value=|(Result|Assistant|User)Message\((subtype|content)=|model_version=\S+ content="
)
_UNSERIALISABLE = re.compile(r"""[:,] (b['"]|<|[A-Za-z_][\w.]*\()""")


def unusable(message: str) -> TerminalAgentError:
    """Return the error for a reply that a retry would only bring again. The message names the fix."""
    return TerminalAgentError(message, reached=Reached.YES)


def unreadable(problem: str, fix: str = "Set read_answer to pick the answer out.") -> TerminalAgentError:
    return unusable(f"{problem} {fix}")


def failure_in(report: Any) -> Exception:
    """Return the error that stands for an agent's report of a failure."""
    words = _as_text(report)[:2000]
    if _TOO_LONG.search(words):
        return AgentRejected(f"too_long: {words}")
    # Neither of these is a crash, or a script could catch its way through the model's outage.
    if is_throttle(_cause_in(report)):
        return throttled(words)
    if _OUTAGE.search(words):
        return TransientAgentError(f"The agent's model is throttled or down: {words}")
    return AgentFailed(f"crashed: {words}")


def _cause_in(report: Any) -> str:
    if isinstance(report, dict):
        also = () if report.get("error") else ANSWER_KEYS  # Some agents put the cause where the answer would be.
        report = {key: value for key, value in report.items() if _CAUSE_KEY.search(key) or key in also}
    return _as_text(report)[:2000]


def _as_text(report: Any) -> str:
    return report if isinstance(report, str) else json.dumps(report, ensure_ascii=False)


def check_report(value: Any, *, inner: bool = False) -> None:
    """
    Raise if a body or an event reports a failure.

    An ``inner`` value may be the model's own data, so it counts only if it holds nothing but the report.
    """
    if isinstance(value, str) and value.startswith("{"):
        try:
            value, inner = json.loads(value), True
        except ValueError:
            return
    if not isinstance(value, dict):
        return
    bare = value.keys() <= _REPORT_KEYS
    if inner and not bare:
        return
    status, code = str(value.get("status")).lower(), value.get("statusCode")
    if (
        any(value.get(key) for key in ("error", "error_type", "errorMessage"))
        or "error" in (status, value.get("type"))
        or (isinstance(code, int) and code >= 400)
        or (bare and not inner and (status in ("failed", "failure") or value.get("success") is False))
        or value == {"error": ""}  # What str() makes of an exception with no message.
    ):
        raise failure_in(value["error"] if len(value) == 1 and value.get("error") else value)


def check_own_data(data: Any, fields: Collection[str]) -> None:
    """Raise if what an author put into a framework's reply reports a failure. ``fields`` are the ``output_type``'s."""
    if isinstance(data, dict):
        check_stop_in_data(data, fields)
        verdicts = () if data.keys().isdisjoint(fields) else ("status", "success")
        data = {key: value for key, value in data.items() if value != "" and key not in verdicts}
    check_report(data)


def check_stop_in_data(data: dict[str, Any], fields: Collection[str]) -> None:
    for key in ("stop_reason", "stopReason"):
        if key not in fields and _PLAINLY_A_MODELS.fullmatch(str(data.get(key))):
            check_stop_reason(data[key], data)


def went_well(status: Any) -> bool:
    return status is None or str(status).lower() in _WENT_WELL


def check_stop_reason(reason: Any, text: Any = "") -> None:
    """Raise unless the model stopped because it had finished. ``text`` is what it said."""
    if not isinstance(reason, str):
        return
    if _FILTERED.fullmatch(reason := reason.lower()):
        raise AgentRejected(f"content_filter: the agent stopped with {reason}. {text!s:.500}".strip())
    if _AT_A_LIMIT.fullmatch(reason):
        raise at_a_limit(reason)
    if reason in ("interrupt", "interrupted", "checkpoint", "tool_use"):
        raise waits_for_caller(reason)
    if reason == "cancelled" or reason.startswith("malformed_"):
        raise AgentFailed(f"crashed: the agent stopped with {reason}.")


def several_results() -> TerminalAgentError:
    return unreadable("The agent's stream holds several results.")


def at_a_limit(reason: str) -> AgentRejected:
    return AgentRejected(f"too_long: the agent stopped with {reason}.")


def waits_for_caller(reason: str) -> TerminalAgentError:
    return unreadable(
        f"The agent stopped with {reason}: it waits for its caller.",
        "Have it run its own tools, ask for no approval, and end with text.",
    )


def is_repr(text: str) -> bool:
    """Whether this is what AWS's server library sends, in place of JSON, for a value it cannot serialise."""
    if text.startswith(("{'", "[{'")) and text.endswith(("}", "]")):
        return _UNSERIALISABLE.search(text) is not None
    return bool(_FRAMEWORK_REPR.match(text) or re.fullmatch(r"<[\w.<> ]{1,300} at 0x[0-9a-f]+>", text))


def sent_a_repr() -> TerminalAgentError:
    return unreadable(
        "The agent sent a Python repr, not JSON, as happens when its reply holds bytes or other objects.",
        "Have it return or yield only text or JSON data.",
    )
