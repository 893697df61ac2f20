"""The ways in which a Dag gives a table's task its rows and its paths."""

import json
from datetime import date
from pathlib import Path
from typing import TypedDict

import pyarrow.parquet
import pytest
from airflow.sdk import ObjectStoragePath, task
from airflow.sdk.exceptions import AirflowFailException
from pydantic import BaseModel

from airflow_managed_agents import AgentForEachOperator, AgentFunction
from airflow_managed_agents.testing import Fail, FakeAgent, run_task
from tests.support.table_dags import lines

ROWS = [{"text": "a"}, {"text": "b"}]
TEXTS = ["{{ 6 * 7 }}", "{% if", "ends a line\n", "42"]
NATIVE = {"render_template_as_native_obj": True}


class Ticket(TypedDict):
    id: int
    text: str


class Order(BaseModel):
    due: date


def operator(**options):
    return AgentForEachOperator(task_id="t", toolsets=[], script="row", **{"result_path": "out.jsonl", **options})


def partial(**options):
    return AgentForEachOperator.partial(task_id="t", toolsets=[], script="row", **options)


def decorated(**options):
    @task.agent_for_each(toolsets=[], **options)
    async def t(row):
        return row

    return t


def test_a_table_in_and_a_table_out(runner, tmp_path):
    (day := tmp_path / "tickets" / "2030-03-04").mkdir(parents=True)
    tickets = [{"id": "1", "text": "late"}, {"id": "x", "text": "odd"}, {"id": "3", "text": "rude"}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(tickets), day / "a.parquet")
    classify = FakeAgent("classify", {"urgent": True}, by_prompt={"rude": Fail.REJECTED}, output_type=dict)
    lake = tmp_path.as_uri()

    @task.agent_for_each(
        toolsets=[classify],
        rows=lake + "/tickets/{{ ds }}/*.parquet",
        row_type=Ticket,
        result_path=lake + "/labels/{{ ds }}.parquet",
        failure_path=lake + "/failed/{{ ds }}.jsonl",
        retries=3,
    )
    async def label(row: Ticket, *, classify: AgentFunction) -> dict:
        return {"id": row["id"], **await classify(row["text"])}

    paths = {"result_path": f"{lake}/labels/2030-03-04.parquet", "failure_path": f"{lake}/failed/2030-03-04.jsonl"}
    assert runner.run(output := label()) == {"rows": 3, "succeeded": 1, "skipped": 0, "failed": 2, **paths}
    assert pyarrow.parquet.read_table("labels/2030-03-04.parquet").to_pylist() == [{"id": 1, "urgent": True}]
    assert [row["id"] for row in lines(paths["failure_path"])] == ["x", "3"]
    assert not output.operator.multiple_outputs


@pytest.mark.parametrize("runner", [{}, NATIVE], indirect=True)
def test_of_rows_that_are_written_out_only_templates_and_xcoms_change(runner):
    runner.run(operator(rows=[{"text": text} for text in ("day {{ ds }}", runner.xcom(TEXTS[0]), *TEXTS[2:])]))
    assert [row["text"] for row in lines("out.jsonl")] == ["day 2030-03-04", TEXTS[0], *TEXTS[2:]]


@pytest.mark.parametrize("runner", [{}, NATIVE], indirect=True)
@pytest.mark.parametrize(
    "build",
    [
        lambda xcom, rows: operator(rows=xcom(rows)),
        lambda xcom, rows: decorated(result_path="out.jsonl")(rows=xcom(rows)),
        lambda xcom, rows: decorated(result_path="out.jsonl", rows=xcom(rows))(),
        lambda xcom, rows: partial(result_path="out.jsonl").expand(rows=xcom([rows])),
        lambda xcom, rows: partial(result_path="out.jsonl").expand_kwargs(xcom([{"rows": rows}])),
        lambda xcom, rows: partial(rows=xcom(rows)).expand(result_path=["out.jsonl"]),
        lambda xcom, rows: decorated(result_path="out.jsonl").expand(rows=xcom([rows])),
        lambda xcom, rows: decorated().expand_kwargs(xcom([{"rows": rows, "result_path": "out.jsonl"}])),
        lambda xcom, rows: decorated().partial(rows=xcom(rows)).expand(result_path=["out.jsonl"]),
    ],
)
def test_an_xcoms_text_is_never_rendered(runner, build):
    rows = [{"text": text} for text in TEXTS]
    built = build(runner.xcom, rows)
    context = runner.render(built, 0 if runner.dag.get_task("t").is_mapped else -1)
    assert context["task"].rows == rows
    assert runner.dag.get_task("t").upstream_task_ids == {"up0"}


