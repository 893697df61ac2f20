"""How the operators defer, and that a waking sees what its try began with."""

import json
import math
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal

import pytest
from airflow.sdk import DAG, task
from airflow.sdk.exceptions import AirflowTaskTimeout, TaskDeferred
from cryptography.fernet import Fernet

from airflow_managed_agents import AgentWorkflowOperator, WorkflowTool
from airflow_managed_agents.exceptions import TransientAgentError, WorkflowError
from airflow_managed_agents.journal import format, streams
from airflow_managed_agents.journal.shelf import PLAIN
from airflow_managed_agents.operators import segment, tagged
from airflow_managed_agents.tables.errors import TableUnavailable
from airflow_managed_agents.testing import FakeAgent, assert_replay_safe, run_task
from tests.support.deferring import DeferringInstance, Lengthy
from tests.support.models import say, status, write


@pytest.fixture
def instance(monkeypatch):
    return DeferringInstance(monkeypatch)


def operator(**options):
    return AgentWorkflowOperator(task_id="t", script="1", toolsets=[], **options)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"deferrable": True}, "deferrable=True needs durable=True"),
        ({"deferrable": "yes", "durable": True}, "deferrable must be True or False"),
        ({"defer_after": timedelta(minutes=1)}, "defer_after, in seconds, must be a number"),
        ({"poll_interval": 0}, "poll_interval, in seconds, must be a number of at least 1"),
    ],
)
def test_wrong_options_are_refused_as_the_dag_is_parsed(options, problem):
    with pytest.raises(ValueError, match=problem):
        operator(**options)


def test_airflows_default_holds_for_durable_tasks_alone(monkeypatch):
    assert not operator(durable=True).deferrable
    monkeypatch.setenv("AIRFLOW__OPERATORS__DEFAULT_DEFERRABLE", "True")
    tasks = operator(durable=True), operator(), operator(durable=True, deferrable=False)
    assert [each.deferrable for each in tasks] == [True, False, False]


def test_the_trigger_gets_ids_and_cancels_no_action(instance):
    tools = [Lengthy(replayable=True), Lengthy("desk", "ticket", at_most_once=True)]
    script = "import asyncio\nawait asyncio.gather(research('private 1'), research('private 2'), ticket('private 3'))"
    instance.define_script(script, toolsets=tools, poll_interval=7)
    _, given = instance.defer().serialize()
    assert [(run["run_id"], run["recipe"], run["cancel"]) for run in given["runs"]] == [
        ("0", 0, True),
        ("1", 0, True),
        ("0", 1, False),
    ]
    assert ([recipe["arguments"] for recipe in given["recipes"]], given["poll_interval"]) == (
        [{"agent": "first"}, {"agent": "desk"}],
        7,
    )
    assert "private" not in json.dumps(given)
    assert timedelta(hours=1) < instance.paused.timeout < timedelta(hours=2)


def test_a_waking_has_the_script_inputs_and_agents_that_the_try_began_with(instance):
    def tools(agent, wanted):
        first.agent = agent
        return [first, WorkflowTool(FakeAgent("extra"), when=lambda context: wanted)]

    first = Lengthy()
    instance.define_script("[await research(str(day)), await extra(word)]", toolsets=tools("first", True))
    instance.defer(inputs={"day": date(2030, 3, 4), "word": "then"})
    later = {"script": "'edited'", "inputs": {"word": "now"}, "toolsets": tools("second", False), "deferrable": False}
    assert instance.wake(**later) == ["first on 2030-03-04", "extra(then)"]
    assert (first.prompts, instance.ti.try_number) == (["2030-03-04"], 1)


