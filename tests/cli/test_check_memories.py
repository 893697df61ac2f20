"""``managed-agents check`` on caches and ledgers."""

import pytest

from tests.cli.test_check import run  # noqa: F401

HEAD = """\
from datetime import timedelta
from pydantic_ai import FunctionToolset
from airflow.providers.common.ai.operators.agent import AgentOperator
from airflow_managed_agents import Cache, Ledger, LLMWorkflowOperator
cached = lambda path: FakeAgent("ask", replayable=True, cache=Cache(path, ttl=timedelta(1)))
paying = lambda path, name=None, **kw: WorkflowTool(ticket, name=name, ledger=Ledger(path), **kw)
op = lambda *tools, script="1": Op(task_id="t", toolsets=tools, durable=True, script=script)
def one(): ...
def two(): ...
"""


@pytest.fixture
def check(run, tmp_path):  # noqa: F811
    yield lambda text, *options: run(HEAD + text.replace("ROOT", str(tmp_path)), "--strict", *options)
    assert {path.name for path in tmp_path.iterdir()} <= {"f.py", "__pycache__"}


@pytest.mark.parametrize(
    "text",
    [
        "op(cached('ROOT/c'), paying('file://ROOT/l'), script='await ticket(await ask(\"a\"), key=1)')",
        "op(cached('{{ var.value.lake }}/c'), paying('file://{{ var.value.root }}/l'), paying('/{{ a }}', 'other'))",
        "op(paying('ROOT/l', when=bool), paying('ROOT/l', 'other', when=bool))",
    ],
)
def test_good_ones_pass(check, text):
    assert check(text) == (0, [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("op(paying('ROOT/l'), script='await ticket(\"a\")')", "with a ledger, each call needs key="),
        ("op(cached('cache/{{ ds }}'))", "The path cache/{{ ds }} of ask's cache cannot be used: it is relative"),
        ("op(paying('file://data/refunds'))", "it is relative"),
        ("op(paying('memory://refunds'))", "in the memory of one process"),
        ("LLMWorkflowOperator(task_id='t', prompt='p', llm_conn_id='c', toolsets=[cached('s4://a/b')])", "'s4'"),
        ("op(cached('s3://aws@a/{{ ds }}'))", "apache-airflow-providers-amazon[s3fs]"),
        ("op(cached('file://absent@ROOT/c'))", "The connection of ask's cache"),
        ("op(paying('ROOT/l'), paying('file://ROOT/l/', 'pay'))", "ticket and pay have the same ledger"),
        ("op(WorkflowTool(FunctionToolset([one, two]), at_most_once=True, ledger=Ledger('ROOT')))", "one and two have"),
        ("op(WorkflowTool(ask, ledger=Ledger('ROOT')))", "only for a tool that is marked at_most_once=True"),
        ("op(cached('ROOT').prefixed('x'), ask)", "cannot hold inside"),
        ("AgentOperator(task_id='t', prompt='p', llm_conn_id='c', toolsets=[cached('ROOT')])", "only a workflow uses"),
    ],
)
def test_each_fault_is_reported_once(check, text, message):
    status, (line,) = check(text)
    assert status == 1
    assert message in line


def test_a_connection_is_not_looked_up_unasked(check):
    assert check("op(cached('file://absent@ROOT/c'))", "--no-connections") == (0, [])
