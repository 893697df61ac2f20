"""When the sessions that a vendor bills are stopped."""

import asyncio

import pytest

from airflow_managed_agents import WorkflowTool
from airflow_managed_agents.exceptions import Reached, RunLost, TerminalAgentError, TransientAgentError
from airflow_managed_agents.testing import Fail, FakeAgent
from airflow_managed_agents.threads import Stopped
from airflow_managed_agents.workflow.errors import JournalUnavailable, UnknownOutcome
from tests.engine.cast import CAUGHT, FAN_OUT, NEVER, agent, desk, fails
from tests.support.models import ScriptedModel
from tests.support.tries import VirtualTask as Task

TURNS = "[await ask(p, conversation='c') for p in 'ab']"


class Billed(FakeAgent):
    """It answers with all that its session has been told. ``refusals`` are raised by the next stops."""

    holds_conversations = True

    def __init__(self, faults=(), name="ask", *, end_sessions=None, stop_seconds=0, refusals=(), **options):
        super().__init__(name, self._serve_in_a_session, **(options or {"replayable": True}))
        self.end_sessions, self._stop_seconds, self._refusals = end_sessions, stop_seconds, list(refusals)
        self.faults, self.live, self.stops = dict(faults), {}, []

    async def _serve_in_a_session(self, prompt):
        call, fault = self.current_call, self.faults.pop(prompt, None)
        call.session = call.handle = call.handle or f"{self.tool_name}-{len(self.calls)}"
        if fault not in (Fail.THROTTLED, Fail.TERMINAL):
            self.live[call.session] = self.live.get(call.session, "") + prompt
        if fault == "named":
            call.started("run")
            return Fail.OUTAGE
        if fault is NEVER:
            await asyncio.Event().wait()
        return fault or self.live[call.session]

    async def end_session(self, session):
        self.stops.append(session)
        await asyncio.sleep(self._stop_seconds)
        if self._refusals:
            raise self._refusals.pop(0)
        self.live.pop(session, None)


def warnings(task):
    return [notice.text for notice in task.of("notice") if notice.warning]


def prompts(count):
    return {"prompts": [str(number) for number in range(count)]}


@pytest.mark.parametrize("fault", [None, Fail.REJECTED, Fail.CRASHED, NEVER])
def test_a_session_is_stopped_however_its_call_ends(fault):
    Task(CAUGHT, [ask := Billed({"a": fault}, replayable=True, timeout=5)]).run()
    assert (ask.stops, ask.live) == (["ask-1"], {})


def test_a_request_that_never_arrived_has_no_session_to_stop():
    Task("await ask('a')", [ask := Billed({"a": Fail.THROTTLED})]).run()
    assert ask.stops == ["ask-2"]


def test_no_call_waits_for_a_stop_and_the_run_waits_for_all():
    task = Task("[await ask(p) for p in prompts]", [ask := Billed(stop_seconds=20)])
    task.run(prompts(200))
    assert task.of("script_ended")[0].at - task.of("run_started")[0].at < 20
    assert (len(ask.stops), ask.live, warnings(task)) == (200, {}, [])


@pytest.mark.parametrize(
    ("options", "marked", "stops"),
    [
        ({"replayable": False}, None, 0),
        ({"at_most_once": True}, None, 0),
        ({"at_most_once": True, "end_sessions": True}, None, 1),
        ({"replayable": True, "end_sessions": False}, None, 0),
        ({"replayable": False}, True, 1),
    ],
)
def test_the_default_follows_the_mode(options, marked, stops):
    Task("await ask('a')", [WorkflowTool(ask := Billed(**options), replayable=marked)]).run()
    assert len(ask.stops) == stops


@pytest.mark.parametrize(("calls", "told"), [(100, 0), (300, 1)])
def test_the_log_says_once_what_sessions_that_are_left_cost(calls, told):
    task = Task(FAN_OUT, [Billed(replayable=False)])
    task.run(prompts(calls))
    assert ["end_sessions=True" in text for text in warnings(task)] == [True] * told


def test_a_refused_stop_warns_once_and_fails_nothing():
    task = Task(FAN_OUT, [ask := Billed(refusals=[TerminalAgentError("403 StopSession")] * 5)])
    assert task.run(prompts(5)) == list("01234")
    assert (len(ask.stops), ["403 StopSession" in text for text in warnings(task)]) == (5, [True])


def test_a_throttled_stop_is_sent_again():
    throttle = TransientAgentError("429", throttled=True, reached=Reached.NO)
    task = Task("await ask('a')", [ask := Billed(refusals=[throttle] * 3)])
    task.run()
    assert (ask.live, warnings(task)) == ({}, [])


def test_stops_that_hang_hold_the_task_up_only_briefly():
    task = Task(FAN_OUT, [Billed(stop_seconds=9999)])
    task.run(prompts(500))
    assert task.of("run_ended")[0].at - task.of("run_started")[0].at < 60
    assert warnings(task) == ["500 sessions could not be stopped in time, and may be billed until idle."]


