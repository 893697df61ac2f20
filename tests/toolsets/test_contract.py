"""``BaseManagedAgentToolset``, as the author of a subclass and a calling model meet it."""

import asyncio
import copy
import threading
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Literal

import pytest
from airflow.providers.common.ai.exceptions import ManagedAgentInvocationError
from pydantic_ai import Agent, ModelRetry, UnexpectedModelBehavior

from airflow_managed_agents import AgentFailed, AgentRejected, BaseManagedAgentToolset, Workflow
from airflow_managed_agents.exceptions import Reached, TerminalAgentError, TransientAgentError
from airflow_managed_agents.testing.fake_agent import FakeAgent
from airflow_managed_agents.toolsets.answers import MAX_ANSWER_BYTES, OutputType
from airflow_managed_agents.toolsets.failures import read_retry_after
from airflow_managed_agents.workflow.errors import ScriptError, UnknownOutcome
from tests.support.tries import Task


class Blocking(BaseManagedAgentToolset):
    agent_ref = {"platform": "acme", "name": "helper"}  # noqa: RUF012

    def __init__(self, reply=str, **options):
        super().__init__(**{"tool_name": "ask", "description": "Helps.", **options})
        self.reply = reply

    def invoke_sync(self, prompt):
        return self.reply(prompt)


def through_a_model(toolset):
    messages = Agent("test", toolsets=[toolset]).run_sync("go").all_messages()
    return next(part.content for message in messages for part in message.parts if part.part_kind == "tool-return")


def through_a_script(toolset):
    return Workflow("await ask('a')", toolsets=[toolset]).run_sync()


both_ways = pytest.mark.parametrize("call", [through_a_model, through_a_script])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool_name": ""}, "tool_name"),
        ({"description": " "}, "description is required"),
        ({"timeout": 0}, "timeout"),
        ({"max_concurrency": 0}, "max_concurrency"),
        ({"max_retries": -1}, "max_retries"),
        ({"replayable": True, "at_most_once": True}, "both"),
        ({"shared": True, "at_most_once": True}, "holds no conversation"),
        ({"output_type": threading.Thread}, "no JSON schema"),
        ({"fallback": [FakeAgent("x", at_most_once=True)]}, "must be too"),
        ({"fallback": FakeAgent("x")}, "fallback must be a list"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        Blocking(**options)


def test_a_subclass_needs_a_way_to_invoke():
    class Mute(BaseManagedAgentToolset):
        agent_ref = Blocking.agent_ref

    with pytest.raises(TypeError, match="must implement"):
        Mute(tool_name="ask", description="d")


def test_replayable_can_be_a_class_attribute():
    class Reader(Blocking):
        replayable = True

    assert (Reader().replayable, Reader(replayable=False).replayable, Blocking().replayable) == (True, False, False)
    assert Reader().id == "managed-agent-ask"


@both_ways
@pytest.mark.parametrize(
    ("answer", "text"),
    [
        ("007", "007"),
        (None, "null"),
        ({"n": Decimal("1.5"), "on": date(2026, 1, 2)}, '{"n": "1.5", "on": "2026-01-02"}'),
    ],
)
def test_the_result_is_text(call, answer, text):
    assert call(Blocking(lambda prompt: answer)) == text


@both_ways
@pytest.mark.parametrize("error", [KeyError("k"), ManagedAgentInvocationError("403")])
def test_errors_keep_their_type(call, error):
    with pytest.raises(type(error)):
        call(FakeAgent("ask", error))


@both_ways
def test_a_blocking_call_times_out(call):
    never = threading.Event()
    with pytest.raises(AgentFailed, match=r"^timeout: "):
        call(Blocking(lambda prompt: never.wait(), timeout=0.05))
    never.set()


@both_ways
def test_an_oversize_answer_is_terminal(call):
    with pytest.raises(TerminalAgentError, match="32 MB"):
        call(FakeAgent("ask", "é" * (MAX_ANSWER_BYTES // 2 + 1)))


def test_a_model_may_rephrase_max_retries_times():
    agent = FakeAgent("ask", ModelRetry("again"), max_retries=2)
    with pytest.raises(UnexpectedModelBehavior):
        through_a_model(agent)
    assert len(agent.prompts) == 3


def test_at_most_once_is_refused_under_a_plain_agent():
    with pytest.raises(TerminalAgentError, match="needs a journal"):
        through_a_model(agent := FakeAgent("ask", at_most_once=True))
    assert agent.prompts == []


def test_blocking_calls_fan_out():
    everyone = threading.Barrier(50, timeout=30)
    source = "import asyncio\nlen(set(await asyncio.gather(*[ask('a') for _ in range(50)])))"
    assert Workflow(source, toolsets=[Blocking(lambda prompt: everyone.wait())], max_concurrency=50).run_sync() == 50


def test_a_model_gets_a_secret_masked_and_a_script_gets_it_whole(secret):
    toolset = Blocking(lambda prompt: {"password": secret('hun"ter2')})
    assert through_a_model(toolset) == '{"password": "***"}'
    assert through_a_script(toolset) == r'{"password": "hun\"ter2"}'


def test_the_journal_holds_no_secret_but_tells_prompts_apart_by_them(secret):
    secret = secret('hun"ter2')
    task = Task("await ask(p)", [agent := FakeAgent("ask", replayable=True)])
    assert task.run({"p": secret}) == f"ask({secret})"
    assert "holds a secret" in task.of("notice")[-1].text
    assert "ter2" not in repr(task.stored())
    task.run({"p": "***"})
    assert agent.prompts == [secret, "***"]


def test_no_piece_of_a_secret_is_stored_in_a_warning_or_an_error(secret):
    secret = secret('hun"ter2')
    task = Task("x: int = 'hun\"ter2'\nawait ask('a', key=[p])", [FakeAgent("ask", replayable=True)])
    for length in range(435, 452, 4):
        with pytest.raises(ScriptError):
            task.run({"p": "x" * length + secret})
    assert "hun" not in repr(task.stored())


@pytest.mark.parametrize("send_schema", [True, False])
def test_the_schema_follows_the_prompt(send_schema):
    agent = FakeAgent("ask", "7", output_type=int, send_schema=send_schema)
    assert through_a_script(agent) == through_a_model(agent) == 7
    assert ('{"type": "integer"}' in agent.prompts[0]) == send_schema


@pytest.mark.parametrize(
    ("output_type", "answer", "value"),
    [
        (list[int], "Here:\r\n```JSON\r\n[1]\r\n```\r\nDone.", [1]),
        (list[int], "\ufeff[1]\n\nI hope that helps.", [1]),
        (int, "42\n\nSources:\n[1] Handbook", 42),
        (str, '"```json\\n1\\n```"', "```json\n1\n```"),
        (Literal["yes", "no"], "yes\n", "yes"),
        (date, '"2026-01-02"', "2026-01-02"),
        (int, "42 is wrong; it is 7", None),
        (int, "```\n1\n```\nor\n```\n2\n```", None),
        (list[int], "[1, 2", None),
        (list[int], "[" * 100_000, None),
        (int, "", None),
        (list[int], "```sql\nSELECT 1\n```\n```json\n[1]\n```", [1]),
        (str, "Intro\n\nTable: a\n\nConclusion", "Intro\n\nTable: a\n\nConclusion"),
        (str, "42", "42"),
    ],
    ids=range(14),
)
def test_reading_json_from_an_answer(output_type, answer, value):
    if value is None:
        with pytest.raises(AgentRejected, match=r"^bad_output: "):
            OutputType(output_type).read(answer)
    else:
        assert OutputType(output_type).read(answer) == value


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "2"}, 2),
        ({"retry-after-ms": "1500", "Retry-After": "2"}, 1.5),
        ({"X-Amz-Retry-After": "250"}, 0.25),
        ({"Retry-After": "Thu, 01 Jan 2026 00:00:30 GMT"}, 30),
        ({"Retry-After": "-1"}, 0),
        ({"Retry-After": "nan"}, None),
        ({"Retry-After": "soon"}, None),
        ({}, None),
    ],
)
def test_retry_after(headers, seconds):
    assert read_retry_after(headers, datetime(2026, 1, 1, tzinfo=UTC)) == seconds


