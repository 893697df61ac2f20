"""``run_task`` and ``assert_replay_safe`` on a table's task, and on one whose script a model writes."""

from pathlib import Path

import pytest
from airflow.providers.common.ai.hooks.pydantic_ai import PydanticAIHook
from airflow.sdk import DAG, task, task_group

from airflow_managed_agents import AgentForEachOperator, LLMWorkflowOperator
from airflow_managed_agents.testing import Fail, FakeAgent, assert_replay_safe, run_task
from tests.support.dag_agents import agentcore
from tests.support.models import ScriptedModel

ROWS = [{"text": "a"}, {"text": "{{ b }}"}, {"text": "bad"}]
PLACES = {"rows": "in/{{ ds }}.csv", "result_path": "out/{{ ds }}.parquet", "failure_path": "failed.jsonl.gz"}
OUTPUTS = {name: path for name, path in PLACES.items() if name != "rows"}
SCRIPT = "{'answer': await ask(row['text'])}"


@pytest.fixture(autouse=True)
def dag(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        PydanticAIHook, "get_hook", lambda *args, **kwargs: pytest.fail("The real model was asked for.")
    )
    with DAG("d", default_args={"toolsets": [agentcore(replayable=True)], "durable": True}) as dag:
        yield dag


def upstream():
    return task(lambda: None, task_id="up")()


def each(script=SCRIPT, **options):
    return AgentForEachOperator(task_id="t", script=script, **PLACES | options)


def decorated(**options):
    @task.agent_for_each(**options)
    async def t(row, *, ask):
        return {"answer": await ask(row["text"])}

    return t


def grouped():
    made = []
    task_group(group_id="g")(lambda file: made.append(decorated(**OUTPUTS)(rows=file))).expand(file=["a.csv"])
    return made[0]


TABLES = [
    each,
    lambda: each(rows=upstream(), result_path=upstream()),
    lambda: AgentForEachOperator.partial(task_id="t", script=SCRIPT, **OUTPUTS).expand(rows=upstream()),
    lambda: AgentForEachOperator.partial(task_id="t", script=SCRIPT).expand_kwargs([PLACES]),
    lambda: decorated(**PLACES)(),
    lambda: decorated(**OUTPUTS).expand(rows=[[{"text": "one"}], [{"text": "two"}]]),
    lambda: decorated().expand_kwargs(upstream()),
    grouped,
]


@pytest.mark.parametrize("build", TABLES)
def test_a_test_gives_the_rows_and_reads_both_files(build, tmp_path):
    table, ask = build(), FakeAgent("ask", by_prompt={"bad": Fail.REJECTED})
    with pytest.raises(ValueError, match="Give rows="):
        run_task(table, [ask])
    xcom = run_task(table, [ask], rows=ROWS)
    assert (xcom["rows"], xcom["failed"]) == (3, 1)
    assert xcom.results == [{"answer": "ask(a)"}, {"answer": "ask({{ b }})"}]
    assert [(row["text"], row["_error"][:13]) for row in xcom.failures] == [("bad", "AgentRejected")]
    assert list(tmp_path.iterdir()) == []


def test_a_test_can_ask_for_real_files():
    Path("in.csv").write_text("text\na\nb\n")
    ask = FakeAgent("ask", by_prompt={"b": [Fail.OUTAGE, "late"]})
    xcom = run_task(each(), [ask], rows=Path("in.csv"), folder="kept", retries=1)
    assert xcom.results == [{"answer": "ask(a)"}, {"answer": "late"}]
    assert sorted(ask.prompts) == ["a", "b", "b"]
    assert sorted(path.name for path in Path("kept").iterdir()) == ["failures.jsonl.gz", "results.parquet"]


def test_rows_that_the_dag_writes_out_are_used_and_no_failure_file_is_added():
    table = each(rows=[{"text": "bad {{ run_id }}"}], failure_path=None)
    assert run_task(table, [FakeAgent("ask")]).results == [{"answer": "ask(bad test)"}]
    with pytest.raises(Exception, match="content_filter"):
        run_task(table, [FakeAgent("ask", Fail.REJECTED)])


def test_a_table_that_is_safe_to_replay():
    script = "{'ticket': await ticket(await ask(row['text']), key=row['text'])}"
    table = each(script, toolsets=[agentcore(replayable=True), agentcore("ticket", at_most_once=True)])
    fakes = [FakeAgent("ask", by_prompt={"bad": Fail.REJECTED}), FakeAgent("ticket")]
    assert assert_replay_safe(table, fakes, rows=ROWS[::2]).results == [{"ticket": "ticket(ask(a))"}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"script": "{'a': await ask(row['text']), 'n': n}"}, "other files.*\n.*in the results, .*'1'.* became .*'2'"),
        ({"script": "{'a': await ask(row['text'] + n)}"}, "ask is paid again, because its prompt changes"),
        ({"toolsets": [agentcore()]}, "ask is paid again for calls that had finished"),
    ],
)
def test_a_table_that_is_not(options, message):
    table = each(inputs={"n": "{{ ti.try_number }}"}, **options)
    with pytest.raises(AssertionError, match=message):
        assert_replay_safe(table, [FakeAgent("ask")], rows=ROWS[:1])


def test_neither_the_time_in_a_result_nor_another_rows_prompt_is_a_finding():
    script = """
        import datetime, random, uuid
        {"a": await ask(row["text"]), "at": str(datetime.datetime.now()), "n": random.random(), "id": str(uuid.uuid4())}
    """
    assert_replay_safe(each(script), [FakeAgent("ask")], rows=ROWS[:2])


MODEL = {"task_id": "t", "llm_conn_id": "{{ var.value.llm }}"}


@pytest.mark.parametrize(
    "build",
    [
        lambda: LLMWorkflowOperator(prompt=upstream(), require_approval=True, **MODEL),
        lambda: LLMWorkflowOperator.partial(**MODEL).expand(prompt=upstream()),
        lambda: task.llm_workflow(**MODEL)(lambda prompt: prompt)(upstream()),
        lambda: task.llm_workflow(**MODEL)(lambda prompt: prompt).expand(prompt=["a"]),
    ],
)
def test_the_tests_model_writes_the_script(build):
    built, ask, model = build(), FakeAgent("ask"), ScriptedModel("await ask('a')")
    for real in (None, "openai:gpt-5"):
        with pytest.raises(TypeError, match="would call its real model"):
            run_task(built, [ask], inputs={"prompt": "Go."}, model=real)
    assert run_task(built, [ask], inputs={"prompt": "Go {{ x }}."}, model=model.model) == "done"
    assert (model.messages[0].parts[0].content, ask.prompts) == ("Go {{ x }}.", ["a"])


def test_a_models_turns_are_replayed_unless_its_prompt_changes():
    model, built = ScriptedModel("await ask('a')").model, LLMWorkflowOperator(prompt="{{ ti.try_number }}", **MODEL)
    assert assert_replay_safe(built, [FakeAgent("ask")], inputs={"prompt": "Go."}, model=model) == "done"
    with pytest.raises(AssertionError, match="The model is paid again"):
        assert_replay_safe(built, [FakeAgent("ask")], model=model)
