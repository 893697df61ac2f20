"""``call_retries``, an agent that is down, and what ends a try on a throttle. All in virtual time."""

import asyncio
import random
import re
from itertools import pairwise

import pytest

from airflow_managed_agents import AgentFailed, AgentRejected
from airflow_managed_agents.exceptions import Reached, TerminalAgentError, TransientAgentError, UnknownOutcome
from airflow_managed_agents.testing import Fail, FakeAgent
from tests.engine.cast import FAN_OUT, Chat, agent, desk, fails
from tests.support.tries import VirtualTask

PROMPTS = {"prompts": [str(number) for number in range(40)]}
TALK = "[await ask(p, conversation='c') for p in 'abc']"


def now():
    return asyncio.get_running_loop().time()


def down(begins, ends, name="ask", failure=Fail.OUTAGE, **options):
    options = options if "at_most_once" in options else {"replayable": True, **options}
    return FakeAgent(name, lambda prompt: failure if begins <= now() < ends else prompt, **options)


def throttle(reached=Reached.NO, retry_after=None):
    return TransientAgentError("429", reached=reached, throttled=True, retry_after=retry_after)


def notes(error):
    return " ".join(error.__notes__)


def starts(task):
    return [event.at for event in task.of("call_started")]


@pytest.mark.parametrize("durable", [True, False])
@pytest.mark.slow
def test_a_loop_outlasts_a_flaky_network_in_one_try(durable):
    chance = random.Random(1)
    ask = FakeAgent("ask", lambda p: ConnectionResetError() if chance.random() < 0.01 else p, delay=2, replayable=True)
    task = VirtualTask("[await ask(str(i)) for i in range(1000)]", [ask], call_retries=3)
    assert task.run(durable=durable) == [str(number) for number in range(1000)]
    resets = sum(call.error is not None for call in ask.calls)
    assert resets > 5
    stored = [event for event in task.stored().tries[1].events if event.kind == "call_started"]
    assert (len(stored), sum(event.resend for event in stored)) == (len(ask.calls), resets)


def test_resends_back_off_and_have_an_end():
    task = VirtualTask("await ask('a')", [ask := down(0, 1e9)], call_retries=3)
    error = fails(task, TransientAgentError)
    gaps = [later - earlier for earlier, later in pairwise(starts(task))]
    assert len(ask.calls) == 4
    assert all(longest / 2 <= gap <= longest + 0.01 for gap, longest in zip(gaps, (0.5, 1, 2), strict=True))
    assert "call_retries=3" in notes(error)
    assert len({call.call_id for call in ask.calls}) == 1


@pytest.mark.parametrize(
    ("mode", "failure", "sends", "error", "advice"),
    [
        ({"replayable": True}, Fail.OUTAGE, 2, None, None),
        ({"replayable": True}, Fail.CRASHED, 2, None, None),
        ({"replayable": True}, Fail.TIMEOUT, 2, None, None),
        ({"replayable": True}, Fail.REJECTED, 1, AgentRejected, None),
        ({"replayable": True}, Fail.TERMINAL, 1, TerminalAgentError, None),
        ({}, Fail.UNREACHABLE, 2, None, None),
        ({}, Fail.OUTAGE, 1, TransientAgentError, "call_retries applies only if the agent is marked replayable=True"),
        ({}, Fail.CRASHED, 1, AgentFailed, None),
        ({}, throttle(Reached.YES), 1, TransientAgentError, "throttle_wait applies only if"),
        ({"at_most_once": True}, Fail.UNREACHABLE, 2, None, None),
        ({"at_most_once": True}, Fail.OUTAGE, 1, UnknownOutcome, None),
        ({"at_most_once": True}, Fail.TIMEOUT, 1, UnknownOutcome, None),
        ({"at_most_once": True}, throttle(Reached.YES), 1, UnknownOutcome, None),
    ],
)
def test_what_is_sent_again(mode, failure, sends, error, advice):
    task = VirtualTask("await ask('a')", [ask := FakeAgent("ask", [failure, "ok"], **mode)], call_retries=5)
    if error:
        raised = fails(task, error)
        assert advice is None or advice in notes(raised)
    else:
        assert task.run() == "ok"
    assert len(ask.calls) == sends


def test_by_default_nothing_is_sent_again_and_the_error_names_the_option():
    task = VirtualTask("await ask('a')", [ask := agent(faults={"a": Fail.UNREACHABLE})])
    assert "set call_retries" in notes(fails(task, TransientAgentError))
    assert len(ask.calls) == 1


