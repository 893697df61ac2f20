"""The three buckets, throttles, budgets and stopping, as a script meets them."""

import asyncio
import threading
import time

import psutil
import pytest
from airflow.providers.common.ai.exceptions import ManagedAgentInvocationError
from pydantic_ai import ModelRetry

from airflow_managed_agents import AgentFailed, AgentRejected, Workflow, WorkflowTool
from airflow_managed_agents.exceptions import Reached, TerminalAgentError
from airflow_managed_agents.testing.fake_agent import FakeAgent
from airflow_managed_agents.threads import BlockingRunner, Stopped
from airflow_managed_agents.toolsets.failures import Bucket, Failure
from airflow_managed_agents.workflow.errors import BudgetExceeded
from tests.support.tries import VirtualTask

FAN_OUT = "import asyncio\nawait asyncio.gather(*[ask(str(i)) for i in range(n)])"
CATCH_ALL = """
    results = []
    for i in range(n):
        try:
            results.append(await ask(str(i)))
        except BaseException as error:
            results.append(f"{type(error).__name__}: {error}")
    results
"""


class Sorted(Exception):
    def __init__(self, *args, **details):
        self.failure = Failure(*args, **details)


class Classifying(FakeAgent):
    def classify(self, error):
        return error.failure if isinstance(error, Sorted) else super().classify(error)


def throttle(reached=Reached.NO, retry_after=0.01):
    return Sorted(Bucket.TRANSIENT, reached, throttled=True, retry_after=retry_after)


@pytest.mark.parametrize(
    ("error", "seen"),
    [
        (ModelRetry("say more"), "AgentRejected: other: say more"),
        (AgentRejected("content_filter: no"), "AgentRejected: content_filter: no"),
        (AgentFailed("crashed: boom"), "AgentFailed: crashed: boom"),
        (Sorted(Bucket.TRANSIENT, agent_failed=True, message="crashed: 424"), "AgentFailed: crashed: 424"),
    ],
)
def test_a_script_can_catch(error, seen):
    assert Workflow(CATCH_ALL, toolsets=[Classifying("ask", error)]).run_sync({"n": 1}) == [seen]


def test_each_exception_is_caught_by_its_own_name_only():
    source = "try:\n    await ask('a')\nexcept AgentRejected:\n    pass"
    with pytest.raises(AgentFailed, match=r"(?s)^crashed: boom\n.*at script, line 2"):
        Workflow(source, toolsets=[FakeAgent("ask", AgentFailed("crashed: boom"))]).run_sync()


def test_a_timeout_is_catchable():
    agent = FakeAgent("ask", delay=60, timeout=0.05)
    (seen,) = Workflow(CATCH_ALL, toolsets=[agent]).run_sync({"n": 1})
    assert seen.startswith("AgentFailed: timeout: ")
    assert "may still be running" in seen


@pytest.mark.parametrize("error", [ConnectionError("503"), TimeoutError("socket"), ManagedAgentInvocationError("403")])
def test_a_script_cannot_hide_an_outage_or_bad_credentials(error):
    agent = FakeAgent("ask", ["fine", error])
    with pytest.raises(type(error)) as raised:
        Workflow(CATCH_ALL, toolsets=[agent]).run_sync({"n": 5})
    assert raised.value is error
    assert "line 5" in raised.value.__notes__[0]
    assert agent.prompts == ["0", "1"]


def test_a_subclass_can_call_its_sdks_error_terminal():
    with pytest.raises(TerminalAgentError, match="ask: grant access"):
        Workflow(CATCH_ALL, toolsets=[Classifying("ask", Sorted(Bucket.TERMINAL, message="grant access"))]).run_sync(
            {"n": 1}
        )


def test_without_a_journal_the_first_failure_ends_the_try():
    agent = FakeAgent("ask", ConnectionError(), delay=lambda prompt: 0 if prompt == "0" else 600)
    with pytest.raises(ConnectionError):
        Workflow(FAN_OUT, toolsets=[agent], max_concurrency=3).run_sync({"n": 40})
    assert agent.prompts == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("max_failures", "failing", "calls", "sent"),
    [(2, 2, 5, None), (2, 3, 5, 3), (0, 1, 5, 1), (None, 20, 20, None), (0.05, 5, 100, None), (0.05, 6, 150, 100),
     (0.5, 3, 5, 5)],
)  # fmt: skip
def test_max_failures(max_failures, failing, calls, sent):
    agent = FakeAgent("ask", lambda prompt: ModelRetry("no") if int(prompt) < failing else "ok")
    workflow = Workflow(CATCH_ALL, toolsets=[agent], max_failures=max_failures)
    if sent is None:
        assert workflow.run_sync({"n": calls}).count("ok") == calls - failing
    else:
        with pytest.raises(AgentRejected, match=f"max_failures={max_failures}"):
            workflow.run_sync({"n": calls})
        assert len(agent.prompts) == sent


