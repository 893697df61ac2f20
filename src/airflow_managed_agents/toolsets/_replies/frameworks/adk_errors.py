"""What a failure means that ADK reports, in the words of Google's APIs or of LiteLLM."""

import re

from airflow_managed_agents.exceptions import AgentFailed, AgentRejected, TerminalAgentError, TransientAgentError
from airflow_managed_agents.masking import masked
from airflow_managed_agents.toolsets._replies.shapes import Json
from airflow_managed_agents.toolsets._replies.throttles import is_throttle, stated_wait
from airflow_managed_agents.toolsets.failures import Bucket, Failure, Reached

NO_SESSION = re.compile(r"session ?not ?found|session \S+ not found", re.IGNORECASE)
SESSION_IS_GONE = 'The conversation\'s session is gone; clear the task with on_clear="restart".'

_FILTERED = re.compile(
    r"(IMAGE_)?(SAFETY|PROHIBITED_CONTENT|RECITATION)|BLOCKLIST|SPII|MODEL_ARMOR|JAILBREAK|ContentPolicyViolationError"
)
_TOO_LONG = re.compile(r"^MAX_TOKENS:|input token count .{0,40}exceeds|ContextWindowExceeded")
_THROTTLED = re.compile(r"^429:|\b429 Too Many")
_DOWN = re.compile(r"^503:|\bUNAVAILABLE\b|Service ?Unavailable|\boverloaded_error\b")
# Only the SDKs' own spellings count: a tool's "claim 404 not found" is one bad record, not a broken deployment.
_DENIED = re.compile(
    r"^40[134]:|\b(UNAUTHENTICATED|PERMISSION_DENIED|NOT_FOUND)\b|PermissionDenied|Unauthenticated"
    r"|\blitellm\.(Authentication|NotFound)Error"
)


def error_in_event(event: Json) -> Exception | None:
    """Return what stands for the error in an event, whose keys are in snake case."""
    code = None if event.get("error_code") in ("OK", "0", "STOP") else event.get("error_code")
    if event.get("finish_reason") not in (None, "STOP", "FINISH_REASON_UNSPECIFIED"):
        code = code or event["finish_reason"]
    message = event.get("error_message")
    return error_for(code, message or event.get("message")) if code or message else None


def error_for(code: object, message: object, details: object = "") -> Exception:
    """Return the exception for an error that came inside a 200. Its ``details`` may say how long to wait."""
    words = f"{trimmed(code or 'error')}: {trimmed(message or 'no details given')}"
    if _FILTERED.fullmatch(str(code)):
        return AgentRejected(f"content_filter: {words}")
    failure = agent_raised(words)
    if failure.bucket is Bucket.TERMINAL:
        return TerminalAgentError(str(failure.message), reached=Reached.YES)
    if failure.bucket is Bucket.REPHRASE:
        return AgentRejected(str(failure.message))
    if failure.throttled:
        return TransientAgentError(words, throttled=True, retry_after=stated_wait(f"{details} {words}"))
    return AgentFailed(str(failure.message)) if failure.agent_failed else TransientAgentError(words)


def agent_raised(words: str) -> Failure:
    if _THROTTLED.search(words) or is_throttle(words):
        return Failure(Bucket.TRANSIENT, Reached.YES, throttled=True, retry_after=stated_wait(words))
    if _DOWN.search(words):
        return Failure(Bucket.TRANSIENT, Reached.YES)
    if _TOO_LONG.search(words):
        return Failure(Bucket.REPHRASE, Reached.YES, message=f"too_long: {words}")
    if NO_SESSION.search(words):
        return Failure(Bucket.TERMINAL, Reached.YES, message=f"{words} {SESSION_IS_GONE}")
    if _DENIED.search(words):
        fix = "Check the model's name, and the agent's own credentials and roles."
        return Failure(Bucket.TERMINAL, Reached.YES, message=f"The agent failed with {words} {fix}")
    return Failure(Bucket.TRANSIENT, Reached.YES, agent_failed=True, message=f"crashed: {words}")


def trimmed(message: object) -> str:
    # A host may append the request to an error. The prompt must neither decide a bucket nor be logged.
    words = str(message).partition("Request Data:")[0].removesuffix("\\n").strip()
    return str(masked(words))[:2000]
