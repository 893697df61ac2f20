"""common.ai's ``ManagedAgentToolset``, and so any hook that adopts ``BaseManagedAgentHook``, under our contract."""

from contextlib import suppress
from typing import Any

from airflow.sdk.observability import stats

from airflow_managed_agents.exceptions import Reached, TerminalAgentError
from airflow_managed_agents.toolsets._replies.shapes import at
from airflow_managed_agents.toolsets.base import BaseManagedAgentToolset
from airflow_managed_agents.toolsets.common_ai import (
    ManagedAgentRef,
    ManagedAgentToolset,
    description_of,
    ref_if_known,
    request_of,
    tool_name_of,
)
from airflow_managed_agents.toolsets.failures import Bucket, Failure, read_retry_after


def adopted(source: Any) -> Any:
    """A subclass may call its client in a way of its own, so it stays a plain tool."""
    return HookAgent(source) if type(source) is ManagedAgentToolset else source


class HookAgent(BaseManagedAgentToolset):
    """It has no deadline: the toolset's ``timeout`` is for each request, and a failover client makes several."""

    #: A hook does not tell its own, so this is the shortest among the built-in vendors'.
    conversation_lifetime = 900.0

    def __init__(self, toolset: ManagedAgentToolset) -> None:
        super().__init__(
            tool_name=tool_name_of(toolset),
            description=description_of(toolset),
            replayable=toolset.replayable,
        )
        self._toolset = toolset
        with suppress(Exception):  # A workflow with no conversation has no need of the answer.
            self.holds_conversations = toolset.client.capabilities.sessions

    @property
    def agent_ref(self) -> ManagedAgentRef:
        # The recorded calls of such an agent are known without its version.
        ref = self._toolset.agent_ref
        return ManagedAgentRef(ref.platform, ref.name)

    def invoke_sync(self, prompt: str) -> str:
        call = self.current_call
        response = self._toolset.client.invoke(request_of(self._toolset, prompt, call.handle))
        call.request_id = response.trace_ref
        if usage := response.usage:
            call.input_tokens, call.output_tokens = usage.input_tokens or 0, usage.output_tokens or 0
        if call.in_conversation:
            call.handle = response.session_id or call.handle
            if call.handle is None:
                raise TerminalAgentError(
                    f"The hook of {self.tool_name} named no session, so a next turn would not know of this one. "
                    "Leave out conversation= and put the context in the prompt.",
                    reached=Reached.YES,
                )
        # common.ai's toolset counts each answer, and dashboards may rest on that.
        ref = ref_if_known(self._toolset)
        stats.incr(
            "managed_agent.served", tags={"tool": self.tool_name, "platform": ref.platform if ref else "unknown"}
        )
        return response.text

    def classify(self, error: BaseException) -> Failure:
        failure = super().classify(error)
        status, headers = _reply_in(error)
        if failure.is_outage and status == 429:
            # A hook may make several requests for one call, so the one that was refused need not be the first.
            return Failure(Bucket.TRANSIENT, Reached.MAYBE, throttled=True, retry_after=read_retry_after(headers))
        return failure


def _reply_in(error: BaseException) -> tuple[object, Any]:
    """The status and headers, where botocore, Google's clients, Azure's, requests or httpx keep them."""
    reply = getattr(error, "response", None)
    if isinstance(reply, dict):
        return at(reply, "ResponseMetadata", "HTTPStatusCode"), at(reply, "ResponseMetadata", "HTTPHeaders") or {}
    return getattr(reply, "status_code", None) or getattr(error, "code", None), getattr(reply, "headers", None) or {}
