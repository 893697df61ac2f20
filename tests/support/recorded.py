"""Journals that the real engine wrote, for tests of what reads and changes them."""

import pytest

from airflow_managed_agents.exceptions import Reached, TransientAgentError
from airflow_managed_agents.journal import view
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
    return view.read(task.store.values, view.TaskState(state, task.try_number))


def stopped_on_a_ticket(script=REVIEW, finding="unusual", **ticket_options):
    """A task whose only try ended on an unknown outcome, and the agent that may have opened the ticket."""
    tickets = FakeAgent("open_ticket", [outage(), "T-2"], at_most_once=True, **ticket_options)
    task = Task(script, [FakeAgent("ask", finding, replayable=True), tickets])
    with pytest.raises(UnknownOutcome):
        task.run()
    return task, tickets
