"""What an HTTP error from Foundry, or a failure to get a token for it, means. Nothing here does I/O."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from airflow_managed_agents.toolsets._http.tokens import TOKEN_OUTAGE
from airflow_managed_agents.toolsets._http.transport import classify_transport
from airflow_managed_agents.toolsets._replies.shapes import as_object, load_json
from airflow_managed_agents.toolsets._replies.throttles import is_throttle, stated_wait
from airflow_managed_agents.toolsets.failures import Bucket, Failure, Reached, classify_by_type, read_retry_after
from airflow_managed_agents.toolsets.foundry._tool_errors import TOOL_ERRORS, tool_failure

# With these codes the gateway found no room for a sandbox, so no container saw the request.
_NO_SESSION = frozenset({"session_quota_exceeded", "regional_session_quota_exceeded", "subnet_exhausted"})
# Azure's server libraries put these on a reply. The gateway may drop them, so their absence proves little.
_CONTAINER_HEADERS = ("x-platform-error-source", "x-platform-server")
# Agent Framework catches what the agent's code raises, so Azure's library sets no error source. These words in a 500
# are then the only sign of a crash.
_FRAMEWORK_CRASH = re.compile(r"(Agent|Workflow) invocation failed\.$|Workflow output (at|type|exceeds) ")

_FIXES = {
    401: "Check the connection's credentials, and that their tenant owns the project.",
    403: "Give the connection's identity the Foundry Agent Consumer role on the agent or its project. "
    "With user_identity, it also needs the UserIdentityImpersonation data action.",
    404: "Check the project endpoint, agent_name and protocol. If a conversation has expired, run the task "
    "with on_clear='restart'.",
    409: "The conversation went on without this run. Run the task with on_clear='restart'.",
    501: "The agent does not serve this protocol. Check protocol.",
}
_REDIRECT_FIX = "Redirects are not followed. Give the project endpoint's final address."
_OTHER_FIX = "Check protocol and api_version. If an Invocations agent wants another body, pass build_payload."


def classify_sdk_error(error: BaseException) -> Failure | None:
    """Sort an error of Azure's SDK. Any other gives ``None``."""
    try:
        from azure.core.exceptions import AzureError, ClientAuthenticationError, HttpResponseError
    except ImportError:
        return None
    if isinstance(error, ClientAuthenticationError):
        return _classify_token_failure(error, error.status_code)
    if isinstance(error, HttpResponseError) and error.response is not None and error.status_code:
        reply: Any = error.response
        return classify_status(error.status_code, reply.headers, reply.content.decode(errors="replace"))
    return classify_transport(error) if isinstance(error, AzureError) else None


def classify_status(status: int, headers: Mapping[str, str], body: str) -> Failure:
    """Sort a reply whose status is not a success."""
    lowered = {name.lower(): value for name, value in headers.items()}
    code, words = _read_error(body)
    said = f"HTTP {status}{f' {code}' if code else ''}: {words}"
    from_container = any(name in lowered for name in _CONTAINER_HEADERS)
    refused = Reached.YES if from_container else Reached.NO
    unsure = Reached.YES if from_container else Reached.MAYBE
    source = lowered.get("x-platform-error-source")
    container_failed = status >= 500 and status != 501 and from_container and source != "platform"
    agent_raised = (container_failed and source == "upstream") or (status == 500 and _FRAMEWORK_CRASH.match(words))
    wait = read_retry_after(headers)

    if status == 400 and code in TOOL_ERRORS:
        error = tool_failure(code, words)
        failure = classify_by_type(error)
        return replace(failure, message=str(error), retry_after=failure.retry_after if wait is None else wait)
    if status == 400 and code == "content_filter":
        reached = refused if "input stage" in words.lower() else unsure
        return Failure(Bucket.REPHRASE, reached, message=f"content_filter: {words}")
    if status == 413 or (status == 400 and code == "content_size_exceeded"):
        return Failure(Bucket.REPHRASE, refused, message=f"too_long: {words}")
    if status == 400 and code == "context_length_exceeded":
        return Failure(Bucket.REPHRASE, unsure, message=f"too_long: {words}")
    if status == 429 or (container_failed and is_throttle(said)):
        reached = refused if code in _NO_SESSION else unsure
        wait = stated_wait(words) if wait is None else wait
        return Failure(Bucket.TRANSIENT, reached, throttled=True, retry_after=wait)
    if status == 424:
        return Failure(Bucket.TRANSIENT, refused if code == "session_not_ready" else unsure, retry_after=wait)
    if agent_raised:
        message = f"crashed: {said} The cause is in the agent's own logs."
        return Failure(Bucket.TRANSIENT, Reached.YES, retry_after=wait, agent_failed=True, message=message)
    if status == 409 and code == "conversation_fork_not_supported":
        return Failure(Bucket.TERMINAL, unsure, message=f"{said} {_FIXES[409]}")
    if status in (408, 409) or (status >= 500 and status != 501):
        return Failure(Bucket.TRANSIENT, unsure, retry_after=wait)
    if status < 400:
        return Failure(Bucket.TERMINAL, unsure, message=f"{said} {_REDIRECT_FIX}")
    malformed = status in (400, 422) and from_container and source != "platform"
    return Failure(Bucket.TERMINAL, refused, message=f"{said} {_FIXES.get(status, _OTHER_FIX)}", malformed=malformed)


def _classify_token_failure(error: BaseException, status: int | None) -> Failure:
    transport = classify_transport(error)
    if transport and transport.bucket is Bucket.TERMINAL:
        return Failure(Bucket.TERMINAL, Reached.NO, message=transport.message)
    if transport or status == 429 or (status or 0) >= 500 or TOKEN_OUTAGE.search(str(error)):
        return Failure(Bucket.TRANSIENT, Reached.NO)
    fix = "Check the connection's client id, secret, tenantId and cloud_environment, or the worker's own identity."
    return Failure(Bucket.TERMINAL, Reached.NO, message=f"No token was issued. {fix} {error}")


def _read_error(body: str) -> tuple[str, str]:
    """Return an error body's code, in lower case, and its message."""
    parsed = as_object(load_json(body))
    error = parsed.get("error", parsed)
    fields = error if isinstance(error, dict) else {"message": error}
    code, message = fields.get("code"), fields.get("message")
    words = (message if isinstance(message, str) else body).strip()[:2000] or "(no message)"
    return code.lower()[:100] if isinstance(code, str) else "", words
