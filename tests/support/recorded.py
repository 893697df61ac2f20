"""Journals that the real engine wrote, for tests of what reads and changes them."""

import pytest

from airflow_managed_agents.exceptions import Reached, TransientAgentError
from airflow_managed_agents.inspection import view
from airflow_managed_agents.testing.fake_agent import FakeAgent
from airflow_managed_agents.workflow.errors import UnknownOutcome
from tests.support.tries import Task

REVIEW = """\
finding = await ask("Is claim 1 unusual?")
ticket = await open_ticket(finding)
ticket
"""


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