def test_every_kind_of_input_is_stored_exactly():
    zone = timezone(timedelta(hours=-3, minutes=-30), "NST")
    moments = [date(1, 1, 1), time(1, 2, 3, 4, UTC, fold=1), datetime(2030, 3, 4, 5, tzinfo=zone), timedelta(-1, 2, 3)]
    scalars = [None, True, 2**70, -0.0, math.nan, "\ud800", Decimal("1.50"), bytes(range(256)), zone]
    value = {"list": moments, 7: tuple(scalars), (1, "a"): {}, date(2030, 1, 1): ["mark", ["list"]]}
    stored = json.loads(json.dumps(tagged.encode(value, lambda text: None)))
    assert repr(tagged.decode(stored, None)) == repr(value)


def test_an_input_with_a_secret_is_not_stored_and_must_not_change(instance, secret):
    secret("hush-one"), secret("hush-two")
    instance.define_script("[await research('a'), token, day]", toolsets=[Lengthy(replayable=True)])
    instance.defer(inputs={"token": "Bearer hush-one", "day": 1})
    outset = format.unpack([format.unseal(instance.values["managed-agents/try-1/outset/0"])], PLAIN).rows
    assert "hush" not in repr(outset)
    stored = dict(instance.values)
    with pytest.raises(TransientAgentError, match=r"A text in inputs holds a secret.*encryption_keys"):
        instance.wake(inputs={"token": "Bearer hush-two", "day": 2})
    instance.values = stored
    assert instance.wake(inputs={"token": "Bearer hush-one", "day": 2}) == ["first on a", "Bearer hush-one", 1]


def test_an_encrypted_journal_has_the_secret_too(instance, secret, monkeypatch):
    secret("hush-one")
    monkeypatch.setenv("AIRFLOW__MANAGED_AGENTS__ENCRYPTION_KEYS", Fernet.generate_key().decode())
    instance.define_script("[await research('a'), token]", toolsets=[Lengthy()])
    instance.defer(inputs={"token": "hush-one"})
    assert instance.values["managed-agents/try-1/outset/0"]["encrypted"]
    assert instance.wake(inputs={"token": "another"}) == ["first on a", "hush-one"]


def test_a_trigger_that_fails_costs_no_retry_and_the_usage_counts_the_whole_try(instance):
    pushed = []
    instance.ti.xcom_push = lambda key, value: pushed.append(value)
    instance.define_script("[await research('quick'), await research('a')]", toolsets=[Lengthy()])
    instance.defer()
    assert instance.wake("__fail__") == ["first on quick", "first on a"]
    ((counts, complete),) = [(usage["total"], usage["complete"]) for usage in pushed]
    assert ([counts[name] for name in ("sent", "answered", "replayed", "reattached")], complete) == ([2, 2, 0, 0], True)


def test_a_subclass_finishes_its_own_execute(instance):
    class Shouting(AgentWorkflowOperator):
        def execute(self, context):
            return super().execute(context).upper()

    instance.define_script("await research('a')", toolsets=[Lengthy()])
    instance.operator = lambda: Shouting(task_id="t", **instance.options)
    instance.defer()
    assert instance.wake() == "FIRST ON A"


def test_execution_timeout_counts_the_time_away(instance, monkeypatch):
    research = Lengthy(replayable=True)
    instance.define_script("await research('a')", toolsets=[research], execution_timeout=timedelta(minutes=10))
    began = segment.time.time()
    assert began + 600 <= instance.defer().until <= segment.time.time() + 600
    monkeypatch.setattr(segment.time, "time", lambda now=segment.time.time: now() + 601)
    with pytest.raises(AirflowTaskTimeout, match="execution_timeout"):
        instance.wake()
    *_, notice, ending = streams.read(instance.get, 1).tries[1]
    assert (ending.outcome, "managed-agents cancel" in notice.text) == ("stopped", True)


def test_a_waking_whose_journal_is_gone_sends_nothing(instance):
    instance.define_script("await research('a')", toolsets=[research := Lengthy(at_most_once=True)])
    instance.defer()
    instance.values.clear()
    with pytest.raises(WorkflowError, match="deleted or has expired"):
        instance.wake()
    assert research.prompts == ["a"]


