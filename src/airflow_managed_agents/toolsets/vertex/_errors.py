"""Agent Engine's errors, sorted into buckets. Nothing here does I/O."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace

from airflow_managed_agents.exceptions import AgentFailed, AgentRejected, TerminalAgentError, TransientAgentError
from airflow_managed_agents.masking import masked
from airflow_managed_agents.toolsets._http.stages import Stage
from airflow_managed_agents.toolsets._http.transport import classify_transport
from airflow_managed_agents.toolsets._replies.throttles import is_throttle, stated_wait
from airflow_managed_agents.toolsets.failures import Bucket, Failure, Reached, read_retry_after

OPENING_SESSION = Stage("This happened while opening a session. The prompt was not sent.", Reached.NO)

_FILTERED = re.compile(r"(IMAGE_)?(SAFETY|PROHIBITED_CONTENT|RECITATION)|BLOCKLIST|SPII|MODEL_ARMOR|JAILBREAK")
_TOO_LONG = re.compile(r"^MAX_TOKENS:|input token count .{0,40}exceeds|ContextWindowExceeded")
_THROTTLED = re.compile(r"^429:|\b429 Too Many")
_DOWN = re.compile(r"^503:|\bUNAVAILABLE\b|Service ?Unavailable")
# Only Google's own spellings count: a tool's "claim 404 not found" is one bad record, not a broken deployment.
_DENIED = re.compile(r"^40[134]:|\b(UNAUTHENTICATED|PERMISSION_DENIED|NOT_FOUND)\b|PermissionDenied|Unauthenticated")
_NO_METHOD = re.compile(r"method .{0,100}not found|InvocationMethodNotFound", re.IGNORECASE)
_BAD_ARGUMENTS = re.compile(
    r"unexpected keyword argument|missing \d+ required (keyword-only|positional)", re.IGNORECASE
)
_NO_SESSION = re.compile(r"session ?not ?found|session \S+ not found", re.IGNORECASE)
_QUERY_QUOTA = re.compile(r"query.{0,10}reasoning.?engine|reasoning.?engine.{0,20}query", re.IGNORECASE)
_EXECUTION_FAILED = "Reasoning Engine Execution failed"
_FIXES = {
    401: "Check the connection's credentials.",
    403: "Grant the caller aiplatform.reasoningEngines.query on the agent.",
    404: "Check project_id, location and agent_engine_id.",
}


def read_error(body: bytes) -> str:
    """Return the message in the body of an HTTP error."""
    try:
        parsed = json.loads(body)
        message = (parsed[0] if isinstance(parsed, list) else parsed)["error"]["message"]
    except (ValueError, LookupError, TypeError, RecursionError):
        message = body.decode(errors="replace")
    return _trimmed(message)


def error_in_reply(code: object, message: object, details: object = "") -> Exception:
    """Return the exception for an error that came inside a 200. Its ``details`` may say how long to wait."""
    words = f"{_trimmed(code or 'error')}: {_trimmed(message or 'no details given')}"
    if _FILTERED.fullmatch(str(code)):
        return AgentRejected(f"content_filter: {words}")
    failure = _agent_raised(words)
    if failure.bucket is Bucket.TERMINAL:
        return TerminalAgentError(str(failure.message), reached=Reached.YES)
    if failure.bucket is Bucket.REPHRASE:
        return AgentRejected(str(failure.message))
    if failure.throttled:
        return TransientAgentError(words, throttled=True, retry_after=stated_wait(f"{details} {words}"))
    return AgentFailed(str(failure.message)) if failure.agent_failed else TransientAgentError(words)


def classify_status(status: int, message: str, headers: Mapping[str, str]) -> Failure:
    """Sort an HTTP error. A 400 is also how the service reports that the agent's own code raised."""
    retry_after = read_retry_after(headers)
    if status == 400 and message.startswith(_EXECUTION_FAILED):
        details = message.partition("Error Details:")[2].strip()
        if not details or details.startswith("Service Unavailable"):  # No instance answered: a cold start.
            return Failure(Bucket.TRANSIENT, Reached.MAYBE, retry_after=retry_after)
        malformed = _BAD_ARGUMENTS.search(details) is not None
        if malformed or _NO_METHOD.search(details):
            fix = "For an ADK agent pass adk=True; for another, check class_method and input_key."
            return Failure(Bucket.TERMINAL, Reached.YES, message=f"{details} {fix}", malformed=malformed)
        failure = _agent_raised(details)
        return failure if retry_after is None else replace(failure, retry_after=retry_after)
    if status == 429:
        # Any other quota may be the model's, which ran out in the middle of the agent's work.
        reached = Reached.NO if _QUERY_QUOTA.search(message) else Reached.MAYBE
        wait = stated_wait(message) if retry_after is None else retry_after
        return Failure(Bucket.TRANSIENT, reached, throttled=True, retry_after=wait)
    if status >= 500 or status in (408, 409, 499):
        return Failure(Bucket.TRANSIENT, Reached.MAYBE, retry_after=retry_after)
    fix = _FIXES.get(status, "Check the toolset's arguments.")
    reached = Reached.NO if status >= 400 else Reached.MAYBE
    return Failure(Bucket.TERMINAL, reached, message=f"HTTP {status}: {message} {fix}")


