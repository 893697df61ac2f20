"""``FoundryAgentToolset``: its arguments, and one call from request to answer."""

import hashlib
import uuid
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from airflow_managed_agents.threads import in_thread
from airflow_managed_agents.toolsets._http.wire import silence_limit
from airflow_managed_agents.toolsets._replies.callables import as_bytes, check_callables, payload_of
from airflow_managed_agents.toolsets._replies.signals import unusable
from airflow_managed_agents.toolsets.call import AgentCall, RunStatus
from airflow_managed_agents.toolsets.common_ai import ManagedAgentRef
from airflow_managed_agents.toolsets.foundry._errors import classify_sdk_error
from airflow_managed_agents.toolsets.foundry._identity import user_headers
from airflow_managed_agents.toolsets.foundry._input import write_input
from airflow_managed_agents.toolsets.foundry._invocations import read_invocation
from airflow_managed_agents.toolsets.foundry._responses import (
    cancel_response,
    collect_response,
    look_at,
    run_response,
    session_in,
)
from airflow_managed_agents.toolsets.foundry._sessions import stop_session
from airflow_managed_agents.toolsets.sessions import check_end_sessions
from airflow_managed_agents.toolsets.vendor import VendorToolset

if TYPE_CHECKING:
    from airflow_managed_agents.toolsets.foundry._client import FoundryClient


_INVOCATIONS = "protocols/invocations"
# Foundry states no limit for a plain request. This is how long Azure's own client waits for one.
_PLAIN_REQUEST_SECONDS = 600.0
# Foundry keeps a Responses agent's history for 30 days. An Invocations agent keeps its own, and may lose
# it when the sandbox goes to sleep.
_CONVERSATION_SECONDS = {"responses": 30 * 86400.0, "invocations": 15 * 60.0}


