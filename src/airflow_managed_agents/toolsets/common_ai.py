"""Every name that this provider takes from the parts of common.ai that are marked experimental."""

from airflow.providers.common.ai.managed_agents.base import ManagedAgentRef
from airflow.providers.common.ai.toolsets.managed_agent import BaseManagedAgentToolset as CommonAgentToolset
from airflow.providers.common.ai.utils.masking import mask_secrets
from airflow.providers.common.ai.utils.tool_definition import serialize_for_llm

__all__ = ["CommonAgentToolset", "ManagedAgentRef", "mask_secrets", "serialize_for_llm"]