def classify_vertex(error: BaseException) -> Failure | None:
    """Sort an error of Google's libraries or of the network. ``None`` leaves it to its type."""
    if hasattr(error, "reached"):  # This provider's own errors have been sorted already, whatever caused them.
        return None
    try:
        from google.api_core.exceptions import GoogleAPICallError
        from google.auth.exceptions import GoogleAuthError, TransportError
    except ImportError:
        return None
    if isinstance(error, GoogleAPICallError) and error.response is not None:
        return classify_status(error.response.status_code, error.message, error.response.headers)
    if isinstance(error, GoogleAuthError):
        if isinstance(error, TransportError) or isinstance(error.__cause__, TransportError):
            failure = classify_transport(error) or Failure(Bucket.TRANSIENT)
            return replace(failure, reached=Reached.NO)
        # Impersonation and workload identity do not mark their outages as retryable.
        if error.retryable or re.search(r'"code": (429|5\d\d)|temporarily_unavailable|server_error', str(error)):
            return Failure(Bucket.TRANSIENT, Reached.NO)
        message = f"Google gave no access token: {_trimmed(error)}. {_FIXES[401]}"
        return Failure(Bucket.TERMINAL, Reached.NO, message=message)
    return classify_transport(error)


def _agent_raised(words: str) -> Failure:
    if _THROTTLED.search(words) or is_throttle(words):
        return Failure(Bucket.TRANSIENT, Reached.YES, throttled=True, retry_after=stated_wait(words))
    if _DOWN.search(words):
        return Failure(Bucket.TRANSIENT, Reached.YES)
    if _TOO_LONG.search(words):
        return Failure(Bucket.REPHRASE, Reached.YES, message=f"too_long: {words}")
    if _NO_SESSION.search(words):
        fix = 'The conversation\'s session is gone; clear the task with on_clear="restart".'
        return Failure(Bucket.TERMINAL, Reached.YES, message=f"{words} {fix}")
    if _DENIED.search(words):
        fix = "Check the model's name, and the roles of the agent's own service account."
        return Failure(Bucket.TERMINAL, Reached.YES, message=f"The agent failed with {words} {fix}")
    return Failure(Bucket.TRANSIENT, Reached.YES, agent_failed=True, message=f"crashed: {words}")


def _trimmed(message: object) -> str:
    # The runtime appends the request to its errors. The prompt must neither decide a bucket nor be logged.
    words = str(message).partition("Request Data:")[0].removesuffix("\\n").strip()
    return str(masked(words))[:2000]
