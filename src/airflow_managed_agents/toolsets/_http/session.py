"""A ``requests`` session that many threads share, and on which one call is one request."""

import os
import socket
import ssl
import threading
from http.cookiejar import DefaultCookiePolicy
from typing import Any

import requests
from requests.adapters import HTTPAdapter
from requests.utils import DEFAULT_CA_BUNDLE_PATH
from urllib3.connection import HTTPConnection
from urllib3.util import create_urllib3_context

from airflow_managed_agents.exceptions import TerminalAgentError
from airflow_managed_agents.toolsets._http.connections import renewable
from airflow_managed_agents.toolsets._http.wire import POOL_SIZE

# NAT gateways and load balancers drop a connection that stays silent for minutes while an agent thinks.
SOCKET_OPTIONS = [
    *HTTPConnection.default_socket_options,
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *([(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)] if hasattr(socket, "TCP_KEEPIDLE") else []),
]


class _Adapter(HTTPAdapter):
    """Loads the trusted authorities once. ``requests`` does it per connection, at tens of ms of CPU each."""

    def __init__(self) -> None:
        super().__init__(pool_maxsize=POOL_SIZE, max_retries=0)
        self._contexts: dict[str, ssl.SSLContext] = {}
        self._lock = threading.Lock()

    def init_poolmanager(self, *args: Any, **kwargs: Any) -> None:
        super().init_poolmanager(*args, **kwargs, socket_options=SOCKET_OPTIONS)
        self.poolmanager.pool_classes_by_scheme = renewable(self.poolmanager.pool_classes_by_scheme)

    def proxy_manager_for(self, proxy: str, **kwargs: Any) -> Any:
        with self._lock:
            manager = super().proxy_manager_for(proxy, **kwargs, socket_options=SOCKET_OPTIONS)
            manager.pool_classes_by_scheme = renewable(manager.pool_classes_by_scheme)
            return manager

    def build_connection_pool_key_attributes(self, request: Any, verify: Any, cert: Any = None) -> Any:
        host, pool = super().build_connection_pool_key_attributes(request, verify, cert)
        if host["scheme"] != "https" or not verify or cert:
            return host, pool
        authorities = DEFAULT_CA_BUNDLE_PATH if verify is True else verify
        return host, {"cert_reqs": "CERT_REQUIRED", "ssl_context": self._context(authorities)}

    def cert_verify(self, conn: Any, url: str, verify: Any, cert: Any) -> None:
        if not verify or cert:
            super().cert_verify(conn, url, verify, cert)  # type: ignore[no-untyped-call]

    def _context(self, authorities: str) -> ssl.SSLContext:
        with self._lock:
            if authorities not in self._contexts:
                context = create_urllib3_context()
                kind = "capath" if os.path.isdir(authorities) else "cafile"
                try:
                    context.load_verify_locations(**{kind: authorities})
                except OSError as error:
                    raise TerminalAgentError(
                        f"The CA bundle {authorities} cannot be read ({error}). Correct REQUESTS_CA_BUNDLE."
                    ) from error
                self._contexts[authorities] = context
            return self._contexts[authorities]


def pooled_session(session: requests.Session | None = None) -> requests.Session:
    """
    Return a new session, or the given one, set up for a fan-out.

    It keeps its connections, heeds ``new_connection_for``, resends nothing, returns a redirect as it came, and
    takes no credentials from cookies or ``.netrc``. Proxies and the CA bundle still come from the environment.
    """
    session = session or requests.Session()
    adapter = _Adapter()
    session.mount("https://", adapter)
    session.mount("http://", adapter)
    session.resolve_redirects = lambda *args, **kwargs: iter(())  # type: ignore[method-assign]
    session.cookies.set_policy(DefaultCookiePolicy(allowed_domains=[]))
    # With no auth of its own, a session lets .netrc replace the Authorization header.
    session.auth = session.auth or (lambda request: request)
    return session
