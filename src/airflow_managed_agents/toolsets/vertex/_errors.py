"""Agent Engine's errors, sorted into buckets. Nothing here does I/O."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace

from airflow_managed_agents.toolsets._http.transport import classify_transport
from airflow_managed_agents.toolsets._replies.frameworks.adk_errors import agent_raised, trimmed
from airflow_managed_agents.toolsets._replies.throttles import stated_wait
from airflow_managed_agents.toolsets.failures import Bucket, Failure, Reached, read_retry_after

_NO_METHOD = re.compile(r"method .{0,100}not found|InvocationMethodNotFound", re.IGNORECASE)
_BAD_ARGUMENTS = re.compile(
    r"unexpected keyword argument|missing \d+ required (keyword-only|positional)", re.IGNORECASE
)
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
    return trimmed(message)


def lacks_the_method(error: Exception) -> bool:
    words = str(getattr(error, "message", ""))
    return words.startswith(_EXECUTION_FAILED) and _NO_METHOD.search(words) is not None


def classify_status(status: int, message: str, headers: Mapping[str, str]) -> Failure:
    """Sort an HTTP error. A 400 is also how the service reports that the agent's own code raised."""
    retry_after = read_retry_after(headers)
    if status == 400 and message.startswith(_EXECUTION_FAILED):
        details = message.partition("Error Details:")[2].strip()
        if not details or details.startswith("Service Unavailable"):  # No instance answered: a cold start.
            return Failure(Bucket.TRANSIENT, Reached.MAYBE, retry_after=retry_after)
        malformed = _BAD_ARGUMENTS.search(details) is not None
        if malformed or _NO_METHOD.search(details):
            fix = (
                "For an ADK agent pass adk=True; for another, check class_method and input_key, and the fields from "
                "data= or build_payload."
            )
            return Failure(Bucket.TERMINAL, Reached.YES, message=f"{details} {fix}", malformed=malformed)
        failure = agent_raised(details)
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
        message = f"Google gave no access token: {trimmed(error)}. {_FIXES[401]}"
        return Failure(Bucket.TERMINAL, Reached.NO, message=message)
    return classify_transport(error)
