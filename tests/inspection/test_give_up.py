"""``settle --fail``, and several calls at once, judged by what the real engine does on the next try."""

import pytest

from airflow_managed_agents.exceptions import AgentFailed, TransientAgentError
from airflow_managed_agents.inspection.settle import Refused, choices, settlement, unanswered, what_reset_forgets
from airflow_managed_agents.testing.fake_agent import Fail, FakeAgent
from airflow_managed_agents.workflow.errors import ReplayError, UnknownOutcome
from tests.engine.cast import FAN_OUT, NEVER, Chat, agent, desk, fails
from tests.support.recorded import BATCH, outage, seen, with_bad_rows
from tests.support.tries import Killed
from tests.support.tries import VirtualTask as Task

GAVE_UP = "gave_up"
ROWS = {"prompts": ["a", "bad", "c"]}
TURNS = """\
said = []
for prompt in "abc":
    try:
        said.append(await ask(prompt, conversation="x"))
    except AgentFailed as error:
        said.append(str(error).partition(":")[0])
said
"""


def keys(task, action, *prompts, answer=None, state="failed"):
    view = seen(task, state)
    calls = {row.arguments["prompt"]: call for call, row in view.latest.items()}
    return settlement(view, [calls.get(p, p) for p in prompts], action, answer, by="ada", at=task.machine.now())


def settle(task, action, *prompts, **options):
    task.store.values.update(keys(task, action, *prompts, **options))
    task.clear()


def refused(task, action, *prompts, **options):
    with pytest.raises(Refused) as raised:
        keys(task, action, *prompts, **options)
    return str(raised.value)


def killed(task, inputs, when):
    with pytest.raises(Killed):
        task.run(inputs, kill_when=when)


@pytest.mark.parametrize("mode", ["replayable", "at_most_once", "unmarked"])
@pytest.mark.parametrize("fault", [Fail.OUTAGE, Fail.UNREACHABLE, Fail.TERMINAL, NEVER])
def test_a_call_that_is_given_up_is_never_sent_again(mode, fault):
    ask = agent(faults={"bad": fault}, **({"replayable": False} if mode == "unmarked" else {mode: True}))
    task = Task(BATCH, [ask])
    if fault is NEVER:
        killed(task, ROWS, lambda: len(ask.prompts) == 3)
    else:
        fails(task, Exception, ROWS)
    settle(task, "fail", "bad")
    view = seen(task)
    assert (view.unknown, view.tries[0].calls[1].status) == ([], "gave_up")
    assert "AgentFailed for 1 call that a person gave up" in view.next_try.summary
    assert "also sends the 1 call that a person gave up" in what_reset_forgets(view)
    for _ in range(2):
        assert task.run(ROWS, on_clear="resume")[1] == GAVE_UP
        task.clear()
        row = next(row for row in seen(task).tries[-1].calls if row.outcome == "failed")
        assert (row.status, row.settled.by, row.error[:8]) == ("replayed", "ada", "gave_up:")
    assert ask.prompts.count("bad") == 1


def test_it_counts_towards_max_failures():
    task, _ = with_bad_rows(["a", "bad"], max_failures=0)
    settle(task, "fail", "bad")
    fails(task, AgentFailed, {"prompts": ["a", "bad"]}, match="gave_up")


@pytest.mark.parametrize("make", [agent, lambda faults: agent(faults=faults, at_most_once=True)])
@pytest.mark.parametrize("replayed", [False, True])
def test_a_resend_undoes_it(make, replayed):
    fails(task := Task(BATCH, [ask := make(faults={"bad": outage()})]), Exception, ROWS)
    settle(task, "fail", "bad")
    assert "already given up" in refused(task, "fail", "bad")
    if replayed:
        task.run(ROWS, on_clear="resume")
    settle(task, "resend", "bad")
    assert "sends 1 again" in seen(task).next_try.summary
    assert (task.run(ROWS, on_clear="resume")[1], ask.prompts[3:]) == ("bad#3", ["bad"])


def test_an_answer_undoes_it_only_for_an_at_most_once_call():
    fails(task := Task(BATCH, [ask := agent(faults={"bad": outage()}, at_most_once=True)]), UnknownOutcome, ROWS)
    settle(task, "fail", "bad")
    settle(task, "answer", "bad", answer="T-1")
    assert (task.run(ROWS)[1], len(ask.prompts)) == ("T-1", 3)
    task, _ = with_bad_rows()
    settle(task, "fail", "bad")
    assert "use --resend" in refused(task, "answer", "bad", answer="T-1")


def test_it_cannot_be_undone_once_the_script_has_acted_on_it():
    script = 'try:\n    await ask("bad")\nexcept AgentFailed:\n    await ticket("report it")'
    fails(task := Task(script, [agent(faults={"bad": outage()}), desk()]), TransientAgentError)
    settle(task, "fail", "bad")
    task.run()
    assert "then asked for an at-most-once call" in refused(task, "resend", "bad")
    assert choices(seen(task), *seen(task).written_off) == []


