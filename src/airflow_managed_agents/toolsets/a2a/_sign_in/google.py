"""Google's access tokens and ID tokens, with the credentials of the Google provider's hook."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import httpx
from airflow.providers.google.common.hooks.base_google import GoogleBaseHook
from airflow.sdk import Connection
from google.auth import compute_engine, impersonated_credentials
from google.auth.transport.requests import Request
from google.oauth2 import service_account

from airflow_managed_agents.exceptions import TerminalAgentError
from airflow_managed_agents.toolsets._http.tokens import Token, TokenCache
from airflow_managed_agents.toolsets._http.wire import CONNECT_SECONDS


def audience_of(url: httpx.URL, audience: str | None) -> str | None:
    """Cloud Run takes an ID token for its own address. ``None`` asks for an access token."""
    return audience or (f"https://{url.host}" if url.host.endswith(".run.app") else None)


def signer(
    connection: Connection, url: httpx.URL, audience: str | None
) -> Callable[[httpx.Request], Mapping[str, str]]:
    transport = Request()
    send = partial(transport, timeout=CONNECT_SECONDS)
    credentials: Any = GoogleBaseHook(gcp_conn_id=connection.conn_id).get_credentials()
    if audience := audience_of(url, audience):
        credentials = id_credentials(credentials, audience, send)

    def fetch() -> Token:
        headers: dict[str, str] = {}
        with transport.session:  # A connection that was kept would be dead by the time the next token is due.
            credentials.before_request(send, "POST", str(url), headers)
        return Token(credentials.token or "", headers)

    tokens = TokenCache(fetch)
    return lambda request: tokens.get().headers


def id_credentials(credentials: Any, audience: str, send: Any) -> Any:
    """Return credentials that give ID tokens for the same service account."""
    if isinstance(credentials, service_account.Credentials):
        return service_account.IDTokenCredentials(  # type: ignore[no-untyped-call]
            credentials.signer, credentials.service_account_email, credentials._token_uri, audience
        )
    if isinstance(credentials, impersonated_credentials.Credentials):
        return impersonated_credentials.IDTokenCredentials(  # type: ignore[no-untyped-call]
            credentials, audience, include_email=True
        )
    if isinstance(credentials, compute_engine.Credentials):
        return compute_engine.IDTokenCredentials(  # type: ignore[no-untyped-call]
            send, audience, use_metadata_identity_endpoint=True
        )
    raise TerminalAgentError(
        f"The agent takes an ID token for {audience}, which only a service account has. Give the Google connection "
        "a service account's key, or an impersonation_chain."
    )
