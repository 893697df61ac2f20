"""
Sending an at-most-once call on a new connection, with any client that is built on urllib3.

A NAT gateway drops an idle connection and tells neither end. The next request on it gets a reset, exactly as if
the server had read that request and died, so the call's outcome would be unknown although it never arrived.

A pool asks each connection whether it is still connected before it hands it out, and if not, closes it and
connects again. Inside :func:`new_connection_for` the answer is always no. So the new connection has the client's
own proxy and TLS settings and takes the old one's place in the pool, and no help from the server is needed.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from airflow_managed_agents.toolsets.call import AgentCall

_wants_new: ContextVar[bool] = ContextVar("managed_agents_wants_new_connection", default=False)


@contextmanager
def new_connection_for(call: AgentCall) -> Iterator[None]:
    """If the call is at-most-once, a request that this block sends through :func:`renewable` pools connects anew."""
    token = _wants_new.set(call.at_most_once)
    try:
        yield
    finally:
        _wants_new.reset(token)


def renewable(pool_classes: Mapping[str, type]) -> dict[str, Any]:
    """Return a pool manager's ``pool_classes_by_scheme``, made to heed :func:`new_connection_for`."""
    return {scheme: _renewable_pool(pool) for scheme, pool in pool_classes.items()}


class _Renewable:
    @property
    def is_connected(self) -> bool:
        return not _wants_new.get() and super().is_connected  # type: ignore[misc]


@cache
def _renewable_pool(pool: Any) -> Any:
    if issubclass(plain := pool.ConnectionCls, _Renewable):
        return pool
    # The names stay, since urllib3 puts them in its errors.
    return type(pool.__name__, (pool,), {"ConnectionCls": type(plain.__name__, (_Renewable, plain), {})})
