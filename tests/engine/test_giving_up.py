"""``give_up_after`` ends a bad row, and never an outage. All in virtual time."""

import asyncio
import random

import pytest

from airflow_managed_agents import AgentFailed, Workflow
from airflow_managed_agents.exceptions import Reached, TerminalAgentError, TransientAgentError
from airflow_managed_agents.testing import Fail, FakeAgent
from tests.engine.cast import NEVER, Chat, agent, fails, settle
from tests.support.tries import VirtualTask

ROWS = """
import asyncio
async def row(p):
    try:
        return await ask(p)
    except AgentFailed as error:
        return str(error).partition(":")[0]
"""
TOGETHER = ROWS + "await asyncio.gather(*[row(p) for p in prompts])"
IN_TURN = ROWS + "[await row(p) for p in prompts]"
MALFORMED = TerminalAgentError("422: check the payload", reached=Reached.YES, malformed=True)


def rows(count, *bad):
    prompts = [f"bad {number}" if number in bad else f"row {number}" for number in range(count)]
    return {"prompts": prompts}, ["gave_up" if prompt.startswith("bad") else f"ask({prompt})" for prompt in prompts]


def chokes(failure=Fail.OUTAGE, **options):
    return FakeAgent("ask", by_prompt={"bad": failure}, delay=2, **{"replayable": True, **options})


def tries_until_green(task, inputs, most=12):
    for _ in range(most):
        try:
            return task.run(inputs)
        except TransientAgentError:
            pass
    return None


def probes(task):
    return [event for stream in task.stored().tries.values() for event in stream if getattr(event, "probe", False)]


@pytest.mark.parametrize("script", [TOGETHER, IN_TURN])
@pytest.mark.parametrize("failure", [Fail.OUTAGE, Fail.UNREACHABLE, MALFORMED])
@pytest.mark.parametrize("bad", [3, 39])
@pytest.mark.parametrize(("call_retries", "tries"), [(0, 3), (1, 2), (2, 1), (9, 1)])
def test_a_bad_row_is_sent_as_often_as_the_option_says(script, failure, bad, call_retries, tries):
    inputs, expected = rows(40, bad)
    task = VirtualTask(script, [ask := chokes(failure)], give_up_after=3, call_retries=call_retries)
    assert tries_until_green(task, inputs) == expected
    assert task.try_number == tries
    assert ask.prompts.count(f"bad {bad}") == 3
    assert len(ask.calls) == 39 + 3 + len(probes(task))
    assert len(probes(task)) <= 3


def test_no_probe_is_sent_while_other_calls_can_tell():
    inputs, expected = rows(400, 0)
    task = VirtualTask(TOGETHER, [chokes()], give_up_after=3, call_retries=2)
    assert task.run(inputs, durable=False) == expected
    assert not probes(task)


def test_a_probe_is_logged_and_its_answer_changes_nothing():
    ask = FakeAgent("ask", ["first", "second"], by_prompt={"bad": Fail.OUTAGE}, replayable=True)
    task, inputs = VirtualTask(IN_TURN, [ask], give_up_after=2), {"prompts": ["row", "bad"]}
    fails(task, TransientAgentError, inputs)
    assert "call 1 is sent again as a probe" in task.of("notice")[-1].text
    assert task.run(inputs) == ["first", "gave_up"]
    assert ask.prompts == ["row", "bad", "row", "bad", "row"]
    assert len({call.call_id for call in ask.calls if call.prompt == "row"}) == 3


@pytest.mark.parametrize("call_retries", [0, 2])
def test_many_bad_rows_in_a_row_are_not_taken_for_an_outage_for_long(call_retries):
    inputs, expected = rows(120, *range(30, 70))
    task = VirtualTask(TOGETHER, [chokes()], give_up_after=3, call_retries=call_retries, max_failures=None)
    assert tries_until_green(task, inputs) == expected
    assert task.try_number == 3 - call_retries


def test_given_up_calls_count_as_failures():
    inputs, _ = rows(40, 1, 2, 3)
    task = VirtualTask(TOGETHER, [chokes()], give_up_after=2, call_retries=1, max_failures=2)
    fails(task, AgentFailed, inputs, match="(?s)gave_up: it failed 2 times.*503.*max_failures=2")


