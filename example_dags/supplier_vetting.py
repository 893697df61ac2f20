"""
One script over five vendors: a lead agent holds a conversation about each supplier, and four others do the research.

If the worker is lost, the retry replays what had finished, and collects the Cortex, Foundry and A2A runs that were
still going. Needs the extras `amazon`, `snowflake`, `azure`, `google` and `a2a`; each vendor's default connection
and `sanctions_agent`; and the variables that are named below.
"""

from airflow.sdk import DAG

from airflow_managed_agents import AgentWorkflowOperator
from airflow_managed_agents.toolsets.a2a import A2AAgentToolset
from airflow_managed_agents.toolsets.agentcore import AgentCoreToolset
from airflow_managed_agents.toolsets.cortex import CortexAgentToolset
from airflow_managed_agents.toolsets.foundry import FoundryAgentToolset
from airflow_managed_agents.toolsets.vertex import AgentEngineToolset

lead = AgentCoreToolset(
    tool_name="ask_lead",
    description="Plans the vetting of a supplier and gives the verdict.",
    agent_runtime_arn="{{ var.value.lead_agent }}",
    replayable=True,
)
spend = CortexAgentToolset(
    tool_name="ask_spend",
    description="Knows what was bought from whom.",
    database="PROCUREMENT",
    schema="AGENTS",
    agent_name="SPEND",
    replayable=True,
)
contracts = FoundryAgentToolset(
    tool_name="ask_contracts",
    description="Reads signed contracts.",
    agent_name="{{ var.value.contracts_agent }}",
    replayable=True,
)
sanctions = A2AAgentToolset(
    tool_name="ask_sanctions",
    description="Checks a company against sanctions lists.",
    http_conn_id="sanctions_agent",
    replayable=True,
)
news = AgentEngineToolset(
    tool_name="ask_news",
    description="Searches the press.",
    project_id="{{ var.value.gcp_project }}",
    location="us-central1",
    agent_engine_id="{{ var.value.news_agent }}",
    api_endpoint="{{ var.value.get('vertex_endpoint', '') }}",  # Only for a private endpoint.
    adk=True,
    replayable=True,
    # Answers when the agent on Google Cloud is down.
    fallback=[
        AgentCoreToolset(
            tool_name="ask_news_on_aws",
            description="Searches the press.",
            agent_runtime_arn="{{ var.value.standby_news_agent }}",
        )
    ],
)

with DAG("supplier_vetting", doc_md=__doc__):
    AgentWorkflowOperator(
        task_id="vet",
        toolsets=[lead, spend, contracts, sanctions, news],
        inputs={"suppliers": ["Acme", "Globex", "Initech"]},
        durable=True,
        retries=3,
        script="""
            import asyncio

            async def vet(supplier):
                plan = await ask_lead(f"What should we find out about {supplier}?", conversation=supplier)
                researchers = [ask_spend, ask_contracts, ask_sanctions, ask_news]
                findings = await asyncio.gather(*[ask(f"Research {supplier}: {plan}") for ask in researchers])
                verdict = await ask_lead(f"Give your verdict on {supplier}: {findings}", conversation=supplier)
                return {"supplier": supplier, "findings": findings, "verdict": verdict}

            await asyncio.gather(*[vet(supplier) for supplier in suppliers])
        """,
    )
