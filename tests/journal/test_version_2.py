"""
A journal in format 2, which every later release must resume. Never write the fixture anew.

It met an outage, and succeeded 300 s later. Then its task instance was made again, with a tool renamed and a prompt
reworded. That was held, released, and succeeded.
"""

import json
from pathlib import Path

from airflow_managed_agents import WorkflowTool
from airflow_managed_agents.journal.memory import MemoryStore
from airflow_managed_agents.testing import Fail, FakeAgent
from tests.engine.cast import reasons
from tests.support.tries import Task

SAVED = json.loads((Path(__file__).parent / "fixtures" / "version-2.json").read_text())


def test_it_resumes_and_sends_only_the_call_whose_answer_held_a_secret():
    tools = [
        FakeAgent("ask", Fail.TERMINAL, replayable=True),
        FakeAgent("leaky", "again", replayable=True),
        WorkflowTool(FakeAgent("ticket", Fail.TERMINAL, at_most_once=True), name="pay"),
    ]
    task = Task(SAVED["script"], tools, MemoryStore(dict(SAVED["store"])))
    task.try_number, task.max_tries = SAVED["tries"], SAVED["max_tries"]
    assert {event.kind for event in task.stored().for_replay()} >= {"sleep_began", "call_held", "unasked", "settled"}
    assert task.run() == [*SAVED["result"][:-1], "again"]
    assert reasons(task) == ["its answer held a secret"]