def test_it_is_replayed_and_after_a_clear_needs_only_one_more_failure():
    inputs, expected = rows(5, 2)
    other = FakeAgent("other", [Fail.OUTAGE, Fail.OUTAGE, "ok"], replayable=True)
    script = ROWS + "found = [await row(p) for p in prompts]\nawait other('x')\nfound"
    task = VirtualTask(script, [ask := chokes(), other], give_up_after=2)
    for _ in range(3):
        fails(task, TransientAgentError, inputs)
    assert ask.prompts.count("bad 2") == 2
    task.clear()
    assert task.run(inputs) == expected
    assert ask.prompts.count("bad 2") == 3


@pytest.mark.parametrize("seed", range(40))
def test_one_outage_never_gives_up_a_call_whenever_it_starts(seed):
    chance = random.Random(seed)
    begins, lasts = chance.uniform(0, 12), chance.choice([0.1, 2, 5, 20, 200])
    failure = chance.choice([Fail.OUTAGE, Fail.UNREACHABLE, MALFORMED])

    async def answer(prompt):
        is_down = 0 <= task.machine.now() - zero - begins < lasts
        await asyncio.sleep(chance.choice([0.01, 1, 8]) * chance.random())
        return failure if is_down else f"ask({prompt})"

    options = {"call_retries": chance.choice([0, 1, 6]), "max_concurrency": chance.choice([1, 4, 16])}
    inputs, expected = rows(30)
    task = VirtualTask(TOGETHER, [FakeAgent("ask", answer, replayable=True)], give_up_after=2, **options)
    zero, task.max_tries = task.machine.now(), 500
    assert tries_until_green(task, inputs, 500) == expected


def test_a_fallbacks_answer_does_not_show_that_the_agent_is_up():
    spare = FakeAgent("spare", by_prompt={"bad": Fail.OUTAGE})
    ask = FakeAgent("ask", Fail.OUTAGE, fallback=[spare], replayable=True)
    assert tries_until_green(VirtualTask(TOGETHER, [ask], give_up_after=2, call_retries=3), rows(5, 1)[0], 4) is None


def test_a_throttle_stays_one_when_the_fallback_is_down():
    inputs, expected = rows(60)
    ask = FakeAgent("ask", delay=1, quota="5/s", replayable=True, fallback=[FakeAgent("spare", Fail.OUTAGE)])
    assert VirtualTask(TOGETHER, [ask], give_up_after=2, call_retries=1).run(inputs) == expected


def test_a_fallbacks_failure_is_not_the_rows():
    ask = FakeAgent("ask", by_prompt={"bad": Fail.UNREACHABLE}, replayable=True, fallback=[FakeAgent("b", Fail.OUTAGE)])
    assert tries_until_green(VirtualTask(TOGETHER, [ask], give_up_after=2, call_retries=3), rows(5, 1)[0], 3) is None


def test_a_run_whose_polls_fail_is_collected_and_not_given_up():
    class Unreadable(Chat):
        polls = 0

        async def reattach(self, run_id):
            self.polls += 1
            if self.polls < 4:
                raise TransientAgentError("503")
            return await super().reattach(run_id)

    ask = Unreadable({"b": Fail.OUTAGE}, runs={})
    assert VirtualTask(TOGETHER, [ask], give_up_after=2, call_retries=5).run({"prompts": list("abc")}) == list("abc")
    assert ask.prompts == list("abc")


@pytest.mark.parametrize(("call_retries", "tries"), [(0, 3), (2, 1)])
@pytest.mark.parametrize("in_turns", [False, True])
def test_a_row_whose_run_always_fails_is_given_up(call_retries, tries, in_turns):
    def answer(prompt):
        ask.current_call.started(str(len(ask.calls)))  # A fake's runs are lost when they are collected.
        return Fail.OUTAGE if prompt.startswith("bad") else f"ask({prompt})"

    script = TOGETHER.replace("await ask(p)", "[await ask(t, conversation=p) for t in ('hello', p)][-1]", in_turns)
    ask, (inputs, expected) = FakeAgent("ask", answer, delay=2, conversations=True, replayable=True), rows(8, 1, 3, 5)
    task = VirtualTask(script, [ask], give_up_after=3, call_retries=call_retries, max_concurrency=1)
    assert tries_until_green(task, inputs) == expected
    assert (task.try_number, ask.prompts.count("bad 1")) == (tries, 3)


