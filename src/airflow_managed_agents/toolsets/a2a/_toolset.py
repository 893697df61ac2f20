"""``A2AAgentToolset``: its arguments, and one call from request to answer."""

import asyncio
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from airflow_managed_agents.threads import in_thread
from airflow_managed_agents.toolsets._replies.callables import check_callables
from airflow_managed_agents.toolsets._replies.shapes import Json
from airflow_managed_agents.toolsets.a2a._agentcore import IDLE_SECONDS, stop_url
from airflow_managed_agents.toolsets.a2a._errors import classify_a2a
from airflow_managed_agents.toolsets.a2a._message import message_of
from airflow_managed_agents.toolsets.call import AgentCall, RunStatus
from airflow_managed_agents.toolsets.common_ai import ManagedAgentRef
from airflow_managed_agents.toolsets.sessions import check_end_sessions
from airflow_managed_agents.toolsets.vendor import VendorToolset

if TYPE_CHECKING:
    from airflow_managed_agents.toolsets.a2a._client import RemoteAgent

#: A path with no query but these. Any other may hold a key.
_WITHOUT_KEY = re.compile(r"[^?]*(\?((qualifier|api-version)=[\w.-]*(&|\Z))*)?")


class A2AAgentToolset(VendorToolset["RemoteAgent"]):
    """
    An agent behind an HTTP connection that speaks A2A 1.0 or 0.3, whichever its agent card offers.

    Every request, and so every credential, goes to the connection's own scheme, host and port.

    :param http_conn_id: The HTTP connection (templated).
    :param endpoint: The agent's path under the connection's URL, for a host that has several. Its query, such as
        ``?qualifier=prod``, goes on every request (templated).
    :param auth_conn_id: An AWS, Azure or Google connection, whose credentials are renewed as they expire (templated).
    :param audience: Whom those credentials are for: an AWS service's signing name, an Entra application ID URI, or
        the audience of a Google ID token. By default the agent's host decides (templated).
    :param card_path: Where the agent card is, under ``endpoint``.
    :param use_card_url: ``False`` sends messages to the connection's URL and ``endpoint``, whatever address
        the card gives. For an agent behind a proxy that it does not know of.
    :param background: Whether to start a task and poll it, in place of holding one request open. ``None``
        does so in a durable workflow, and for an agent that cannot stream.
    :param conversation_lifetime: The idle seconds after which the agent may have forgotten a context. A retry
        starts an older conversation over. On AgentCore the default is 15 minutes.
    :param build_payload: Makes the message from the :class:`AgentCall`: text, or ``{"parts": [...]}`` in A2A 1.0's
        JSON. Without it, the prompt is a text part, ``data`` a data part, and each of ``files`` a file part.
    :param read_answer: Picks the answer from the completed task or the bare message, in A2A 1.0's JSON.
    :param end_sessions: On AgentCore, whether to stop each session once it has served, since AWS bills it until it
        expires. ``None`` does so for a replayable agent.
    """

    extra = "a2a"
    conn_name_attr = "http_conn_id"
    _classify = staticmethod(classify_a2a)
    default_timeout = 600.0
    holds_conversations = True
    takes_data = True
    takes_files = True
    agent_template_fields: Sequence[str] = ("http_conn_id", "endpoint", "auth_conn_id", "audience")

    def __init__(
        self,
        *,
        http_conn_id: str,
        endpoint: str = "",
        auth_conn_id: str | None = None,
        audience: str | None = None,
        card_path: str = ".well-known/agent-card.json",
        use_card_url: bool = True,
        background: bool | None = None,
        conversation_lifetime: float | None = None,
        build_payload: Callable[[AgentCall], Any] | None = None,
        read_answer: Callable[[Any], Any] | None = None,
        end_sessions: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not http_conn_id:
            raise ValueError("http_conn_id is required: its connection holds the agent's address.")
        if conversation_lifetime is not None and not (
            isinstance(conversation_lifetime, int | float) and conversation_lifetime > 0
        ):
            raise ValueError(f"conversation_lifetime must be positive seconds, not {conversation_lifetime!r}.")
        if audience and not auth_conn_id:
            raise ValueError("audience needs auth_conn_id: the AWS, Azure or Google connection that signs in.")
        check_callables(build_payload=build_payload, read_answer=read_answer)
        self.http_conn_id = http_conn_id
        self.auth_conn_id = auth_conn_id
        self.audience = audience
        self.build_payload = build_payload
        self.read_answer = read_answer
        self.end_sessions = check_end_sessions(end_sessions)
        self.endpoint = endpoint
        self.card_path = card_path
        self.use_card_url = use_card_url
        self.background = background
        self.conversation_lifetime = conversation_lifetime

    @property
    def conversation_lifetime(self) -> float | None:
        path = f"/{self.endpoint or ''}".partition("?")[0]
        on_runtime = self._client.on_runtime if self._client else stop_url(path) is not None
        return self._lifetime or (IDLE_SECONDS if on_runtime else None)

    @conversation_lifetime.setter
    def conversation_lifetime(self, seconds: float | None) -> None:
        self._lifetime = seconds

    @property
    def run_lifetime(self) -> float:  # type: ignore[override]
        # A2A promises none. AgentCore's is assumed, since only the connection may tell that the agent is there.
        return self._lifetime or IDLE_SECONDS

    @property
    def agent_ref(self) -> ManagedAgentRef:
        parts = [self.http_conn_id, str(self.endpoint or "").strip("/")]
        if not self.card_path.lstrip("/").startswith(".well-known/"):
            parts.append(self.card_path.strip("/"))
        return ManagedAgentRef("a2a", "/".join(filter(None, parts)))

    def polling_arguments(self) -> dict[str, Any] | None:
        if not all(_WITHOUT_KEY.fullmatch(str(path)) for path in (self.endpoint, self.card_path)):
            return None
        return self._arguments_named("endpoint", "auth_conn_id", "audience", "card_path", "use_card_url")

    def _connect(self) -> "RemoteAgent":
        from airflow_managed_agents.toolsets.a2a._client import RemoteAgent
        from airflow_managed_agents.toolsets.a2a._connection import HttpConnection

        endpoint = str(self.endpoint or "")
        connection = HttpConnection(self.http_conn_id, endpoint, self.timeout, self.auth_conn_id, self.audience)
        return RemoteAgent(connection, self.card_path, use_card_url=self.use_card_url, read_answer=self.read_answer)

    def _payload(self, call: AgentCall) -> Json:
        return message_of(call, self.build_payload)

    async def _send(self, client: "RemoteAgent", call: AgentCall) -> Any:
        return await client.ask(call, self._payload(call), background=self.background)

    async def _collect(self, client: "RemoteAgent", call: AgentCall, run_id: str) -> Any:
        return await client.collect(call, run_id)

    async def _stop(self, client: "RemoteAgent", run_id: str) -> bool:
        return await client.cancel(run_id)

    async def _look(self, client: "RemoteAgent", run_id: str) -> RunStatus:
        # On a loop of its own: the SDK imports modules at their first use, and parses the whole of a finished task.
        return await in_thread(lambda: asyncio.run(client.look_at(run_id)))

    async def _end_session(self, client: "RemoteAgent", session: str) -> None:
        await client.end_session(session)