ROW = "{'found': await research(row['text'])}"


def found(path):
    return [json.loads(line)["found"] for line in path.read_text().splitlines()]


def test_a_table_keeps_its_rows_and_its_paths(instance, tmp_path):
    instance.define_script(ROW, toolsets=[Lengthy()], result_path=tmp_path / "then.jsonl")
    instance.defer(rows=[{"text": "quick"}, {"text": "a"}])
    instance.wake(rows=[{"text": "other"}], result_path=tmp_path / "now.jsonl")
    assert [found(path) for path in tmp_path.iterdir() if path.stem == "then"] == [["first on quick", "first on a"]]


@pytest.mark.parametrize("changes", [False, True])
def test_a_table_reads_the_files_that_its_try_listed(instance, tmp_path, changes):
    (tmp_path / "1.csv").write_text("text\na\n")
    instance.define_script(ROW, toolsets=[research := Lengthy()], result_path=tmp_path / "results.jsonl")
    instance.defer(rows=str(tmp_path / "*.csv"))
    (tmp_path / ("1.csv" if changes else "2.csv")).write_text("text\nquick\n")
    if changes:
        with pytest.raises(TableUnavailable, match=r"1\.csv changed"):
            instance.wake()
    else:
        instance.wake(rows=str(tmp_path / "2.csv"))
        assert found(tmp_path / "results.jsonl") == ["first on a"]
    assert research.prompts == ["a"]


LONG = "await research('a')"


@pytest.mark.parametrize(
    "turns",
    [
        ["def", "await research('quick')", LONG],
        [[write(LONG), write("await research('quick')")]],
        ["await research('quick')", write(LONG, background=True), status(2)],
        ["await research('quick')", write(LONG, background=True), say("done"), say("done")],
    ],
)
def test_a_models_dialogue_goes_on_and_is_told_once(instance, turns):
    events = []
    model = instance.define(*turns, toolsets=[research := Lengthy()], background=True, on_event=events.append)
    instance.defer()
    assert instance.wake(prompt="Something else.") == "done"
    assert model.messages[0].parts[-1].content == "Go."
    assert (sorted(research.prompts), model.asked) == (["a", "quick"], list(range(1, len(model.asked) + 1)))
    assert "deferred" not in repr(model.told)
    told = [event.text for event in events if event.kind == "notice"]
    told += [event.number for event in events if event.kind == "model_turn"]
    assert len(told) == len(set(told))


def test_an_approved_script_defers(instance):
    instance.define(LONG, toolsets=[research := Lengthy()], deferrable=True, defer_after=0)
    instance.pause()
    with pytest.raises(TaskDeferred) as deferred:
        instance.answer()
    assert (instance.wake(deferred.value.method_name), research.prompts) == ("done", ["a"])


def decorated(**options):
    with DAG("d") as dag:

        @task.agent_workflow(toolsets=[Lengthy(replayable=True)], durable=True, deferrable=True, **options)
        async def study(topic, *, research):
            return await research(await research(topic))

        study("a")
    return dag.get_task("study")


def test_run_task_wakes_a_task_that_defers():
    kinds, fake = [], FakeAgent("research", delay=1)
    study = decorated(defer_after=0, on_event=lambda event: kinds.append(event.kind))
    assert (run_task(study, [fake]), len(fake.calls)) == ("research(research(a))", 2)
    assert "woke" in kinds


def test_assert_replay_safe_reports_what_only_a_waking_shows():
    def refuse_wakings(event):
        if event.kind == "woke":
            answers[:] = [TransientAgentError("Its state is gone.")]

    answers = ["fine"]
    assert assert_replay_safe(decorated(), [FakeAgent("research", answers)]) == "fine"
    with pytest.raises(AssertionError, match=r"fails with TransientAgentError when it defers.\n  After 1 waking"):
        assert_replay_safe(decorated(on_event=refuse_wakings), [FakeAgent("research", answers)])
