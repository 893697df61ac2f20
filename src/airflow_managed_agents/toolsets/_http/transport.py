"""
Sorting the failures that look the same for every vendor: names, sockets, TLS, broken replies and plain statuses.

Errors are matched by class name, so no HTTP library is imported. The verdicts hold for a client that
resends nothing and follows no redirect, such as ``session.pooled_session``.
"""

from collections.abc import Iterator, Mapping

from airflow_managed_agents.toolsets.failures import Bucket, Failure, Reached, read_retry_after

_NOT_SENT = Failure(Bucket.TRANSIENT, Reached.NO)
_NO_REPLY = Failure(Bucket.TRANSIENT, Reached.MAYBE)
_CUT_OFF = Failure(Bucket.TRANSIENT, Reached.YES)
_UNTRUSTED = Failure(
    Bucket.TERMINAL,
    Reached.NO,
    message="The server's TLS certificate is not trusted, or is for another host. Check the connection's "
    "host; for a private authority, name its file in REQUESTS_CA_BUNDLE and SSL_CERT_FILE.",
)
# The libraries' own messages quote the value, which may be a credential.
_BAD_URL = Failure(
    Bucket.TERMINAL, Reached.NO, message="The agent's URL is not valid. Check the connection's host and port."
)
_BAD_HEADER = Failure(
    Bucket.TERMINAL,
    Reached.NO,
    message="A request header is not valid. Check the connection's credentials for line breaks.",
)
_UNREADABLE = Failure(
    Bucket.TERMINAL,
    Reached.YES,
    message="The reply's encoding or framing is not valid. Check any proxy between Airflow and the agent.",
)

#: Errors that settle the matter. Whatever they wrap is not looked at.
_CERTAIN = {
    "builtins.ConnectionRefusedError": _NOT_SENT,
    "socket.gaierror": _NOT_SENT,
    "ssl.SSLCertVerificationError": _UNTRUSTED,
    "http.IncompleteRead": _CUT_OFF,
    "urllib3.CertificateError": _UNTRUSTED,
    "urllib3.ConnectTimeoutError": _NOT_SENT,
    "urllib3.NewConnectionError": _NOT_SENT,
    "urllib3.LocationValueError": _BAD_URL,
    "urllib3.DecodeError": _UNREADABLE,
    "urllib3.InvalidHeader": _UNREADABLE,
    "urllib3.ReadTimeoutError": _NO_REPLY,
    "requests.ConnectTimeout": _NOT_SENT,
    "requests.ChunkedEncodingError": _CUT_OFF,
    "requests.ContentDecodingError": _UNREADABLE,
    "requests.InvalidSchema": _BAD_URL,
    "requests.InvalidURL": _BAD_URL,
    "requests.MissingSchema": _BAD_URL,
    "httpx.ConnectTimeout": _NOT_SENT,
    "httpx.PoolTimeout": _NOT_SENT,
    "httpx.ProxyError": _NOT_SENT,
    "httpx.DecodingError": _UNREADABLE,
    "httpx.InvalidURL": _BAD_URL,
    "httpx.UnsupportedProtocol": _BAD_URL,
}

#: Errors whose verdict stands unless they wrap a certain one. A reset is never "not sent": on a reused
#: connection nothing tells a server that had closed it from one that read the request and died.
_UNLESS_CERTAIN = {
    "builtins.ConnectionError": _NO_REPLY,
    "builtins.TimeoutError": _NO_REPLY,
    "ssl.SSLError": _NO_REPLY,
    "urllib3.HTTPError": _NO_REPLY,
    "requests.ConnectionError": _NO_REPLY,
    "requests.Timeout": _NO_REPLY,
    "requests.InvalidHeader": _BAD_HEADER,
    "httpx.ConnectError": _NOT_SENT,
    "httpx.TransportError": _NO_REPLY,
}

#: Errors that only their text tells apart from others of their class.
_BY_TEXT = {
    "httpx.RemoteProtocolError": ("complete message body", _CUT_OFF),
    "httpx.LocalProtocolError": ("Illegal header", _BAD_HEADER),
    "builtins.OSError": ("Tunnel connection failed", _NOT_SENT),
}


def classify_transport(error: BaseException) -> Failure | None:
    """Sort an error of requests, urllib3, httpx, httpx2, ssl or a socket, bare or wrapped by an SDK."""
    verdict = None
    for link in _chain(error):
        for name in _class_names(link):
            if name in _CERTAIN:
                return _CERTAIN[name]
            if name in _BY_TEXT and _BY_TEXT[name][0] in str(link):
                return _BY_TEXT[name][1]
            verdict = verdict or _UNLESS_CERTAIN.get(name)
    return verdict


def classify_http(status: int, headers: Mapping[str, str], said: str, *, advice: str) -> Failure:
    """Sort a status that means only what HTTP says it does. ``advice`` is the message if no retry can help."""
    if status == 429:
        return Failure(Bucket.TRANSIENT, Reached.NO, throttled=True, retry_after=read_retry_after(headers))
    if status in (408, 409) or status >= 500:
        return Failure(Bucket.TRANSIENT, Reached.MAYBE, retry_after=read_retry_after(headers))
    if status == 413:
        return Failure(Bucket.REPHRASE, Reached.NO, message=f"too_long: {said}")
    reached = Reached.NO if status >= 400 else Reached.MAYBE  # A redirect may follow a request that ran.
    return Failure(Bucket.TERMINAL, reached, message=advice)


def _class_names(error: BaseException) -> Iterator[str]:
    for cls in type(error).__mro__:
        package = cls.__module__.partition(".")[0]
        yield f"{'httpx' if package == 'httpx2' else package}.{cls.__name__}"


def _chain(error: BaseException) -> Iterator[BaseException]:
    """
    Yield an error and what it wraps, outermost first.

    ``__context__`` is not followed: it may be the refusal of an earlier request, which says nothing about
    whether this one was sent.
    """
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        yield link
        fields = vars(link)
        keywords = fields.get("kwargs")
        wrapped = (
            link.__cause__,
            *link.args,
            fields.get("reason"),  # urllib3
            fields.get("inner_exception"),  # azure-core
            keywords.get("error") if isinstance(keywords, dict) else None,  # botocore
        )
        link = next((inner for inner in wrapped if isinstance(inner, BaseException)), None)