class FoundryAgentToolset(VendorToolset["FoundryClient"]):
    """
    An agent on Microsoft Foundry, over the Responses or the Invocations protocol. Needs the ``azure`` extra.

    The other arguments are those of ``BaseManagedAgentToolset``. ``timeout`` defaults to 600 seconds.

    :param agent_name: The agent's name in its project. Templated.
    :param protocol: The protocol that the agent serves.
    :param azure_ai_agents_conn_id: The connection. ``None`` takes the machine's credentials, and needs
        ``endpoint``. Templated.
    :param endpoint: The project endpoint, in place of the connection's. Templated.
    :param api_version: The Foundry API's version. Templated.
    :param user_identity: The end user for whom the calls are made, sent as ``x-ms-user-identity``. Templated.
    :param user_isolation_key: Sent as ``x-ms-user-isolation-key``, which Foundry has deprecated. Templated.
    :param end_sessions: Whether to stop a hosted agent's billed sandbox once its call or conversation has ended.
        ``None``: if the agent is replayable.
    :param background: Responses only. Start the run and poll it, so that it can be cancelled, and collected
        by a later try. ``None``: when the workflow is durable, or ``timeout`` is past 600 seconds.
    :param build_payload: Invocations only. Gets the ``AgentCall`` and returns the request's body: text or
        bytes to send as they are, or JSON data. The default is ``{"message": prompt, **data}``.
    :param read_answer: Invocations only. Gets the decoded reply (JSON data, text, bytes, or a stream's events
        as a list) and returns the answer. A reply that reports an error never gets that far.
    """

    extra = "azure"
    conn_name_attr = "azure_ai_agents_conn_id"
    _classify = staticmethod(classify_sdk_error)
    default_timeout = _PLAIN_REQUEST_SECONDS
    holds_conversations = True
    agent_template_fields: Sequence[str] = (
        "agent_name",
        "azure_ai_agents_conn_id",
        "endpoint",
        "api_version",
        "user_identity",
        "user_isolation_key",
    )

    def __init__(
        self,
        *,
        agent_name: str,
        protocol: Literal["responses", "invocations"] = "responses",
        azure_ai_agents_conn_id: str | None = "azure_ai_agents_default",
        endpoint: str | None = None,
        api_version: str = "v1",
        user_identity: str | None = None,
        user_isolation_key: str | None = None,
        end_sessions: bool | None = None,
        background: bool | None = None,
        build_payload: Callable[[AgentCall], Any] | None = None,
        read_answer: Callable[[Any], Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not agent_name:
            raise ValueError("agent_name is required: give the name of a deployed agent.")
        if protocol not in ("responses", "invocations"):
            raise ValueError(f"protocol must be 'responses' or 'invocations', not {protocol!r}.")
        if azure_ai_agents_conn_id is None and not endpoint:
            raise ValueError("With azure_ai_agents_conn_id=None, give the project's endpoint.")
        if user_identity is not None and user_isolation_key is not None:
            raise ValueError("user_identity replaces user_isolation_key. Give only one of them.")
        if not isinstance(background, bool | None):
            raise ValueError(f"background must be True, False or None, not {background!r}.")
        if background and protocol == "invocations":
            raise ValueError("background=True needs protocol='responses': Invocations has no standard run id.")
        check_callables(build_payload=build_payload, read_answer=read_answer)
        if protocol == "responses" and (build_payload or read_answer):
            name = "build_payload" if build_payload else "read_answer"
            raise ValueError(f"{name} needs protocol='invocations': Responses has fixed shapes.")
        self.agent_name = agent_name
        self.protocol = protocol
        self.azure_ai_agents_conn_id = azure_ai_agents_conn_id
        self.endpoint = endpoint
        self.api_version = api_version
        self.user_identity = user_identity
        self.user_isolation_key = user_isolation_key
        self.end_sessions = check_end_sessions(end_sessions)
        self.background = background
        self.build_payload = build_payload
        self.read_answer = read_answer
        self.conversation_lifetime = _CONVERSATION_SECONDS[protocol]
        self.takes_data = protocol == "invocations"
        self.takes_files = protocol == "responses" or build_payload is not None

    @property
    def agent_ref(self) -> ManagedAgentRef:
        # A recorded run or conversation means nothing in another project or protocol, or to another user.
        name = f"{(self.endpoint or self.conn_id or '').rstrip('/')}/agents/{self.agent_name}/{self.protocol}"
        for mark, user in (("#", self.user_isolation_key), ("@", self.user_identity)):
            if user is not None:
                name += mark + hashlib.sha256(str(user).encode()).hexdigest()[:12]
        return ManagedAgentRef("azure.foundry", name)

    def polling_arguments(self) -> dict[str, Any] | None:
        # These are stored in plain text. An isolation key opens a user's sessions, and a URL may hold a login or a key.
        is_secret = self.user_isolation_key is not None or any(mark in str(self.endpoint) for mark in "@?")
        if is_secret or self.protocol == "invocations" or self.background is False:
            return None
        return self._arguments_named("agent_name", "endpoint", "api_version", "user_identity")

    def _offers(self, method: str) -> bool:
        return self.protocol == "responses"

    def _connect(self) -> "FoundryClient":
        from airflow_managed_agents.toolsets.foundry._client import FoundryClient

        user = user_headers(self.user_identity, self.user_isolation_key)
        return FoundryClient(self.agent_name, self.conn_id, self.endpoint, self.api_version, user)

    def _payload(self, call: AgentCall) -> Any:
        if self.protocol == "invocations":
            return payload_of(call, self.build_payload, "message")
        return {"input": write_input(call)}

    async def _send(self, client: "FoundryClient", call: AgentCall) -> Any:
        silence = silence_limit(self.timeout)
        call.session = self._session_for(client, call)
        if self.protocol == "invocations":
            return await in_thread(self._invoke, client, call, silence)
        background = self.background
        if background is None:
            is_long = self.timeout is None or self.timeout > _PLAIN_REQUEST_SECONDS
            background = call.durable or call.deferrable or is_long
        return await run_response(client, call, self._payload(call), background=background, silence=silence)

    async def _collect(self, client: "FoundryClient", call: AgentCall, run_id: str) -> Any:
        call.session = session_in(call.handle) if call.in_conversation and call.handle else None
        return await collect_response(client, call, run_id)

    async def _stop(self, client: "FoundryClient", run_id: str) -> bool:
        return await in_thread(cancel_response, client, run_id)

    async def _look(self, client: "FoundryClient", run_id: str) -> RunStatus:
        return await in_thread(look_at, client, run_id)

    async def _end_session(self, client: "FoundryClient", session: str) -> None:
        await in_thread(stop_session, client, session)

    def _session_for(self, client: "FoundryClient", call: AgentCall) -> str | None:
        """
        Return the session to send a call to, or ``None`` to leave it to Foundry.

        Foundry names its choice only in the reply, which a call that times out never gets. So a session that is to be
        stopped is named here, unless the agent may be a prompt agent, which has none.
        """
        if call.in_conversation and call.handle:
            return call.handle if self.protocol == "invocations" else session_in(call.handle)
        return uuid.uuid4().hex if call.ends_session and (self.protocol == "invocations" or client.is_hosted) else None

    def _invoke(self, client: "FoundryClient", call: AgentCall, silence: float | None) -> Any:
        session_id, payload = call.session, as_bytes(self._payload(call))
        with client.open("POST", _INVOCATIONS, call, silence=silence, body=payload, session_id=session_id) as reply:
            body = b"".join(reply.chunks)
        answer = read_invocation(
            reply.status, reply.content_type, body, call, read_answer=self.read_answer, fields=self._output_fields
        )
        if call.in_conversation:
            served_in = reply.session_id or session_id
            if served_in is None or call.handle not in (None, served_in):
                raise unusable(
                    "The reply names no session, or not this conversation's, so turns would be lost. "
                    "Have the agent return the x-agent-session-id header, as Azure's server library does."
                )
            call.handle = served_in
        return answer
