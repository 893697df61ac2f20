"""What botocore's errors mean for a call to AgentCore. Nothing here does I/O."""

import re
from collections.abc import Mapping
from typing import Any

from airflow_managed_agents.toolsets._http.transport import classify_transport
from airflow_managed_agents.toolsets.failures import Bucket, Failure, Reached, read_retry_after

_CREDENTIALS = "Check the connection's credentials, and that they have not expired."
_PAYLOAD = 'The agent may expect another body than {"prompt": ...}: set build_payload.'
_LOGS = "See the runtime's logs in CloudWatch, under /aws/bedrock-agentcore/runtimes/."
_STOP = "The connection needs bedrock-agentcore:StopRuntimeSession on the runtime and its endpoint."
_QUOTA = (
    "The likely cause is the quota of live sessions, which counts idle ones too. Set end_sessions=True, shorten the "
    "runtime's idle timeout, or lower max_concurrency. A conversation's session stays open until its script or row "
    "ends, so hold fewer conversations in one."
)

_FIX_BY_STATUS = {
    400: "Check agent_runtime_arn, qualifier and invoke_agent_runtime_kwargs.",
    401: _CREDENTIALS,
    403: "Allow bedrock-agentcore:InvokeAgentRuntime on the runtime and its endpoint, and check that the "
    "runtime takes IAM callers, not OAuth.",
    404: "Check agent_runtime_arn, qualifier and the region.",
}
_FIX_BY_CONTAINER_STATUS = {
    400: _PAYLOAD,
    401: "The agent's own code refused the caller.",
    403: "The agent's own code refused the caller.",
    404: "The container must serve POST /invocations.",
    405: "The container must serve POST /invocations.",
    422: _PAYLOAD,
}
_BAD_CREDENTIALS = {"UnrecognizedClientException", "ExpiredTokenException", "InvalidClientTokenId"}
_BAD_SIGNATURE = {"InvalidSignatureException", "IncompleteSignatureException", "SignatureDoesNotMatch"}
_THROTTLES = {"Throttling", "ThrottlingException", "ServiceQuotaExceededException"}

#: The errors that botocore raises before it sends anything. They go by name, since older releases lack some.
_FIX_BY_CLASS = {
    "NoCredentialsError": "Put credentials in the connection, or give the worker an IAM role.",
    "PartialCredentialsError": _CREDENTIALS,
    "ProfileNotFound": "Check the connection's profile_name.",
    "SSOError": "Log in to AWS again.",
    "TokenRetrievalError": "Log in to AWS again.",
    "ParamValidationError": "Check qualifier and invoke_agent_runtime_kwargs.",
    "UnknownServiceError": "Upgrade botocore.",
    "InvalidRetryConfigurationError": "Take retries out of the botocore settings.",
}


def classify_aws(error: BaseException) -> Failure | None:
    """Sort an error of botocore's, or return ``None`` for any other."""
    classes = [cls.__name__ for cls in type(error).__mro__ if cls.__module__ == "botocore.exceptions"]
    if not classes:
        return None
    if "ClientError" in classes:
        return _classify_reply(error)
    if "ResponseStreamingError" in classes:
        return Failure(Bucket.TRANSIENT, Reached.YES)
    if "CredentialRetrievalError" in classes:
        return Failure(Bucket.TRANSIENT, Reached.NO)
    for name in classes:
        if name in _FIX_BY_CLASS:
            return Failure(Bucket.TERMINAL, Reached.NO, message=f"{error}. {_FIX_BY_CLASS[name]}")
    return classify_transport(error)


def credentials_quoted_in(error: Exception) -> str | None:
    """Return what to say in place of an error whose own text may hold the session token."""
    if (code := _code(error)) in _BAD_SIGNATURE:
        return f"{code}: AWS refused the request's signature. Check the secret key and the worker's clock."
    if not _reply(error) and "Invalid header value" in str(error):
        return "A request header is not valid. Check the connection's credentials for line breaks."
    return None