def test_a_crash_that_outlasts_the_retries_can_still_be_caught():
    script = "try:\n    r = await ask('a')\nexcept AgentFailed as e:\n    r = str(e)\nr"
    ask = FakeAgent("ask", Fail.CRASHED, replayable=True)
    assert VirtualTask(script, [ask], call_retries=2, max_failures=1).run().startswith("crashed:")
    assert len(ask.calls) == 3


def test_a_resend_keeps_retry_after_and_leaves_a_long_one_to_airflow():
    busy = [TransientAgentError("503", retry_after=seconds) for seconds in (20, 600)]
    task = VirtualTask("await ask('a')", [FakeAgent("ask", busy, replayable=True)], call_retries=9)
    assert "600 s" in notes(fails(task, TransientAgentError))
    first, second = starts(task)
    assert second - first == pytest.approx(20, abs=0.01)
    assert task.of("run_ended")[0].retry_after == pytest.approx(600, abs=0.1)


def test_a_run_that_may_still_be_going_is_collected_and_not_sent_again():
    task = VirtualTask(TALK, [ask := Chat({"b": Fail.OUTAGE}, runs={})], call_retries=1)
    assert task.run() == ["a", "ab", "abc"]
    assert ask.prompts == ["a", "b", "c"]


@pytest.mark.parametrize("durable", [True, False])
@pytest.mark.parametrize(
    ("fault", "options"),
    [(Fail.OUTAGE, {"call_retries": 1}), (Fail.CRASHED, {"call_retries": 1}), (throttle(Reached.YES), {})],
)
@pytest.mark.parametrize(("turn", "sessions"), [("a", ["a", "abc"]), ("b", ["ab", "abc"])])
def test_a_turn_that_may_have_arrived_starts_its_conversation_over(durable, fault, options, turn, sessions):
    ask = Chat({turn: fault})
    assert VirtualTask(TALK, [ask], **options).run(durable=durable) == ["a", "ab", "abc"]
    assert ["".join(session) for session in ask.sessions] == sessions


def test_a_turn_that_always_fails_starts_over_only_as_often_as_it_may_be_resent():
    ask = FakeAgent("ask", by_prompt={"b": Fail.OUTAGE}, conversations=True, replayable=True)
    fails(VirtualTask(TALK, [ask], call_retries=2), TransientAgentError, match="503")
    assert ask.prompts == ["a", "b"] * 3


def test_a_call_that_waits_for_its_resend_survives_another_conversations_start_over():
    script = f"import asyncio\nasync def talk():\n    return {TALK}\nawait asyncio.gather(talk(), other('x'))"
    other = FakeAgent("other", [TransientAgentError("503", retry_after=20), "y"], replayable=True)
    task = VirtualTask(script, [Chat({"b": Fail.OUTAGE}), other], call_retries=1)
    assert task.run() == [["a", "ab", "abc"], "y"]


HIDERS = [
    "await asyncio.wait([asyncio.create_task(ask('a'))], timeout=0.1)\n'no answer'",
    "t = asyncio.create_task(ask('a'))\nawait asyncio.sleep(0.1)\nt.result() if t.done() else 'no answer'",
    "await asyncio.wait([asyncio.create_task(f('a')) for f in (ask, other)], return_when='FIRST_COMPLETED')\n'done'",
]


@pytest.mark.parametrize("script", HIDERS)
@pytest.mark.parametrize("durable", [True, False])
@pytest.mark.parametrize("options", [{"call_retries": 3}, {"call_retries": 3, "give_up_after": 2}])
@pytest.mark.parametrize("other_takes", [0.1, 0.55])
def test_no_script_hides_an_outage_behind_the_retries(script, durable, options, other_takes):
    tools = [down(0, 1e9, delay=lambda _: 0.01 if now() < 0.2 else 1), FakeAgent("other", delay=other_takes)]
    fails(VirtualTask(f"import asyncio\n{script}", tools, **options), TransientAgentError, durable=durable)


TIMED = """
    import asyncio
    async def row(p):
        task = asyncio.create_task(ask(p))
        done, _ = await asyncio.wait([task], timeout=30)
        return task.result() if done else "timeout"
    (await asyncio.gather(other("x"), *[row(p) for p in prompts]))[1:]
"""


