"""A Dag for tests/airflow/test_dag_test.py. The file ``deferred`` tells the test's agent that it may answer."""

from pathlib import Path

from airflow.sdk import DAG, task

from tests.support.dag_agents import cortex


def announce(event):
    if event.kind == "deferred":
        Path("deferred").touch()


with DAG("deferring") as dag:

    @task.agent_workflow(
        toolsets=[cortex("research")], durable=True, deferrable=True, defer_after=1, poll_interval=5, on_event=announce
    )
    async def work(topic, *, research):
        return await research(topic)

    work.expand(topic=["tides"])