def add_advice(error: Exception) -> None:
    """A throttle is raised as botocore wrote it, so its fix goes into its message. The log's lines show no notes."""
    if _code(error) == "ServiceQuotaExceededException":
        error.args = (f"{error}. {_QUOTA}",)


def is_gone(error: Exception) -> bool:
    return _code(error) == "ResourceNotFoundException"


def _code(error: BaseException) -> str | None:
    code: str | None = _reply(error).get("Error", {}).get("Code")
    return code


def _reply(error: BaseException) -> Mapping[str, Any]:
    return getattr(error, "response", None) or {}


def _classify_reply(error: BaseException) -> Failure:
    details, metadata = _reply(error).get("Error", {}), _reply(error).get("ResponseMetadata", {})
    status, code, words = metadata.get("HTTPStatusCode", 0), details.get("Code"), details.get("Message")
    retry_after = read_retry_after(metadata.get("HTTPHeaders", {}))
    said = " ".join([f"{code} ({status}): {words!s:.2000}", *getattr(error, "__notes__", ())])

    if code in _THROTTLES or status in (402, 409, 429):
        return Failure(Bucket.TRANSIENT, Reached.NO, throttled=True, retry_after=retry_after)
    if (operation := getattr(error, "operation_name", None)) == "StopRuntimeSession":
        if status >= 500 or status in (408, 424):
            return Failure(Bucket.TRANSIENT, Reached.MAYBE, retry_after=retry_after)
        return Failure(Bucket.TERMINAL, Reached.NO, message=f"{_STOP} {said}")
    if operation != "InvokeAgentRuntime":  # From STS, on the way to credentials.
        if status >= 500 or code == "IDPCommunicationError":
            return Failure(Bucket.TRANSIENT, Reached.NO, retry_after=retry_after)
        return Failure(Bucket.TERMINAL, Reached.NO, message=f"{said} Check the connection's role_arn.")
    if status == 424:
        return _classify_runtime(str(words), said, retry_after)
    if status >= 500 or status == 408:
        return Failure(Bucket.TRANSIENT, Reached.MAYBE, retry_after=retry_after)
    if status == 413:
        return Failure(Bucket.REPHRASE, Reached.NO, message=f"too_long: {said}")
    if fix := _CREDENTIALS if code in _BAD_CREDENTIALS | _BAD_SIGNATURE else _FIX_BY_STATUS.get(status):
        return Failure(Bucket.TERMINAL, Reached.NO, message=f"{said} {fix}")
    return Failure(Bucket.TERMINAL, Reached.MAYBE, message=f"{said} Check the endpoint and any proxy.")


def _classify_runtime(words: str, said: str, retry_after: float | None) -> Failure:
    """Sort a 424. It stands for every failure of the container, whose status survives only in the text."""
    if match := re.search(r"Received error \((\d{3})\) from runtime", words):
        status = int(match[1])
        if fix := _FIX_BY_CONTAINER_STATUS.get(status):
            return Failure(
                Bucket.TERMINAL, Reached.YES, message=f"{said} {fix} {_LOGS}", malformed=status in (400, 422)
            )
        if status == 413:
            return Failure(Bucket.REPHRASE, Reached.YES, message=f"too_long: {said}")
        if status == 429:
            return Failure(Bucket.TRANSIENT, Reached.YES, throttled=True, retry_after=retry_after)
    elif "initialization time" in words.lower():
        return Failure(Bucket.TRANSIENT, Reached.NO, retry_after=retry_after)
    elif re.search("starting the runtime|health check", words, re.IGNORECASE):
        return Failure(Bucket.TRANSIENT, Reached.MAYBE, retry_after=retry_after)
    return Failure(
        Bucket.TRANSIENT,
        Reached.YES if match else Reached.MAYBE,
        retry_after=retry_after,
        agent_failed=True,
        message=f"crashed: {said} {_LOGS}",
    )