def test_a_timeout_leaves_out_the_time_that_the_agent_was_down():
    task = VirtualTask(TIMED, [down(0, 40, delay=2), agent("other")], call_retries=8, max_concurrency=4)
    assert task.run(PROMPTS) == PROMPTS["prompts"]


@pytest.mark.parametrize("retry_after", [None, 40, 3600])
@pytest.mark.parametrize("answered", [0, 1])
def test_a_timeout_cannot_hide_an_agent_that_throttles_everything(retry_after, answered):
    answers = ["ok"] * answered + [throttle(retry_after=retry_after)]
    ask = FakeAgent("ask", answers, delay=lambda prompt: 2 * (prompt == "0") * answered, replayable=True)
    fails(VirtualTask(TIMED, [ask, agent("other", delay=400)]), TransientAgentError, PROMPTS, match="429")


def test_a_timeout_leaves_out_the_time_that_a_working_quota_holds_a_call_back():
    ask = FakeAgent("ask", "ok", quota="1/s", delay=1)
    assert VirtualTask(TIMED, [ask, FakeAgent("other")]).run(PROMPTS) == ["ok"] * 40


def test_conversations_that_break_start_over_together():
    script = """
        import asyncio
        async def talk(p):
            return [await ask(f"{turn} {p}.", conversation=p) for turn in ("hello", "go")][1]
        await asyncio.gather(*[talk(p) for p in prompts])
    """
    faults = {f"go {number}.": [Fail.OUTAGE, "ok"] for number in range(0, 40, 4)}
    ask = FakeAgent("ask", "ok", by_prompt=faults, delay=1, conversations=True, replayable=True)
    task = VirtualTask(script, [ask], call_retries=1, max_concurrency=2)
    assert task.run(PROMPTS) == ["ok"] * 40
    assert (len(task.of("script_started")), len(ask.calls)) == (2, 100)


def test_a_timeout_waits_for_a_resend_and_then_sees_its_answer():
    task = VirtualTask(f"import asyncio\n{HIDERS[1]}", [down(0, 1)], call_retries=3)
    assert task.run() == "a"


def test_sleeps_go_on_while_one_call_after_another_is_resent():
    script = """
        import asyncio, time
        async def work():
            return [await ask(str(i)) for i in range(50)]
        tasks = [asyncio.create_task(work()) for _ in range(8)]
        began = time.monotonic()
        await asyncio.sleep(1)
        slept = time.monotonic() - began
        await asyncio.gather(*tasks)
        slept
    """
    seen = set()

    def fail_once(prompt):
        first = (call_id := ask.current_call.call_id) not in seen
        seen.add(call_id)
        return Fail.OUTAGE if first else prompt

    ask = FakeAgent("ask", fail_once, replayable=True)
    assert VirtualTask(script, [ask], call_retries=1).run() < 5


# An agent that is down.


def test_after_a_moments_outage_the_run_goes_on():
    task = VirtualTask(FAN_OUT, [ask := down(2, 2.1, delay=1)], max_concurrency=8)
    fails(task, TransientAgentError, PROMPTS)
    failed = [call.prompt for call in ask.calls if call.error]
    assert 5 <= len(failed) <= 12
    assert sorted(ask.prompts) == sorted(PROMPTS["prompts"])
    ask.prompts.clear()
    assert task.run(PROMPTS) == PROMPTS["prompts"]
    assert sorted(ask.prompts) == sorted(failed)


def test_with_retries_a_short_outage_costs_no_try():
    task = VirtualTask(FAN_OUT, [down(3, 4.5, delay=1)], max_concurrency=8, call_retries=3)
    assert task.run(PROMPTS) == PROMPTS["prompts"]
    assert [event.text for event in task.of("notice")][-1] == "ask responds again."


@pytest.mark.parametrize("begins", [0, 2.5])
@pytest.mark.parametrize(
    "options", [{}, {"call_retries": 3}, {"give_up_after": 2}, {"call_retries": 5, "give_up_after": 2}]
)
def test_an_outage_fails_the_try_soon_whatever_the_options(begins, options):
    script = "import asyncio\nawait asyncio.gather(*[ask(str(i)) for i in range(500)])"
    task = VirtualTask(script, [ask := down(begins, 1e9, delay=1)], max_concurrency=8, max_failures=None, **options)
    fails(task, TransientAgentError)
    assert sum(call.error is not None for call in ask.calls) <= 20
    assert task.of("run_ended")[0].at - starts(task)[0] < 30
    assert not task.of("gave_up")


