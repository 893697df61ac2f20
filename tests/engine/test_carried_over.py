"""What a try has learnt or used up before it defers still holds when it wakes."""

import asyncio

import pytest
from airflow.sdk import DAG
from airflow.sdk import task as airflow_task
from airflow.sdk.exceptions import TaskDeferred
from pydantic_ai import Agent
from pydantic_ai.models.test import TestModel

from airflow_managed_agents.exceptions import AgentRejected, Reached, RunLost, TransientAgentError, WorkflowError
from airflow_managed_agents.journal import format
from airflow_managed_agents.journal.shelf import PLAIN
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.history import History
from airflow_managed_agents.testing import FakeAgent
from tests.support.deferring import DeferringInstance, Lengthy
from tests.support.long_runs import HOUR, Researcher, deferring, finish, seconds_on_a_worker, wake
from tests.support.tries import TableTask


def up_to(task, wakings, late=0):
    """Return the try's result or error, or its last deferral."""
    try:
        result = task.run()
        while isinstance(result, ev.Deferred) and len(task.of("deferred")) <= wakings:
            result = wake(task, result, late)
        return result
    except Exception as error:
        return error


def throttle(seconds):
    return TransientAgentError("429", reached=Reached.NO, throttled=True, retry_after=seconds)


def chat():
    agent = Researcher("chat", replayable=True, shared=True)
    agent.conversation_lifetime = 900
    return agent


def test_restarts_are_bounded_over_the_whole_try():
    script = "plan = await chat('plan')\nawait research(plan + ':3600')\nawait chat('sum up')"
    error = up_to(deferring(script, chat(), research := Researcher(replayable=True), max_calls=3), 6)
    assert (len(research.runs), "lost twice" in str(error)) == (2, True)


class Forgetful(Researcher):
    async def reattach(self, run_id):
        if self.now() > self.runs[int(run_id)].ends + 300:
            raise RunLost("forgotten")
        return await super().reattach(run_id)


def test_a_lost_run_is_not_sent_without_end():
    assert up_to(deferring("await research('a:600')", Forgetful(replayable=True)), 6, late=400) == "a:600#1"


def test_an_unmarked_tool_still_bars_a_restart():
    script = "plan = await chat('plan')\nawait post(plan)\nawait asyncio.sleep(3600)\nawait chat('sum up')"
    up_to(deferring(script, chat(), post := Researcher("post")), 6)
    assert post.prompts == ["plan#0"]


def test_a_call_that_an_earlier_try_made_gets_a_number_of_its_own_when_it_is_sent_again():
    task = deferring("[await quick(name) for name in 'abc']", Researcher("quick"), Researcher(), max_concurrency=1)
    task.run()
    task.script = "import asyncio\nawait asyncio.gather(research('x:600'), *[quick(name) for name in 'adbec'])"
    finish(task)
    assert [start.number for start in task.of("call_started")] == [1, 2, 3, 4, 5, 6]


def test_a_call_that_was_cancelled_and_later_given_to_the_script_is_kept_back_no_more():
    history = History([ev.CallsCancelled(calls=["a.0", "b.0"], count=2, timed_out=2), ev.Delivered(calls=["a.0"])])
    assert history.cancellations.calls("") == {"b.0"}


def test_a_run_is_doubted_as_soon_as_its_script_has_cancelled_it():
    started = ev.CallStarted(call="a.0", number=1, tool="ask"), ev.RemoteRunStarted(call="a.0", run_id="r")
    history = History([*started, ev.CallsCancelled(calls=["a.0"], count=1, timed_out=0)])
    assert history.records["a.0"].may_be_cancelled


def test_a_correction_asks_again(monkeypatch):
    instance, probe = DeferringInstance(monkeypatch), FakeAgent("probe", ["pending", "ready"])
    first = "a = await probe('x')\nawait research('a')\nif a != 'ready':\n    raise ValueError(a)"
    model = instance.define(first, "await probe('x')", toolsets=[Lengthy(replayable=True), probe])
    instance.defer()
    instance.wake()
    assert model.told[-1]["result"] == "ready"


class Dies(Researcher):
    async def reattach(self, run_id):
        await asyncio.sleep(max(self.runs[int(run_id)].ends - self.now(), 0.1))
        raise TransientAgentError("The region is down.", reached=Reached.YES)


def test_a_resumed_call_falls_back():
    standby = Researcher("standby", replayable=True)
    task = deferring("await research('a:600')", Dies(replayable=True, fallback=[standby]))
    standby.now = task.machine.now
    up_to(task, 1)
    assert standby.prompts == ["a:600"]


