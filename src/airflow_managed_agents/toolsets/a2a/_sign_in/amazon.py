"""Signature Version 4, with the credentials of the Amazon provider's hook."""

import re
from collections.abc import Callable
from functools import lru_cache
from urllib.parse import unquote

import httpx
from airflow.providers.amazon.aws.hooks.base_aws import AwsBaseHook
from airflow.sdk import Connection
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.exceptions import NoCredentialsError

from airflow_managed_agents.exceptions import TerminalAgentError
from airflow_managed_agents.toolsets._http.tokens import hide

_REGION = re.compile(r"(?:bedrock-agentcore|execute-api|lambda-url)[.:]([a-z]+(?:-[a-z]+)+-\d+)[.:]")
_SERVICES = {".execute-api.": "execute-api", ".lambda-url.": "lambda"}


def scope_of(url: httpx.URL) -> tuple[str, str | None]:
    """Return the service and the region that the address shows, in its host or in a runtime's ARN."""
    service = next((name for mark, name in _SERVICES.items() if mark in url.host), "bedrock-agentcore")
    region = _REGION.search(unquote(str(url)))
    return service, region[1] if region else None


def signer(connection: Connection, url: httpx.URL, audience: str | None) -> Callable[[httpx.Request], dict[str, str]]:
    service, region = scope_of(url)
    session = AwsBaseHook(aws_conn_id=connection.conn_id, region_name=region).get_session(region_name=region)
    if not (region := region or session.region_name):
        raise TerminalAgentError(f"The agent's URL shows no AWS region. Set region_name in {connection.conn_id!r}.")
    # These renew themselves. The hook's own get_credentials would assume its role anew for each request.
    if (credentials := session.get_credentials()) is None:
        raise NoCredentialsError

    @lru_cache(maxsize=2)
    def mask(secret: str | None) -> None:
        if secret:
            hide(secret)

    def sign(request: httpx.Request) -> dict[str, str]:
        current = credentials.get_frozen_credentials()
        mask(current.secret_key)
        mask(current.token)
        signed = AWSRequest(
            request.method,
            str(request.url.copy_with(query=None)),
            {name: value for name, value in request.headers.items() if name.startswith(("x-amz", "content-type"))},
            request.content,
            request.url.params.multi_items(),
        )
        SigV4Auth(current, audience or service, region).add_auth(signed)
        return dict(signed.headers)

    return sign
