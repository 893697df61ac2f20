"""The connection pools of botocore's client. The only module that uses botocore's private names."""

import socket
import ssl
import threading
from functools import cache
from typing import Any

from botocore.awsrequest import AWSHTTPSConnectionPool

from airflow_managed_agents.toolsets._http.connections import renewable

#: A NAT gateway drops a connection after 350 s of silence, and Linux sends its first probe after two hours.
_KEEPALIVE_SECONDS = 60


class _TLSPool(AWSHTTPSConnectionPool):  # type: ignore[misc]
    """Loads the trusted authorities once. botocore does it per connection, at tens of ms of CPU each."""

    def __init__(self, *args: Any, ssl_context: ssl.SSLContext, **kwargs: Any) -> None:
        super().__init__(*args, ssl_context=ssl_context, **kwargs)
        load, lock = cache(ssl_context.load_verify_locations), threading.Lock()

        def load_once(*args: Any, **kwargs: Any) -> None:
            with lock:
                load(*args, **kwargs)

        ssl_context.load_verify_locations = load_once  # type: ignore[method-assign]


def set_up_pools(client: Any) -> None:
    """Let a client that has sent nothing yet open a new connection on demand, and cheaply."""
    # botocore has no setting for this. Its direct and its proxied connections all take their pools from this table.
    pools = client._endpoint.http_session._pool_classes_by_scheme
    pools.update(renewable(pools | {"https": _TLSPool}))


def probe_silent_connections(client: Any) -> None:
    """Start TCP keep-alive early, unless the user has set a time. Older botocore has no ``tcp_keepalive_idle``."""
    options = client._endpoint.http_session._socket_options
    idle = getattr(socket, "TCP_KEEPIDLE", None) or getattr(socket, "TCP_KEEPALIVE", None)  # The latter is macOS's.
    if idle and not any(option[:2] == (socket.IPPROTO_TCP, idle) for option in options):
        options.append((socket.IPPROTO_TCP, idle, _KEEPALIVE_SECONDS))