def test_throttles_never_count():
    throttle = TransientAgentError("429", reached=Reached.YES, throttled=True)
    task = VirtualTask(TOGETHER, [chokes(throttle)], give_up_after=2, call_retries=1, throttle_wait=0)
    task.script = ROWS + "await asyncio.gather(row('bad'), *[row(f'{i} of {n}') for i in range(40)])"
    for number in range(4):
        fails(task, TransientAgentError, {"n": number}, match="429")


def test_a_payload_that_no_row_can_pass_keeps_failing_with_its_advice():
    task = VirtualTask(TOGETHER, [FakeAgent("ask", MALFORMED, replayable=True)], give_up_after=2, call_retries=2)
    for _ in range(3):
        error = fails(task, TransientAgentError, rows(8)[0], match="check the payload")
    assert "does not count yet" in error.__notes__[-1]


@pytest.mark.parametrize(
    ("mode", "options"), [({"replayable": True}, {}), ({"replayable": False}, {"give_up_after": 2})]
)
def test_a_malformed_request_is_otherwise_terminal(mode, options):
    task = VirtualTask(TOGETHER, [chokes(MALFORMED, **mode)], **options)
    fails(task, TerminalAgentError, rows(3, 1)[0])
    assert any("give_up_after has no effect" in event.text for event in task.of("notice")) == bool(options)


def test_a_turn_can_be_given_up():
    script = ROWS.replace("await ask(p)", "[await ask(t, conversation=p) for t in ('hello', p)][-1]")
    inputs, expected = rows(6, 2)
    for call_retries in (0, 2):
        ask = chokes(conversations=True)
        task = VirtualTask(script + TOGETHER.removeprefix(ROWS), [ask], give_up_after=3, call_retries=call_retries)
        assert tries_until_green(task, inputs) == expected
        assert [call.history for call in ask.calls if call.prompt == "bad 2"] == [("hello",)] * 3


def test_sleeps_go_on_once_the_script_has_cancelled_a_call_that_was_being_sent_again():
    source = """
        import asyncio
        racer = asyncio.create_task(ask("a"))
        await other("x")
        await ask("b")
        await other("y")
        racer.cancel()
        await asyncio.sleep(1)
        "done"
    """
    ask, other = Chat({"a": Fail.OUTAGE}, runs={}), agent("other", {"y": Fail.OUTAGE}, delay=2)
    fails(task := VirtualTask(source, [ask, other], give_up_after=3), TransientAgentError)
    ask.runs.clear()
    ask.faults["a"], deadline = NEVER, task.machine.now() + 60
    task.stop_when = lambda: task.machine.now() > deadline
    assert task.run() == "done"
    assert ask.prompts == ["a", "b", "a"]


@pytest.mark.parametrize("script", [TOGETHER, IN_TURN])
def test_without_the_option_the_error_says_how_to_go_on(script):
    inputs, expected = rows(40, 1)
    task = VirtualTask(script, [ask := chokes()])
    assert "--fail" not in " ".join(fails(task, TransientAgentError, inputs).__notes__)
    advice = fails(task, TransientAgentError, inputs).__notes__[-1]
    (start,) = task.of("call_started")
    assert "set give_up_after" in advice
    assert f"--call={start.call} --fail" in advice
    settle(task, start.call, "fail")
    for _ in range(2):
        assert task.run(inputs, on_clear="resume") == expected
        task.clear()
    assert len(ask.calls) == 41


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"give_up_after": 1}, "at least 2"),
        ({"give_up_after": True}, "at least 2"),
        ({"call_retries": -1}, "at least 0"),
        ({"give_up_after": 3, "call_retries": 1}, "needs call_retries=2 or more"),
    ],
)
def test_options_that_cannot_work_are_refused(options, problem):
    with pytest.raises(ValueError, match=problem):
        Workflow("1", toolsets=[], **options)
