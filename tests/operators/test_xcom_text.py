"""Text from an XCom reaches a mapped task as it is. What the Dag file itself says is still rendered."""

from types import SimpleNamespace

import pytest
from airflow.sdk import DAG, BaseOperator, ObjectStoragePath, TaskGroup, task

from airflow_managed_agents import AgentWorkflowOperator, LLMWorkflowOperator
from airflow_managed_agents.testing import FakeAgent
from airflow_managed_agents.toolsets.agentcore import AgentCoreToolset

DAY = "{{ ds }}"
TEXTS = ["{{ 6 * 7 }}", "{% if", "a {# b #} c", "ends a line\n", "".join(DAY), "42"]


class Upstream:
    """A Dag's XComs, and Airflow's own rendering of a task that reads them."""

    def __init__(self, dag):
        self.dag, self.values, self.pulls = dag, {}, 0

    def __call__(self, value):
        self.values[task_id := f"up{len(self.values)}"] = value
        return BaseOperator(task_id=task_id, task_group=self.dag.task_group).output

    def pull(self, task_ids, **options):
        self.pulls += 1
        return self.values[task_ids]

    def render(self, mapped, index=0):
        ti = SimpleNamespace(map_index=index, xcom_pull=self.pull)
        context = {"ti": ti, "ds": "today", "dag": self.dag, "dag_run": SimpleNamespace(conf={})}
        getattr(mapped, "operator", mapped).render_template_fields(context)
        return context["task"]


@pytest.fixture(params=[False, True], ids=["text", "native"])
def xcom(request):
    with DAG("d", render_template_as_native_obj=request.param, default_args={"model_id": DAY, "default": DAY}) as dag:
        yield Upstream(dag)


@pytest.fixture(
    params=[
        lambda xcom, row: xcom([row]),
        lambda xcom, row: [xcom(row)],
        lambda xcom, row: [{name: xcom(value) for name, value in row.items()}],
        lambda xcom, row: xcom([row]).map(dict),
        lambda xcom, row: xcom([row]).concat(xcom([])),
    ],
    ids=["list", "row", "value", "map", "concat"],
)
def rows(request, xcom):
    return lambda **row: request.param(xcom, row)


def script_task(kind=AgentWorkflowOperator, **options):
    return kind.partial(task_id="t", **{"script": "await ask(texts[0])", **options})


def test_a_scripts_inputs(xcom, rows):
    inputs = {"texts": TEXTS, "deep": {"er": (TEXTS[0],)}}
    with TaskGroup("group"):
        mapped = script_task(toolsets=[ask := FakeAgent("ask")]).expand_kwargs(rows(inputs=inputs))
    rendered = xcom.render(mapped)
    assert rendered.inputs == inputs
    rendered.execute({})
    assert ask.prompts == ["{{ 6 * 7 }}"]


@pytest.mark.parametrize("field", LLMWorkflowOperator.template_fields)
def test_each_field_of_a_models_task(xcom, rows, field):
    value = {"key": TEXTS} if field in ("model_settings", "usage_limits") else TEXTS[0]
    own = {name: DAY for name in ("prompt", "llm_conn_id", "system_prompt") if name != field}
    mapped = LLMWorkflowOperator.partial(task_id="t", toolsets=[], **own).expand_kwargs(rows(**{field: value}))
    rendered = xcom.render(mapped)
    expected = {**dict.fromkeys([*own, "model_id"], "today"), field: value}
    assert {name: getattr(rendered, name) for name in expected} == expected


async def script(texts, own, default=None):
    return texts


def prompt(texts, own, default=None):
    return texts


@pytest.mark.parametrize("kind", ["agent", "llm"])
def test_a_decorated_functions_arguments(xcom, rows, kind):
    if kind == "agent":
        decorated = task.agent_workflow(toolsets=[])(script)
    else:
        decorated = task.llm_workflow(toolsets=[], llm_conn_id="llm")(prompt)
    rendered = xcom.render(decorated.partial(own=DAY).expand_kwargs(rows(texts=TEXTS)))
    assert rendered.op_kwargs == {"texts": TEXTS, "own": "today", "default": "today"}


def test_a_row_that_the_dag_file_wrote_is_rendered(xcom):
    mapped = script_task(toolsets=[]).expand_kwargs([xcom({"inputs": {"a": TEXTS}}), {"inputs": {"a": DAY}}])
    assert [xcom.render(mapped, index).inputs["a"] for index in (0, 1)] == [TEXTS, "today"]


def test_a_row_may_replace_a_partial_argument(xcom):
    rows = xcom([{"inputs": {"a": TEXTS}}, {}])
    mapped = script_task(toolsets=[], inputs={"a": DAY}).expand_kwargs(rows, strict=False)
    assert [xcom.render(mapped, index).inputs["a"] for index in (0, 1)] == [TEXTS, "today"]
    assert xcom.pulls == 2


def test_a_path_is_not_rendered(xcom):
    path = ObjectStoragePath("file:///{{ ds }}")
    assert xcom.render(script_task(toolsets=[]).expand_kwargs(xcom([{"inputs": {"a": path}}]))).inputs == {"a": path}


def test_a_template_written_in_a_map_function_is_rendered(xcom):
    rows = xcom([TEXTS[0]]).map(lambda text: {"inputs": {"a": [text, f"Is {text}?", "On {{ ds }}", DAY]}})
    rendered = xcom.render(script_task(toolsets=[]).expand_kwargs(rows))
    assert rendered.inputs["a"] == ["{{ 6 * 7 }}", "Is {{ 6 * 7 }}?", "On today", "today"]


@pytest.mark.parametrize(("text", "warned"), [("{{ 6 * 7 }}", True), ("plain", False)])
def test_the_log_tells_of_a_template_that_was_left(xcom, monkeypatch, text, warned):
    lines = []
    monkeypatch.setattr(AgentWorkflowOperator, "log", SimpleNamespace(warning=lambda *line: lines.append(line)))
    xcom.render(script_task(toolsets=[]).expand_kwargs(xcom([{"inputs": {"a": text}}])))
    assert [line[1] for line in lines] == ["inputs"] * warned


class Dated(AgentWorkflowOperator):
    def __init__(self, *, claim, **kwargs):
        super().__init__(inputs={**claim, "day": DAY}, **kwargs)


@pytest.mark.parametrize("how", ["expand", "expand_kwargs"])
def test_a_subclass_that_rearranges_its_arguments(xcom, how):
    partial, claim = script_task(Dated, toolsets=[]), {"texts": TEXTS}
    mapped = partial.expand(claim=xcom([claim])) if how == "expand" else partial.expand_kwargs(xcom([{"claim": claim}]))
    assert xcom.render(mapped).inputs == {"texts": TEXTS, "day": "today"}


def agents(name):
    return [AgentCoreToolset(tool_name="ask", description="d", agent_runtime_arn="arn", aws_conn_id=name or DAY)]


@pytest.mark.parametrize(("name", "conn_id"), [("{{ 6 * 7 }}", "{{ 6 * 7 }}"), ("", "today")])
@pytest.mark.parametrize("how", ["expand", "expand_kwargs"])
def test_a_toolset_that_is_built_from_an_xcom(xcom, how, name, conn_id):
    if how == "expand":
        mapped = script_task().expand(toolsets=xcom([name]).map(agents))
    else:
        mapped = script_task().expand_kwargs(xcom([name]).map(lambda name: {"toolsets": agents(name)}))
    assert xcom.render(mapped).toolsets[0].tool.conn_id == conn_id
