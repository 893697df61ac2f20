"""Every name that this provider takes from common.ai and that is private there, or marked experimental."""

from typing import Any

from airflow.providers.common.ai.managed_agents.base import ManagedAgentRef, ManagedAgentRequest
from airflow.providers.common.ai.toolsets.managed_agent import BaseManagedAgentToolset as CommonAgentToolset
from airflow.providers.common.ai.toolsets.managed_agent import ManagedAgentToolset
from airflow.providers.common.ai.utils.toolset_base import AirflowToolset
from airflow.providers.common.ai.utils.usage import coerce_usage_limits

__all__ = ["AirflowToolset", "CommonAgentToolset", "ManagedAgentRef", "ManagedAgentToolset", "coerce_usage_limits"]


class AgentToolset(CommonAgentToolset):
    """common.ai's base class, with an ``agent_ref`` that may also be a mapping."""

    @property
    def tool_name(self) -> str:
        return self._tool_name

    @property
    def description(self) -> str:
        return self._description

    def _resolve_agent_ref(self) -> ManagedAgentRef:
        return ref_of(self)


def ref_of(toolset: Any) -> ManagedAgentRef:
    ref = toolset.agent_ref
    return (
        ref if isinstance(ref, ManagedAgentRef) else ManagedAgentRef(ref["platform"], ref["name"], ref.get("version"))
    )


def ref_if_known(toolset: CommonAgentToolset) -> ManagedAgentRef | None:
    """common.ai's own toolsets may need their connection for this, and give ``None`` if that fails."""
    return toolset._resolve_agent_ref()


def tool_name_of(toolset: CommonAgentToolset) -> str:
    return toolset._tool_name


def description_of(toolset: CommonAgentToolset) -> str:
    return toolset._description


def request_of(toolset: ManagedAgentToolset, prompt: str, session_id: str | None) -> ManagedAgentRequest:
    options = dict(toolset._vendor_options)
    return ManagedAgentRequest(prompt=prompt, session_id=session_id, timeout=toolset.timeout, vendor_options=options)


def set_timeout(toolset: CommonAgentToolset, seconds: float | None) -> None:
    toolset._timeout = seconds
