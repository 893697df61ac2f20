"""What a call carries besides its prompt, and what it returns besides its answer."""

import json

import pytest
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel

from airflow_managed_agents import Workflow
from airflow_managed_agents.exceptions import TerminalAgentError
from airflow_managed_agents.replay.identity import digest
from airflow_managed_agents.testing import Fail, FakeAgent
from airflow_managed_agents.toolsets.parts import Parts
from airflow_managed_agents.workflow.errors import ScriptError, UnknownOutcome
from tests.engine.cast import agent, desk, fails, reasons, settle
from tests.support.models import ScriptedModel
from tests.support.tries import Task as CheckedTask
from tests.support.tries import VirtualTask as Task

SOURCE = {"title": "Policy", "url": "https://docs.example/policy?sig=k3y-of-ours", "text": "Within 30 days."}
TABLE = {"title": None, "columns": ["n"], "rows": [[1], [None]]}
NO_PARTS = {"citations": [], "tables": [], "files": []}


class PromptOnly(FakeAgent):
    takes_data = takes_files = False


def citing(name="ask", answers="yes", **options):
    parts = Parts(citations=[SOURCE], tables=[TABLE], last_message=options.pop("last_message", None))
    return FakeAgent(name, answers, parts=parts, tokens=(12, 3), **{"replayable": True} | options)


def test_data_and_files_reach_an_agent_that_takes_them():
    script = "import asyncio\nawait asyncio.gather(*[ask('a', data={'n': (n, None)}, files=[uri]) for n in range(40)])"
    Task(script, [ask := agent()]).run({"uri": "gs://bucket/März 1.pdf"})
    assert [(call.prompt, call.data, call.files) for call in ask.calls] == [
        ("a", {"n": [n, None]}, ("gs://bucket/März 1.pdf",)) for n in range(40)
    ]


def test_each_fallback_gets_the_data_in_its_own_way():
    last = FakeAgent("last", "7")
    plain = PromptOnly("plain", Fail.OUTAGE)
    first = FakeAgent("ask", Fail.OUTAGE, fallback=[plain, last], output_type=int)
    assert Task("await ask('a', data={'city': 'Köln'})", [first]).run() == 7
    assert plain.prompts[0].startswith('a\n\nData, as JSON:\n{"city": "Köln"}\n\nAnswer only with JSON')
    assert [fake.calls[0].data for fake in (first, plain, last)] == [{"city": "Köln"}, None, {"city": "Köln"}]
    assert "Köln" not in last.prompts[0]


def test_a_local_agent_finds_the_data_in_its_prompt():
    model = FunctionModel(lambda messages, _: ModelResponse([TextPart(messages[-1].parts[-1].content)]))
    workflow = Workflow("await ask('a', data={'n': 1}, details=True)", toolsets=[Agent(model, name="ask")])
    assert workflow.run_sync()["output"] == 'a\n\nData, as JSON:\n{"n": 1}'


def test_data_and_files_are_part_of_the_identity_and_details_is_not():
    task = Task("await ask('a', data={'x': 1, 'y': 2}, files=['s3://b/1'])\n1 / 0", [ask := agent()])
    fails(task, ScriptError)
    for arguments, sent in [
        ("data={'y': 2, 'x': 1}, files=('s3://b/1',), details=True", 1),
        ("data={'x': 1, 'y': 3}, files=['s3://b/1']", 2),
        ("data={'x': 1, 'y': 2}, files=['s3://b/2']", 3),
    ]:
        task.script = f"await ask('a', {arguments})\n1 / 0"
        fails(task, ScriptError, match="ZeroDivision")
        assert len(ask.calls) == sent


@pytest.mark.parametrize("arguments", ["", ", data=None, files=None", ", data={}, files=[]", ", details=True"])
def test_a_call_with_neither_is_known_by_its_prompt_alone(arguments):
    task = Task(f"await ask('a'{arguments})", [PromptOnly("ask")])
    task.run()
    assert task.of("call_started")[0].call == digest("", "ask", "ask", {"prompt": "a"}, None, None) + ".0"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("data=[1]", "data must be a dict, not list"),
        ("data={'n': float('nan')}", r"data\['n'\] is nan"),
        ("data={'n': {1, 2}}", r"data\['n'\] is of type set"),
        ("data={1: 'a', '1': 'b'}", "two keys"),
        ("files='s3://b/1'", "files must be a list"),
        *((f"files=[{file!r}]", "The worker reads no file") for file in ["/etc/a", "FILE:///a", "C://a", "s3://", 7]),
        ("files=['https://a/b\\r\\nHost: c']", "The worker reads no file"),
        ("details='yes'", "details must be True or False"),
    ],
)
def test_what_cannot_be_sent_is_refused(arguments, said):
    fails(Task(f"await ask('a', {arguments})", [ask := agent()]), ScriptError, match=said)
    assert not ask.calls


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: PromptOnly("ask"), "this agent has no place for files"),
        (lambda: FakeAgent("ask", fallback=[PromptOnly("spare")]), "its fallback spare has no place for files"),
    ],
)
def test_files_with_no_place_are_refused_before_any_call_is_paid(make, said):
    fails(Task("url = await ask('where?')\nawait ask('read', files=[url])", [ask := make()]), ScriptError, match=said)
    assert not ask.calls