@pytest.mark.parametrize("kind", [str, Path, lambda text: ObjectStoragePath(f"file://{text}")])
@pytest.mark.parametrize("in_a_list", [False, True])
def test_each_kind_of_path_is_templated(runner, tmp_path, kind, in_a_list):
    Path("2030-03-04.csv").write_text("text\na\nb\n")
    rows, result = kind(f"{tmp_path}/{{{{ ds }}}}.csv"), kind(f"{tmp_path}/{{{{ ds }}}}.jsonl")
    runner.run(operator(rows=[rows] if in_a_list else rows, result_path=result))
    assert lines("2030-03-04.jsonl") == ROWS


PLACES = {"rows": "in/{{ ds }}.csv", "result_path": "out/{{ ds }}.jsonl", "failure_path": Path("bad/{{ ds }}.jsonl")}
OTHERS = {"rows": "other.csv", "result_path": "other.jsonl", "failure_path": "failed.jsonl"}
EACH = {name: [value] for name, value in PLACES.items()}


@pytest.mark.parametrize("runner", [{}, {"default_args": OTHERS}], indirect=True)
@pytest.mark.parametrize(
    "build",
    [
        lambda: decorated(**PLACES)(),
        lambda: decorated(**OTHERS)(**PLACES),
        lambda: decorated(**OTHERS).override(**PLACES)(),
        lambda: decorated(**PLACES | {"rows": "other.csv"}).expand_kwargs([{"rows": PLACES["rows"]}]),
        lambda: decorated().expand(**EACH),
        lambda: decorated().expand_kwargs([PLACES]),
        lambda: decorated().partial(rows=PLACES["rows"]).expand(**{n: EACH[n] for n in EACH if n != "rows"}),
        lambda: partial().expand(**EACH),
        lambda: partial().expand_kwargs([PLACES]),
    ],
)
def test_wherever_the_places_are_given(runner, build):
    built = build()
    rendered = runner.render(built, 0 if runner.dag.get_task("t").is_mapped else -1)["task"]
    assert [getattr(rendered, name) for name in PLACES] == [
        "in/2030-03-04.csv",
        "out/2030-03-04.jsonl",
        "bad/2030-03-04.jsonl",
    ]
    assert not getattr(rendered, "op_kwargs", None)