def test_an_agent_is_probed_for_as_long_as_the_try_has_other_work():
    script = """
        import asyncio
        async def loop():
            return [await other(str(i)) for i in range(100)]
        await asyncio.gather(loop(), *[ask(str(i)) for i in range(40)])
    """
    task = VirtualTask(script, [ask := down(0, 100), agent("other", delay=2)], max_concurrency=4)
    fails(task, TransientAgentError)
    assert len(ask.calls) == 40
    assert 10 <= sum(call.error is not None for call in ask.calls) <= 20


@pytest.mark.parametrize(
    ("failure", "sent", "error"), [(Fail.OUTAGE, 5, UnknownOutcome), (Fail.UNREACHABLE, 40, TransientAgentError)]
)
def test_an_at_most_once_agent_is_probed_only_while_that_cannot_leave_an_unknown_outcome(failure, sent, error):
    ask = down(0, 0.2, failure=failure, at_most_once=True)
    fails(VirtualTask(FAN_OUT, [ask], max_concurrency=1), error, PROMPTS)
    assert len(ask.calls) == sent


# The end of patience.


def test_a_throttle_inside_a_200_is_waited_out_for_a_replayable_agent():
    task = VirtualTask("await ask('a')", [agent(faults={"a": [throttle(Reached.YES)] * 3}, delay=3)])
    assert task.run() == "a#1"
    assert [(event.outcome, event.reached) for event in task.of("call_failed")] == [("throttled", "yes")] * 3


def test_throttle_wait_does_not_run_while_a_call_is_in_flight():
    ask = FakeAgent("ask", quota=1, delay=600)
    assert len(VirtualTask(FAN_OUT, [ask], throttle_wait=5).run({"prompts": list("abc")})) == 3


@pytest.mark.parametrize(("retry_after", "ends_at"), [(None, 160), (3600, 100)])
def test_it_runs_once_the_last_call_has_landed(retry_after, ends_at):
    ask = FakeAgent("ask", ["ok", throttle(retry_after=retry_after)], delay=lambda p: 100 * (p == "0"), replayable=True)
    task = VirtualTask(FAN_OUT, [ask])
    fails(task, TransientAgentError, PROMPTS, match="429")
    (ended,) = task.of("run_ended")
    assert ends_at <= ended.at - starts(task)[0] <= ends_at + 10  # The clock starts at a refusal, after one pause.
    assert ended.retry_after == (retry_after and pytest.approx(retry_after - 100, abs=2))
    assert "throttle_wait=60" in ended.error


def test_a_call_that_is_always_throttled_holds_up_no_other():
    task = VirtualTask(FAN_OUT, [ask := agent(faults={"0": [throttle()] * 1000}, delay=1)], max_concurrency=2)
    fails(task, TransientAgentError, PROMPTS, match="429")
    assert sum(call.answer is not None for call in ask.calls) == 39


def test_an_at_most_once_call_is_marked_again_for_each_send():
    task = VirtualTask("await ticket('a')", [ticket := desk({"a": [Fail.UNREACHABLE, Fail.OUTAGE]})], call_retries=5)
    fails(task, UnknownOutcome)
    fails(task, UnknownOutcome)
    assert len(ticket.calls) == 2


def test_a_long_wait_that_one_row_quotes_stops_no_other():
    ask = agent(faults={"3": throttle(Reached.YES, 86400)}, delay=1)
    task = VirtualTask(FAN_OUT, [ask], max_concurrency=4)
    fails(task, TransientAgentError, PROMPTS)
    assert (len(ask.calls), task.of("run_ended")[0].retry_after) == (40, None)


def test_a_long_wait_that_two_calls_are_told_stops_them_all():
    task = VirtualTask(FAN_OUT, [ask := down(2, 1e9, failure=throttle(Reached.YES, 900), delay=1)], max_concurrency=4)
    fails(task, TransientAgentError, PROMPTS)
    assert len(ask.calls) <= 9
    assert task.of("run_ended")[0].retry_after == pytest.approx(900, abs=3)


@pytest.mark.parametrize("seconds", [float("nan"), -5, float("inf")])
def test_a_retry_after_that_is_no_wait_is_not_repeated(seconds):
    task = VirtualTask("await ask('a')", [FakeAgent("ask", throttle(retry_after=seconds))])
    assert not re.search(r"wait (nan|-5|inf)", notes(fails(task, TransientAgentError)))
