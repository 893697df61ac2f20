"""``AgentCoreToolset``: its arguments, and one call from request to answer."""

import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from airflow_managed_agents.exceptions import Reached, TerminalAgentError, TransientAgentError
from airflow_managed_agents.threads import in_thread
from airflow_managed_agents.toolsets._http.connections import new_connection_for
from airflow_managed_agents.toolsets._http.wire import CONNECT_SECONDS, POOL_SIZE, silence_limit
from airflow_managed_agents.toolsets._replies.callables import (
    as_bytes,
    check_callables,
    payload_of,
    pick_answer,
)
from airflow_managed_agents.toolsets._replies.reader import decode_reply, read_reply
from airflow_managed_agents.toolsets.agentcore._errors import add_advice, classify_aws, credentials_quoted_in, is_gone
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.common_ai import ManagedAgentRef
from airflow_managed_agents.toolsets.sessions import check_end_sessions
from airflow_managed_agents.toolsets.vendor import VendorToolset

_ARN = re.compile(r"arn:[a-z-]+:bedrock-agentcore:(?P<region>[a-z0-9-]+):\d+:runtime/[\w/-]+", re.ASCII)
_OWN_PARAMETERS = {"agentRuntimeArn", "payload", "qualifier", "runtimeSessionId"}


class AgentCoreToolset(VendorToolset[Any]):
    """
    An agent on Amazon Bedrock AgentCore Runtime. Needs the ``amazon`` extra.

    The other arguments are those of :class:`BaseManagedAgentToolset`; ``timeout`` defaults to 15 minutes.

    :param agent_runtime_arn: The runtime's ARN. (templated)
    :param qualifier: The runtime endpoint's name; ``None`` is the default endpoint. (templated)
    :param aws_conn_id: The AWS connection; ``None`` takes the machine's own credentials. (templated)
    :param region_name: Defaults to the region in the ARN. (templated)
    :param verify: Whether to check TLS certificates, or the path of a CA bundle.
    :param botocore_config: Replaces the connection's ``config_kwargs``. Retries, the read timeout and the
        pool's size are ignored in both.
    :param invoke_agent_runtime_kwargs: More parameters for the API, such as ``runtimeUserId``. (templated)
    :param build_payload: Makes the request's body from the :class:`AgentCall` (``prompt``, ``data``, ``files``,
        ``key``, ``call_id``). Text and bytes are sent as they are, anything else as JSON. Without it, ``data``'s
        fields go beside ``prompt`` and ``files`` are refused.
    :param read_answer: Picks the answer from the decoded reply: a JSON value, text, bytes, or the list of a
        stream's events. It is not called for a reply that reports an error or is cut off.
    :param idle_session_timeout: The runtime's idle timeout in seconds. A retry that comes later than this
        starts its conversations over.
    :param end_sessions: Whether to stop each session once it has served, since AWS bills it until it expires.
        ``None`` does so for a replayable agent; any other may go on working after it has answered.
    """

    extra = "amazon"
    conn_name_attr = "aws_conn_id"
    _classify = staticmethod(classify_aws)
    default_timeout = 900.0
    holds_conversations = True
    takes_data = True
    agent_template_fields = (
        "agent_runtime_arn",
        "qualifier",
        "aws_conn_id",
        "region_name",
        "invoke_agent_runtime_kwargs",
    )

    def __init__(
        self,
        *,
        agent_runtime_arn: str,
        qualifier: str | None = None,
        aws_conn_id: str | None = "aws_default",
        region_name: str | None = None,
        verify: bool | str | None = None,
        botocore_config: Mapping[str, Any] | None = None,
        invoke_agent_runtime_kwargs: Mapping[str, Any] | None = None,
        build_payload: Callable[[AgentCall], Any] | None = None,
        read_answer: Callable[[Any], Any] | None = None,
        idle_session_timeout: float = 900.0,
        end_sessions: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_callables(build_payload=build_payload, read_answer=read_answer)
        if clash := _OWN_PARAMETERS.intersection(invoke_agent_runtime_kwargs or ()):
            raise ValueError(
                f"invoke_agent_runtime_kwargs cannot set {', '.join(sorted(clash))}. Use agent_runtime_arn, "
                "qualifier and build_payload; for a session, use conversation= or shared=True."
            )
        if not (isinstance(idle_session_timeout, int | float) and idle_session_timeout > 0):
            raise ValueError(f"idle_session_timeout must be positive seconds, not {idle_session_timeout!r}.")
        self.agent_runtime_arn = agent_runtime_arn
        self.qualifier = qualifier
        self.aws_conn_id = aws_conn_id
        self.region_name = region_name
        self.verify = verify
        self.botocore_config = botocore_config
        self.invoke_agent_runtime_kwargs = dict(invoke_agent_runtime_kwargs or {})
        self.build_payload = build_payload
        self.read_answer = read_answer
        self.conversation_lifetime = idle_session_timeout
        self.end_sessions = check_end_sessions(end_sessions)
        self.takes_files = build_payload is not None

    @property
    def agent_ref(self) -> ManagedAgentRef:
        # An ARN names its account and region, so the connection adds nothing to the agent's identity.
        return ManagedAgentRef("aws.bedrock_agentcore", self.agent_runtime_arn, self.qualifier or None)

    def _user_for_cache(self) -> str | None:
        return self.invoke_agent_runtime_kwargs.get("runtimeUserId")

    def _connect(self) -> Any:
        from airflow.providers.amazon.aws.hooks.bedrock import BedrockAgentCoreHook
        from botocore.config import Config

        from airflow_managed_agents.toolsets.agentcore._pools import probe_silent_connections, set_up_pools

        if not (arn := _ARN.fullmatch(str(self.agent_runtime_arn))):
            raise TerminalAgentError(
                "agent_runtime_arn must look like arn:aws:bedrock-agentcore:REGION:ACCOUNT:runtime/ID."
            )
        defaults = Config(connect_timeout=CONNECT_SECONDS, tcp_keepalive=True)
        fixed = Config(
            retries={"mode": "standard", "total_max_attempts": 1},  # botocore's max_attempts=1 would send twice.
            read_timeout=silence_limit(self.timeout),
            max_pool_connections=POOL_SIZE,
        )
        try:
            hook = BedrockAgentCoreHook(
                aws_conn_id=self.aws_conn_id,
                region_name=self.region_name or arn["region"],
                verify=self.verify,
                config=dict(self.botocore_config) if self.botocore_config else None,
            )
            client = hook.get_client_type(hook.region_name, defaults.merge(hook.config).merge(fixed))
        except (TypeError, ValueError, NotImplementedError) as error:
            raise TerminalAgentError(
                f"The AWS client cannot be set up ({error}). Check the connection and botocore_config."
            ) from error
        set_up_pools(client)
        probe_silent_connections(client)
        return client

    def _payload(self, call: AgentCall) -> Any:
        return payload_of(call, self.build_payload, "prompt")

    async def _send(self, client: Any, call: AgentCall) -> Any:
        # A new session's id is random. With the call's id, a resent call would find itself in the agent's memory.
        call.session = session_id = (call.in_conversation and call.handle) or f"airflow-{uuid.uuid4().hex}"
        answer = await in_thread(self._exchange, client, call, session_id)
        if call.in_conversation:
            call.handle = session_id
        return answer

    async def _end_session(self, client: Any, session: str) -> None:
        try:
            with _credentials_hidden():
                await in_thread(lambda: client.stop_runtime_session(**self._address(session)))
        except Exception as error:
            if not is_gone(error):
                raise

    def _address(self, session_id: str) -> dict[str, str]:
        endpoint = {"qualifier": self.qualifier} if self.qualifier else {}
        return {"agentRuntimeArn": self.agent_runtime_arn, "runtimeSessionId": session_id, **endpoint}

    def _exchange(self, client: Any, call: AgentCall, session_id: str) -> Any:
        response = self._request(client, call, session_id)
        content_type = response.get("contentType", "")
        with closing(response["response"]) as body:
            if self.read_answer is None:
                return read_reply(content_type, _chunks(body), call, self._output_fields)
            reply = decode_reply(content_type, _chunks(body), call, self._output_fields)
        return pick_answer(self.read_answer, reply)

    def _request(self, client: Any, call: AgentCall, session_id: str) -> Any:
        from botocore.exceptions import ClientError

        parameters = {
            "contentType": "application/json",
            "accept": "application/json, text/event-stream",
            **self.invoke_agent_runtime_kwargs,
            **self._address(session_id),
            "payload": as_bytes(self._payload(call)),
        }
        if call.abandoned:
            raise TransientAgentError("The call was abandoned before it was sent.", reached=Reached.NO)
        with _credentials_hidden(), new_connection_for(call):
            try:
                response = client.invoke_agent_runtime(**parameters)
            except ClientError as error:
                call.request_id = error.response.get("ResponseMetadata", {}).get("RequestId")
                error.add_note(f"Session id {session_id}, request id {call.request_id}.")
                add_advice(error)
                raise
        call.request_id = response["ResponseMetadata"].get("RequestId")
        return response


@contextmanager
def _credentials_hidden() -> Iterator[None]:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except (BotoCoreError, ClientError) as error:
        if problem := credentials_quoted_in(error):
            raise TerminalAgentError(problem) from None
        raise


def _chunks(body: Any) -> Iterator[bytes]:
    """Yield bytes as they come. ``body.read(n)`` waits for all n, so a trickle would outlive its call."""
    from botocore.exceptions import ResponseStreamingError
    from urllib3.exceptions import HTTPError

    with body as raw:
        # botocore turns urllib3's check for a short body off, and makes its own in body.read, which is not used here.
        raw.enforce_content_length = True
        try:
            yield from raw.stream(2**16)
        except HTTPError as error:
            raise ResponseStreamingError(error=error) from error
