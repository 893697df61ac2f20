"""What a run keeps in memory, on the host and in the sandbox, and how early it knows that a gather is too large."""

import gc

import pytest

from airflow_managed_agents.exceptions import TransientAgentError
from airflow_managed_agents.journal.format import SIZES
from airflow_managed_agents.testing import Fail, FakeAgent
from airflow_managed_agents.workflow.errors import ScriptError
from tests.engine.cast import agent, fails
from tests.support.tries import VirtualTask as Task

MB = 2**20
GATHER = "import asyncio\nanswers = await asyncio.gather(*[ask(str(n)) for n in range(count)])\n"


def wordy(size=20_000, **options):
    return FakeAgent("ask", lambda prompt: prompt.ljust(size, "."), delay=1, replayable=True, **options)


def task_of(source, ask, megabytes=32):
    return Task(source, [ask], max_calls=10**5, resource_limits={"max_memory": megabytes * MB})


def warnings(task):
    return [(task.events.index(notice), notice.text) for notice in task.of("notice") if notice.warning]


def test_a_gather_that_will_not_fit_warns_at_once_and_stops_once_that_is_certain():
    task = task_of(GATHER + "1", ask := wordy())
    said = r"about 23\d MB, and resource_limits\['max_memory'\] is 32 MB.*AgentForEachOperator"
    fails(task, ScriptError, {"count": 10_000}, match=f"MemoryError.*{said}")
    [(position, text)] = warnings(task)
    assert "line 2: Judging by" in text
    assert sum(event.kind == "call_answered" for event in task.events[:position]) <= 32
    assert len(ask.calls) < 32 * MB / 20_000 * 1.1


def test_answers_that_the_host_still_holds_count_towards_certainty():
    fails(task_of(GATHER + "1", ask := wordy(MB), 8), ScriptError, {"count": 2000}, match="MemoryError: Judging")
    assert len(ask.calls) <= 48


def test_a_gather_that_keeps_little_of_each_answer_is_only_warned():
    source = """
        import asyncio
        async def one(n): return len(await ask(str(n)))
        sum(await asyncio.gather(*map(one, range(3000))))"""
    assert (task := task_of(source, wordy())).run() == 3000 * 20_000
    assert "if the script keeps them all" in warnings(task)[0][1]


@pytest.mark.parametrize("result", ["answers", "{'rows': answers, 'n': 1}", "dict(enumerate(answers))"])
def test_answers_that_fit_are_not_failed_by_their_copies_live_or_replayed(result):
    task, inputs = task_of(GATHER + result, ask := wordy()), {"count": 1200}
    answers = [str(n).ljust(20_000, ".") for n in range(1200)]
    expected = {"answers": answers, "{": {"rows": answers, "n": 1}, "d": {str(n): a for n, a in enumerate(answers)}}
    assert task.run(inputs) == expected.get(result, expected.get(result[0]))
    task.script = task.script.replace("range(count)", "reversed(range(count))")
    assert len(task.run(inputs)) in (2, 1200)
    assert len(ask.calls) == 1200
    assert warnings(task) == []


def test_a_result_that_repeats_one_value_past_the_limit_is_refused():
    fails(task_of("['x' * 10_000] * 100_000", wordy()), ScriptError, match="larger than resource_limits")


@pytest.mark.parametrize(("durable", "key"), [(True, None), (True, "str(n)"), (False, None)])
def test_the_host_lets_go_of_an_answer_once_the_script_has_it(durable, key):
    held = []

    def count(_):
        task.events.clear()
        ask.calls.clear()
        gc.collect()
        events = (each for each in gc.get_objects() if type(each).__name__ in ("CallAnswered", "CallStarted"))
        held.append(sum("probe-me" in repr(event) for event in events))
        return "ok"

    ask = FakeAgent("ask", "probe-me", delay=3, replayable=True)
    source = f"for n in range(200): await ask('probe-me' + str(n), key={key})\nawait count('x')"
    task = Task(source, [ask, FakeAgent("count", count)])
    task.sizes = SIZES._replace(resident=0)
    task.run(durable=durable)
    task.run(durable=durable)
    assert max(held) <= 4


def test_a_stashed_answer_serves_a_key_and_its_details():
    source = """
        first, _ = await ask('a', key='k'), await ask('b')
        [first, (await ask('c', key='k', details=True))['output'], await last('x')]"""
    task = Task(source, [ask := agent(), agent("last", {"x": Fail.OUTAGE})])
    task.sizes = SIZES._replace(resident=0)
    fails(task, TransientAgentError)
    assert task.run() == ["a#1", "a#1", "x#1"]
    assert ask.prompts == ["a", "b"]


def test_a_stashed_answer_that_no_longer_fits_its_type_is_asked_again():
    task = Task(
        "[await ask('a'), await last('x')]",
        [FakeAgent("ask", "seven", replayable=True), agent("last", {"x": Fail.OUTAGE})],
    )
    task.sizes = SIZES._replace(resident=0)
    fails(task, TransientAgentError)
    task.toolsets[0] = FakeAgent("ask", "7", replayable=True, output_type=int)
    task.clear()
    assert task.run() == [7, "x#1"]
