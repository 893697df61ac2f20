"""The real engine against each kind of quota, in virtual time. ``make bench`` repeats the main cases over HTTP."""

import asyncio
from functools import partial

import pytest
from pydantic_ai import FunctionToolset

from airflow_managed_agents import Workflow, WorkflowTool
from airflow_managed_agents.exceptions import Reached, TransientAgentError
from airflow_managed_agents.testing import Fail, FakeAgent
from airflow_managed_agents.workflow.errors import WorkflowError
from tests.engine.cast import slow_to_mark
from tests.support.quotas import AtOnce, Bucket, FixedWindow, Quota, SlidingWindow, shortest_time
from tests.support.rationed import FAN_OUT, share
from tests.support.tries import VirtualTask

MINUTE = partial(FixedWindow, 50, 60)
#: Each is a quota, and the work that is done under it.
CASES = {
    "1/s": (partial(Bucket, 1), {"calls": 100}),
    "5/s": (partial(Bucket, 5), {"calls": 300, "concurrency": 100}),
    "2/s": (partial(Bucket, 2), {"calls": 300, "concurrency": 100, "retry_after": 1}),
    "50/min": (MINUTE, {"calls": 300}),
    "10 at once": (partial(AtOnce, 10), {"calls": 300, "concurrency": 100}),
    "4 at once": (partial(AtOnce, 4), {"calls": 100, "seconds": 30, "retry_after": 1}),
    "a deep bucket": (partial(Bucket, 2, 120), {"calls": 400}),
}


def goodput(run, quota, work):
    tasks = len(run.agents)
    return shortest_time(quota(), work["calls"] * tasks, work.get("seconds", 2), run.concurrency * tasks) / run.seconds


def uneven(chance):
    return chance.uniform(1, 3)


def sent_between(times, start, end):
    return sum(start <= at < end for at in times)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("case", CASES)
def test_it_finds_the_quota_by_itself(case, seed):
    quota, work = CASES[case]
    run = share(quota(), **work, seed=seed)
    assert goodput(run, quota, work) >= 0.9
    assert run.refusals_a_call <= 0.2


@pytest.mark.parametrize("case", ["1/s", "5/s", "2/s", "50/min"])
def test_a_task_that_is_told_its_quota_is_hardly_refused(case):
    quota, work = CASES[case]
    run = share(quota(), **work, rate_limit=case)
    assert goodput(run, quota, work) >= 0.97
    assert run.refusals_a_call <= 0.05


@pytest.mark.parametrize(("quota", "calls"), [(MINUTE, 300), (partial(Bucket, 5), 300)])
def test_four_tasks_all_finish(quota, calls):
    run = share(quota(), calls=calls, tasks=4)
    assert goodput(run, quota, {"calls": calls}) >= 0.85
    assert run.refusals_a_call <= 0.2


def test_a_task_that_comes_late_gets_its_share():
    run = share(Bucket(5), calls=1500, tasks=2, apart=30)
    first, second = (sent_between(times, 200, 400) for times in run.admitted)
    assert 0.7 < first / second < 1.4


def test_calls_of_uneven_length_fill_a_quota_on_calls_at_once():
    assert share(AtOnce(10), calls=300, concurrency=100, seconds=uneven).seconds < 60 / 0.85


class Changing(Quota):
    def __init__(self, before, at, after):
        self._before, self._at, self._after = before, at, after

    def admit(self, now):
        return (self._before if now < self._at else self._after).admit(now)

    def release(self):
        self._before.release()


@pytest.mark.parametrize("before", [partial(Bucket, 1), partial(AtOnce, 2)])
def test_it_speeds_up_when_the_quota_lifts(before):
    (times,) = share(Changing(before(), 60, Quota()), calls=1200, seconds=uneven).admitted
    assert sent_between(times, 30, 60) <= 36
    assert sent_between(times, 150, 170) >= 0.9 * 20 * 16 / 2


def test_it_slows_down_when_the_quota_shrinks():
    run = share(Changing(Bucket(6), 30, Bucket(1)), calls=350)
    assert run.refusals_a_call <= 0.2
    assert sent_between(run.admitted[0], 60, 160) >= 90


def test_nothing_is_held_back_until_the_first_throttle():
    (times,) = share(Quota(), calls=200, concurrency=100).admitted
    assert times[99] - times[0] < 0.01
    assert times[-1] - times[0] < 2.05


