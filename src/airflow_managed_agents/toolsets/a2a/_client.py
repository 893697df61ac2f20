"""The requests of one A2A call: read the card, send the message once, follow the task."""

import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, nullcontext
from typing import Any, cast

import httpx
from a2a.client import Client, ClientCallContext, ClientConfig, ClientFactory
from a2a.client.card_resolver import parse_agent_card
from a2a.types import (
    AgentCard,
    CancelTaskRequest,
    GetTaskRequest,
    Role,
    SendMessageConfiguration,
    SendMessageRequest,
    StreamResponse,
)
from a2a.utils.errors import (
    A2A_REASON_TO_ERROR,
    A2AError,
    InternalError,
    InvalidAgentResponseError,
    InvalidParamsError,
    TaskNotCancelableError,
    TaskNotFoundError,
)
from google.protobuf.json_format import ParseError

from airflow_managed_agents.exceptions import RunLost, TerminalAgentError, TransientAgentError
from airflow_managed_agents.toolsets._http.polling import Pace, Poll, RunState, deadline_in, poll_until_ended
from airflow_managed_agents.toolsets._http.wire import CONNECT_SECONDS
from airflow_managed_agents.toolsets._replies.shapes import Json, as_objects, at, load_json
from airflow_managed_agents.toolsets._replies.signals import unusable
from airflow_managed_agents.toolsets.a2a._agentcore import Session
from airflow_managed_agents.toolsets.a2a._connection import HttpConnection
from airflow_managed_agents.toolsets.a2a._errors import FOLLOWING_TASK, READING_CARD, classify_a2a, excerpt
from airflow_managed_agents.toolsets.a2a._message import parse_message
from airflow_managed_agents.toolsets.a2a._replies import Turn, task_failed
from airflow_managed_agents.toolsets.call import AgentCall, RunStatus
from airflow_managed_agents.toolsets.failures import Failure, classify_by_type

_BINDINGS = ["JSONRPC", "HTTP+JSON"]
_PACE = Pace(shortest_pause=0.05, longest_pause=5.0, patience=60.0, share_of_wait=0.2, pause_first=True)


class RemoteAgent:
    """One A2A agent. Between calls it keeps only the agent card, so any event loop may use it."""

    def __init__(
        self,
        connection: HttpConnection,
        card_path: str,
        *,
        use_card_url: bool,
        read_answer: Callable[[Any], Any] | None,
    ) -> None:
        self._connection, self._read_answer = connection, read_answer
        self.on_runtime = connection.stop_url is not None
        self._card_url = f"{str(connection.url).rstrip('/')}/{card_path.lstrip('/')}"
        self._use_card_url = use_card_url
        self._card: AgentCard | None = None

    async def ask(self, call: AgentCall, payload: Json, *, background: bool | None) -> Any:
        message, deadline = parse_message(payload), deadline_in(call.seconds_left)
        turn = Turn(call, on_runtime=self.on_runtime)
        message.message_id, message.role = uuid.uuid4().hex, Role.ROLE_USER
        message.context_id, message.task_id = turn.previous.context_id, turn.previous.task_id
        request = SendMessageRequest(message=message, configuration=SendMessageConfiguration(history_length=0))
        if call.at_most_once and self._card is None:
            # Each client has its own connections, so the message will be the first request on a new one.
            async with self._connection.open(turn.session) as http:
                await self._read_card(http)
        async with self._connection.open(turn.session) as http:
            card = await self._read_card(http)
            if background is None:
                # A plain request names its task only at the end, which is too late to cancel it.
                background = call.durable or call.deferrable or not card.capabilities.streaming
            # A server may end a task with its stream, and another of its replicas may not know the task.
            call.detachable = background
            client = _client(card, http, background=background)
            try:
                await _send(client, request, turn)
                await _follow(client, turn, deadline)
            except TaskNotFoundError as error:
                if not turn.task.id:
                    raise
                raise TransientAgentError(
                    f"The agent no longer knows task {turn.task.id}. If its replicas share no task store, "
                    "pass background=False."
                ) from error
            except Exception:
                with FOLLOWING_TASK if turn.task.id else nullcontext():
                    raise
        return turn.answer(self._read_answer)

    async def collect(self, call: AgentCall, run_id: str) -> Any:
        turn, handle = Turn(call, run_id, on_runtime=self.on_runtime), call.handle
        deadline = deadline_in(call.seconds_left)
        try:
            with FOLLOWING_TASK:
                async with self._open(turn) as client:
                    await _follow(client, turn, deadline)
        except TaskNotFoundError as error:
            call.handle = handle
            raise RunLost(f"The agent no longer knows task {turn.task.id}.") from error
        if (turn.is_lost and not call._resumes) or (call.may_be_cancelled and turn.status != "completed"):
            call.handle = handle
            raise RunLost(turn.describe())
        return turn.answer(self._read_answer)

    async def look_at(self, run_id: str) -> RunStatus:
        turn = Turn(AgentCall(), run_id)
        try:
            async with self._open(turn) as client:
                await _fetch(client, turn)
        except TaskNotFoundError:
            return "ended"
        return turn.status

    async def cancel(self, run_id: str) -> bool:
        """Return whether there was a task to stop."""
        turn = Turn(AgentCall(), run_id)
        try:
            async with self._open(turn) as client:
                with _named_errors():
                    request = CancelTaskRequest(id=turn.task.id)
                    await client.cancel_task(request, context=ClientCallContext(timeout=CONNECT_SECONDS))
        except TaskNotFoundError:
            return False
        except TaskNotCancelableError:
            if await self.look_at(run_id) == "running":
                raise
            return False
        return True

    async def end_session(self, session_id: str) -> None:
        if url := self._connection.stop_url:
            async with self._connection.open(Session(AgentCall(), session_id)) as http:
                response = await http.post(url, json={}, timeout=CONNECT_SECONDS)
            # Any other 404, such as a proxy's, leaves the session running.
            if not response.headers.get("x-amzn-errortype", "").startswith("ResourceNotFoundException"):
                response.raise_for_status()

    @asynccontextmanager
    async def _open(self, turn: Turn) -> AsyncIterator[Client]:
        async with self._connection.open(turn.session) as http:
            yield _client(await self._read_card(http), http, background=True)

    async def _read_card(self, http: httpx.AsyncClient) -> AgentCard:
        # prepare() does not read the card: an agent that is down must fail in a call, where a fallback can take over.
        if self._card is None:
            with READING_CARD:
                response = await http.get(self._card_url, timeout=CONNECT_SECONDS)
                self._card = self._usable_card(response.raise_for_status())
        return self._card

    def _usable_card(self, response: httpx.Response) -> AgentCard:
        """Return the card with only the interfaces that this connection may call."""
        try:
            card = parse_agent_card(response.json())
        except (ValueError, ParseError, RecursionError) as error:
            raise TerminalAgentError(
                f"{self._card_url} is not an agent card. Check the connection's host, endpoint and card_path."
            ) from error
        spoken = [
            interface
            for interface in card.supported_interfaces
            if interface.protocol_binding in _BINDINGS
            and (interface.protocol_version or "1.0").startswith(("1.", "0.3"))
        ]
        if not spoken:
            raise TerminalAgentError("The agent card offers neither JSONRPC nor HTTP+JSON in A2A 1.x or 0.3.")
        # A runtime has only one address, and the card that AWS's library makes may give the container's own.
        misled = self.on_runtime and not any(self._connection.is_own(interface.url) for interface in spoken)
        if misled or not self._use_card_url:
            spoken[0].url = str(self._connection.url)
            spoken = spoken[:1]
        own = [interface for interface in spoken if self._connection.is_own(interface.url)]
        if not own:
            raise TerminalAgentError(
                f"The agent card asks for messages at {excerpt(spoken[0].url)!r}, but the connection's "
                f"credentials go to {self._connection.url} only. Correct the card or the connection, or pass "
                "use_card_url=False."
            )
        return AgentCard(supported_interfaces=own, capabilities=card.capabilities)