def test_a_stopped_task_stops_the_sessions_of_its_calls():
    task = Task("await ask('a')", [ask := Billed({"a": NEVER})])
    task.stop_when = lambda: ask.live
    fails(task, Stopped)
    assert (ask.stops, ask.live) == (["ask-1"], {})


def test_each_fallback_stops_its_own_session():
    spare = Billed(name="spare", replayable=False)
    Task("await ask('a')", [ask := Billed({"a": Fail.OUTAGE}, replayable=True, fallback=[spare])]).run()
    assert (ask.stops, spare.stops) == (["ask-1"], ["spare-1"])


def test_a_wrapped_agent_stops_its_sessions_too():
    Task("await my_ask('a')", [(ask := Billed()).prefixed("my")]).run()
    assert ask.stops == ["ask-1"]


@pytest.mark.parametrize(
    ("fault", "options", "error"),
    [("named", {"replayable": True}, TransientAgentError), (Fail.OUTAGE, {"at_most_once": True}, UnknownOutcome)],
)
def test_a_run_to_collect_and_an_action_under_way_are_not_cut_off(fault, options, error):
    fails(Task("await ask('a')", [ask := Billed({"a": fault}, end_sessions=True, **options)]), error)
    assert ask.stops == []


def test_the_session_of_a_run_that_is_lost_is_stopped():
    class Forgetful(Billed):
        async def reattach(self, run_id):
            self.current_call.session = "ask-1"
            raise RunLost("gone")

    fails(task := Task("await ask('a')", [ask := Forgetful({"a": "named"})]), TransientAgentError)
    assert task.run() == "a"
    assert ask.live == {}


def test_a_toolset_is_told_that_a_workflow_has_marked_it_replayable():
    ask = FakeAgent("ask", lambda _: str(ask.current_call.ends_session))
    assert [Task("await ask('a')", [tool]).run() for tool in (ask, WorkflowTool(ask, replayable=True))] == [
        "False",
        "True",
    ]


def test_a_lifetime_that_only_the_connection_tells_is_heeded():
    class Late(Billed):
        def prepare(self):
            self.conversation_lifetime = 900

    task = Task("[await ask(p, conversation='c') for p in 'ab']", [ask := Late({"b": Fail.UNREACHABLE})])
    fails(task, TransientAgentError)
    ask.conversation_lifetime = None
    task.machine.epoch += 1000
    task.run()
    assert task.of("conversation_restarted")


@pytest.mark.parametrize("durable", [True, False])
def test_a_conversation_is_stopped_once_its_script_has_ended(durable):
    assert Task(TURNS, [ask := Billed()]).run(durable=durable) == ["a", "ab"]
    assert ask.stops == ["ask-1"]


def test_a_conversation_outlives_a_try_that_will_be_retried_and_no_other():
    script = TURNS + "\nawait last('x')"
    fails(Task(script, [ask := Billed(), agent("last", {"x": Fail.OUTAGE})]), TransientAgentError, durable=False)
    assert ask.live == {}
    task = Task(script, [ask := Billed(), agent("last", {"x": Fail.OUTAGE})])
    fails(task, TransientAgentError)
    assert ask.stops == []
    task.run()
    assert (ask.prompts, ask.stops) == (["a", "b"], ["ask-1"])


def test_a_conversation_outlives_a_try_that_waits_for_a_settlement():
    fails(Task(TURNS + "\nawait ticket('x')", [ask := Billed(), desk({"x": Fail.OUTAGE})]), UnknownOutcome)
    assert ask.stops == []


def test_a_stopped_conversation_is_replayed_whole_or_starts_over():
    task = Task(TURNS, [ask := Billed()])
    for _ in range(2):
        task.run(on_clear="resume")
        task.clear()
    assert (ask.prompts, ask.stops) == (["a", "b"], ["ask-1"])
    task.script = TURNS.replace("'ab'", "'abc'")
    assert task.run(on_clear="resume") == ["a", "ab", "abc"]
    assert "its session was stopped" in task.of("conversation_restarted")[0].why
    assert ask.live == {}


def test_a_conversation_outlives_a_terminal_failure_so_that_a_clear_goes_on_with_it():
    fails(task := Task(TURNS, [ask := Billed({"b": Fail.TERMINAL})]), TerminalAgentError)
    task.clear()
    assert task.run() == ["a", "ab"]
    assert (ask.prompts, ask.live) == (["a", "b", "b"], {})


def test_a_stop_that_cannot_be_journaled_is_not_sent():
    task = Task(TURNS, [ask := Billed()])
    write = task.store.set

    def refuse_the_last_write(*args, **kwargs):
        if task.of("sessions_ended"):
            raise ConnectionError("503")
        write(*args, **kwargs)

    task.store.set = refuse_the_last_write
    fails(task, JournalUnavailable)
    assert ask.stops == []


def test_a_models_conversation_is_stopped_after_its_last_script():
    scripts = (f"await ask({prompt!r}, conversation='c')" for prompt in "ab")
    _, second = ScriptedModel(*scripts).run([ask := Billed()])
    assert (second["result"], ask.stops) == ("ab", ["ask-1"])
