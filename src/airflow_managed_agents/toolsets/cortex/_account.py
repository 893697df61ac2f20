"""A Snowflake connection's address and tokens. The only module that uses the provider's private names."""

import re
from typing import Any

from airflow.providers.snowflake.hooks.snowflake import SnowflakeHook
from airflow.providers.snowflake.utils._rest_auth import SnowflakeRestTokenProvider, get_cortex_base_url
from airflow.sdk.exceptions import AirflowNotFoundException

from airflow_managed_agents.exceptions import TerminalAgentError
from airflow_managed_agents.toolsets._http.tokens import Token, TokenCache
from airflow_managed_agents.toolsets._http.transport import classify_transport
from airflow_managed_agents.toolsets.cortex._errors import BEFORE_THE_RUN, classify_error, status_of
from airflow_managed_agents.toolsets.failures import Bucket

#: The hook keeps every other token until it is due, but asks Entra ID for a new one each time.
_AZURE_TOKEN_SECONDS = 60.0


class Account:
    """Thread-safe. Building it reads the connection and sends nothing."""

    def __init__(self, conn_id: str) -> None:
        hook = SnowflakeHook(snowflake_conn_id=conn_id)
        try:
            config: dict[str, Any] = hook._get_static_conn_params
            self.url = _base_url(config)
        except (ValueError, TypeError, OSError) as error:
            raise TerminalAgentError(f"The connection cannot be used: {error}") from error
        is_oauth = config.get("authenticator") == "oauth"
        if is_oauth and not config.get("token_endpoint"):  # The hook would ask the public host, whatever the extras.
            config["token_endpoint"] = f"{self.url}/oauth/token-request"
        #: What the connection sets for SQL.
        self.sql_context: dict[str, str] = {name: config[name] for name in ("role", "warehouse") if config.get(name)}
        self._provider = SnowflakeRestTokenProvider(hook)
        uses_azure = bool(config.get("azure_conn_id"))
        keep_for = _AZURE_TOKEN_SECONDS if uses_azure else 0.0
        self._tokens = TokenCache(self._fetch_token, keep_for=keep_for, reads_connection=uses_azure)
        if not is_oauth:  # Such a token takes no request, so a bad one is found before any call.
            self.token()

    def token(self) -> Token:
        with BEFORE_THE_RUN:
            return self._tokens.get()

    def _fetch_token(self) -> Token:
        try:
            fetched = self._provider.get_token()
        except Exception as error:
            if not _is_refusal(error):
                raise
            raise TerminalAgentError(
                f"No token could be had ({type(error).__name__}: {error}). The connection needs a "
                "programmatic access token, a private key or working OAuth credentials."
            ) from error
        if not re.fullmatch(r"[!-~]+", secret := str(fetched.token).strip()):
            raise TerminalAgentError("The token holds a space, a line break or a non-ASCII character.")
        headers = {"Authorization": f"Bearer {secret}", "X-Snowflake-Authorization-Token-Type": fetched.token_type}
        return Token(secret, headers)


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
