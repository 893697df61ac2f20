"""Every name that this provider takes from the parts of common.ai that are marked experimental."""

from airflow.providers.common.ai.managed_agents.base import ManagedAgentRef
from airflow.providers.common.ai.toolsets.managed_agent import BaseManagedAgentToolset as CommonAgentToolset
from airflow.providers.common.ai.utils.masking import mask_secrets
from airflow.providers.common.ai.utils.tool_definition import serialize_for_llm
from airflow.providers.common.ai.utils.toolset_base import AirflowToolset
from airflow.providers.common.ai.utils.usage import coerce_usage_limits

__all__ = [
    "AirflowToolset",
    "CommonAgentToolset",
    "ManagedAgentRef",
    "coerce_usage_limits",
    "mask_secrets",
    "serialize_for_llm",
]
