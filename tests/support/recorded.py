"""Journals that the real engine wrote, for tests of what reads and changes them."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from airflow_managed_agents.exceptions import Reached, TransientAgentError
from airflow_managed_agents.inspection import view
from airflow_managed_agents.testing.fake_agent import Fail, FakeAgent
from airflow_managed_agents.workflow.errors import UnknownOutcome
from tests.support.tries import Killed, Task, VirtualTask

REVIEW = """\
finding = await ask("Is claim 1 unusual?")
ticket = await open_ticket(finding)
ticket
"""
BATCH = """\
import asyncio
async def one(prompt):
    try:
        return await ask(prompt)
    except AgentFailed as error:
        return str(error).partition(":")[0]
await asyncio.gather(*[one(prompt) for prompt in prompts])
"""


class ThreadedTask(VirtualTask):
    """Runs on a thread of its own, since Playwright keeps an event loop running on the test's."""

    def _complete(self, main):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(super()._complete, main).result()


class SlowAgent(FakeAgent):
    """Its runs take an hour, unless a test ends them."""

    def __init__(self, tool_name, **options):
        super().__init__(tool_name, **{"delay": 3600, "remote": True, **options})

    def complete(self, prompt):
        for run in self._runs:
            run._seconds *= run.record.prompt != prompt

    @property
    def cancelled(self):
        return [call.prompt for call in self.calls if call.cancelled]


def outage(reached=Reached.MAYBE):
    return TransientAgentError("503 from the gateway", reached=reached)


def seen(task, state="failed"):
    return view.read(task.store.values, view.TaskState(state, task.try_number, task.max_tries))


def stopped_on_a_ticket(script=REVIEW, finding="unusual", **ticket_options):
    """A task whose only try ended on an unknown outcome, and the agent that may have opened the ticket."""
    tickets = FakeAgent("open_ticket", [outage(), "T-2"], at_most_once=True, **ticket_options)
    task = Task(script, [FakeAgent("ask", finding, replayable=True), tickets])
    with pytest.raises(UnknownOutcome):
        task.run()
    return task, tickets


def with_bad_rows(prompts=("a", "bad", "c"), **options):
    """A task whose only try failed, and its agent, which gives a 503 for each prompt that holds "bad"."""
    ask = FakeAgent("ask", by_prompt={"bad": Fail.OUTAGE}, delay=1, replayable=True)
    task = ThreadedTask(BATCH, [ask], **options)
    with pytest.raises(TransientAgentError):
        task.run({"prompts": list(prompts)})
    return task, ask


def paced_until_killed():
    """A task whose only try met a quota, stored two readings of its progress, and recorded no end."""
    task = ThreadedTask(BATCH, [FakeAgent("ask", quota="2/s", delay=0.2, replayable=True)])

    def two_are_stored():
        return (readings := task.of("progress"))[1:] and readings[-1] in task.stored().tries[1].events

    with pytest.raises(Killed):
        task.run({"prompts": [str(number) for number in range(50)]}, kill_when=two_are_stored)
    return task


def copy_to_airflow(airflow, values, *, tries=1, run_id=None):
    """A finished task instance of the real Airflow that has had this many tries, and holds these keys."""
    task = airflow.api.trigger("run_page_blank", run_id=run_id).task("review")
    task.wait("success")
    for number in range(2, tries + 1):
        task.clear()
        task.wait("success", try_number=number)
    for key, value in values.items():
        airflow.api.call("PUT", f"{task.path}/state-store/{key}", json={"value": value})
    return task


def stored_in(task):
    """A real task instance's entries in the state store, by key."""
    query = {"map_index": task.map_index, "limit": 100}
    entries = task.run.api.call("GET", f"{task.path}/state-store", params=query)["task_state_store"]
    return {entry["key"]: entry for entry in entries}
