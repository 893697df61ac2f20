"""The access token that all the calls of one client share."""

import math
import re
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Generic, TypeVar

from airflow.sdk.log import mask_secret

from airflow_managed_agents.threads import supervisor_lock

T = TypeVar("T")


@dataclass(frozen=True, repr=False)
class Token:
    secret: str
    #: What a request carries to present it.
    headers: Mapping[str, str]


#: Some SDKs report what went wrong on the way to a token as text alone.
TOKEN_OUTAGE = re.compile(
    r"Failed to (establish a new connection|resolve)|timed out|Connection (aborted|reset|broken)"
    r"|Unexpected response from|(HTTP Error|\"code\"): (429|5\d\d)|temporarily[ _]unavailable|server_error"
    r"|transient error|too many (incoming )?requests|AADSTS(90033|90055)\b"
    r"|Throttling|IDPCommunicationError|Error when retrieving credentials",
    re.IGNORECASE,
)


def hide(secret: str) -> None:
    """Have Airflow mask a secret, from any thread. Blocking, since its supervisor is told."""
    with supervisor_lock:
        mask_secret(secret)


class TokenCache:
    """
    Fetches a token on one thread at a time, and has Airflow mask each new one before it is used.

    :param fetch: Returns a valid token. Most SDKs keep theirs until it is due, so by default this is called for
        every request.
    :param keep_for: The seconds for which a token is reused, where ``fetch`` would get a new one each time.
    :param reads_connection: Whether ``fetch`` looks up an Airflow connection. Nothing else in the task can talk to
        Airflow's supervisor while such a fetch lasts.
    """

    def __init__(self, fetch: Callable[[], Token], *, keep_for: float = 0.0, reads_connection: bool = False) -> None:
        self._fetch = fetch
        self._keep_for = keep_for
        self._reads_connection = reads_connection
        self._lock = threading.Lock()
        self._token: Token | None = None
        self._fetched_at = self._failed_at = -math.inf
        self._failure: Exception | None = None

    def get(self) -> Token:
        """Blocking. Calls that waited for a fetch that failed share its error, and do not each try in turn."""
        asked_at = time.monotonic()
        with self._lock:
            if self._failure and self._failed_at > asked_at:
                raise self._failure
            if self._token and self._keep_for and asked_at - self._fetched_at <= self._keep_for:
                return self._token
            try:
                return self._renew()
            except Exception as error:
                self._failure, self._failed_at = error, time.monotonic()
                raise

    def _renew(self) -> Token:
        with supervisor_lock if self._reads_connection else nullcontext():
            token = self._fetch()
        if self._token is None or token.secret != self._token.secret:
            hide(token.secret)
        self._token, self._fetched_at = token, time.monotonic()
        return token


class SignIn(Generic[T]):
    """Holds what ``read`` makes of an Airflow connection, for a hook that cannot be told to drop a refused token."""

    def __init__(self, read: Callable[[], T]) -> None:
        self._read = read
        with supervisor_lock:
            self.current = read()

    def anew(self, refused: T) -> T:
        """Blocking. The calls that were refused together share one new reading."""
        with supervisor_lock:
            if self.current is refused:
                self.current = self._read()
            return self.current
