"""A task instance in memory that defers, and an agent whose runs end when the test says so."""

import asyncio

from airflow.sdk.exceptions import TaskDeferred

from airflow_managed_agents import AgentForEachOperator, BaseManagedAgentToolset
from tests.support.instance import Instance


class DeferringInstance(Instance):
    def operator(self):
        return AgentForEachOperator(task_id="t", **self.options) if "rows" in self.options else super().operator()

    def defer(self, **changes):
        self.paused = self.fail(TaskDeferred, **{"deferrable": True, "defer_after": 0, **changes})
        return self.paused.trigger

    def wake(self, method=None, **changes):
        """Run the try's next segment. The options stand for what Airflow now renders."""
        self.options |= changes
        event = {"event": {"why": "ended", "running": []}}
        return self.operator().resume_execution(method or self.paused.method_name, event, self.context)


class Lengthy(BaseManagedAgentToolset):
    """A run that it starts never ends in that worker, unless its prompt says "quick". Re-attaching gets the answer."""

    agent_template_fields = ("agent",)

    def __init__(self, agent="first", name="research", **options):
        super().__init__(tool_name=name, description=name, **options)
        self.agent, self.prompts = agent, []

    @property
    def agent_ref(self):
        return {"platform": "test", "name": self.agent}

    def polling_arguments(self):
        return {"agent": self.agent}

    async def invoke(self, prompt):
        self.prompts.append(prompt)
        if "quick" not in prompt:
            self.current_call.started(str(len(self.prompts) - 1))
            await asyncio.Event().wait()
        return f"{self.agent} on {prompt}"

    async def reattach(self, run_id):
        return f"{self.agent} on {self.prompts[int(run_id)]}"

    async def poll(self, run_id):
        return "completed"
