"""The requests of Snowflake's Cortex Agents REST API. Each method blocks and sends one request."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from urllib.parse import quote

import requests

from airflow_managed_agents.exceptions import TerminalAgentError, TransientAgentError
from airflow_managed_agents.toolsets._http.connections import new_connection_for
from airflow_managed_agents.toolsets._http.session import pooled_session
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
from airflow_managed_agents.toolsets.cortex._errors import BEFORE_THE_RUN, status_of
from airflow_managed_agents.toolsets.cortex._replies import Reply, read_complaint, read_thread_id

#: A stream carries its answer three times: as deltas, as a finished item, and in the closing event.
_MAX_REPLY_BYTES = 4 * MAX_ANSWER_BYTES
_CHUNK_BYTES = 2**16
_REQUEST_ID = "X-Snowflake-Request-ID"
_THREADS = "/api/v2/cortex/threads"
_RUNS = "/api/v2/cortex/agent/runs"


class CortexClient:
    """
    Talks to one agent, from many threads. An error status raises ``requests.HTTPError``.

    The provider's hook supplies the address and the tokens. Its ``run_agent`` is not used: that cannot
    stream, has no background runs, and makes a TLS connection per call.
    """

    def __init__(self, conn_id: str, database: str, schema: str, agent: str, timeout: float | None) -> None:
        self._run_path = (
            f"/api/v2/databases/{_segment('database', database)}/schemas/{_segment('schema', schema)}"
            f"/agents/{_segment('agent_name', agent)}:run"
        )
        self._account = Account(conn_id)
        self._session = pooled_session()
        # Read once: requests would search the whole environment for proxies on every call.
        self._options: dict[str, Any] = {
            **self._session.merge_environment_settings(self._account.url, {}, True, None, None),
            "timeout": (CONNECT_SECONDS, silence_limit(timeout)),
        }

    def create_thread(self, call: AgentCall) -> str:
        with BEFORE_THE_RUN:
            return read_thread_id(self._fetch(call, "POST", _THREADS, {"origin_application": "airflow"}))

    def run(self, call: AgentCall, body: dict[str, Any], reply: Reply, on_news: Callable[[], None]) -> None:
        """Start a run and fill ``reply`` until the stream ends. ``on_news`` is called after each addition."""
        with self._request(call, "POST", self._run_path, body, streamed=True) as response:
            call.request_id = response.headers.get(_REQUEST_ID)
            _read(response, call, reply, on_news)

    def attach(self, call: AgentCall, run_id: str, reply: Reply, on_news: Callable[[], None]) -> None:
        """Like :meth:`run`, for a run that has started. Its events come from the first."""
        with self._request(call, "GET", f"{_RUNS}/{run_id}", streamed=True) as response:
            _read(response, call, reply, on_news)

    def look_up(self, call: AgentCall, run_id: str, reply: Reply) -> None:
        """Fill ``reply`` from the run's thread, if its answer is among the newest messages there."""
        thread_id, _, message_id = run_id.partition("-")
        reply.add_thread(self._fetch(call, "GET", f"{_THREADS}/{thread_id}"), message_id)

    def cancel(self, run_id: str) -> None:
        try:
            self._fetch(AgentCall(), "POST", f"{_RUNS}/{_segment('run_id', run_id)}/cancel")
        except requests.HTTPError as error:
            if status_of(error) != 409:  # A 409 says that the run has ended already.
                raise

    def _fetch(self, call: AgentCall, method: str, path: str, body: object = None) -> bytes:
        with self._request(call, method, path, body) as response:
            return b"".join(_chunks(response, call))

    @contextmanager
    def _request(
        self, call: AgentCall, method: str, path: str, body: object = None, *, streamed: bool = False
    ) -> Iterator[requests.Response]:
        token = self._account.token()
        headers = {
            **token.headers,
            "Content-Type": "application/json",
            "Accept": "text/event-stream" if streamed else "application/json",
            "User-Agent": "airflow-provider-managed-agents",
        }
        data = None if body is None else json.dumps(body).encode()
        request = requests.Request(method, self._account.url + path, headers, data=data).prepare()
        end_if_abandoned(call)
        # Opening the thread counts too: on a dropped connection it would fail the call. A failed poll is repeated.
        with new_connection_for(call) if method == "POST" else nullcontext():
            response = self._session.send(request, **self._options)
        with response:
            if response.status_code >= 300:
                call.request_id = call.request_id or response.headers.get(_REQUEST_ID)
                said = read_complaint(_error_body(response).replace(token.secret.encode(), b"***"))
                message = f"Snowflake answered {response.status_code}: {said}"
                raise requests.HTTPError(message, response=response)
            yield response


def _read(response: requests.Response, call: AgentCall, reply: Reply, on_news: Callable[[], None]) -> None:
    if "event-stream" not in response.headers.get("Content-Type", "").lower():
        reply.add_body(b"".join(_chunks(response, call)))
        on_news()
        return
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


def _segment(argument: str, value: object) -> str:
    # Quoting leaves dots alone, and a client resolves a segment of dots against the path before it.
    if value is None or not str(value).strip(". "):
        raise TerminalAgentError(f"{argument} is {value!r}, which is no Snowflake name. Check its template.")
    return quote(str(value), safe="")