def test_a_failure_that_is_replayed_anyway_or_an_answer_is_refused(secret):
    script = 'await ask("fine")\ntry:\n    await ask("bad")\nexcept AgentFailed:\n    await ticket("x")\ndict()[0]'
    tickets = FakeAgent("ticket", secret("hunter2-of-the-desk"), at_most_once=True)
    fails(task := Task(script, [agent(faults={"bad": Fail.CRASHED}), tickets]), Exception)
    assert "has an answer" in refused(task, "fail", "x")
    fails(task, UnknownOutcome)
    assert "did happen" in refused(task, "fail", "x")
    assert "has an answer" in refused(task, "fail", "fine")
    assert "replays its failure" in refused(task, "fail", "bad")
    assert unanswered(seen(task)) == []


def test_a_run_that_can_be_reattached_is_given_up_unless_it_is_at_most_once():
    def in_flight(**mode):
        task = Task(BATCH, [chat := Chat({"bad": NEVER}, runs={}, **mode)])
        killed(task, ROWS, lambda: len(chat.prompts) == 3)
        return task

    assert "re-attaches to it" in refused(in_flight(at_most_once=True), "fail", "bad")
    settle(task := in_flight(replayable=True), "fail", "bad")
    assert (task.run(ROWS), task.of("call_started")) == (["a", GAVE_UP, "c"], [])


@pytest.mark.parametrize(("options", "fix"), [({"on_clear": "restart"}, "on_clear="), ({"durable": False}, "durable=")])
def test_it_is_refused_where_no_try_would_read_it(options, fix):
    fails(task := Task(BATCH, [agent(faults={"bad": outage()})]), TransientAgentError, ROWS, **options)
    view = seen(task)
    with pytest.raises(Refused, match=fix):
        settlement(view, next(row.call for row in view.tries[0].calls if row.error), "fail", by=None, at=0)


def test_a_probe_is_not_settled():
    task, _ = with_bad_rows(["a", "bad"], give_up_after=3)
    (probe,) = (row.call for row in seen(task).tries[0].calls if row.probe)
    assert "is a probe" in refused(task, "fail", probe)


def test_a_conversation_keeps_its_history_past_a_turn_that_is_given_up():
    fails(task := Task(TURNS, [Chat({"b": Fail.OUTAGE})]), TransientAgentError)
    settle(task, "fail", "b")
    assert task.run() == ["a", GAVE_UP, "abc"]


def test_a_turn_with_no_end_is_refused_since_the_next_would_lose_the_history():
    task = Task(TURNS, [chat := Chat({"b": NEVER})])
    killed(task, {}, lambda: len(chat.prompts) == 2)
    assert "recorded no end" in refused(task, "fail", "b")


def test_a_turn_is_not_given_up_if_its_conversation_starts_over_anyway():
    fails(task := Task(TURNS, [Chat({"b": Fail.OUTAGE}, replayable=False)]), TransientAgentError)
    assert "Mark the agent replayable=True" in refused(task, "fail", "b")
    fails(task := Task(TURNS, [chat := Chat({"b": Fail.CRASHED, "c": Fail.OUTAGE})]), TransientAgentError)
    assert "Give up on both" in refused(task, "fail", "b")
    assert "Give up on both" in refused(task, "fail", "c")
    settle(task, "fail", "b", "c")
    assert (task.run(), chat.prompts) == (["a", GAVE_UP, GAVE_UP], list("abc"))


def test_one_call_that_is_refused_stops_all():
    task, _ = with_bad_rows(["a", "bad 1", "bad 2"])
    opening, *reasons = refused(task, "fail", "bad 1", "a", "bad 2", "nope", "a").split("\n")
    assert (opening, len(reasons)) == ("Nothing is settled. Leave out 2 of the 4 calls:", 2)
    assert "belongs to one call" in refused(task, "answer", "bad 1", "bad 2", answer="x")
    assert "at least one" in refused(task, "fail")


def test_several_calls_are_released_together():
    task = Task(FAN_OUT.replace("ask", "ticket"), [tickets := desk()])
    task.run({"prompts": "AB"})
    fails(task, ReplayError, {"prompts": "CD"})
    settle(task, "release", "A", "B")
    task.run({"prompts": "CD"})
    assert tickets.prompts == list("ABCD")


def test_thousands_of_calls_are_one_write_that_settles_none_if_it_is_cut_off():
    prompts = [str(number) for number in range(5100)]
    task = Task(BATCH, [FakeAgent("ask", Fail.CRASHED, replayable=True)], max_calls=5100, max_failures=None)
    task.options["max_concurrency"] = 1000
    task.run({"prompts": prompts}, on_clear="resume")
    *most, _ = keys(task, "fail", *prompts).items()
    task.store.values.update(most)
    view = seen(task)
    assert (len(most) > 0, view.written_off, view.damage) == (True, [], [])
    task.store.values.update(settlement(view, unanswered(view), "fail", by="ada", at=task.machine.now()))
    assert len(seen(task).written_off) == 5100
