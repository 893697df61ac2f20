"""The errors of A2A agents, sorted into buckets. Nothing here does I/O."""

import httpx

from airflow_managed_agents.masking import masked
from airflow_managed_agents.toolsets._http.stages import Stage
from airflow_managed_agents.toolsets._http.transport import classify_http, classify_transport
from airflow_managed_agents.toolsets._replies.throttles import is_throttle, stated_wait
from airflow_managed_agents.toolsets.failures import Bucket, Failure, Reached, read_retry_after

READING_CARD = Stage("This happened while reading the agent card.", Reached.NO)
FOLLOWING_TASK = Stage("This happened after the agent had started a task.", Reached.YES)

_CHECK_PROTOCOL = "Check that the agent speaks the A2A version and binding that its card gives."
#: With these, AgentCore had no session ready for the request.
_AGENTCORE_IS_FULL = ("ServiceQuotaExceededException", "RetryableConflictException")
_HTTP_FIXES = {
    401: "Check the connection's credentials.",
    403: "Check that the connection's credentials may call this agent.",
    404: "Check the connection's host, endpoint and card_path.",
}
_CODE_FIXES = {
    -32001: 'The task that asked a question is gone; clear the Airflow task with on_clear="restart".',
    -32005: "The agent must accept text, and any data= or files= that the call has.",
    -32008: "The agent must work without protocol extensions.",
}


def excerpt(words: object) -> str:
    """Return a server's words for an error message. They may repeat the credentials that it was sent."""
    return str(masked(str(words).strip()))[:2000]


def classify_response(response: httpx.Response) -> Failure:
    """Sort an HTTP error."""
    status = response.status_code
    if response.headers.get("x-amzn-errortype", "").startswith(_AGENTCORE_IS_FULL):
        return Failure(Bucket.TRANSIENT, Reached.NO, throttled=True, retry_after=read_retry_after(response.headers))
    if status in (424, 425):
        return Failure(Bucket.TRANSIENT, Reached.MAYBE, retry_after=read_retry_after(response.headers))
    words = f"HTTP {status}: {excerpt(response.text) or 'no details given'}."
    advice = f"{words} {_HTTP_FIXES.get(status, _CHECK_PROTOCOL)}"
    if status < 400:
        advice = f"HTTP {status}. Redirects are not followed: give the connection the agent's final URL."
    return classify_http(status, response.headers, words, advice=advice)


def classify_code(code: int, words: str) -> Failure:
    """Sort one of the protocol's errors, by its JSON-RPC code."""
    if code in (-32603, -32006):  # An internal error, or an invalid response from the agent.
        return _passing(words)
    # The agent's own code may raise -32602 (invalid params) or -32005 (content type) in mid-work.
    reached = Reached.MAYBE if code in (-32602, -32005) else Reached.NO
    message = f"A2A error {code}: {excerpt(words)}. {_CODE_FIXES.get(code, _CHECK_PROTOCOL)}"
    return Failure(Bucket.TERMINAL, reached, message=message, malformed=code == -32602)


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
        return classify_response(http.response)
    if code is not None:
        return classify_code(code, str(error))
    if failure := classify_transport(error):
        return failure
    if isinstance(error, A2AError) and not str(error).startswith(("Invalid JSON-RPC", "JSON Decode Error")):
        return _passing(str(error))  # The host sent an error code that A2A does not define.
    # On JSON of the wrong shape, the SDK's parsers raise whatever they run into.
    if isinstance(error, A2AError | ParseError | ValueError | TypeError | LookupError | AttributeError):
        message = f"The reply is not A2A ({type(error).__name__}). {_CHECK_PROTOCOL}"
        return Failure(Bucket.TERMINAL, Reached.MAYBE, message=message)
    return None


def _passing(words: str) -> Failure:
    """Sort an error that time may mend. A2A has no code for a throttle, so only the words can show one."""
    if is_throttle(words):
        return Failure(Bucket.TRANSIENT, Reached.MAYBE, throttled=True, retry_after=stated_wait(words))
    return Failure(Bucket.TRANSIENT, Reached.MAYBE)
