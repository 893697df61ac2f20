"""An Airflow HTTP connection, as the ``httpx`` client that a2a-sdk needs."""

import base64
import os
import re
import ssl
from collections.abc import AsyncIterator
from typing import cast

import httpx
import requests
from airflow.providers.http.hooks.http import HttpHook
from airflow.sdk.log import mask_secret

from airflow_managed_agents.exceptions import TerminalAgentError
from airflow_managed_agents.threads import in_thread
from airflow_managed_agents.toolsets._http.session import SOCKET_OPTIONS
from airflow_managed_agents.toolsets._http.wire import CONNECT_SECONDS, silence_limit
from airflow_managed_agents.toolsets.a2a._agentcore import SESSION_HEADER, Session, stop_url
from airflow_managed_agents.toolsets.a2a._lenient import LenientClient, add_zones
from airflow_managed_agents.toolsets.a2a._sign_in.signer import Sign, signer
from airflow_managed_agents.toolsets.answers import MAX_ANSWER_BYTES, answer_too_large

_SECRET_HEADER = re.compile(r"auth|key|token|secret|password|cookie|signature", re.IGNORECASE)
_BAD_HOST = "The connection's host must look like https://agent.example.com, with no login."


class HttpConnection:
    """The connection's address, credentials and TLS settings. It holds no socket and belongs to no loop."""

    def __init__(
        self, conn_id: str, endpoint: str, timeout: float | None, auth_conn_id: str | None, audience: str | None
    ) -> None:
        hook = HttpHook(http_conn_id=conn_id)
        connection = hook.get_connection(conn_id)
        try:
            session = hook.get_conn()
        except ValueError:
            raise TerminalAgentError(_BAD_HOST) from None
        with session:
            if connection.port and "?" in (connection.host or ""):  # The hook would put the port after the query.
                raise TerminalAgentError(
                    "The connection has a port, so the query belongs in endpoint, not in its host."
                )
            self.url, self._query = _agent_url(hook.base_url, endpoint)
            self._headers = _headers(session, connection.login, connection.password)
            # The hook passes a bare URL on as it is, though requests needs a mapping.
            given, session.proxies = cast("str | dict[str, str]", session.proxies), {}
            proxies = {"all": given} if isinstance(given, str) else dict(given)
            # Given as a request's own settings, the connection's win over the environment's.
            settings = session.merge_environment_settings(str(self.url), proxies, None, session.verify, None)
        self._proxy = _proxy(requests.utils.select_proxy(str(self.url), settings["proxies"]))
        self._tls = _tls_context(settings["verify"], settings["cert"])
        self._timeout = httpx.Timeout(silence_limit(timeout), connect=CONNECT_SECONDS)
        #: Set for an AgentCore runtime, unless the connection keeps all calls in a session of its own.
        self.stop_url = None if SESSION_HEADER in self._headers else stop_url(str(self.url))
        self._sign: Sign | None = None
        if auth_conn_id:
            if "authorization" in self._headers:
                raise TerminalAgentError(
                    "auth_conn_id gives the Authorization header, so the HTTP connection must have no login, "
                    "password or Authorization of its own."
                )
            self._sign = signer(auth_conn_id, self.url, audience)

    def is_own(self, url: str) -> bool:
        """Whether ``url`` has this connection's scheme, host and port."""
        try:
            other = httpx.URL(url)
            return (other.scheme, other.host, other.port) == (self.url.scheme, self.url.host, self.url.port)
        except (httpx.InvalidURL, ValueError):
            return False

    def open(self, session: Session) -> httpx.AsyncClient:
        """
        Return a client for one call. It follows no redirect.

        A pool shared between calls would be tied to one event loop, and httpx's spends time in proportion to
        the square of its connections on each request.
        """
        return LenientClient(
            headers=self._headers,
            transport=httpx.AsyncHTTPTransport(verify=self._tls, proxy=self._proxy, socket_options=SOCKET_OPTIONS),
            timeout=self._timeout,
            trust_env=False,
            event_hooks={
                "request": [session.name_in, self._finish],
                "response": [session.learn_from, _limit_size, add_zones],
            },
        )

    async def _finish(self, request: httpx.Request) -> None:
        """Add the query, which a card's address lacks, and then the credentials, which may sign it."""
        if self._query:
            request.url = request.url.copy_merge_params(self._query)
        if self._sign and self.is_own(str(request.url)):
            request.headers.update(await in_thread(self._sign, request))


