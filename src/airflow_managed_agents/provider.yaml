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
      - airflow_managed_agents.operators.agent_for_each
      - airflow_managed_agents.operators.agent_workflow
      - airflow_managed_agents.operators.llm_workflow

triggers:
  - integration-name: Managed Agents
    python-modules:
      - airflow_managed_agents.triggers.runs

task-decorators:
  - name: agent_for_each
    class-name: airflow_managed_agents.decorators.agent_for_each.agent_for_each_task
  - name: agent_workflow
    class-name: airflow_managed_agents.decorators.agent_workflow.agent_workflow_task
  - name: llm_workflow
    class-name: airflow_managed_agents.decorators.llm_workflow.llm_workflow_task

config:
  managed_agents:
    description: How workflows store their journals. Give the workers and the API server the same values.
    options:
      journal_path:
        description: |
          The URI of a folder in object storage, such as ``s3://conn_id@bucket/journals``. Large writes go there, and
          the task state store keeps pointers to them. If it is not set, all goes to the task state store.
        version_added: 0.2.0
        type: string
        example: s3://aws_default@my-bucket/journals
        default: ~
      encryption_keys:
        description: |
          Fernet keys, with commas between them. The first encrypts what is stored, and all decrypt. While it is set,
          logs and errors quote no prompt, answer or input.
        version_added: 0.2.0
        type: string
        sensitive: true
        example: ~
        default: ~
