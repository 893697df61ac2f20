"""The errors of A2A agents, sorted into buckets. Nothing here does I/O."""

from collections.abc import Mapping

import httpx

from airflow_managed_agents.toolsets._http.stages import Stage
from airflow_managed_agents.toolsets._http.transport import classify_transport
from airflow_managed_agents.toolsets.common_ai import mask_secrets
from airflow_managed_agents.toolsets.failures import Bucket, Failure, Reached, read_retry_after

READING_CARD = Stage("This happened while reading the agent card.", Reached.NO)
FOLLOWING_TASK = Stage("This happened after the agent had started a task.", Reached.YES)

_CHECK_PROTOCOL = "Check that the agent speaks the A2A version and binding that its card gives."
_HTTP_FIXES = {
    401: "Check the connection's credentials.",
    403: "Check that the connection's credentials may call this agent.",
    404: "Check the connection's host, endpoint and card_path.",
}
_CODE_FIXES = {
    -32001: 'The task that asked a question is gone; clear the Airflow task with on_clear="restart".',
    -32005: "The agent must accept text.",
    -32008: "The agent must work without protocol extensions.",
}


def excerpt(words: object) -> str:
    """Return a server's words for an error message. They may repeat the credentials that it was sent."""
    return str(mask_secrets(str(words).strip()))[:2000]


def classify_status(status: int, body: str, headers: Mapping[str, str]) -> Failure:
    """Sort an HTTP error."""
    words = f"HTTP {status}: {excerpt(body) or 'no details given'}."
    if status == 429:
        return Failure(Bucket.TRANSIENT, Reached.NO, throttled=True, retry_after=read_retry_after(headers))
    if status >= 500 or status in (408, 409, 424, 425):
        return Failure(Bucket.TRANSIENT, Reached.MAYBE, retry_after=read_retry_after(headers))
    if status == 413:
        return Failure(Bucket.REPHRASE, Reached.NO, message=f"too_long: {words}")
    if status < 400:
        message = f"HTTP {status}. Redirects are not followed: give the connection the agent's final URL."
        return Failure(Bucket.TERMINAL, Reached.MAYBE, message=message)
    return Failure(Bucket.TERMINAL, Reached.NO, message=f"{words} {_HTTP_FIXES.get(status, _CHECK_PROTOCOL)}")


def classify_code(code: int, words: str) -> Failure:
    """Sort one of the protocol's errors, by its JSON-RPC code."""
    if code in (-32603, -32006):  # An internal error, or an invalid response from the agent.
        return Failure(Bucket.TRANSIENT, Reached.MAYBE)
    # The agent's own code may raise -32602 (invalid params) or -32005 (content type) in mid-work.
    reached = Reached.MAYBE if code in (-32602, -32005) else Reached.NO
    message = f"A2A error {code}: {excerpt(words)}. {_CODE_FIXES.get(code, _CHECK_PROTOCOL)}"
    return Failure(Bucket.TERMINAL, reached, message=message)


def classify_a2a(error: BaseException) -> Failure | None:
    """Sort an error of a2a-sdk or of the network. ``None`` leaves it to its type."""
    if hasattr(error, "reached"):  # This provider's own errors have been sorted already, whatever caused them.
        return None
    try:
        from a2a.utils.errors import JSON_RPC_ERROR_CODE_MAP, A2AError
        from google.protobuf.json_format import ParseError
    except ImportError:
        return None
    http = next((e for e in (error, error.__cause__) if isinstance(e, httpx.HTTPStatusError)), None)
    code = next((code for kind, code in JSON_RPC_ERROR_CODE_MAP.items() if isinstance(error, kind)), None)
    if http and (code is None or http.response.status_code in (401, 403, 429, 502, 503, 504)):
        return classify_status(http.response.status_code, http.response.text, http.response.headers)
    if code is not None:
        return classify_code(code, str(error))
    if failure := classify_transport(error):
        return failure
    if isinstance(error, A2AError) and not str(error).startswith(("Invalid JSON-RPC", "JSON Decode Error")):
        return Failure(Bucket.TRANSIENT, Reached.MAYBE)  # The host sent an error code that A2A does not define.
    # On JSON of the wrong shape, the SDK's parsers raise whatever they run into.
    if isinstance(error, A2AError | ParseError | ValueError | TypeError | LookupError | AttributeError):
        message = f"The reply is not A2A ({type(error).__name__}). {_CHECK_PROTOCOL}"
        return Failure(Bucket.TERMINAL, Reached.MAYBE, message=message)
    return None
