"""``managed-agents check``, on files as a user writes them."""

import textwrap
from importlib import metadata

import pytest
from click.testing import CliRunner

from airflow_managed_agents.cli.check import check

HEAD = """\
from airflow.sdk import DAG, task
from airflow_managed_agents import AgentWorkflowOperator as Op, WorkflowTool
from airflow_managed_agents.testing.fake_agent import FakeAgent
from airflow_managed_agents.toolsets.agentcore import AgentCoreToolset
ask = FakeAgent("ask", RuntimeError("must not be called"), replayable=True)
ticket = FakeAgent("ticket", at_most_once=True)
aws = lambda **kw: AgentCoreToolset(tool_name="ask", description="d", **{"agent_runtime_arn": ARN, **kw})
ARN = "arn:aws:bedrock-agentcore:us-east-1:1:runtime/a"
with DAG("d"):
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("_AIRFLOW_PROCESS_CONTEXT", "no database")

    def run(text, *options, dag=True):
        text = HEAD + textwrap.indent(textwrap.dedent(text).strip(), "    ") if dag else text
        (tmp_path / "f.py").write_text(text)
        result = CliRunner().invoke(check, ["f.py", *options], catch_exceptions=False)
        return result.exit_code, [line for line in result.stdout.splitlines() if line.startswith(("f.py", "s.py"))]

    return run


@pytest.mark.parametrize(
    "task",
    [
        "Op(task_id='t', toolsets=[ask], inputs={'c': 1}, script='await ask(str(c))')",
        "Op.partial(task_id='t', toolsets=[ask], script='await ask(c)').expand(inputs=[{'c': 'a'}])",
        "@task\ndef up(): ...\nOp.partial(task_id='t', toolsets=[ask], script='await ask(c)').expand(inputs=up())",
        "@task.agent_workflow(toolsets=[ask])\nasync def t(c, *, ask): return await ask(c)\nt.expand(c=['a'])",
        "Op(task_id='t', toolsets=[ask, ticket], durable=True, script='await ticket(await ask(\"a\"), key=1)')",
        "Op(task_id='t', toolsets=[ask, FakeAgent('r', remote=True)], durable=True, deferrable=True, script='1')",
    ],
)
def test_a_good_dag_passes(run, task):
    assert run(task, "--strict") == (0, [])


@pytest.mark.parametrize(
    ("task", "finding"),
    [
        ("Op(task_id='t', toolsets=[ask], script='''\n  x = 1\n  await aks('a')\n''')", "12: NameError: name 'aks'"),
        ("Op(task_id='t', toolsets=[ask], script='''\n  x = 1\n  x +\n''')", "12: SyntaxError"),
        ("Op.partial(task_id='t', toolsets=[ask], script='await ask()').expand(inputs=[{}])", "10: TypeError: ask("),
        ("@task.agent_workflow(toolsets=[ask])\nasync def t(*, ask):\n    ask('a')\nt()", "12: ask(...) is never"),
        ("@task.agent_workflow(toolsets=[ask])\nasync def t(*, aks): ...\nt()", "10: The parameter 'aks'"),
        ("x = 1\nOp(task_id='t', toolsets=[ticket], script='1')", "11: ValueError: 'ticket' is at_most_once"),
        ("Op(task_id='t', toolsets=[], script_file='gone.py')", "10: Cannot read the script file"),
        ("Op(task_id='t', toolsets=[ask], inputs={'ask': 1}, script='1')", "10: 'ask' is the name of both"),
        ("Op.partial(task_id='t', toolsets=[], max_calls=-1, script='1').expand(inputs=[{}])", "10: ValueError: max_c"),
        ("Op(task_id='t', toolsets=[aws(aws_conn_id='gone')], script='1')", "10: Task t: ask (agent arn"),
        ("Op(task_id='t', toolsets=[aws(aws_conn_id='gone', qualifier='{{ ds }}')], script='1')", "10: Task t: ask"),
        ("Op.partial(task_id='t', toolsets=[ask], give_up_after=2, script='1').expand(inputs=[{}])", "10: ValueError"),
        ("Op.partial(task_id='t', toolsets=[], deferrable=True).expand(script=['1'])", "10: ValueError: deferrable"),
        ("Op(task_id='t'", "10: SyntaxError"),
        (
            "from airflow.providers.common.ai.operators.agent import AgentOperator\n"
            "AgentOperator(task_id='t', prompt='p', llm_conn_id='c', toolsets=[ticket])",
            "11: Task t: ticket is at_most_once",
        ),
    ],
)
def test_each_fault_is_found_at_its_line(run, task, finding):
    status, (line,) = run(task)
    assert line.startswith(f"f.py:{finding}")
    assert status == 1


@pytest.mark.parametrize(
    ("task", "warning"),
    [
        ("Op(task_id='t', toolsets=[ticket], durable=True, script='await ticket(\"a\")')", "has no key="),
        ("Op(task_id='t', toolsets=[FakeAgent('x')], durable=True, script='1')", "pays for every call again"),
        ("Op(task_id='t', toolsets=[ticket], durable=True, give_up_after=2, script='1')", "give_up_after has no eff"),
        ("Op(task_id='t', toolsets=[ask], durable=True, deferrable=True, script='1')", "only for a sleep or a quota"),
        ("Op.partial(task_id='t', toolsets=[ask], durable=True, deferrable=True).expand(script=['1'])", "for a sleep"),
        ("Op(task_id='t', toolsets=[], on_clear='resume', script='1')", "on_clear does nothing"),
        ("Op(task_id='t', toolsets=[ask], script='(await ask(\"a\")).uper()')", "no attribute `uper`"),
    ],
)
def test_warnings_fail_only_a_strict_check(run, task, warning):
    status, (line,) = run(task)
    assert (status, run(task, "--strict")[0]) == (0, 1)
    assert line.startswith("f.py:10: warning: ")
    assert warning in line


def test_default_deferrable_brings_no_warning(run, monkeypatch):
    monkeypatch.setenv("AIRFLOW__OPERATORS__DEFAULT_DEFERRABLE", "True")
    assert run("assert Op(task_id='t', toolsets=[ask], durable=True, script='1').deferrable", "--strict") == (0, [])


def test_a_finding_in_a_script_file_names_that_file(run, tmp_path):
    (tmp_path / "s.py").write_text("x = 1\nimport pandas")
    assert run("Op(task_id='t', toolsets=[], script_file='s.py')")[1][0].startswith("s.py:2: The sandbox has no module")


def test_connections_can_be_left_out_but_extras_cannot(run, monkeypatch):
    task = "Op(task_id='t', toolsets=[aws(aws_conn_id='gone')], script='1')"
    assert run(task, "--no-connections") == (0, [])
    installed = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: installed(name.replace("amazon", "absent")))
    assert "pip install 'airflow-provider-managed-agents[amazon]'" in run(task, "--no-connections")[1][0]


def test_a_lone_script(run):
    script = "\ufeffa = await ask(claim, conversation='c')\r\nawait aks(a)\r\n"
    status, (trust,) = run(script, dag=False)
    assert (status, "aks, ask, claim" in trust) == (0, True)
    status, (finding,) = run(script, "--tool=ask", "--input=claim", dag=False)
    assert (status, finding) == (1, "f.py:2: NameError: name 'aks' is not defined. Did you mean 'ask'?")
    assert run("1 +", dag=False) == (1, ["f.py:1: SyntaxError: invalid syntax."])


def test_a_file_that_exits_is_a_finding(run):
    assert run("raise SystemExit(0)") == (1, ["f.py:10: SystemExit: 0"])


TOOLS = "from pydantic_ai import FunctionToolset\ndef paid(claim: str): ...\nbare = FunctionToolset([paid])\n"
PLACES = {
    "default_args": "with DAG('e', default_args={'toolsets': [ENTRY]}):\n"
    "    Op(task_id='u', script='1')\n"
    "    Op.partial(task_id='t', script='await paid(c)').expand(inputs=[{'c': 'a'}])",
    "expand": "Op.partial(task_id='t', script='await paid(\"a\")').expand(toolsets=[[ENTRY], [ENTRY, ask]])",
    "expand_kwargs": "Op.partial(task_id='t', script='await paid(c)')"
    ".expand_kwargs([{'toolsets': [ENTRY], 'inputs': {'c': 'a'}}])",
    "override": "@task.agent_workflow(toolsets=[])\nasync def t(c, *, paid): return await paid(c)\n"
    "t.override(toolsets=[ENTRY]).expand(c=['a'])",
}


@pytest.mark.parametrize("place", PLACES)
def test_a_toolset_that_would_change_the_dags_version_needs_the_wrapper(run, place):
    status, (line,) = run(TOOLS + PLACES[place].replace("ENTRY", "bare"))
    assert status == 0
    assert all(part in line for part in ("warning: ", "FunctionToolset", "new version", "WorkflowTool("))
    assert run(TOOLS + PLACES[place].replace("ENTRY", "WorkflowTool(bare)"), "--strict") == (0, [])


@pytest.mark.parametrize(
    "task",
    [
        "Op(task_id='t', toolsets=[bare], script='1')",
        "Op.partial(task_id='t', toolsets=[bare], script='1').expand(inputs=[{}])",
        "@task\ndef up(): ...\nOp.partial(task_id='t', script='await ask(c)').expand_kwargs(up().map(dict))",
        "@task\ndef up(): ...\nOp.partial(task_id='t', script='await ask(\"a\")').expand(toolsets=up().map(list))",
        "@task\ndef up(): ...\nOp.partial(task_id='t', toolsets=[ask], script='await ask(c)').expand_kwargs([up()])",
        "Op(task_id='t', toolsets=[WorkflowTool(bare, when=w) for w in (id, bool)], script='await paid(\"a\")')",
    ],
)
def test_toolsets_that_need_no_finding(run, task):
    assert run(TOOLS + task, "--strict") == (0, [])


def test_a_tool_that_when_may_add_clashes_with_one_that_is_always_there(run):
    status, (line,) = run(TOOLS + "Op(task_id='t', toolsets=[bare, WorkflowTool(bare, when=id)], script='1')")
    assert (status, "Two tools are named 'paid'" in line) == (1, True)


@pytest.mark.parametrize(
    "mapping",
    [
        "expand(toolsets=[[ask], []], script=['await ask(\"a\")'])",
        "expand_kwargs([{'toolsets': [ask], 'script': s} for s in ('1', 'await ask(\"a\"), aks')])",
        "expand_kwargs([{'toolsets': [ask], 'script': 'aks', 'inputs': {'c': 1}}])",
    ],
)
def test_each_written_out_variant_of_a_mapped_task_is_checked(run, mapping):
    status, (line,) = run(f"Op.partial(task_id='t').{mapping}")
    assert (status, "NameError" in line) == (1, True)
