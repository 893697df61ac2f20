"""A real Dag's tasks, with their real toolsets swapped for fakes."""

import pytest
from airflow.sdk import DAG, task
from airflow.sdk.exceptions import AirflowFailException
from pydantic_ai import Agent, FunctionToolset

from airflow_managed_agents import AgentWorkflowOperator, WorkflowTool
from airflow_managed_agents.exceptions import TransientAgentError
from airflow_managed_agents.testing import Fail, FakeAgent, run_task
from airflow_managed_agents.toolsets.agentcore import AgentCoreToolset
from airflow_managed_agents.workflow.errors import UnknownOutcome


def real(name, **options):
    return AgentCoreToolset(tool_name=name, description="Real.", agent_runtime_arn="{{ var.value.arn }}", **options)


def double(n: int) -> int:
    return 2 * n


analyst = real("ask", replayable=True, output_type=list[int])
desk = real("ticket", at_most_once=True)

with DAG("kit", params={"region": "north"}) as dag:

    @task
    def fetch():
        return ["real"]

    @task.agent_workflow(toolsets=[analyst])
    async def decorated(claim, note, ds=None, *, ask):
        return [claim, note, ds, await ask(claim)]

    claims = fetch()
    AgentWorkflowOperator(
        task_id="review",
        toolsets=[analyst, desk],
        durable=True,
        inputs={"claims": claims, "region": "{{ params.region }}"},
        script="[region, [await ask(c) for c in claims], await ticket(region)]",
    )
    called = decorated(claims, "on {{ ds }}")
    decorated.override(task_id="each").partial(note="n").expand(claim=claims)
    AgentWorkflowOperator.partial(task_id="mapped", toolsets=[analyst], script="await ask(p)").expand(inputs=claims)
    AgentWorkflowOperator.partial(task_id="scripts", toolsets=[analyst]).expand(script=claims)
    AgentWorkflowOperator(
        task_id="mixed",
        toolsets=[
            WorkflowTool(real("inner"), name="renamed"),
            real("wrapped").prefixed("p"),
            Agent(name="local"),
            FunctionToolset([double]),
        ],
        script="[await renamed('a'), await p_wrapped(prompt='b'), await local('c'), await double(2)]",
    )


def review(fakes, **options):
    return run_task(dag.get_task("review"), fakes, inputs={"claims": ["{{ a }}", "b"]}, **options)


def test_the_fakes_take_on_the_output_type_and_the_dag_is_left_alone():
    ask = FakeAgent("ask", '["1"]')
    assert review([ask, FakeAgent("ticket", "T-1")]) == ["north", [[1], [1]], "T-1"]
    assert ask.prompts == ["{{ a }}", "b"]
    assert dag.get_task("review").toolsets == [analyst, desk]
    assert dag.get_task("review").inputs["region"] == "{{ params.region }}"


def test_the_fakes_take_on_the_modes():
    ask = FakeAgent("ask", ["[1]", Fail.OUTAGE, "[2]"])
    with pytest.raises(UnknownOutcome):
        review([ask, ticket := FakeAgent("ticket", Fail.OUTAGE)], retries=5)
    assert (ask.prompts, ticket.prompts) == (["{{ a }}", "b", "b"], ["north"])


@pytest.mark.parametrize(("failure", "error"), [(Fail.OUTAGE, TransientAgentError), ("no", AirflowFailException)])
def test_the_error_is_the_one_that_airflow_would_get(failure, error):
    with pytest.raises(error):
        review([FakeAgent("ask", [failure, "[1]"]), FakeAgent("ticket")])


@pytest.mark.parametrize(
    ("which", "options", "result"),
    [
        (called, {"inputs": {"claim": "c"}, "context": {"ds": "today"}}, ["c", "on today", "today", [1]]),
        (dag.get_task("each"), {"inputs": {"claim": "c"}}, ["c", "n", None, [1]]),
        (dag.get_task("mapped"), {"inputs": {"p": "c"}}, [1]),
        (dag.get_task("scripts"), {"expanded": {"script": "await ask('c')"}}, [1]),
    ],
    ids=["decorated", "decorated and mapped", "mapped", "mapped over another argument"],
)
def test_every_kind_of_task(which, options, result):
    assert run_task(which, [ask := FakeAgent("ask", [[1]])], **options) == result
    assert ask.prompts == ["c"]


