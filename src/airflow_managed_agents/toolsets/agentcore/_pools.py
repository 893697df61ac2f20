"""The connection pools of botocore's client. The only module that uses botocore's private names."""

import ssl
import threading
from functools import cache
from typing import Any

from botocore.awsrequest import AWSHTTPSConnectionPool

from airflow_managed_agents.toolsets._http.connections import renewable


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
