"""How the peers reach an agent: the Amazon provider's own client, with a thread and a connection for each call."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from airflow.providers.amazon.aws.hooks.bedrock import BedrockAgentCoreHook
from airflow.providers.common.ai.managed_agents.base import ManagedAgentClient, ManagedAgentRequest

from benchmarks import local_agent
from benchmarks.work import Ask, Work

ARN = "arn:aws:bedrock-agentcore:us-east-1:123456789012:runtime/bench-0123456789"


def client(connections: int) -> ManagedAgentClient:
    """A client that is ready to send. The hook leaves botocore's retries off, as this provider does."""
    hook = BedrockAgentCoreHook(aws_conn_id="agentcore", config={"max_pool_connections": connections})
    hook._get_client(None)
    return hook.agent(ARN)


def asker(work: Work) -> Ask:
    if work.agent == "local":
        return local_agent.asker(work)
    agent, threads = client(work.concurrency), ThreadPoolExecutor(work.concurrency)

    async def ask(prompt: str) -> str:
        return (await asyncio.wrap_future(threads.submit(agent.invoke, ManagedAgentRequest(prompt=prompt)))).text

    return ask