@pytest.mark.parametrize("stray", [0, 1, 40])
@pytest.mark.parametrize(("seconds", "most_lost"), [(2, 5), (3600, 60)])
def test_one_stray_throttle_costs_little(stray, seconds, most_lost):
    class Once(Quota):
        requests = 0

        def admit(self, now):
            self.requests += 1
            return self.requests != stray + 1

    assert share(Once(), calls=160, seconds=seconds).seconds < 10 * seconds + most_lost


def test_a_stray_throttle_after_a_quiet_spell_does_not_slow_a_fan_out():
    script = "for p in 'abc':\n    await ask(p)\n" + FAN_OUT
    stray = {"c": [TransientAgentError("429", throttled=True, reached=Reached.NO), "ok"]}
    ask = FakeAgent("ask", by_prompt=stray, delay=lambda prompt: {"a": 20, "b": 20, "c": 0}.get(prompt, 1))
    task = VirtualTask(script, [ask])
    task.run({"n": 400}, durable=False)
    assert task.of("run_ended")[0].at - task.of("run_started")[0].at < 40 + 2.5 * 400 / 16


def test_a_rate_limit_holds_after_a_slow_write():
    task = VirtualTask(FAN_OUT, [FakeAgent("ask", lambda _: task.machine.now(), at_most_once=True, rate_limit="2/s")])
    slow_to_mark(task)
    arrived = sorted(map(float, task.run({"n": 8})))
    assert all(later - earlier >= 1 for earlier, later in zip(arrived, arrived[2:], strict=False))


def test_no_request_leaves_within_a_retry_after():
    (agent,) = share(Bucket(2), calls=100, retry_after=3).agents
    refused = [request.at for request in agent.requests if not request.admitted]
    # Those that were on their way when the refusal came cannot be kept back.
    assert not [request for at in refused for request in agent.requests if at + 0.02 < request.at < at + 3]
    assert len(refused) > 16


def test_a_rate_limit_is_never_passed_and_its_queue_is_no_part_of_a_timeout():
    run = share(SlidingWindow(7, 60), calls=30, rate_limit="7/min", timeout=3)
    assert all(request.admitted for request in run.agents[0].requests)
    assert run.seconds == pytest.approx(4 * 60 + 2, rel=0.01)


@pytest.mark.parametrize(
    ("text", "seconds"), [("2/s", 4), (" 2 / Second ", 4), ("0.5/s", 18), ("2.5/s", 3.2), ("5/min", 60), ("3/h", 10800)]
)
def test_how_a_rate_is_written(text, seconds):
    task = VirtualTask(FAN_OUT, [WorkflowTool(FakeAgent("ask", rate_limit="1/h"), rate_limit=text)])
    task.run({"n": 10}, durable=False)
    first, *_, last = task.of("call_started")
    assert last.at - first.at == pytest.approx(seconds, rel=0.02)


@pytest.mark.parametrize("text", ["50", 50, "50/m", "0/s", "-1/s", "1,000/h", "50 per minute", "", "1e3/s", True])
def test_a_rate_that_cannot_be_read_is_refused(text):
    for make in (partial(FakeAgent, "ask"), partial(WorkflowTool, FakeAgent("ask"))):
        with pytest.raises(ValueError, match='rate_limit must be a positive rate such as "5/s"'):
            make(rate_limit=text)


def test_the_tools_of_one_entry_share_its_rate_limit():
    async def one():
        await asyncio.sleep(0)

    async def two():
        await asyncio.sleep(0)

    task = VirtualTask("await one()\nawait two()", [WorkflowTool(FunctionToolset([one, two]), rate_limit="1/s")])
    task.run(durable=False)
    first, second = task.of("call_started")
    assert second.at - first.at >= 1


def test_a_rate_limit_that_a_wrapper_would_hide_is_refused():
    wrapped = FakeAgent("ask", rate_limit="1/s").prefixed("my")
    with pytest.raises(WorkflowError, match=r"rate_limit .* cannot hold inside PrefixedToolset"):
        Workflow("await my_ask('a')", toolsets=[wrapped]).run_sync()
    assert Workflow("await my_ask('a')", toolsets=[WorkflowTool(wrapped, rate_limit="1/s")]).run_sync() == "ask(a)"


def test_a_scripted_throttle_leaves_a_users_test_quick():
    task = VirtualTask("[await ask(str(i)) for i in range(100)]", [FakeAgent("ask", ["a", Fail.THROTTLED, "b"])])
    task.run(durable=False)
    assert task.of("run_ended")[0].at - task.of("run_started")[0].at < 3