@pytest.mark.parametrize("runner", [{"default_args": {"result_path": "out.jsonl"}}], indirect=True)
def test_a_path_in_default_args_and_an_input_beside_the_row(runner):
    @task.agent_for_each(toolsets=[])
    async def t(prefix, row, ds=None):
        return {"text": prefix + row["text"] + ds}

    runner.run(t.partial(prefix=">").expand(rows=[ROWS[:1]]), 0)
    assert lines("out.jsonl") == [{"text": ">a2030-03-04"}]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: operator(), "'t' has no rows. Give a list"),
        (lambda: operator(rows=ROWS, result_path=None), "has no result_path"),
        (lambda: decorated(rows=ROWS)(), "has no result_path"),
        (lambda: partial().expand(rows=[ROWS]), "has no result_path"),
        (lambda: partial().expand_kwargs([PLACES, {"result_path": "b.jsonl"}]), "has no rows"),
        (lambda: decorated().override(retries=1).expand(rows=[ROWS]), "has no result_path"),
        (lambda: decorated(rows=ROWS).expand(result_path=["a.jsonl", "b.csv"]), "'b.csv' must end with"),
        (lambda: decorated(result_path="o.jsonl").expand(rows=ROWS), "rows must be a list of dicts.*not dict"),
        (lambda: operator(rows="tickets.xlsx"), "no table's file"),
        (lambda: operator(rows=ROWS, result_path=["a.jsonl"]), "must be a path or a URI, not list"),
        (lambda: operator(rows=ROWS, failure_path=Path("out.jsonl")), "are the same"),
        (lambda: partial(failure_path="{{ ds }}.parquet"), "failure_path is a file of JSON Lines"),
        (lambda: decorated(row_type=dict), "row_type must be a TypedDict"),
        (lambda: decorated(encoding="ansi-ish"), "is unknown"),
        (lambda: decorated(encoding="hex"), "is unknown"),
        (lambda: decorated(encoding="idna"), "is unknown"),
        (lambda: decorated(encoding="locale"), "is unknown"),
        (lambda: operator(rows=ROWS, max_failures="5%"), "max_failures"),
    ],
)
def test_what_is_refused_as_the_dag_is_parsed(runner, build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_a_mapped_subclass_may_work_its_places_out(runner):
    class Letter(AgentForEachOperator):
        def __init__(self, *, letter, **kwargs):
            super().__init__(rows=[{"text": letter}], result_path=f"{letter}.jsonl", **kwargs)

    runner.run(Letter.partial(task_id="t", toolsets=[], script="row").expand(letter=["a", "b"]), 1)
    assert lines("b.jsonl") == ROWS[1:]


def test_a_function_needs_a_row_and_none_of_the_tasks_own_names():
    async def no_row(ticket): ...
    async def takes_rows(row, rows): ...

    with pytest.raises(TypeError, match="a parameter named `row`"):
        task.agent_for_each(toolsets=[])(no_row)
    with pytest.raises(TypeError, match="rows is an argument of the task"):
        task.agent_for_each(toolsets=[])(takes_rows)


def test_a_result_path_that_an_xcom_left_out_fails_for_good(runner):
    with pytest.raises(AirflowFailException, match="result_path is None"):
        runner.run(operator(rows=ROWS, result_path=runner.xcom(None)))


def test_row_type_types_the_row_of_a_mapped_function(runner):
    @task.agent_for_each(toolsets=[], row_type=Order, result_path="out.jsonl")
    async def t(row: Order):
        return {"month": row["due"].month}

    runner.run(t.expand(rows=[[{"due": "4 Mar 2030"}]]), 0)
    assert lines("out.jsonl") == [{"month": 3}]


def test_a_function_may_assign_its_row(runner):
    @task.agent_for_each(toolsets=[], rows=ROWS[:1], result_path="out.jsonl")
    async def t(row):
        row = {**row, "parts": [row.upper() for row in row["text"]]}
        return row or None

    runner.run(t())
    assert lines("out.jsonl") == [{"text": "a", "parts": ["A"]}]


def test_row_type_finds_a_fault_before_any_call(runner):
    options = {"toolsets": [ask := FakeAgent("ask")], "row_type": Ticket, "result_path": "out.jsonl"}

    @task.agent_for_each(**options)
    async def function(row: Ticket, *, ask):
        return {"first": await ask(row["text"]), "second": await ask(row["id"])}

    @task.agent_for_each(**options)
    async def attribute(row: Ticket, *, ask):
        return {"first": await ask("a"), "second": await ask(row.text)}

    rows = [{"id": 1, "text": "a"}]
    script = AgentForEachOperator(
        task_id="t", script="await ask('a')\n{'a': await ask(row['id'])}", rows=rows, **options
    )
    for built, message in [
        (function(rows=rows), "must be a string, not int"),
        (script, "must be a string, not int"),
        (attribute(rows=rows), r'Write row\["text"\]'),
    ]:
        with pytest.raises(AirflowFailException, match=message):
            run_task(built)
    assert ask.calls == []


def test_with_encryption_keys_no_cell_is_rendered_or_in_an_error(runner, monkeypatch):
    monkeypatch.setenv("AIRFLOW__MANAGED_AGENTS__ENCRYPTION_KEYS", "a" * 43 + "=")
    context = runner.render(partial(result_path="out.jsonl").expand(rows=runner.xcom(["hushhush"])), 0)
    rendered = context["task"]
    assert "hushhush" not in json.dumps([getattr(rendered, name) for name in rendered.template_fields])
    with pytest.raises(AirflowFailException, match="no table's path") as raised:
        rendered.execute(context)
    assert "hushhush" not in str(raised.value)