def _client(card: AgentCard, http: httpx.AsyncClient, *, background: bool) -> Client:
    config = ClientConfig(
        httpx_client=http, streaming=not background, polling=background, supported_protocol_bindings=_BINDINGS
    )
    return ClientFactory(config).create(card)


async def _send(client: Client, request: SendMessageRequest, turn: Turn) -> None:
    """Send the message, and read the reply for as long as it lasts."""
    try:
        replies = cast("AsyncGenerator[StreamResponse]", client.send_message(request))
        with _named_errors():
            async with aclosing(replies):
                async for reply in replies:
                    turn.take(reply)
                    if turn.is_over:
                        return
    except Exception as error:
        if turn.task.id and isinstance(error, InternalError | InvalidAgentResponseError):
            raise task_failed(f"task {turn.task.id} failed: {excerpt(error)}") from error
        if not (turn.task.id and _outage(error)):  # A task outlives a broken stream, and can be polled.
            raise
    if not turn.task.id:
        raise TransientAgentError("The agent's stream ended with no answer and no task.")


async def _fetch(client: Client, turn: Turn) -> None:
    request = GetTaskRequest(id=turn.task.id, history_length=0)
    try:
        with _named_errors():
            task = await client.get_task(request, context=ClientCallContext(timeout=CONNECT_SECONDS))
    except InvalidParamsError as error:  # These are the poll's parameters, so the message is not malformed.
        raise unusable(f"The agent refused to report on task {turn.task.id}: {excerpt(error)}") from error
    turn.take(StreamResponse(task=task))


async def _follow(client: Client, turn: Turn, deadline: float) -> None:
    """Poll the task until it is over."""

    async def ask() -> Poll:
        try:
            await _fetch(client, turn)
        except Exception as error:
            if not (failure := _outage(error)):
                raise
            return Poll(RunState.UNKNOWN, error, failure.retry_after)
        return Poll(RunState.ENDED if turn.is_over else RunState.RUNNING)

    if not turn.is_over and (outage := (await poll_until_ended(ask, _PACE, deadline=deadline)).outage):
        raise outage


@contextmanager
def _named_errors() -> Iterator[None]:
    """Raise the error that an HTTP+JSON reply names. The SDK's client for 0.3 misses the form that its server sends."""
    try:
        yield
    except A2AError as error:
        if isinstance(http := error.__cause__, httpx.HTTPStatusError):
            body = at(load_json(http.response.content), "error")
            for detail in as_objects(at(body, "details")):
                if (kind := A2A_REASON_TO_ERROR.get(str(detail.get("reason")))) and not isinstance(error, kind):
                    raise kind(str(at(body, "message") or error)) from http
        raise


def _outage(error: Exception) -> Failure | None:
    # A token service that is down raises our own error, which is sorted by its type.
    failure = classify_by_type(error) if isinstance(error, TransientAgentError) else classify_a2a(error)
    return failure if failure and failure.is_outage else None
