"""What can stand in ``toolsets``, and the options on it."""

import threading

import pytest
from airflow.providers.common.ai.managed_agents.base import ManagedAgentRef
from airflow.providers.common.ai.toolsets.managed_agent import BaseManagedAgentToolset as CommonToolset
from pydantic import BaseModel
from pydantic_ai import Agent, FunctionToolset, ModelResponse, ModelRetry, TextPart
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.models.function import FunctionModel

from airflow_managed_agents import AgentRejected, Workflow, WorkflowTool
from airflow_managed_agents.exceptions import TerminalAgentError
from airflow_managed_agents.testing.fake_agent import FakeAgent
from airflow_managed_agents.workflow.errors import ScriptError, WorkflowError
from tests.support.tries import Task


class Claim(BaseModel):
    number: int
    total: float


def lookup(number: int, scale: float = 1.0) -> Claim:
    """Finds a claim."""
    if number < 0:
        raise ModelRetry("no such claim")
    return Claim(number=number, total=number * scale)


def counting_agent(**options):
    def model(messages, info):
        return ModelResponse([TextPart(f"turn {len(messages) // 2 + 1}")])

    return Agent(FunctionModel(model), **options)


def test_a_function_toolset():
    source = "[await lookup(2, scale=1.5), await lookup(number=3, key='three')]"
    result = Workflow(source, toolsets=[FunctionToolset([lookup])]).run_sync()
    assert result == [{"number": 2, "total": 3.0}, {"number": 3, "total": 3.0}]


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("await lookup(-1)", AgentRejected, "other: no such claim"),
        ("await lookup('x')", ScriptError, r"(?s)number: Input should be a valid integer.*No call was made"),
        ("await lookup(numbr=1)", ScriptError, "No call was made"),
    ],
)
def test_a_function_tools_failures(source, error, message):
    with pytest.raises(error, match=message):
        Workflow(source, toolsets=[FunctionToolset([lookup])]).run_sync()


def test_a_set_is_the_same_argument_whatever_order_a_process_has_it_in():
    def tag(labels: list[str]) -> list[str]:
        return labels

    labels = [f"label {number}" for number in range(20)]
    assert Workflow("await tag(set(labels))", toolsets=[FunctionToolset([tag])]).run_sync({"labels": labels}) == sorted(
        labels
    )


def test_blocking_functions_run_as_many_at_once_as_max_concurrency_allows():
    everyone = threading.Barrier(100, timeout=30)

    def meet() -> int:
        return everyone.wait()

    source = "import asyncio\nsorted(await asyncio.gather(*[meet() for _ in range(100)]))"
    assert Workflow(source, toolsets=[FunctionToolset([meet])], max_concurrency=100).run_sync() == list(range(100))


def test_a_tools_own_key_parameter_is_its_own():
    def get(key: str) -> str:
        return key.upper()

    assert Workflow("await get(key='a')", toolsets=[FunctionToolset([get])]).run_sync() == "A"


def test_a_tool_that_needs_approval_is_never_run():
    toolset = FunctionToolset([lookup])
    with pytest.raises(TerminalAgentError, match="wants approval"):
        Workflow("await lookup(1)", toolsets=[toolset.approval_required()]).run_sync()
    with pytest.raises(WorkflowError, match="needs approval"):
        Workflow("await lookup(1)", toolsets=[FunctionToolset([lookup], requires_approval=True)]).run_sync()


def test_a_local_agent_holds_conversations_and_reports_tokens():
    source = """
        import asyncio
        await asyncio.gather(*[local("hi", conversation=c) for c in ("a", "a", "b", None, "a", None)])
    """
    events = []
    result = Workflow(source, toolsets=[counting_agent(name="local")], on_event=events.append).run_sync()
    assert result == ["turn 1", "turn 2", "turn 1", "turn 1", "turn 3", "turn 1"]
    assert all(event.output_tokens for event in events if event.kind == "call_answered")


def test_shared_makes_one_conversation():
    tool = WorkflowTool(counting_agent(), name="local", shared=True)
    assert Workflow("[await local('a'), await local('b')]", toolsets=[tool]).run_sync() == ["turn 1", "turn 2"]
    with pytest.raises(WorkflowError, match="cannot be shared"):
        Workflow("1", toolsets=[FakeAgent("ask", shared=True)]).run_sync()


@pytest.mark.parametrize(("status", "raised"), [(401, TerminalAgentError), (503, ModelHTTPError)])
def test_a_local_agents_model_errors_are_sorted(status, raised):
    def model(messages, info):
        raise ModelHTTPError(status, "m")

    with pytest.raises(raised):
        Workflow("await local('a')", toolsets=[Agent(FunctionModel(model), name="local")]).run_sync()


