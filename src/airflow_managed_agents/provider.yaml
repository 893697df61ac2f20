package-name: airflow-provider-managed-agents
name: Managed Agents
description: Sandboxed, durable Python workflows over cloud-hosted AI agents.

integrations:
  - integration-name: Managed Agents
    external-doc-url: https://airflow.apache.org/docs/apache-airflow-providers-common-ai/stable/
    tags: [service]

operators:
  - integration-name: Managed Agents
    python-modules:
      - airflow_managed_agents.operators.agent_workflow
      - airflow_managed_agents.operators.llm_workflow

task-decorators:
  - name: agent_workflow
    class-name: airflow_managed_agents.decorators.agent_workflow.agent_workflow_task
  - name: llm_workflow
    class-name: airflow_managed_agents.decorators.llm_workflow.llm_workflow_task
