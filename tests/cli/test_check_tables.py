"""``managed-agents check`` on a table's task."""

import pytest

from tests.cli.test_check import run  # noqa: F401

HEAD = """\
from airflow.sdk import task_group
from typing import TypedDict
from airflow_managed_agents import AgentForEachOperator as Each
Row = TypedDict("Row", {"id": int, "text": str})
@task
def up(): ...
own = dict(toolsets=[ask, ticket], durable=True, row_type=Row, result_path="{{ ti.map_index }}.jsonl", task_id="t")
"""
GOOD = """script='{"a": await ticket(await ask(row["text"]), key=row["id"])}'"""
FUNCTION = "@task.agent_for_each(**own)\nasync def t(row: Row, *, ask): return {'a': await ask(row[%r])}\n"


@pytest.fixture
def check(run):  # noqa: F811
    return lambda text: run(HEAD + text, "--strict")


@pytest.mark.parametrize(
    "text",
    [
        f"Each(rows='s3://c@b/*.csv', max_failures=0.05, {GOOD}, **own)",
        f"Each.partial(inputs=up(), {GOOD}, **own).expand(rows=[f'{{n}}.csv' for n in range(500)])",
        f"Each.partial({GOOD}, **own).expand_kwargs([{{'rows': f'{{n}}.csv'}} for n in range(500)])",
        FUNCTION % "text" + "t.expand(rows=up())",
    ],
)
def test_a_good_table_passes(check, text):
    assert check(text) == (0, [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FUNCTION % "id" + "t(rows=up())", "the prompt must be a string, not int"),
        (FUNCTION % "txet" + "t.expand(rows=up())", 'Unknown key "txet"'),
        ("""Each(rows=[], script='{"a": await ticket(row["text"])}', **own)""", "an at-most-once call needs key="),
        ("Each(rows=[], script='[row]', **own)", "must be a dict or None"),
        ("Each(rows=[], script='row', inputs={'row': 1}, **own)", "is the script's name for its row"),
        ("Each.partial(script='row', max_calls=-1, **own).expand(rows=up())", "max_calls must be"),
        ("Each.partial(script='row', failure_path='f.jsonl', **own).expand(rows=up())", "the same failure_path"),
        (
            FUNCTION % "text" + "task_group(group_id='g')(lambda f: t(rows=f, result_path='o.jsonl')).expand(f=up())",
            "Task g.t: Several instances of this mapped task have the same result_path",
        ),
    ],
)
def test_each_fault_is_reported_once(check, text, message):
    status, (line,) = check(text)
    assert status == 1
    assert message in line