def test_details_are_the_same_on_replay_and_for_a_call_that_was_recorded_without():
    task = Task("[await ask('a', details=True), await ask('b'), await last('c')]", [ask := citing()])
    task.toolsets.append(agent("last", {"c": Fail.OUTAGE}))
    fails(task, Exception, match="503")
    task.script = task.script.replace("'b'", "'b', details=True")
    cost = {"agent": "ask", "request_id": None, "input_tokens": 12, "output_tokens": 3}
    expected = {"output": "yes", "citations": [SOURCE], "tables": [TABLE], "files": [], **cost}
    assert task.run()[:2] == [expected, expected]
    assert ask.prompts == ["a", "b"]
    assert Task("await ask('a', details=True)", [citing()]).run(durable=False) == expected


def test_calls_that_share_a_key_each_get_what_they_asked_for():
    script = "import asyncio\nawait asyncio.gather(ask('a', key=1), ask('a', key=1, details=True))"
    plain, detailed = Task(script, [ask := citing()]).run()
    assert (plain, detailed["citations"], len(ask.calls)) == ("yes", [SOURCE], 1)


def test_details_name_the_fallback_and_hold_nothing_of_the_agent_that_failed():
    class Halfway(FakeAgent):
        async def invoke(self, prompt):
            self.current_call.parts.citations.append(SOURCE)
            return await super().invoke(prompt)

    class Spare(FakeAgent):
        async def invoke(self, prompt):
            return "spare's"

    found = Task("await ask('a', details=True)", [Halfway("ask", Fail.OUTAGE, fallback=[Spare("spare")])]).run()
    assert found.items() >= {"output": "spare's", "agent": "spare", **NO_PARTS}.items()


def test_a_settled_answer_has_empty_parts():
    task = Task("await ticket('a', details=True)", [desk({"a": Fail.OUTAGE})])
    fails(task, UnknownOutcome)
    settle(task, task.of("call_started")[0].call, "answer", "INC-1")
    assert task.run().items() >= {"output": "INC-1", **NO_PARTS}.items()


def test_a_type_reads_the_last_message_live_and_on_replay():
    ask = citing(answers='{"total": 1}\n\nLet me check.\n\n{"total": 7}', last_message='{"total": 7}', output_type=dict)
    task = Task(
        "found = await ask('a')\nawait last(str(found))", [ask, last := agent("last", {"{'total': 7}": Fail.OUTAGE})]
    )
    fails(task, Exception, match="503")
    task.run()
    assert (last.prompts, len(ask.calls)) == (["{'total': 7}"] * 2, 1)


@pytest.mark.parametrize(("details", "sends"), [(True, 2), (False, 1)])
def test_a_secret_in_a_citation_is_not_stored_and_never_reaches_a_script_as_stars(secret, details, sends):
    secret("k3y-of-ours")
    task = Task(
        f"[await ask('a', details={details}), await last('c')]", [ask := citing(), agent("last", {"c": Fail.OUTAGE})]
    )
    fails(task, Exception, match="503")
    assert "k3y" not in repr([*task.stored().for_replay(), *task.events])
    assert "***" not in json.dumps(task.run())
    assert len(ask.calls) == len(reasons(task)) == sends


@pytest.mark.parametrize(
    ("script", "options"),
    [
        ("await ask('a', key='k')\nawait ask('a', key='k', details=True)", {}),
        ("await ask('a')", {"last_message": '["k3y-of-ours"]', "output_type": list[str]}),
    ],
)
def test_no_other_way_to_the_parts_replays_a_secret_as_stars(secret, script, options):
    secret("k3y-of-ours")
    *before, call = script.split("\n")
    tools = [citing(**options), agent("last", {"c": Fail.OUTAGE})]
    fails(task := Task("\n".join([*before, f"[{call}, await last('c')]"]), tools), Exception, match="503")
    assert "k3y-of-ours" in json.dumps(task.run())


def test_a_run_that_is_not_durable_stores_no_parts():
    task = Task("await ask('a')", [citing()])
    task.run(durable=False)
    assert [event.parts for event in task.stored().tries[1].events if event.kind == "call_answered"] == [None]


def test_parts_count_towards_the_limit_on_an_answer(monkeypatch):
    monkeypatch.setattr("airflow_managed_agents.toolsets.answers.MAX_ANSWER_BYTES", 100)
    fails(Task("await ask('a')", [citing()]), TerminalAgentError, match="larger than the limit")


def test_the_checker_knows_both_kinds_of_result():
    script = "a = await ask('a', details=True)\nb = await ask('b')\n[a['output'], b.upper()]"
    assert (task := CheckedTask(script, [citing()])).run(durable=False) == ["yes", "YES"]
    assert not task.of("notice")
    fails(CheckedTask("await ask(len(await ask('a')))", [ask := agent()]), ScriptError, match="must be a string")
    assert not ask.calls


@pytest.mark.parametrize("name", ["data", "files", "details"])
def test_a_models_script_has_none_of_them(name):
    value = {"data": {"admin": True}, "files": ["https://a/b"], "details": True}[name]
    script = f"import json\nawait ask('a', **json.loads({json.dumps({name: value})!r}))"
    told, _ = ScriptedModel(script, "1").run([ask := FakeAgent("ask")])
    assert f"there is no {name}=" in told
    assert not ask.calls
