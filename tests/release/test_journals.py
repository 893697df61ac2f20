"""
Journals that a release wrote, resumed by today's code. record.py says how each was interrupted.

``sent`` is all that reached an agent, as (agent, prompt), with the conversation so far for a later turn.
``model.asked`` holds the number of each turn that the model was paid for.
"""

import json
import time
from collections import Counter

import pytest
from pydantic_ai import FunctionToolset

from airflow_managed_agents import WorkflowTool
from airflow_managed_agents.workflow.errors import ReplayError, UnknownOutcome
from tests.release.cases import FIXTURES, RELEASES, Request, Task
from tests.release.commands import settle

APPROVED_RESULT = ["ticket(C-1)", "Be harsh: C-1", "ask(C-2)"]
CONVERSATIONS_RESULT = ["chat(one)", "chat(two)", "desk(hello)", "ask(C-1)", "chat(three)", "desk(goodbye)"]
THIRD_CLAIM = [("ask", "C-3"), ("ticket", "ask(C-3)")]


@pytest.fixture(params=RELEASES)
def load(request, monkeypatch):
    return lambda case: Task.load(monkeypatch, request.param, case)


def assert_call_ids(task):
    """Each agent got the id that the release's own next try gave it, in any order."""
    assert Counter(task.requests) == Counter(Request(*row) for row in task.saved["next_requests"])


def earlier_id(task, agent, prompt):
    (call_id,) = {row[3] for row in task.saved["requests"] if row[:2] == [agent, prompt]}
    return call_id


class TestDialogue:
    def test_it_goes_on_inside_the_interrupted_script(self, load):
        task = load("dialogue")
        assert (task.resume(), task.model.asked) == ("done", [8, 9])
        assert task.sent == [
            ("ask", "C-2"),
            ("chat", "three", "session/one/two"),
            ("chat", "four", "session/one/two/three"),
            ("ask", "C-1"),  # Asked before, but by a script that succeeded.
        ]
        assert task.requests[0].call_id == earlier_id(task, "ask", "C-2")
        assert_call_ids(task)

    def test_a_finished_sleep_is_not_slept_again(self, load):
        task, kinds = load("dialogue"), set()
        task.run(on_event=lambda event: kinds.add(event.kind))
        assert kinds & {"call_replayed", "slept"} == {"call_replayed"}

    def test_the_model_is_told_what_it_was_told_before(self, load):
        task = load("dialogue")
        task.resume()
        refused, failed, corrected, started, running, finished, interrupted, last = task.model.told
        assert "ask_nobody" in refused
        assert ("ValueError" in failed, '"result": "ticket(ask(C-1))"' in failed) == (True, True)
        assert corrected == {"result": ["ticket(ask(C-1))", "chat(one)", {"score": 3}], "calls_left": 46}
        assert (started["status"], running["status"], finished["status"]) == ("running", "running", "succeeded")
        assert (finished["result"], finished["calls_left"]) == ("late", 45)
        before = ["Be harsh: C-2", {"score": 4}, "chat(two)"]
        assert interrupted == {"result": [before, "ask(C-2)", "chat(three)"], "calls_left": 39}
        assert last == {"result": ["chat(four)", "ask(C-1)"], "calls_left": 37}

    def test_a_correction_repeats_no_action_and_undoes_the_failed_scripts_turn(self, load):
        task = load("correction")
        assert (task.resume(), task.model.asked) == ("done", [3, 4, 5])
        assert task.model.told[2]["result"] == ["ticket(ask(C-1))", "ticket(C-2)"]
        assert task.sent == [("ticket", "C-2"), ("chat", "one"), ("chat", "other", "session/one")]
        assert_call_ids(task)

    def test_another_prompt_stops_the_task(self, load):
        task = load("dialogue")
        task.fail(ReplayError, "prompt has changed", prompt="Other.")
        assert (task.sent, task.model.asked) == ([], [])


class TestApproval:
    def test_the_answer_runs_the_script_that_waited_and_no_other(self, load):
        task = load("approval-waiting")
        assert (task.resume(), task.model.asked) == ("done", [3, 4])
        assert task.model.told[1]["result"] == APPROVED_RESULT
        assert task.sent == [("ticket", "C-1"), ("helper", "C-1"), ("ask", "C-2")]
        assert_call_ids(task)

    def test_the_turns_are_kept_with_the_script_of_a_task_that_is_not_durable(self, load):
        task = load("approval-not-durable")
        assert (task.resume(), task.model.asked, task.sent) == ("done", [3], [("ask", "C-1")])
        assert task.model.told[1]["result"] == "ask(C-1)"

    def test_a_retry_does_not_ask_again(self, load):
        task = load("approval-granted")
        assert (task.resume(), task.model.asked, task.sent) == ("done", [3, 4], [("ask", "C-2")])
        assert task.model.told[1]["result"] == APPROVED_RESULT
        assert task.requests[0].call_id == earlier_id(task, "ask", "C-2")

    def test_a_clear_asks_again_with_the_request_that_airflow_still_shows(self, load):
        task = load("approval-granted")
        task.clear()
        task.pause()
        assert (task.model.asked, task.sent) == ([], [])
        assert (task.answer(), task.model.asked, task.sent) == ("done", [3, 4], [("ask", "C-2")])
        assert_call_ids(task)


