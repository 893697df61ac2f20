"""A Snowflake connection's address and tokens. The only module that uses the provider's private names."""

import math
import re
import threading
import time
from contextlib import nullcontext
from typing import Any

from airflow.providers.snowflake.hooks.snowflake import SnowflakeHook
from airflow.providers.snowflake.utils._rest_auth import SnowflakeRestTokenProvider, get_cortex_base_url
from airflow.sdk.exceptions import AirflowNotFoundException
from airflow.sdk.log import mask_secret

from airflow_managed_agents.exceptions import TerminalAgentError
from airflow_managed_agents.threads import supervisor_lock
from airflow_managed_agents.toolsets._http.transport import classify_transport
from airflow_managed_agents.toolsets.cortex._errors import classify_error, mark_unsent, status_of
from airflow_managed_agents.toolsets.failures import Bucket

#: The hook keeps every other token until it is due, but asks Entra ID for a new one each time.
_AZURE_TOKEN_SECONDS = 60.0


class Account:
    """Thread-safe. Build it under ``supervisor_lock``; that reads the connection and sends nothing."""

    def __init__(self, conn_id: str) -> None:
        hook = SnowflakeHook(snowflake_conn_id=conn_id)
        try:
            config: dict[str, Any] = hook._get_static_conn_params
            self.url = _base_url(config)
        except (ValueError, TypeError, OSError) as error:
            raise TerminalAgentError(f"The connection cannot be used: {error}") from error
        is_oauth = config.get("authenticator") == "oauth"
        if is_oauth and not config.get("token_endpoint") and "_" in config["account"]:
            config["token_endpoint"] = _base_url({"account": config["account"]}) + "/oauth/token-request"
        self._provider = SnowflakeRestTokenProvider(hook)
        self._uses_azure = bool(config.get("azure_conn_id"))
        self._lock = threading.Lock()
        self._token = self._token_type = ""
        self._fetched_at = -math.inf
        self._failure: tuple[float, Exception] | None = None
        if not is_oauth:
            self.credentials()

    def credentials(self) -> tuple[str, str]:
        """Return a valid token and its type, renewed if that is due."""
        asked_at = time.monotonic()
        with self._lock:
            # Calls that waited for a failed renewal share its error, and do not each try in turn.
            if self._failure and self._failure[0] > asked_at:
                raise self._failure[1]
            if not self._uses_azure or asked_at - self._fetched_at > _AZURE_TOKEN_SECONDS:
                try:
                    self._renew()
                except Exception as error:
                    mark_unsent(error)
                    self._failure = time.monotonic(), error
                    raise
            return self._token, self._token_type

    def _renew(self) -> None:
        try:
            with supervisor_lock if self._uses_azure else nullcontext():
                fetched = self._provider.get_token()
        except Exception as error:
            if not _is_refusal(error):
                raise
            raise TerminalAgentError(
                f"No token could be had ({type(error).__name__}: {error}). The connection needs a "
                "programmatic access token, a private key or working OAuth credentials."
            ) from error
        if (token := str(fetched.token).strip()) != self._token:
            if not re.fullmatch(r"[!-~]+", token):
                raise TerminalAgentError("The token holds a space, a line break or a non-ASCII character.")
            with supervisor_lock:
                mask_secret(token)
        self._token, self._token_type, self._fetched_at = token, fetched.token_type, time.monotonic()


def _base_url(config: dict[str, Any]) -> str:
    if host := config.get("host"):
        if re.search(r"[/@?#\s]", host):
            raise ValueError("its extra 'host' must be a bare host name, with no scheme or path.")
        return get_cortex_base_url(config)
    if not config["account"]:
        raise ValueError("it needs the extra 'account', such as myorg-myaccount.")
    # Snowflake also serves such an account with hyphens, and TLS refuses a host name with an underscore.
    return get_cortex_base_url(config).replace("_", "-")


def _is_refusal(error: Exception) -> bool:
    """Whether asking for the token again cannot help."""
    if type(error).__name__ in ("ClientAuthenticationError", "CredentialUnavailableError"):  # azure-identity
        return classify_transport(error) is None and (status_of(error) or 400) in range(400, 408)
    if status_of(error) or classify_transport(error):
        return classify_error(error).bucket is not Bucket.TRANSIENT
    return isinstance(error, ValueError | TypeError | KeyError | AirflowNotFoundException)
