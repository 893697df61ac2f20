"""Microsoft Entra tokens, with the credential of the Azure provider's hook."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import httpx
from airflow.providers.microsoft.azure.hooks.base_azure import AzureBaseHook
from airflow.sdk import Connection
from azure.identity import get_bearer_token_provider

from airflow_managed_agents.exceptions import TerminalAgentError
from airflow_managed_agents.toolsets._http.tokens import Token, TokenCache

_FOUNDRY = {".services.ai.azure.com": "https://ai.azure.com", ".services.ai.azure.us": "https://ai.azure.us"}


def scope_of(url: httpx.URL, audience: str | None) -> str:
    audience = audience or next((name for end, name in _FOUNDRY.items() if url.host.endswith(end)), None)
    if not audience:
        raise TerminalAgentError(
            "An Azure token needs an audience. Set audience to the agent's application ID URI, such as api://claims."
        )
    return f"{audience.removesuffix('/.default')}/.default"


def signer(
    connection: Connection, url: httpx.URL, audience: str | None
) -> Callable[[httpx.Request], Mapping[str, str]]:
    scope, extra = scope_of(url, audience), connection.extra_dejson
    has_secret = all((connection.login, connection.password, extra.get("tenantId")))
    if not has_secret and (connection.password or extra.get("key_path") or extra.get("key_json")):
        # The hook would pass these over in silence, and sign in as the worker.
        raise TerminalAgentError(
            f"{connection.conn_id!r} needs a client id, a secret and tenantId, or no secret or key at all for the "
            "worker's own identity."
        )
    # Without this field the hook gives an older kind of credential, which is only for Azure's management API.
    settings = Connection(
        conn_id=connection.conn_id,
        conn_type=connection.conn_type,
        login=connection.login,
        password=connection.password,
        extra=json.dumps({**extra, "use_azure_identity_object": True}),
    )
    credential: Any = AzureBaseHook(conn_id=connection.conn_id).get_credential(conn=settings)
    bearer = get_bearer_token_provider(credential, scope)
    tokens = TokenCache(lambda: Token(secret := bearer(), {"Authorization": f"Bearer {secret}"}))
    return lambda request: tokens.get().headers