class SlowToFail(Researcher):
    async def invoke(self, prompt):
        await asyncio.sleep(500)
        raise TransientAgentError("504", reached=Reached.MAYBE)


def test_a_fallback_has_its_whole_timeout():
    standby = Researcher("standby", replayable=True, timeout=1000)
    task = deferring("await research('a:800')", SlowToFail(replayable=True, timeout=1000, fallback=[standby]))
    standby.now = task.machine.now
    assert task.run().until >= standby.runs[0].began + 999


def test_an_accepted_run_ends_throttle_wait():
    research = Researcher(replayable=True, errors={"a:3600": [throttle(1)], "b:3600": [throttle(1)]})
    assert finish(deferring("await research('a:3600')\nawait research('b:3600')", research)) == "b:3600#1"


TOKEN = "sk-not-known-to-airflow"


def test_a_constant_is_not_stored(monkeypatch):
    instance = DeferringInstance(monkeypatch)
    with DAG("d") as dag:

        @airflow_task.agent_workflow(toolsets=[Lengthy(replayable=True)], durable=True, deferrable=True, defer_after=0)
        async def study(*, research):
            return await research("a") and len(TOKEN)

        study()
    instance.ti.try_number = 1
    with pytest.raises(TaskDeferred) as deferred:
        dag.get_task("study").execute(instance.context)
    stored = format.unpack([format.unseal(instance.values["managed-agents/try-1/outset/0"])], PLAIN).rows
    assert TOKEN not in repr(stored)
    assert dag.get_task("study").resume_execution(deferred.value.method_name, {}, instance.context) == len(TOKEN)


def test_an_agent_that_is_down_stays_down():
    errors = {f"t{n}": [TransientAgentError("504", reached=Reached.MAYBE)] for n in range(40)}
    script = """async def branch(n):
    await research(f'{n}:{1 if n < 20 else 1000 * (n // 5 - 3)}')
    await desk(f't{n}')
await asyncio.gather(*[branch(n) for n in range(40)])"""
    desk = Researcher("desk", at_most_once=True, errors=errors)
    up_to(deferring(script, Researcher(replayable=True), desk, max_concurrency=40), 9)
    assert sum(not left for left in errors.values()) == 20


def test_the_next_try_waits_for_a_retry_after():
    quick = Researcher("quick", replayable=True, errors={"a": [throttle(5 * HOUR)]})
    task = deferring("await asyncio.gather(quick('a'), research('x:3600'))", quick, Researcher(replayable=True))
    up_to(task, 3)
    assert task.of("run_ended")[0].retry_after


def test_a_failed_row_does_not_keep_the_worker(tmp_path):
    script = """{'found': await asyncio.gather(research(f"{row['n']}:3600"), research(f"b{row['n']}:3600"))}"""
    research = Researcher(replayable=True, errors={"b1:3600": [AgentRejected("no")]})
    finish(task := deferring(script, research, kind=TableTask, folder=tmp_path, rows=[{"n": n} for n in range(3)]))
    assert seconds_on_a_worker(task) < 600


def test_a_waking_holds_no_row(tmp_path):
    script = """found = await research(f"{row['n']}:{row['s']}")
await notify('A report is ready.', key=str(row['n']))
{'found': found}"""
    rows = [{"n": 0, "s": 600}, *({"n": n, "s": 1} for n in range(1, 130)), {"n": 999, "s": 7200}]
    tools = Researcher(replayable=True), Researcher("notify", at_most_once=True)
    task = deferring(script, *tools, kind=TableTask, folder=tmp_path, rows=rows)
    task.machine.sandbox_delay = lambda: 0.005
    finish(task)
    assert seconds_on_a_worker(task) < 600


class Limited(Researcher):
    async def invoke(self, prompt):
        if sum(run.ends > self.now() for run in self.runs) >= 3:
            raise throttle(None)
        return await super().invoke(prompt)


def test_a_vendors_limit_does_not_keep_the_worker():
    script = "len(await asyncio.gather(*[research(f'{n}:3600') for n in range(10)]))"
    finish(task := deferring(script, Limited(replayable=True)))
    assert seconds_on_a_worker(task) < 0.15 * 4 * HOUR


def test_usage_limits_count_over_the_whole_try(monkeypatch):
    instance, helper = DeferringInstance(monkeypatch), Agent(TestModel(), name="helper", description="Helps.")
    script = "for n in range(8):\n    await helper(str(n))\n    if n == 3:\n        await research('a')"
    instance.define(script, toolsets=[Lengthy(), helper], usage_limits={"request_limit": 7})
    instance.defer()
    with pytest.raises(WorkflowError, match="request_limit"):
        instance.wake()
