"""The shared Airflow imports this before it forks, so that no task spends its first second on the same work."""

import gc
import inspect
from importlib import import_module

import boto3

from tests.support import botocore_data

for module in (
    "airflow.providers.amazon.aws.hooks.bedrock",
    "airflow.sdk.definitions.decorators",
    "airflow_managed_agents.decorators.agent_workflow",
    "airflow_managed_agents.engine.run",
    "airflow_managed_agents.operators.llm_workflow",
    "airflow_managed_agents.toolsets.agentcore",
    "airflow_managed_agents.toolsets.cortex",
    "pydantic_ai.models.openai",
):
    import_module(module)

botocore_data.parse_once()
boto3.Session("dummy", "dummy", region_name="us-east-1").client("bedrock-agentcore")
# Amazon's hook calls inspect.stack(), which resolves the path of each module that it has not seen yet.
inspect.stack()
gc.freeze()
gc.set_threshold(20_000)