def test_every_kind_of_agent_is_swapped_and_a_function_runs():
    fakes = [FakeAgent(name) for name in ("renamed", "wrapped", "local")]
    assert run_task(dag.get_task("mixed"), fakes) == ["renamed(a)", "wrapped(b)", "local(c)", 4]


@pytest.mark.parametrize(
    ("task_id", "names", "inputs", "message"),
    [
        ("review", ["ask"], {"claims": []}, r"real agent would be called. Add FakeAgent\('ticket'\)"),
        ("mixed", ["renamed", "local"], {}, "'wrapped' has no fake"),
        ("mixed", ["renamed", "wrapped"], {}, "'local' has no fake"),
        ("review", ["ask", "ticket", "tikcet"], {"claims": []}, "No agent is named 'tikcet'.*ask, ticket"),
        ("review", ["ask", "ask"], {"claims": []}, "same tool name"),
        ("review", ["ask", "ticket"], {}, "'claims' comes from an XCom"),
        ("decorated", ["ask"], {"claim": "c", "clam": 1}, "no parameter 'clam'"),
        ("each", ["ask"], {}, "expanded over 'claim'"),
        ("mapped", ["ask"], {}, "expanded over 'inputs'"),
        ("scripts", ["ask"], {}, r"expanded=\{'script'"),
        ("fetch", [], {}, "not a workflow task"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(task_id, names, inputs, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run_task(dag.get_task(task_id), [FakeAgent(name) for name in names], inputs=inputs)


@pytest.mark.parametrize("limited", [lambda **o: real("ask", **o), lambda **o: WorkflowTool(real("ask"), **o)])
def test_a_rate_limit_holds_only_for_a_fake_with_a_quota(limited):
    def both(rate):
        script = "[await ask(p) for p in 'ab']"
        return AgentWorkflowOperator(task_id="t", toolsets=[limited(rate_limit=rate)], script=script, throttle_wait=0)

    assert run_task(both("1/h"), [FakeAgent("ask")]) == ["ask(a)", "ask(b)"]
    assert run_task(both("1/s"), [FakeAgent("ask", quota="1/s")]) == ["ask(a)", "ask(b)"]


def payload_task(script, **options):
    with DAG("payloads"):
        return AgentWorkflowOperator(task_id="one", toolsets=[real("ask", **options)], script=script)


def test_a_fake_runs_the_real_toolsets_build_payload():
    one = payload_task(
        "await ask('a', data={'n': 1}, files=['s3://b/k'])",
        build_payload=lambda call: {"input": call.prompt, "docs": list(call.files), **call.data},
    )
    run_task(one, [ask := FakeAgent("ask")])
    assert ask.calls[0].payload == {"input": "a", "docs": ["s3://b/k"], "n": 1}


@pytest.mark.parametrize(
    ("arguments", "build_payload", "said"),
    [
        ("", lambda call: {"input": call.promt}, "build_payload failed .*promt"),
        (", data={'n': 1}", lambda call: {"input": call.prompt}, "does not read call.data"),
        (", files=['s3://b/k']", lambda call: {"input": call.prompt}, "does not read call.files"),
        (", data={'prompt': 'b'}", None, "field named 'prompt'"),
        (", files=['s3://b/k']", None, "no place for files"),
    ],
)
def test_a_fake_meets_the_real_toolsets_refusals(arguments, build_payload, said):
    with pytest.raises(AirflowFailException, match=said):
        run_task(payload_task(f"await ask('a'{arguments})", build_payload=build_payload), [ask := FakeAgent("ask")])
    assert not ask.calls
