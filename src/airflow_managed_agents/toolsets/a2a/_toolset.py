"""``A2AAgentToolset``: its arguments, and one call from request to answer."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow_managed_agents.toolsets.a2a._errors import classify_a2a
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.common_ai import ManagedAgentRef
from airflow_managed_agents.toolsets.vendor import VendorToolset

if TYPE_CHECKING:
    from airflow_managed_agents.toolsets.a2a._client import RemoteAgent


class A2AAgentToolset(VendorToolset["RemoteAgent"]):
    """
    An agent behind an HTTP connection that speaks A2A 1.0 or 0.3, whichever its agent card offers.

    Every request, and so every credential, goes to the connection's own scheme, host and port.

    :param http_conn_id: The HTTP connection (templated).
    :param endpoint: The agent's path under the connection's URL, for a host that has several (templated).
    :param card_path: Where the agent card is, under ``endpoint``.
    :param use_card_url: ``False`` sends messages to the connection's URL and ``endpoint``, whatever address
        the card gives. For an agent behind a proxy that it does not know of.
    :param background: Whether to start a task and poll it, in place of holding one request open. ``None``
        does so in a durable workflow, and for an agent that cannot stream.
    :param conversation_lifetime: The idle seconds after which the agent may have forgotten a context. A retry
        starts an older conversation over.
    """

    extra = "a2a"
    conn_name_attr = "http_conn_id"
    _classify = staticmethod(classify_a2a)
    default_timeout = 600.0
    holds_conversations = True
    agent_template_fields: Sequence[str] = ("http_conn_id", "endpoint")

    def __init__(
        self,
        *,
        http_conn_id: str,
        endpoint: str = "",
        card_path: str = ".well-known/agent-card.json",
        use_card_url: bool = True,
        background: bool | None = None,
        conversation_lifetime: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not http_conn_id:
            raise ValueError("http_conn_id is required: its connection holds the agent's address.")
        if conversation_lifetime is not None and not (
            isinstance(conversation_lifetime, int | float) and conversation_lifetime > 0
        ):
            raise ValueError(f"conversation_lifetime must be positive seconds, not {conversation_lifetime!r}.")
        self.http_conn_id = http_conn_id
        self.endpoint = endpoint
        self.card_path = card_path
        self.use_card_url = use_card_url
        self.background = background
        self.conversation_lifetime = conversation_lifetime

    @property
    def agent_ref(self) -> ManagedAgentRef:
        parts = [self.http_conn_id, str(self.endpoint or "").strip("/")]
        if not self.card_path.lstrip("/").startswith(".well-known/"):
            parts.append(self.card_path.strip("/"))
        return ManagedAgentRef("a2a", "/".join(filter(None, parts)))

    def _connect(self) -> "RemoteAgent":
        from airflow_managed_agents.toolsets.a2a._client import RemoteAgent
        from airflow_managed_agents.toolsets.a2a._connection import HttpConnection

        connection = HttpConnection(self.http_conn_id, str(self.endpoint or ""), self.timeout)
        return RemoteAgent(connection, self.card_path, use_card_url=self.use_card_url)

    async def _send(self, client: "RemoteAgent", call: AgentCall) -> str:
        return await client.ask(call, background=self.background)

    async def _collect(self, client: "RemoteAgent", call: AgentCall, run_id: str) -> str:
        return await client.collect(call, run_id)

    async def _stop(self, client: "RemoteAgent", run_id: str) -> None:
        await client.cancel(run_id)
