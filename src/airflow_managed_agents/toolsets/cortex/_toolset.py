"""``CortexAgentToolset``: its arguments, and one call from request to answer."""

from typing import TYPE_CHECKING, Any

from airflow_managed_agents.threads import in_thread
from airflow_managed_agents.toolsets.call import AgentCall, RunStatus
from airflow_managed_agents.toolsets.common_ai import ManagedAgentRef
from airflow_managed_agents.toolsets.cortex._errors import classify_error
from airflow_managed_agents.toolsets.cortex._runs import Run, look_at
from airflow_managed_agents.toolsets.cortex._target import Target
from airflow_managed_agents.toolsets.vendor import VendorToolset

if TYPE_CHECKING:
    from airflow_managed_agents.toolsets.cortex._client import CortexClient


#: Snowflake ends a run that is not in the background after this long.
_PLAIN_RUN_SECONDS = 900.0
_REQUIRED = ("database", "schema", "agent_name", "snowflake_conn_id")
_OPTIONAL = ("agent_version", "role", "warehouse")


class CortexAgentToolset(VendorToolset["CortexClient"]):
    """
    A Snowflake Cortex agent as a tool. The answer is its text, followed by its tables and sources.

    The other arguments are those of ``BaseManagedAgentToolset``; ``timeout`` defaults to 15 minutes.

    :param database: The agent's database. Templated.
    :param schema: The agent's schema. Templated.
    :param agent_name: The agent's name. Templated.
    :param agent_version: A version such as ``VERSION$2``, or an alias. ``None`` leaves it to Snowflake. Templated.
    :param role: The role to run under. ``None`` is the user's default role, not the connection's. Templated.
    :param warehouse: Likewise, the warehouse. Templated.
    :param snowflake_conn_id: A Snowflake connection with a programmatic access token, a key pair or OAuth.
        Templated.
    :param background: Whether a run outlives its connection, so that it can be re-attached and cancelled.
        ``None`` turns that on in a durable workflow, or when ``timeout`` is past 15 minutes.
    """

    extra = "snowflake"
    conn_name_attr = "snowflake_conn_id"
    _classify = staticmethod(classify_error)
    default_timeout = _PLAIN_RUN_SECONDS
    holds_conversations = True
    # After that only the thread has the answer, perhaps without the run's status and usage.
    run_lifetime = 300.0
    agent_template_fields = (*_REQUIRED, *_OPTIONAL)

    def __init__(
        self,
        *,
        database: str,
        schema: str,
        agent_name: str,
        agent_version: str | None = None,
        role: str | None = None,
        warehouse: str | None = None,
        snowflake_conn_id: str = "snowflake_default",
        background: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.database = database
        self.schema = schema
        self.agent_name = agent_name
        self.agent_version = agent_version
        self.role = role
        self.warehouse = warehouse
        self.snowflake_conn_id = snowflake_conn_id
        self.background = background
        for name in _REQUIRED:
            if (value := getattr(self, name)) is None or value == "":
                raise ValueError(f"{name} is required for the Cortex agent {self.tool_name!r}.")
        for name in _OPTIONAL:
            if getattr(self, name) == "":
                raise ValueError(f"{name} is empty for the Cortex agent {self.tool_name!r}. Give a name, or None.")
        if background not in (None, True, False):
            raise ValueError(f"background must be True, False or None, not {background!r}.")

    @property
    def agent_ref(self) -> ManagedAgentRef:
        # Two accounts may each have an agent of this name, and only the connection tells them apart.
        name = f"{self.snowflake_conn_id}/{self.database}.{self.schema}.{self.agent_name}"
        if self.role is not None:  # It decides which rows the agent sees.
            name += f" as {self.role}"
        return ManagedAgentRef(
            "snowflake.cortex", name, None if self.agent_version is None else str(self.agent_version)
        )

    def polling_arguments(self) -> dict[str, Any] | None:
        if self.background is False:
            return None
        return self._arguments_named("database", "schema", "agent_name", "role", "warehouse")

    def _connect(self) -> "CortexClient":
        from airflow_managed_agents.toolsets.cortex._client import CortexClient

        target = Target(self.database, self.schema, self.agent_name, self.agent_version, self.role, self.warehouse)
        return CortexClient(self.snowflake_conn_id, target, self.timeout)

    async def _send(self, client: "CortexClient", call: AgentCall) -> str:
        background = self.background
        if background is None:
            background = call.durable or call.deferrable or self.timeout is None or self.timeout > _PLAIN_RUN_SECONDS
        return await Run(client, call, self.timeout).start(background)

    async def _collect(self, client: "CortexClient", call: AgentCall, run_id: str) -> str:
        return await Run(client, call, self.timeout).collect(run_id)

    async def _stop(self, client: "CortexClient", run_id: str) -> bool:
        return await in_thread(client.cancel, run_id)

    async def _look(self, client: "CortexClient", run_id: str) -> RunStatus:
        return await in_thread(look_at, client, run_id)
