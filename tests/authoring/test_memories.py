"""A model's scripts use a cache and a ledger as any other does."""

from datetime import timedelta

import pytest
from pydantic_ai import Agent
from pydantic_ai.toolsets import FunctionToolset

from airflow_managed_agents import Cache, Ledger, WorkflowTool, WorkflowToolset
from airflow_managed_agents.exceptions import UnknownOutcome, WorkflowError
from airflow_managed_agents.testing import FakeAgent
from tests.engine.cast import agent, desk, fails
from tests.support.instance import Instance
from tests.support.models import ScriptedModel
from tests.support.tries import Task


def test_another_runs_model_gets_both_answers_and_is_told_of_a_missing_key(monkeypatch, tmp_path):
    tools = [agent(cache=Cache(tmp_path / "cache", ttl=timedelta(days=1))), desk(ledger=Ledger(tmp_path / "ledger"))]
    for run_id in "first", "second":
        task = Instance(monkeypatch)
        task.ti.run_id = run_id
        model = task.define("await ticket('x')", f"[await ask('a'), await ticket({run_id!r}, key='k')]", toolsets=tools)
        task.run()
        refusal, result = map(str, model.told)
        assert "with a ledger, each call needs key=" in refusal
        assert "a#1" in result
        assert "first#1" in result
    assert [tool.prompts for tool in tools] == [["a"], ["first"]]


def test_an_agent_that_is_revealed_during_a_run_has_its_cache(tmp_path):
    async def unlock():
        toolset.reveal(ask)

    ask = agent(cache=Cache(tmp_path, ttl=timedelta(days=1)))
    for _ in range(2):
        toolset, model = WorkflowToolset([FunctionToolset([unlock])]), ScriptedModel("await unlock()", "await ask('a')")
        Agent(model.model, toolsets=[toolset]).run_sync("go")
        assert "a#1" in str(model.told[-1])


@pytest.mark.parametrize(("version", "deps", "cause"), [("{{ params.v }}", None, "template"), ("", "ann", "deps")])
def test_a_cache_that_could_answer_another_question_is_refused(tmp_path, version, deps, cause):
    cache = Cache(tmp_path, ttl=timedelta(days=1), version=version)
    tool = WorkflowTool(FunctionToolset([my_orders]), replayable=True, cache=cache)
    with pytest.raises(WorkflowError, match=cause):
        Agent(ScriptedModel("await my_orders()").model, toolsets=[WorkflowToolset([tool])]).run_sync("go", deps=deps)


async def my_orders():
    return []


def test_a_tools_own_key_parameter_is_named_as_the_trouble(monkeypatch, tmp_path):
    async def put(key: str):
        return key

    tool = WorkflowTool(FunctionToolset([put]), at_most_once=True, ledger=Ledger(tmp_path))
    model = (task := Instance(monkeypatch)).define("await put(key='k')", toolsets=[tool])
    task.run()
    assert "own parameter `key`" in str(model.told[0])


def test_an_answer_that_a_models_journal_has_masked_is_not_passed_off_as_whole(monkeypatch, tmp_path, secret):
    ticket, script = FakeAgent("ticket", secret("hush-of-a-model"), at_most_once=True), "await ticket('x', key='k')"
    with_ledger, task = WorkflowTool(ticket, ledger=Ledger(tmp_path)), Instance(monkeypatch)
    for tool in ticket, with_ledger:
        task.define(script, toolsets=[tool])
        task.run()
    fails(Task(script, [with_ledger]), UnknownOutcome, match="held a secret")
