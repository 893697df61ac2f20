"""The requests of Snowflake's Cortex Agents REST API. Each method blocks, and resends only for a refused token."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import requests

from airflow_managed_agents.exceptions import TransientAgentError
from airflow_managed_agents.toolsets._http.connections import new_connection_for
from airflow_managed_agents.toolsets._http.session import pooled_session
from airflow_managed_agents.toolsets._http.tokens import SignIn, Token
from airflow_managed_agents.toolsets._http.wire import (
    CONNECT_SECONDS,
    end_if_abandoned,
    server_events,
    silence_limit,
    watched,
)
from airflow_managed_agents.toolsets.answers import MAX_ANSWER_BYTES
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.cortex._account import Account
from airflow_managed_agents.toolsets.cortex._errors import BEFORE_THE_RUN, TokenRefused, status_of
from airflow_managed_agents.toolsets.cortex._replies import Reply, read_complaint, read_thread_id, refuses_token
from airflow_managed_agents.toolsets.cortex._target import Target, segment

log = logging.getLogger(__name__)

#: A stream carries its answer three times: as deltas, as a finished item, and in the closing event.
_MAX_REPLY_BYTES = 4 * MAX_ANSWER_BYTES
_CHUNK_BYTES = 2**16
#: Only a run may be silent for long. A poll that hangs would hold its thread after the trigger has given it up.
_PROMPT_REPLY = {"timeout": (CONNECT_SECONDS, 2 * CONNECT_SECONDS)}
_REQUEST_ID = "X-Snowflake-Request-ID"
_THREADS = "/api/v2/cortex/threads"
_RUNS = "/api/v2/cortex/agent/runs"


class _Request(NamedTuple):
    method: str
    path: str
    body: object = None
    #: Takes a reply that is a stream of events.
    read_stream: Callable[[requests.Response], None] | None = None


class CortexClient:
    """
    Talks to one agent, from many threads. An error status raises ``requests.HTTPError``.

    The provider's hook supplies the address and the tokens. Its ``run_agent`` is not used: that cannot
    stream, has no background runs, and makes a TLS connection per call.
    """

    def __init__(self, conn_id: str, target: Target, timeout: float | None) -> None:
        self._run_path, self._context = target.run_path(), target.headers()
        self._sign_in = SignIn(partial(Account, conn_id))
        account = self._sign_in.current
        for warning in target.unused(account.sql_context):
            log.warning("Connection %r: %s", conn_id, warning)
        self._session = pooled_session()
        #: The streams that are being read, by the ``id`` of their call.
        self._streams: dict[int, requests.Response] = {}
        # Read once: requests would search the whole environment for proxies on every call.
        self._options: dict[str, Any] = {
            **self._session.merge_environment_settings(account.url, {}, True, None, None),
            "timeout": (CONNECT_SECONDS, silence_limit(timeout)),
        }

    def create_thread(self, call: AgentCall) -> str:
        with BEFORE_THE_RUN:
            return read_thread_id(self._fetch(call, _Request("POST", _THREADS, {"origin_application": "airflow"})))

    def run(self, call: AgentCall, body: dict[str, Any], reply: Reply, on_news: Callable[[], None]) -> None:
        """Start a run and fill ``reply`` until the stream ends. ``on_news`` is called after each addition."""
        self._listen(call, _Request("POST", self._run_path, body), reply, on_news)

    def attach(self, call: AgentCall, run_id: str, reply: Reply, on_news: Callable[[], None]) -> None:
        """Like :meth:`run`, for a run that has started. Its events come from the first."""
        self._listen(call, _Request("GET", f"{_RUNS}/{run_id}"), reply, on_news)

    def look_up(self, call: AgentCall, run_id: str, reply: Reply) -> None:
        """Fill ``reply`` from the run's thread, if its answer is among the newest messages there."""
        thread_id, _, message_id = run_id.partition("-")
        reply.add_thread(self._fetch(call, _Request("GET", f"{_THREADS}/{thread_id}")), message_id)

    def cancel(self, run_id: str) -> bool:
        """Return whether there was a run to stop."""
        try:
            self._fetch(AgentCall(), _Request("POST", f"{_RUNS}/{segment('run_id', run_id)}/cancel"))
        except requests.HTTPError as error:
            if status_of(error) not in (404, 409):  # A 409 says that the run has ended already.
                raise
            return False
        return True

    def hang_up(self, call: AgentCall) -> None:
        """End the read of a call's stream, which may be silent for minutes. It does not block, and stops no run."""
        if (response := self._streams.get(id(call))) is not None:
            with suppress(Exception):  # It has just ended, or urllib3 is before 2.3. The next event then ends it.
                response.raw.shutdown()

    def _listen(self, call: AgentCall, request: _Request, reply: Reply, on_news: Callable[[], None]) -> None:
        read_stream = partial(_read_stream, call=call, reply=reply, on_news=on_news)
        if body := self._fetch(call, request._replace(read_stream=read_stream)):
            reply.add_body(body)
            on_news()

    def _fetch(self, call: AgentCall, request: _Request) -> bytes:
        """Return the reply's body, which is empty if it was read as a stream."""
        account = self._sign_in.current
        token = account.token()
        try:
            return self._exchange(call, request, account.url, token)
        except TokenRefused:
            # The hook keeps a token until its own clock says that it is due. Only a new hook gets another.
            with BEFORE_THE_RUN:
                account = self._sign_in.anew(account)
            if (renewed := account.token()).secret == token.secret:
                raise
        return self._exchange(call, request, account.url, renewed)

    def _exchange(self, call: AgentCall, request: _Request, url: str, token: Token) -> bytes:
        headers = {
            **token.headers,
            **self._context,
            "Content-Type": "application/json",
            "Accept": "text/event-stream" if request.read_stream else "application/json",
            "User-Agent": "airflow-provider-managed-agents",
        }
        data = None if request.body is None else json.dumps(request.body).encode()
        prepared = requests.Request(request.method, url + request.path, headers, data=data).prepare()
        options = self._options if request.read_stream else self._options | _PROMPT_REPLY
        end_if_abandoned(call)
        # Opening the thread counts too: on a dropped connection it would fail the call. A failed poll is repeated.
        with new_connection_for(call) if request.method == "POST" else nullcontext():
            response = self._session.send(prepared, **options)
        with response:
            status, request_id = response.status_code, response.headers.get(_REQUEST_ID)
            if request.path == self._run_path:
                call.request_id = request_id
            if status < 300 and request.read_stream and _is_stream(response):
                self._streams[id(call)] = response
                try:
                    request.read_stream(response)
                finally:
                    self._streams.pop(id(call), None)
                return b""
            body = b"".join(_chunks(response, call)) if status < 300 else _error_body(response)
        token_refused = status in (200, 401, 403) and refuses_token(body)
        if status < 300 and not token_refused:
            return body
        call.request_id = call.request_id or request_id
        said = f"Snowflake answered {status}: {read_complaint(body.replace(token.secret.encode(), b'***'))}"
        raise TokenRefused(said) if token_refused else requests.HTTPError(said, response=response)


def _is_stream(response: requests.Response) -> bool:
    return "event-stream" in response.headers.get("Content-Type", "").lower()


def _read_stream(response: requests.Response, call: AgentCall, reply: Reply, on_news: Callable[[], None]) -> None:
    try:
        # Read to the end, so that the connection can serve the next call.
        for event in server_events(_chunks(response, call)):
            reply.add_event(*event)
            on_news()
    except (requests.RequestException, TransientAgentError):
        if not reply.ended:
            raise


def _chunks(response: requests.Response, call: AgentCall) -> Iterator[bytes]:
    # An abandoned call still gets the chunk in hand, which may hold the id of a run to cancel.
    for chunk in watched(response.iter_content(_CHUNK_BYTES), AgentCall(), _MAX_REPLY_BYTES):
        yield chunk
        end_if_abandoned(call)


def _error_body(response: requests.Response) -> bytes:
    try:
        return response.raw.read(_CHUNK_BYTES, decode_content=True)
    except Exception:  # The status says enough.
        return b""
