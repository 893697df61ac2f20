"""The test kit keeps each cache and ledger in memory."""

from datetime import timedelta

import pytest
from airflow.sdk import DAG

from airflow_managed_agents import (
    AgentForEachOperator,
    AgentWorkflowOperator,
    Cache,
    Ledger,
    LLMWorkflowOperator,
    Workflow,
    WorkflowTool,
)
from airflow_managed_agents.testing import Fail, FakeAgent, assert_replay_safe, run_task
from tests.support.dag_agents import agentcore
from tests.support.models import ScriptedModel

DAY = timedelta(days=1)
BOTH = "{'said': await ticket(await ask('a'), key='k')}"


@pytest.fixture(autouse=True)
def root(tmp_path):
    with DAG("d"):
        yield tmp_path
    assert list(tmp_path.iterdir()) == []


def remembering(make, root):
    cache = Cache(root / "cache", ttl=DAY, version="{{ var.value.version }}")
    return [make("ask", replayable=True, cache=cache), make("ticket", at_most_once=True, ledger=Ledger(root / "l"))]


def wrapped(name, cache=None, ledger=None, **mode):
    return WorkflowTool(agentcore(name, **mode), cache=cache, ledger=ledger and Ledger(ledger.uri + "/{{ var.x }}"))


def operator(script, toolsets, **options):
    return AgentWorkflowOperator(task_id="t", script=script, toolsets=toolsets, **{"durable": True} | options)


@pytest.mark.parametrize("run", [run_task, assert_replay_safe])
@pytest.mark.parametrize(("kind", "make"), [("script", FakeAgent), ("table", agentcore), ("model", wrapped)])
def test_no_path_is_touched_and_each_test_begins_empty(root, run, kind, make):
    own, given = {"task_id": "t", "toolsets": remembering(make, root), "durable": True}, {}
    if kind == "script":
        task = AgentWorkflowOperator(script=BOTH, **own)
    elif kind == "table":
        task = AgentForEachOperator(script=BOTH, rows=[{}], result_path="out.jsonl", **own)
    else:
        task, given = LLMWorkflowOperator(prompt="Go.", llm_conn_id="c", **own), {"model": ScriptedModel(BOTH).model}
    fakes = remembering(FakeAgent, root)
    run(task, fakes, **given)
    run_task(task, fakes, **given)
    assert [len(fake.calls) for fake in fakes] == [2, 2]


def test_neither_by_a_script_a_workflow_or_a_fake_that_the_dag_lists(root):
    ask, ticket = remembering(FakeAgent, root)
    workflow = Workflow(BOTH, toolsets=[remembering(agentcore, root)[0], agentcore("ticket")])
    assert assert_replay_safe(BOTH, [ask, ticket]) == assert_replay_safe(workflow, [ask, ticket])
    assert run_task(operator(BOTH, [ask, ticket])) == {"said": "ticket(ask(a))"}


def test_the_tries_share_the_real_toolsets_cache(root):
    task = operator("[await ask('a'), await ask('b')]", remembering(agentcore, root)[:1], durable=False)
    run_task(task, [ask := FakeAgent("ask", by_prompt={"b": [Fail.OUTAGE, "late"]})], retries=1)
    assert ask.prompts == ["a", "b", "b"]


def test_the_real_toolsets_ledger_asks_for_a_key(root):
    with pytest.raises(Exception, match="with a ledger, each call needs key="):
        run_task(operator("await ticket('a')", remembering(agentcore, root)[1:]), [FakeAgent("ticket")])


@pytest.mark.parametrize(
    ("script", "finding"),
    [
        ("await ask(n)", "ask is paid again, because its prompt changes"),
        ("await ticket(n, key=n)", "ticket acts twice"),
        ("await ask('a')\nawait ask('flaky')", "The retry fails"),
        ("await ask('a')\nawait ticket('flaky', key='k')", "The retry fails"),
    ],
)
def test_they_hide_no_finding(root, script, finding):
    task, answers = operator(script, remembering(agentcore, root), inputs={"n": "{{ ti.try_number }}"}), ["once"]
    flaky = {"flaky": lambda prompt: answers.pop() if answers else Fail.TERMINAL}
    with pytest.raises(AssertionError, match=finding):
        assert_replay_safe(task, [FakeAgent(name, by_prompt=flaky) for name in ("ask", "ticket")])


def test_a_key_that_two_rows_share_is_no_finding(root):
    own = {"task_id": "t", "toolsets": remembering(agentcore, root)[1:], "durable": True, "max_concurrency": 1}
    script = "{'said': await ticket(row['k'], key=row['k'])}"
    task = AgentForEachOperator(script=script, rows="in.csv", result_path="o.jsonl", failure_path="f.jsonl", **own)
    xcom = assert_replay_safe(task, [ticket := FakeAgent("ticket")], rows=[{"k": k} for k in "aba"])
    assert (xcom["succeeded"], sorted(ticket.prompts)) == (3, ["a", "b"])