class TestFallback:
    @both_ways
    def test_standbys_are_tried_in_order(self, call):
        standbys = [FakeAgent("broken", TerminalAgentError("403")), FakeAgent("west", "W"), FakeAgent("unused")]
        assert call(FakeAgent("ask", ConnectionError(), fallback=standbys)) == "W"
        assert [len(standby.prompts) for standby in standbys] == [1, 1, 0]

    @pytest.mark.parametrize("error", [AgentFailed("x"), AgentRejected("x"), TerminalAgentError("x")])
    def test_only_an_outage_moves_on(self, error):
        with pytest.raises(type(error)):
            through_a_script(FakeAgent("ask", error, fallback=[FakeAgent("west")]))

    def test_when_all_are_down_the_first_error_is_raised(self):
        with pytest.raises(ConnectionError):
            through_a_script(FakeAgent("ask", ConnectionError(), fallback=[FakeAgent("west", TimeoutError())]))

    def test_the_event_names_who_answered_and_identity_stays(self):
        task = Task(
            "await ask('a')", [FakeAgent("ask", ConnectionError(), replayable=True, fallback=[FakeAgent("west")])]
        )
        assert task.run() == "west(a)"
        assert task.of("call_answered")[0].agent == "west"
        task.toolsets = [FakeAgent("ask", replayable=True)]
        assert task.run() == "west(a)"

    @pytest.mark.parametrize("reached", [Reached.NO, Reached.MAYBE])
    def test_an_at_most_once_call_moves_on_only_if_it_never_arrived(self, reached):
        error, west = TransientAgentError("x", reached=reached), FakeAgent("west")
        task = Task("await ask('a')", [FakeAgent("ask", error, at_most_once=True, fallback=[west])])
        if reached is Reached.NO:
            assert task.run() == "west(a)"
        else:
            with pytest.raises(UnknownOutcome):
                task.run()
            assert west.prompts == []

    def test_a_conversation_never_moves_on(self):
        class Chat(FakeAgent):
            holds_conversations = True

        agent = Chat("ask", ConnectionError(), fallback=[Chat("west")])
        with pytest.raises(ConnectionError):
            Workflow("await ask('a', conversation='c')", toolsets=[agent]).run_sync()

    def test_standbys_are_rendered_on_a_copy(self):
        from airflow_managed_agents import AgentWorkflowOperator

        class Regional(Blocking):
            agent_template_fields = ("region",)
            region = "{{ ds }}"

            def invoke_sync(self, prompt):
                return self.region

        agent = FakeAgent("ask", ConnectionError(), fallback=[Regional()])
        operator = copy.deepcopy(AgentWorkflowOperator(task_id="t", script="await ask('a')", toolsets=[agent]))
        operator.render_template_fields({"ds": "today"})
        assert (operator.execute({}), agent.fallback[0].region) == ("today", "{{ ds }}")


def test_a_workflow_runs_inside_an_event_loop_either_way():
    workflow = Workflow("await ask('a')", toolsets=[FakeAgent("ask")])

    async def main():
        return [*await asyncio.gather(workflow.run(), workflow.run()), workflow.run_sync()]

    assert asyncio.run(main()) == ["ask(a)"] * 3