def test_a_throttle_is_waited_out_and_holds_back_that_agents_other_calls():
    agent = Classifying("ask", [throttle(retry_after=0.3), "ok"])
    other = FakeAgent("other", lambda prompt: list(agent.prompts), delay=0.05)
    source = "import asyncio\nawait asyncio.gather(ask('a'), ask('b'), other('c'))"
    result = VirtualTask(source, [agent, other], max_concurrency=1).run(durable=False)
    assert result == ["ok", "ok", '["a"]']
    assert agent.prompts == ["a", "a", "b"]


@pytest.mark.parametrize(
    ("error", "wait"), [(throttle(), 0), (throttle(retry_after=600), 60), (throttle(Reached.MAYBE), 60)]
)
def test_a_throttle_that_cannot_be_waited_out_is_transient(error, wait):
    agent = Classifying("ask", [error, "ok"])
    with pytest.raises(Sorted):
        Workflow(CATCH_ALL, toolsets=[agent], throttle_wait=wait).run_sync({"n": 1})
    assert agent.prompts == ["0"]


def test_waiting_out_throttles_has_an_end():
    task = VirtualTask(CATCH_ALL, [Classifying("ask", throttle(retry_after=None))], throttle_wait=20)
    with pytest.raises(Sorted):
        task.run({"n": 1}, durable=False)
    first, *_, last = task.of("call_started")
    assert last.at - first.at == pytest.approx(20, abs=0.01)


@pytest.mark.parametrize(("source", "sent"), [(FAN_OUT, 0), (CATCH_ALL, 7)])
def test_max_calls_is_exact_and_cannot_be_caught(source, sent):
    agent = FakeAgent("ask")
    assert len(Workflow(source, toolsets=[FakeAgent("ask")], max_calls=7).run_sync({"n": 7})) == 7
    with pytest.raises(BudgetExceeded, match="max_calls=7"):
        Workflow(source, toolsets=[agent], max_calls=7).run_sync({"n": 40})
    assert len(agent.prompts) == sent


def test_one_tools_max_calls():
    agent = FakeAgent("ask")
    with pytest.raises(BudgetExceeded, match="max_calls=2 calls of ask"):
        Workflow(CATCH_ALL, toolsets=[WorkflowTool(agent, max_calls=2)]).run_sync({"n": 3})
    assert len(agent.prompts) == 2


def test_max_tokens():
    def spend(prompt):
        agent.current_call.output_tokens = 40
        return "ok"

    agent = FakeAgent("ask", spend)
    assert Workflow(CATCH_ALL, toolsets=[agent], max_tokens=100).run_sync({"n": 3}) == ["ok"] * 3
    with pytest.raises(BudgetExceeded, match=r"120 tokens.*max_tokens=100"):
        Workflow(CATCH_ALL, toolsets=[agent], max_tokens=100).run_sync({"n": 4})
    assert len(agent.prompts) == 6


@pytest.mark.parametrize(("own", "workflows", "expected"), [(None, 5, 5), (3, 5, 3), (9, 5, 5)])
def test_concurrency_reaches_its_cap_and_stays_there(own, workflows, expected):
    running, peaks = set(), []

    async def answer(prompt):
        running.add(prompt)
        peaks.append(len(running))
        await asyncio.sleep(0.01)
        running.remove(prompt)

    task = VirtualTask(FAN_OUT, [FakeAgent("ask", answer, max_concurrency=own)], max_concurrency=workflows)
    task.run({"n": 20}, durable=False)
    assert max(peaks) == expected


def test_the_losers_of_a_race_are_dropped_with_a_warning():
    source = """
        import asyncio
        tasks = [asyncio.create_task(ask(p)) for p in ("slow", "fast")]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        [task.result() for task in done]
    """
    events, agent = [], FakeAgent("ask", delay=lambda prompt: 600 * (prompt == "slow"))
    assert Workflow(source, toolsets=[agent], on_event=events.append).run_sync() == ["ask(fast)"]
    assert [event.outcome for event in events if event.kind == "call_failed"] == ["abandoned"]
    assert any("without waiting for 1 call" in event.text for event in events if event.kind == "notice")


def sandboxes():
    return [child for child in psutil.Process().children() if "monty" in child.name()]


@pytest.mark.usefixtures("no_shared_sandboxes")
@pytest.mark.parametrize("rest", ["await ask('never')", "while True: pass", "import time; time.sleep(600)"])
def test_a_stop_ends_the_run_and_its_sandbox(rest):
    agent = FakeAgent("ask", delay=lambda prompt: 600 * (prompt == "never"))
    workflow = Workflow(f"await ask('a')\n{rest}", toolsets=[agent], resource_limits="unlimited")
    runner, seen = BlockingRunner(), []

    def stop():
        while not agent.prompts:
            time.sleep(0.01)
        time.sleep(0.2)
        seen.extend(sandboxes())
        runner.stop()

    threading.Thread(target=stop).start()
    with pytest.raises(Stopped):
        runner.run(workflow.run())
    assert len(seen) == 1
    assert not psutil.wait_procs(seen, timeout=5)[1]
