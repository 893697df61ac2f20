"""The names that only workflows written by a model take from common.ai's internals."""

from airflow.providers.common.ai.utils.toolset_base import AirflowToolset
from airflow.providers.common.ai.utils.usage import coerce_usage_limits

__all__ = ["AirflowToolset", "coerce_usage_limits"]
