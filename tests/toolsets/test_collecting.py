"""Collecting a run after a waking, or after a cancel, whatever its vendor. The runs are fakes', in virtual time."""

import asyncio

import pytest

from airflow_managed_agents import BaseManagedAgentToolset
from airflow_managed_agents.exceptions import AgentFailed, AgentRejected, RunLost, TransientAgentError
from airflow_managed_agents.options import WorkflowTool
from airflow_managed_agents.testing import Fail, FakeAgent
from airflow_managed_agents.testing._left_run import leave
from airflow_managed_agents.testing._swap import swapped
from airflow_managed_agents.toolsets.agentcore import AgentCoreToolset
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.calling import Caller
from airflow_managed_agents.toolsets.foundry import FoundryAgentToolset
from airflow_managed_agents.toolsets.remote import can_reattach, rebuilt, recipe_of
from tests.support.stand_ins import ARN
from tests.support.virtual import VirtualLoop


def run(main):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(main), runner.get_loop().time()


class Reattaching(BaseManagedAgentToolset):
    agent_ref = {"platform": "test", "name": "remote"}  # noqa: RUF012

    def __init__(self, answer="half", status=None, **options):
        super().__init__(tool_name="ask", description="Answers.", **options)
        self.answer, self.status, self.cancels = answer, status, 0

    async def invoke(self, prompt):
        self.current_call.started("r1")
        return await self.reattach("r1")

    async def reattach(self, run_id):
        self.current_call.handle = "after"
        if isinstance(self.answer, Exception):
            raise self.answer
        return self.answer or await asyncio.Event().wait()


class Cancelling(Reattaching):
    async def cancel(self, run_id):
        self.cancels += 1


class Polling(Cancelling):
    async def poll(self, run_id):
        if isinstance(self.status, Exception):
            raise self.status
        return self.status


async def outcome(toolset, call):
    try:
        return await Caller(toolset).send("hi", call)
    except Exception as error:
        return type(error)


@pytest.mark.parametrize(
    ("timeout", "waited", "left", "detachable"),
    [(600, 0, 600, True), (600, 100, 500, True), (600, 590, 30, False), (600, 9000, 30, False), (10, 50, 10, False)],
)
def test_a_timeout_counts_over_the_whole_try(timeout, waited, left, detachable):
    async def main():
        began, sending = asyncio.get_running_loop().time(), asyncio.create_task(outcome(toolset, call))
        await asyncio.sleep(1)
        assert (call.seconds_left, call.detachable) == (left, detachable)
        return await sending, round(asyncio.get_running_loop().time() - began)

    toolset, call = Cancelling(None, timeout=timeout), AgentCall(run_id="r1", waited=waited, durable=True)
    assert run(main())[0] == (AgentFailed, left)
    assert (call.cancelled, call.detachable, toolset.cancels) == (True, False, 1)


def test_a_toolset_that_cannot_cancel_has_not_cancelled():
    run(outcome(Reattaching(None, timeout=5), call := AgentCall()))
    assert (call.run_id, call.cancelled) == ("r1", False)


def test_a_fallbacks_run_is_not_the_one_that_was_cancelled():
    toolset, call = Cancelling(TransientAgentError("503"), fallback=[Cancelling("whole")]), AgentCall(durable=True)
    toolset.fallback[0].invoke = lambda prompt: call.started("r2") or asyncio.sleep(0, "whole")
    assert run(outcome(toolset, call))[0] == "whole"
    assert (toolset.cancels, call.cancelled, call.detachable) == (1, False, True)


@pytest.mark.parametrize(
    ("toolset", "expected"),
    [
        (Polling("whole", "completed"), "whole"),
        (Polling("half", "ended"), RunLost),
        (Polling("half", "running"), RunLost),
        (Polling("half", TransientAgentError("503")), TransientAgentError),
        (Polling(TransientAgentError("503")), TransientAgentError),
        (Polling(AgentFailed("stopped")), RunLost),
        (Polling(AgentRejected("too_long: cut short")), RunLost),
        (Polling(None, timeout=5), RunLost),
        (Cancelling("half"), RunLost),
        (Reattaching("whole"), "whole"),
    ],
)
def test_a_run_that_may_have_been_cancelled_is_collected_only_if_it_completed(toolset, expected):
    call = AgentCall(run_id="r1", may_be_cancelled=True, durable=True, handle="before")
    assert run(outcome(toolset, call))[0] == expected
    assert expected is not RunLost or call.handle == "before"


def test_a_run_of_which_nothing_can_be_asked_is_stopped_before_it_is_sent_again():
    run(outcome(toolset := Cancelling(), AgentCall(run_id="r1", may_be_cancelled=True, durable=True)))
    assert toolset.cancels == 1


def test_a_fakes_run_goes_on_while_nobody_waits():
    fake = FakeAgent("ask", ["one", Fail.CRASHED, "three"], delay=600, remote=True, tokens=(1, 2))

    async def main():
        watcher, ids = rebuilt(recipe_of(fake)), [await leave(fake, prompt, AgentCall()) for prompt in "abc"]
        await asyncio.sleep(500)
        assert await watcher.cancel(ids[2])
        assert [await watcher.poll(run_id) for run_id in ids] == ["running", "running", "ended"]
        await asyncio.sleep(101)
        assert [await watcher.poll(run_id) for run_id in ids] == ["completed", "ended", "ended"]
        calls = [AgentCall(run_id=run_id, waited=601) for run_id in ids]
        return [await outcome(fake, call) for call in calls], calls[0].output_tokens

    assert run(main())[0] == (["one", AgentFailed, RunLost], 2)
    assert [(call.prompt, call.cancelled) for call in fake.calls] == [("a", False), ("b", False), ("c", True)]


@pytest.mark.parametrize(
    ("kind", "options", "has_runs"),
    [
        (FoundryAgentToolset, {"agent_name": "a"}, True),
        (FoundryAgentToolset, {"agent_name": "a", "background": False}, False),
        (FoundryAgentToolset, {"agent_name": "a", "protocol": "invocations"}, False),
        (AgentCoreToolset, {"agent_runtime_arn": ARN}, False),
    ],
)
def test_a_fake_has_runs_in_a_deferrable_task_if_the_agent_that_it_replaces_does(kind, options, has_runs):
    (entry,) = swapped([WorkflowTool(kind(tool_name="ask", description="Answers.", **options))], [FakeAgent("ask")])
    for deferrable in (False, True):
        run(outcome(entry.tool, call := AgentCall(durable=True, deferrable=deferrable)))
        assert (call.run_id is not None) == (has_runs and deferrable)
    assert can_reattach(entry.tool) == has_runs