def _agent_url(base_url: str, endpoint: str) -> tuple[httpx.URL, httpx.QueryParams]:
    """Return the address without its query, which may hold a key and must follow any path that is added."""
    (base_url, _, base_query), (endpoint, _, query) = base_url.partition("?"), endpoint.partition("?")
    if "://" in endpoint:
        raise TerminalAgentError("endpoint must be a path. The scheme and the host belong in the connection.")
    try:
        url = httpx.URL(f"{base_url.rstrip('/')}/{endpoint.lstrip('/')}" if endpoint else base_url)
        if url.scheme in ("http", "https") and httpx.URL(base_url).host and not url.userinfo:
            return url, _masked_query(httpx.QueryParams(base_query).merge(query))
    except (httpx.InvalidURL, ValueError):
        pass
    raise TerminalAgentError(_BAD_HOST)


def _masked_query(query: httpx.QueryParams) -> httpx.QueryParams:
    for name, value in query.multi_items():
        if value and (_SECRET_HEADER.search(name) or name in ("code", "sig")):  # Azure's names for a key.
            mask_secret(value)
            mask_secret(str(httpx.QueryParams(name=value)).partition("=")[2])
    return query


def _proxy(url: str | None) -> httpx.Proxy | None:
    try:
        return httpx.Proxy(url if "://" in url else f"http://{url}") if url else None
    except (httpx.InvalidURL, ValueError):
        raise TerminalAgentError("The proxy must look like http://proxy.example.com:3128.") from None


def _headers(session: requests.Session, login: str | None, password: str | None) -> httpx.Headers:
    # The size limit counts bytes as they arrive, so they must not be compressed.
    headers = httpx.Headers({"Accept-Encoding": "identity"})
    given = {k: v for k, v in session.headers.items() if requests.utils.default_headers().get(k) != v}
    if login:
        given["Authorization"] = "Basic " + base64.b64encode(f"{login}:{password or ''}".encode()).decode()
    elif password:
        given["Authorization"] = f"Bearer {password.strip()}"
    for name, value in given.items():
        # Left to httpx, the error would quote the value.
        if not (re.fullmatch(r"[\w.-]+", name, re.A) and isinstance(value, str) and _is_printable(value)):
            raise TerminalAgentError(
                f"The connection's {name!r} cannot be sent as a header. Make it one line of ASCII text."
            )
        headers[name] = value.strip()
        if _SECRET_HEADER.search(name) and value.strip():
            mask_secret(value.split()[-1])
    return headers


def _is_printable(value: str) -> bool:
    return value.isascii() and value.strip().isprintable()


def _tls_context(verify: bool | str | None, cert: str | tuple[str, str] | None) -> ssl.SSLContext:
    try:
        if not isinstance(verify, str):
            context = httpx.create_ssl_context(verify=verify is not False)
        elif os.path.isdir(verify):
            context = ssl.create_default_context(capath=verify)
        else:
            context = ssl.create_default_context(cafile=verify)
        if cert:
            context.load_cert_chain(*([cert] if isinstance(cert, str) else cert))
    except (OSError, TypeError) as error:
        raise TerminalAgentError(
            f"The connection's verify={verify!r} or cert={cert!r} cannot be loaded ({error}). Give the paths "
            "of PEM files on the worker."
        ) from error
    return context


async def _limit_size(response: httpx.Response) -> None:
    if isinstance(response.stream, httpx.AsyncByteStream):
        response.stream = _Limited(response.stream)


class _Limited(httpx.AsyncByteStream):
    """Stops a reply at the size limit, since the SDK reads whatever comes into memory."""

    def __init__(self, stream: httpx.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            size += len(chunk)
            if size > MAX_ANSWER_BYTES:
                raise answer_too_large()
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