def test_output_type_gives_the_script_plain_data():
    agent = FakeAgent("ask", ['```json\n{"number": "7", "total": 1}\n```', "sorry"], output_type=Claim)
    source = "a = await ask('q')\ntry:\n    await ask('q')\nexcept AgentRejected as e:\n    b = str(e)\n[a, b]"
    claim, rejection = Workflow(source, toolsets=[agent]).run_sync()
    assert claim == {"number": 7, "total": 1.0}
    assert rejection.startswith("bad_output: ")


def test_rename_and_when():
    prod, test = FakeAgent("prod"), FakeAgent("test")
    toolsets = [
        WorkflowTool(prod, name="ask", when=lambda inputs: inputs["live"]),
        WorkflowTool(test, name="ask", when=lambda inputs: not inputs["live"]),
    ]
    assert Workflow("await ask('a')", toolsets=toolsets).run_sync({"live": False}) == "test(a)"
    assert Workflow("await ask('a') if live else 0", toolsets=toolsets[:1]).run_sync({"live": False}) == 0
    with pytest.raises(ScriptError, match="ask is not available in this run"):
        Workflow("await ask('a')", toolsets=toolsets[:1]).run_sync({"live": False})
    assert prod.prompts == []


def test_a_withheld_function_may_still_be_named():
    withheld = WorkflowTool(FunctionToolset([lookup]), when=lambda inputs: False)
    assert Workflow("await lookup(1) if live else 0", toolsets=[withheld]).run_sync({"live": False}) == 0


def test_a_functions_result_is_never_its_repr():
    def rows():
        return object()

    with pytest.raises(TerminalAgentError, match="cannot be JSON"):
        Workflow("await rows()", toolsets=[FunctionToolset([rows])]).run_sync()


def test_a_wrapper_cannot_hide_an_agent_from_replay():
    with pytest.raises(WorkflowError, match="cannot be at_most_once or shared inside PrefixedToolset"):
        Task("1", [WorkflowTool(FakeAgent("ticket").prefixed("jira"), at_most_once=True)]).run()
    task = Task("await ask('a')", [])
    for name in ("old", "new"):
        task.toolsets = [WorkflowTool(FakeAgent(name).renamed({"ask": name}), replayable=True)]
        assert task.run() == f"{name}(a)"


def test_a_local_agent_with_another_output_type_is_asked_again():
    task = Task("await local('a')", [])
    for output_type in (str, list[int]):
        task.toolsets = [WorkflowTool(Agent("test", output_type=output_type), name="local", replayable=True)]
        assert isinstance(task.run(), str) == (output_type is str)


def test_only_a_managed_agents_own_replayable_counts():
    class Common(CommonToolset):
        agent_ref = ManagedAgentRef("p", "n")
        replayable = True

        def invoke_sync(self, prompt):
            return prompt

    writes = FunctionToolset([lookup])
    writes.replayable = True
    events = []
    Workflow("await common('a')", toolsets=[Common(tool_name="common"), writes], on_event=events.append).run_sync()
    assert {name: info["mode"] for name, info in events[0].tools.items()} == {
        "common": "replayable",
        "lookup": "default",
    }


@pytest.mark.parametrize(
    ("toolsets", "message"),
    [
        ([FakeAgent("ask"), FakeAgent("ask")], "Two tools are named 'ask'"),
        ([FakeAgent("lookup"), FunctionToolset([lookup])], "Two tools are named 'lookup'"),
        ([FakeAgent("ask-me")], "not a Python identifier"),
        ([counting_agent()], "needs a name"),
        ([lookup], "FunctionToolset"),
        (FakeAgent("ask"), "must be a list"),
        ([FakeAgent("ask", at_most_once=True)], "durable=True"),
        ([FakeAgent("ask", at_most_once=True).prefixed("p")], "durable=True"),
        ([WorkflowTool(FunctionToolset([]), name="x")], "for one tool"),
    ],
)
def test_bad_toolsets(toolsets, message):
    with pytest.raises((ValueError, TypeError, WorkflowError, TerminalAgentError), match=message):
        Workflow("1", toolsets=toolsets).run_sync()


@pytest.mark.parametrize(
    "option",
    [
        {"max_calls": -1},
        {"max_calls": "7"},
        {"max_concurrency": 0},
        {"max_tokens": 0},
        {"throttle_wait": float("nan")},
        {"max_failures": 1.5},
        {"on_event": "print"},
        {"resource_limits": {"max_memry": 1}},
        {"resource_limits": {"max_duration_secs": 0}},
        {"resource_limits": "none"},
    ],
    ids=str,
)
def test_a_bad_option_is_named(option):
    with pytest.raises((ValueError, TypeError), match=next(iter(option))):
        Workflow("1", toolsets=[], **option)
