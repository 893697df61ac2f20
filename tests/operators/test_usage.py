"""The XCom managed_agents_usage, against what the fakes were sent."""

import pytest
from airflow.sdk import DAG, Asset, AssetAlias, task
from airflow.sdk.execution_time.context import OutletEventAccessors

from airflow_managed_agents.exceptions import TransientAgentError, WorkflowError
from airflow_managed_agents.testing import Fail, FakeAgent
from tests.support.instance import Instance

KEY = "managed_agents_usage"
CHAIN = "[await ask(p) for p in 'abc']"


@pytest.fixture
def ti(monkeypatch):
    instance = Instance(monkeypatch)
    instance.pushed = []
    instance.ti.xcom_push = lambda key, value: instance.pushed.append({key: value}[KEY])
    return instance


def flaky():
    return FakeAgent("ask", by_prompt={"c": [Fail.OUTAGE, "C"]}, tokens=(3, 4), replayable=True)


@pytest.mark.parametrize(("durable", "answered", "replayed"), [(True, 3, 2), (False, 5, 0)])
def test_it_counts_every_try(ti, durable, answered, replayed):
    ti.define_script(CHAIN, toolsets=[ask := flaky()], durable=durable)
    ti.fail(TransientAgentError)
    assert (ti.pushed[0]["total"]["answered"], ti.pushed[0]["total"]["failed"]) == (2, 1)
    assert len(ti.run()) == 3
    _, usage = ti.pushed
    counts = usage["tools"]["ask"]
    assert usage == {"total": counts, "tools": {"ask": counts}, "model": None, "paid_by": [], "complete": True}
    assert [counts[name] for name in ("answered", "failed", "replayed")] == [answered, 1, replayed]
    assert (counts["sent"], counts["input_tokens"], counts["tokens"]) == (len(ask.calls), 3 * answered, 7 * answered)


def test_it_says_when_a_tries_record_is_lost(ti):
    ti.define_script(CHAIN, toolsets=[flaky()], durable=False)
    ti.fail(TransientAgentError)
    ti.values.clear()
    ti.run()
    assert [usage["complete"] for usage in ti.pushed] == [True, False]


@pytest.mark.parametrize("durable", [True, False])
@pytest.mark.parametrize("approved", [True, False])
def test_a_try_that_waits_for_a_person_reports_once_at_its_end(ti, durable, approved):
    model = ti.define("await ask('a')", toolsets=[ask := flaky()], durable=durable)
    ti.pause()
    if approved:
        ti.answer()
    else:
        with pytest.raises(WorkflowError, match="refused"):
            ti.answer("Reject")
    (usage,) = ti.pushed
    assert (usage["model"]["name"], usage["model"]["sent"]) == (model.model.model_name, len(model.asked))
    assert (usage["total"]["sent"], usage["complete"]) == (len(ask.calls), True)
    assert usage["total"]["tokens"] == usage["model"]["tokens"] + 7 * approved


def test_both_decorators_report(ti):
    ti.define("await ask('a')")
    with DAG("d"):

        @task.agent_workflow(toolsets=[flaky()])
        async def written(*, ask):
            return await ask("a")

        @task.llm_workflow(toolsets=[flaky()], llm_conn_id="llm")
        def prompted():
            return "Go."

        for each in (written(), prompted()):
            ti.values, ti.ti.try_number = {}, 1
            each.operator.execute(ti.context)
    assert [usage["total"]["sent"] for usage in ti.pushed] == [1, 1]


def test_asset_events_keep_what_they_had(ti):
    events, outlets = OutletEventAccessors(), [Asset("a"), AssetAlias("b")]
    events[outlets[0]].extra["rows"] = 1
    events[outlets[1]].add(Asset("c"))
    ti.define_script("await ask('a')", toolsets=[flaky()], outlets=outlets)
    ti.ti.try_number = 1
    ti.operator().execute(ti.context | {"outlet_events": events})
    assert events[outlets[0]].extra == {"rows": 1, KEY: ti.pushed[0]}
    assert events[outlets[1]].asset_alias_events[0].extra == {KEY: ti.pushed[0]}


def test_the_result_comes_first(ti):
    ti.define_script(f"{{'{KEY}': 1}}", multiple_outputs=True)
    assert (ti.run(), ti.pushed) == ({KEY: 1}, [])
    ti.ti.xcom_push = lambda key, value: 1 / 0
    assert ti.run(script="2", multiple_outputs=False) == 2