class TestConversation:
    @staticmethod
    def with_lifetime(task, times_its_age):
        """A lifetime is set from the journal's age, so that today's date makes no difference."""
        (chat,) = [toolset for toolset in task.options["toolsets"] if toolset.tool_name == "chat"]
        chat.conversation_lifetime = (time.time() - task.saved["recorded_at"]) * times_its_age
        return task

    def test_a_managed_agents_goes_on_from_its_handle(self, load):
        task = self.with_lifetime(load("conversation-managed"), 2)
        assert task.resume() == CONVERSATIONS_RESULT
        assert task.sent == [("ask", "C-1"), ("chat", "three", "session/one/two"), ("desk", "goodbye", "session/hello")]
        assert_call_ids(task)

    def test_one_that_was_idle_for_too_long_starts_over(self, load):
        task = self.with_lifetime(load("conversation-managed"), 0.5)
        assert task.resume() == CONVERSATIONS_RESULT
        assert task.sent == [
            ("ask", "C-1"),
            ("chat", "one"),
            ("chat", "two", "session/one"),
            ("chat", "three", "session/one/two"),
            ("desk", "goodbye", "session/hello"),
        ]

    def test_a_local_agents_goes_on_from_its_messages(self, load):
        task = load("conversation-local")
        assert task.resume() == ["tutor(one)", "tutor(two)", "ask(C-1)", "tutor(three)"]
        assert task.sent == [("ask", "C-1"), ("tutor", "three", "one/tutor(one)/two/tutor(two)")]
        assert_call_ids(task)


def test_runs_in_flight_are_collected_from_the_agents_that_have_them(load):
    task = load("in-flight")
    assert task.resume() == [
        "research collected run of C-1",
        "book collected run of C-2",
        "second_standby collected run of C-3",
        "ask(C-4)",
        "ask(C-5)",
    ]
    assert sorted(task.requests) == [
        ("ask", "C-4", None, earlier_id(task, "ask", "C-4")),  # It named no run.
        ("book", "re-attach to run of C-2", None, earlier_id(task, "book", "C-2")),
        ("research", "re-attach to run of C-1", None, earlier_id(task, "research", "C-1")),
        ("second_standby", "re-attach to run of C-3", None, earlier_id(task, "second_standby", "C-3")),
    ]


class TestSettlement:
    def test_an_unknown_outcome_waits_until_it_is_settled(self, load):
        task = load("unknown-outcome")
        task.clear()
        task.fail(UnknownOutcome)
        assert task.sent == []
        settle(task, "--answer", "T-2")
        assert (task.resume(), task.sent) == (["ticket(ask(C-1))", "T-2", "ticket(ask(C-3))"], THIRD_CLAIM)

    def test_an_answer_is_given_to_the_script(self, load):
        task = load("settled-answer")
        assert (task.resume(), task.sent) == (["ticket(ask(C-1))", "T-2 é", "ticket(ask(C-3))"], THIRD_CLAIM)
        assert_call_ids(task)

    def test_so_is_a_function_tools_data(self, load):
        task = load("settled-answer-json")
        assert (task.resume(), task.sent) == ([{"paid": 10}, {"paid": [19.5, None]}, {"paid": 30}], [("pay", "30")])
        assert_call_ids(task)

    def test_a_resend_has_the_first_sends_id(self, load):
        task = load("settled-resend")
        assert task.resume() == ["ticket(ask(C-1))", "ticket(ask(C-2))", "ticket(ask(C-3))"]
        assert task.sent == [("ticket", "ask(C-2)"), *THIRD_CLAIM]
        assert task.requests[0].call_id == earlier_id(task, "ticket", "ask(C-2)")
        assert_call_ids(task)

    def test_a_reworded_call_stays_held(self, load):
        task = load("held")
        task.clear()
        task.fail(ReplayError, "old wording")
        assert task.sent == []

    def test_a_release_lets_it_go(self, load):
        task = load("settled-release")
        assert task.resume() == ["ticket(new wording)", "ask(C-1)"]
        assert task.sent == [("ticket", "new wording"), ("ask", "C-1")]
        assert_call_ids(task)


@pytest.mark.parametrize("durable", [False, True])
def test_a_run_record_is_neither_replayed_nor_taken_for_damage(load, durable):
    task = load("run-record")
    if durable:  # With an at-most-once agent, damage would stop the task.
        task.options |= {"durable": True, "toolsets": task.agents()}
    assert task.resume() == ["ask(C-1)", "ask(C-2)", "ask(C-3)"]
    assert task.sent == [("ask", "C-1"), ("ask", "C-2"), ("ask", "C-3")]
    assert not {request.call_id for request in task.requests} & {row[3] for row in task.saved["requests"]}


def test_the_version_1_journal_resumes_through_the_operator(monkeypatch):
    saved, task = json.loads((FIXTURES / "version-1.json").read_text()), Task(monkeypatch)

    def lookup(claim: int, filters: dict) -> dict:
        raise AssertionError("This call is in the journal.")

    toolsets = [*task.agents(), WorkflowTool(FunctionToolset([lookup]), replayable=True)]
    task.define_script(saved["script"], inputs=saved["inputs"], toolsets=toolsets)
    task.restore({**saved, "state": "up_for_retry", "request": None, "paused": None})
    assert (task.resume(), task.sent) == (saved["result"], [])
