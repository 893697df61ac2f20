"""Instances that would write one file are refused before any call, and no others are."""

import pytest
from airflow.sdk import BaseOperator, task, task_group
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from airflow_managed_agents import AgentForEachOperator
from airflow_managed_agents.operators.shared_files import shared_files
from airflow_managed_agents.testing import FakeAgent

A, B = [{"text": "a"}], [{"text": "b"}]
INDEXED = "{{ ti.map_index }}.jsonl"
SCRIPT = "{'answer': await ask(row['text'])}"


class Ways:
    def __init__(self, runner):
        self.xcom, self.values, self.ask = runner.xcom, runner.values, FakeAgent("ask")

    def partial(self, **options):
        return AgentForEachOperator.partial(task_id="t", toolsets=[self.ask], script=SCRIPT, **options)

    def over_rows(self, result_path, **options):
        return self.partial(result_path=result_path, **options).expand(rows=[A, B])

    def decorated(self, **options):
        @task.agent_for_each(toolsets=[self.ask], **options)
        async def t(row, *, ask):
            return {"answer": await ask(row["text"])}

        return t

    def group(self, path=lambda given: given):
        @task_group
        def g(rows, given=None):
            self.decorated()(rows=rows, result_path=path(given))

        return g

    def inner(self, given):
        self.values["g.name"] = "a.jsonl"
        return BaseOperator(task_id="name").output


def pairs(*paths, name="result_path"):
    return [{"rows": rows, name: path} for rows, path in zip((A, B), paths, strict=True)]


def only_a(job):
    if job["rows"] != A:
        raise AirflowSkipException
    return job


SHARED = {
    "one path": lambda w: w.over_rows("o.jsonl"),
    "one day": lambda w: w.over_rows("{{ ds }}/map_index/task.jsonl"),
    "the task's name": lambda w: w.over_rows(
        "{{ ti.task_id }}-{{ task.task_id }}-{{ dag_run.conf.get('task') }}.jsonl"
    ),
    "one failure file": lambda w: w.over_rows(INDEXED, failure_path="f.jsonl"),
    "one XCom": lambda w: w.over_rows(w.xcom("o.jsonl")),
    "rows from an XCom": lambda w: w.decorated(result_path="o.jsonl").expand(rows=w.xcom([A, B])),
    "the decorator's partial": lambda w: w.decorated().partial(result_path="o.jsonl").expand(rows=[A, B]),
    "a product": lambda w: w.partial().expand(rows=[A, B], result_path=["a.jsonl", "b.jsonl"]),
    "a product of XComs": lambda w: w.partial().expand(rows=w.xcom([A, B]), result_path=["a.jsonl"]),
    "twice in a list": lambda w: w.partial().expand_kwargs(pairs("o.jsonl", "o.jsonl")),
    "a group's one path": lambda w: w.group(lambda _: "o.jsonl").expand(rows=[A, B]),
    "a group's product": lambda w: w.group().expand(rows=[A, B], given=["a.jsonl", "b.jsonl"]),
    "a group's outer XCom": lambda w: w.group().partial(given=w.xcom("o.jsonl")).expand(rows=[A, B]),
}
#: Only a run can tell.
SHARED_BY_XCOMS = {
    "twice in an XCom": lambda w: w.decorated().expand_kwargs(w.xcom(pairs("o.jsonl", "o.jsonl"))),
    "two XComs alike": lambda w: w.partial().expand_kwargs(pairs(w.xcom("o.jsonl"), w.xcom("o.jsonl"))),
    "a template in an XCom": lambda w: w.partial().expand_kwargs(w.xcom(pairs(INDEXED, INDEXED))),
    "twice in a group's XCom": lambda w: w.group().expand_kwargs(w.xcom(pairs("o.jsonl", "o.jsonl", name="given"))),
}
APART = {
    "the map index": lambda w: w.over_rows(INDEXED, failure_path="f/{{ ti['map_index'] }}.jsonl"),
    "the rows": lambda w: w.over_rows("{{ task.rows[0].text }}.jsonl"),
    "paired": lambda w: w.partial().expand_kwargs(pairs("a.jsonl", "b.jsonl")),
    "paired templates": lambda w: w.partial().expand_kwargs(pairs(INDEXED, INDEXED)),
    "over the decorator's": lambda w: w.decorated(result_path="a.jsonl").expand_kwargs(
        w.xcom(pairs("a.jsonl", "b.jsonl"))
    ),
    "paths from an XCom": lambda w: w.partial(rows=A).expand(result_path=w.xcom(["a.jsonl", "b.jsonl"])),
    "one instance": lambda w: w.partial(result_path="o.jsonl").expand(rows=[A]),
    "the other is skipped": lambda w: w.partial().expand_kwargs(w.xcom(pairs("o.jsonl", "o.jsonl")).map(only_a)),
    "a group's map index": lambda w: w.group(lambda _: INDEXED).expand(rows=[A, B]),
    "a group's pairs": lambda w: w.group().expand_kwargs(pairs("a.jsonl", "b.jsonl", name="given")),
    "a group's inner XCom": lambda w: w.group(w.inner).expand(rows=[A, B]),
}


@pytest.fixture
def built(runner, request):
    (SHARED | SHARED_BY_XCOMS | APART)[request.param](ways := Ways(runner))
    return runner.dag.task_dict.get("t") or runner.dag.get_task("g.t"), ways.ask


@pytest.mark.parametrize("built", [*SHARED, *SHARED_BY_XCOMS], indirect=True)
def test_refused(runner, built, request):
    table, ask = built
    for index in (0, 1):
        with pytest.raises(AirflowFailException, match=r"the same (result|failure)_path, so"):
            runner.run(table, index)
    assert ask.calls == []
    assert bool(shared_files(table)) == (request.node.callspec.params["built"] in SHARED)


@pytest.mark.parametrize("built", APART, indirect=True)
def test_let_through(runner, built):
    table, _ = built
    assert runner.run(table, 0)["succeeded"] == 1
    assert shared_files(table) is None


def test_an_xcom_with_one_item_needs_no_path_of_its_own(runner):
    assert runner.run(Ways(runner).partial(result_path="o.jsonl").expand(rows=runner.xcom([A])), 0)["succeeded"] == 1
