"""
A model plans the work: it writes a script over two agents, and a person approves it before it runs.

Trigger the Dag with a question, then answer under Required Actions. Needs the connections `pydanticai_default` and
`aws_default`, and the variables `claims_agent` and `policy_agent` with the runtimes' ARNs.
"""

from datetime import timedelta

from airflow.sdk import dag, task

from airflow_managed_agents.toolsets.agentcore import AgentCoreToolset

# The descriptions are all that the model knows of the agents.
claims = AgentCoreToolset(
    tool_name="ask_claims",
    description="Answers one question about the paid claims of one region: north, south, east or west.",
    agent_runtime_arn="{{ var.value.claims_agent }}",
    replayable=True,
)
policy = AgentCoreToolset(
    tool_name="ask_policy",
    description="Says whether a practice, described in the prompt, is within the claims policy.",
    agent_runtime_arn="{{ var.value.policy_agent }}",
    replayable=True,
)


@dag(params={"question": "Which region pays claims least in line with the policy?"})
def llm_workflow():
    @task.llm_workflow(
        llm_conn_id="pydanticai_default",
        system_prompt="Answer from what the agents say. You may run one script, so do all the work in it.",
        toolsets=[claims, policy],
        max_calls=20,
        usage_limits={"request_limit": 10},
        require_approval=True,
        approval_timeout=timedelta(days=1),
        durable=True,
        retries=3,
    )
    def investigate(params=None) -> str:
        return params["question"]

    investigate()


llm_workflow()
