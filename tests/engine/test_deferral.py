"""When a try gives up its worker, and that its waking is the same try."""

import logging
import re
from collections import Counter
from contextlib import nullcontext

import pytest
from airflow.sdk._shared.secrets_masker import _secrets_masker
from cryptography.fernet import Fernet, MultiFernet

from airflow_managed_agents import AgentFailed
from airflow_managed_agents.exceptions import JournalUnavailable, Reached, TransientAgentError
from airflow_managed_agents.journal.memory import MemoryStore
from airflow_managed_agents.journal.shelf import Shelf
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.testing import FakeAgent
from airflow_managed_agents.workflow.errors import BudgetExceeded, ReplayError, UnknownOutcome
from tests.support.long_runs import HOUR, Researcher, deferring, finish, seconds_on_a_worker, wake
from tests.support.tries import TableTask

TEN = "await asyncio.gather(*[research(f'{n}:{600 * n}') for n in range(1, 11)])"
STORY = """
async def branch(n):
    first = await quick(f'{n}:{n}')
    print('asks', n)
    found = await research(f'{n}:{1000 * n}')
    await asyncio.sleep(100 * n)
    return [first, found, await quick(f'then {n}')]
await asyncio.gather(*[branch(n) for n in range(1, 4)])"""


def outage():
    return TransientAgentError("503", reached=Reached.NO)


def said(task):
    return [event.text for event in task.of("notice")]


@pytest.mark.parametrize("mode", [{}, {"replayable": True}, {"at_most_once": True}])
def test_each_run_is_started_once_and_waited_for_without_a_worker(mode):
    task = deferring(TEN, research := Researcher(**mode))
    assert finish(task) == [f"{n}:{600 * n}#{n - 1}" for n in range(1, 11)]
    assert (len(research.runs), len(task.of("deferred")), task.try_number) == (10, 10, 1)
    assert seconds_on_a_worker(task) < 100
    assert [round(event.seconds, -1) for event in task.of("call_answered")] == list(range(600, 6001, 600))


def test_the_events_are_those_of_a_try_that_never_deferred():
    def told(deferrable):
        task = deferring(STORY, Researcher("quick"), Researcher(), deferrable=deferrable)
        result, own = finish(task), ("deferred", "woke", "progress")
        assert bool(task.of("deferred")) is deferrable
        return result, [
            [(e.kind, getattr(e, "number", None), getattr(e, "text", None)) for e in events if e.kind not in own]
            for events in (task.events, task.stored().tries[1])
        ]

    assert told(True) == told(False)


def test_the_log_is_one_report(caplog):
    with caplog.at_level(logging.INFO):
        finish(deferring("await quick('a')\nawait research('b:3600')", Researcher("quick"), Researcher()))
    lines = [
        " ".join(re.sub(r"(?<=\d)\.\d+", "", text).split())
        for text in caplog.messages
        if not text.startswith(("Progress", "-"))
    ]
    assert lines[4:] == [
        "#1 quick [quick] sent, answered in 0 s, 10 tokens",
        "The task defers after 60 s, and waits for 1 run of research.",
        "The task wakes after 3,540 s, since a run has ended.",
        "#2 research [research] sent, answered in 3600 s, 10 tokens",
        "Workflow succeeded after 3600 s.",
        "It held no worker for 3,540 s, in 1 deferral.",
        "tool sent replayed rejected failed tokens seconds",
        "quick 1 0 0 0 10 0",
        "research 1 0 0 0 10 3,600",
    ]


@pytest.mark.parametrize(
    ("script", "defers"),
    [
        ("await research('a:59')", False),
        ("await research('a:62')", True),
        ("await asyncio.sleep(59)", False),
        ("await asyncio.sleep(62)", True),
        ("time.sleep(62)", True),
        ("task = asyncio.create_task(research('a:600'))\nwhile not task.done():\n    await asyncio.sleep(20)", False),
        ("await asyncio.gather(research('a:600'), plain('b'))", False),
        ("await asyncio.gather(research('a:900'), plain('b'))", True),
    ],
)
def test_it_defers_only_when_every_branch_has_long_to_wait(script, defers):
    task = deferring(script, Researcher(), plain := FakeAgent("plain", delay=600))
    finish(task)
    assert len(task.of("deferred")) == defers
    assert len(plain.calls) == ("plain" in script)


@pytest.mark.parametrize("sleep", ["await asyncio.sleep", "time.sleep"])
@pytest.mark.parametrize("earlier_tries", [0, 1])
def test_a_sleep_keeps_its_end_and_the_clock_counts_the_deferral(sleep, earlier_tries):
    script = f"await research('a')\nbegan = time.monotonic()\n{sleep}(7200)\nawait research('b:1000')\n"
    task = deferring(script + "time.monotonic() - began", Researcher(errors={"a": [outage()] * earlier_tries}))
    for _ in range(earlier_tries):
        with pytest.raises(TransientAgentError):
            task.run()
        task.machine.epoch += HOUR
    deferred = task.run()
    assert (deferred.due, round(deferred.until - deferred.at, -1)) == ("sleep", 7200)
    task.machine.epoch += HOUR
    assert (again := task.wake("timer")).until == pytest.approx(deferred.until, abs=0.01)
    assert wake(task, wake(task, again)) == pytest.approx(8200, abs=1)


RACES = {
    "wait_for": """try:
    return await asyncio.wait_for(research(prompt), 1000)
except TimeoutError:
    return 'late'""",
    "sleep": """call, nap = asyncio.create_task(research(prompt)), asyncio.create_task(asyncio.sleep(1000))
done, _ = await asyncio.wait([call, nap], return_when=asyncio.FIRST_COMPLETED)
return call.result() if call in done else 'late'""",
    "the toolset's": "try:\n    return await research(prompt)\nexcept AgentFailed:\n    return 'late'",
}


@pytest.mark.parametrize("race", RACES)
def test_a_timeout_counts_over_the_whole_try(race):
    research = Researcher(timeout=1000 if race == "the toolset's" else None)
    task = deferring(RACES[race], research)
    deferred = task.run({"prompt": "a:5000"})
    for _ in range(3):
        task.machine.epoch += 200
        deferred = task.wake("timer", deferred.runs)
    assert wake(task, deferred) == "late"
    assert [(run.cancelled, 1000 <= run.ends - run.began < 1031) for run in research.runs] == [(True, True)]


@pytest.mark.parametrize("race", RACES)
def test_a_run_that_ended_in_time_wins_though_the_task_wakes_late(race):
    task = deferring(RACES[race], Researcher(timeout=1000 if race == "the toolset's" else None))
    assert finish(task, {"prompt": "a:900"}, late=HOUR) == "a:900#0"


def test_sleeps_that_are_past_their_end_keep_their_order():
    script = """order = []
async def nap(seconds):
    await asyncio.sleep(seconds)
    order.append(seconds)
await asyncio.gather(nap(900), nap(300), nap(600))
order"""
    assert finish(deferring(script), late=HOUR) == [300, 600, 900]


def test_a_rate_limit_holds_over_all_segments():
    script = "await asyncio.gather(long('a:2000'), *[research(str(n)) for n in range(5)])"
    task = deferring(script, Researcher("long"), research := Researcher(rate_limit="2/h"))
    finish(task)
    assert [round((run.began - research.runs[0].began) / HOUR, 1) for run in research.runs] == [0, 0, 1, 1, 2]
    assert {event.due for event in task.of("deferred")} == {"quota"}
    assert seconds_on_a_worker(task) < 100


def throttles(count, seconds):
    return [TransientAgentError("429", reached=Reached.NO, throttled=True, retry_after=seconds) for _ in range(count)]


def test_a_retry_after_is_kept_by_a_task_that_wakes_early():
    task = deferring("await research('a')", research := Researcher(errors={"a": throttles(1, 900)}), throttle_wait=HOUR)
    deferred = task.run()
    task.machine.epoch += 100
    assert wake(task, task.wake("timer")) == "a#0"
    assert research.runs[0].began >= deferred.until > deferred.at + 890


def test_throttle_wait_counts_over_the_whole_try():
    research = Researcher(errors={"a": throttles(100, 900)})
    with pytest.raises(TransientAgentError, match="429"):
        finish(deferring("await research('a')", research, throttle_wait=HOUR))
    assert len(research.errors["a"]) >= 95


def test_calls_that_a_vendors_limit_on_runs_refuses_wait_without_a_worker():
    class ThreeAtOnce(Researcher):
        async def invoke(self, prompt):
            if sum(run.ends > self.now() for run in self.runs) >= 3:
                raise TransientAgentError("429", reached=Reached.NO, throttled=True)
            return await super().invoke(prompt)

    script = "len(await asyncio.gather(*[research(f'{n}:{3600 + 100 * n}') for n in range(9)]))"
    assert finish(task := deferring(script, research := ThreeAtOnce())) == 9
    assert (len(research.runs), max(run.ends for run in research.runs) - research.runs[0].began < 3.5 * HOUR) == (
        9,
        True,
    )
    assert seconds_on_a_worker(task) < 600


def test_max_concurrency_counts_the_runs_that_a_waking_has_yet_to_come_to():
    script = """async def chain(n):
    return await research(await research(f'{n}:{100 + 37 * n}') and f'again {n}:{500 + 11 * n}')
len(await asyncio.gather(*[chain(n) for n in range(12)]))"""
    assert finish(deferring(script, research := Researcher(), max_concurrency=4)) == 12
    assert (research.most_at_once, len(research.runs), len(set(research.prompts))) == (4, 24, 24)


@pytest.mark.parametrize(("budget", "sent"), [({"max_tokens": 25}, 3), ({"max_calls": 4}, 4)])
def test_budgets_count_over_the_whole_try(budget, sent):
    task = deferring("for n in range(9):\n    await research(f'{n}:600')", research := Researcher(), **budget)
    with pytest.raises(BudgetExceeded):
        finish(task)
    assert len(research.runs) == sent


def test_a_spent_budget_does_not_keep_a_run_from_being_collected():
    assert len(finish(deferring(TEN, Researcher(), max_tokens=5))) == 10


def test_call_retries_count_over_the_whole_try():
    script = "await asyncio.gather(research('a:600'), research('b'), research('c:900'), research('d:900'))"
    research = Researcher(replayable=True, errors={"b": [outage() for _ in range(9)]})
    with pytest.raises(TransientAgentError, match="503"):
        finish(task := deferring(script, research, call_retries=2, max_concurrency=2))
    assert task.of("deferred")
    assert (len(research.errors["b"]), sum(start.resend for start in task.of("call_started"))) == (6, 2)


def test_a_call_that_met_an_outage_is_left_for_the_next_try_as_without_deferral():
    research = Researcher(replayable=True, errors={"b": [outage()]})
    task = deferring("await asyncio.gather(research('a:600'), research('b'))", research)
    with pytest.raises(TransientAgentError, match="503"):
        finish(task)
    assert (research.prompts, len(task.of("deferred"))) == (["a:600"], 1)
    assert finish(task) == ["a:600#0", "b#1"]


def test_a_caught_failure_and_a_cancelled_call_are_not_sent_again():
    script = """loser = asyncio.create_task(research('lost:9000'))
try:
    await research('bad')
except AgentFailed:
    await research('a:5')
loser.cancel()
await research('b:600')"""
    research = Researcher(errors={"bad": [AgentFailed("crashed: no")]})
    assert finish(task := deferring(script, research)) == "b:600#2"
    assert (research.prompts, len(task.of("calls_cancelled"))) == (["lost:9000", "a:5", "b:600"], 1)


@pytest.mark.parametrize("encrypted", [False, True])
def test_an_answer_that_is_stored_only_masked_keeps_the_worker(encrypted):
    _secrets_masker().add_mask("open-sesame")
    task = deferring("[await ask('a'), await research('b:600')]", ask := FakeAgent("ask", "open-sesame"), Researcher())
    task.shelf = Shelf(None, MultiFernet([Fernet(Fernet.generate_key())]) if encrypted else None)
    assert (finish(task), len(ask.calls)) == (["open-sesame", "b:600#0"], 1)
    assert len(task.of("deferred")) == encrypted
    assert any("will not defer" in text for text in said(task)) is not encrypted


@pytest.mark.parametrize(("lifetime", "deferrals"), [(None, 2), (900, 0)])
def test_a_turn_is_left_only_in_a_session_that_lasts(lifetime, deferrals):
    research = Researcher(replayable=True, shared=True)
    research.conversation_lifetime = lifetime
    assert finish(task := deferring("await research('a:3000')\nawait research('b:3000')", research)) == "b:3000#1"
    assert len(task.of("deferred")) == deferrals


def test_a_failed_try_leaves_its_long_runs_to_the_next_and_says_so():
    script = (
        "async def broken():\n    return await research('b:5') + 1\nawait asyncio.gather(research('a:9000'), broken())"
    )
    task = deferring(script, research := Researcher(replayable=True))
    with pytest.raises(Exception, match="TypeError"):
        task.run()
    assert seconds_on_a_worker(task) < 70
    assert "1 remote run that may still be going (1 of research)" in said(task)[-1]
    assert said(task)[-1].endswith("managed-agents cancel --dag=claims --run=manual__1 --task=review")
    task.script = task.script.replace("+ 1", "")
    assert (finish(task), len(research.runs)) == (["a:9000#0", "b:5#1"], 2)


def test_after_a_clear_a_run_is_collected_only_if_it_completed():
    class Halfway(Researcher):
        async def reattach(self, run_id):
            return "half an answer" if self.runs[int(run_id)].cancelled else await super().reattach(run_id)

    task = deferring("await asyncio.gather(research('a:600'), research('b:900'))", research := Halfway(replayable=True))
    task.run()
    task.machine.epoch += 700
    research.runs[1].cancelled = True
    task.clear()
    assert finish(task) == ["a:600#0", "b:900#2"]


@pytest.mark.parametrize(
    ("mode", "ending"),
    [({}, TransientAgentError), ({"at_most_once": True}, UnknownOutcome), ({"replayable": True}, None)],
)
def test_a_run_that_is_lost_meanwhile_is_sent_again_only_if_it_is_replayable(mode, ending):
    task = deferring("await research('a:600')", research := Researcher(**mode))
    deferred = task.run()
    research.runs[0].cancelled = True
    with pytest.raises(ending) if ending else nullcontext():
        assert wake(task, wake(task, deferred)) == "a:600#1"
    assert len(research.runs) == (1 if ending else 2)


def test_a_second_worker_for_one_waking_sends_nothing():
    task = deferring("await research('a:600')\nawait research('b')", research := Researcher())
    wake(task, task.run())
    with pytest.raises(JournalUnavailable, match="Another worker"):
        task.wake()
    assert len(research.runs) == 2


def test_a_waking_without_its_journal_repeats_no_action():
    task = deferring("await research('a:600')", research := Researcher(at_most_once=True))
    task.run()
    task.store = MemoryStore()
    with pytest.raises(ReplayError, match="deleted or has expired"):
        task.wake()
    assert len(research.runs) == 1


def test_a_tool_that_is_edited_meanwhile_is_left_to_the_next_try():
    task = deferring("await research('a:600')", Researcher())
    task.run()
    task.toolsets = [edited := Researcher(replayable=True)]
    with pytest.raises(TransientAgentError, match="research was changed while the task was deferred"):
        task.wake()
    assert not edited.runs


def test_a_worker_that_has_deferred_stores_nothing_more():
    class Stubborn(Researcher):
        async def invoke(self, prompt):
            try:
                return await super().invoke(prompt)
            except BaseException:
                return "a stale worker's word"

    task = deferring("await research('a:600')", Stubborn())
    deferred = task.run()
    assert task.stored().tries[1].events[-1] == deferred
    assert wake(task, deferred) == "a:600#0"


def test_a_wakings_reads_and_writes_do_not_grow():
    counts = Counter()

    class Counting(MemoryStore):
        def get(self, key):
            counts["get"] += 1
            return super().get(key)

        def set(self, key, value, *, keep):
            counts["set"] += 1
            super().set(key, value, keep=keep)

    task = deferring(
        "for n in range(30):\n    await research(f'{n}:600')", Researcher(), store=Counting(), defer_after=1
    )
    result, uses = task.run(), []
    while isinstance(result, ev.Deferred):
        counts.clear()
        result = wake(task, result)
        uses.append(dict(counts))
    assert uses[2:-1] == [uses[2]] * 27


ROW = """label = await quick(row['text'])
if row['n'] % 7 == 3:
    raise ValueError('a bad row')
{'label': label, 'found': await research(f"{row['n']}:{100 * row['n']}") if row['n'] % 3 == 0 else None}"""


@pytest.mark.parametrize("retried", [False, True])
def test_a_table_counts_and_writes_each_row_once(tmp_path, retried):
    quick = Researcher("quick", replayable=retried, errors={"t18": [outage()] * retried})
    rows = [{"n": n, "text": f"t{n}"} for n in range(30)]
    research = Researcher(replayable=True)
    task = deferring(ROW, quick, research, kind=TableTask, folder=tmp_path, rows=rows, max_concurrency=3)
    if retried:
        with pytest.raises(TransientAgentError):
            finish(task)
    assert finish(task)["succeeded"] == 26
    assert [row["label"].partition("#")[0] for row in task.written()] == [f"t{n}" for n in range(30) if n % 7 != 3]
    assert (len(quick.runs), len(research.runs), len(task.written("failure_path"))) == (30, 8, 4)
    assert research.most_at_once <= 3
    assert task.of("deferred")
    assert sorted(event.row for event in task.of("row_ended")) == list(range(1, 31))
    stored = task.stored().tries[task.try_number].events
    assert sum(getattr(e, "succeeded", 0) + (e.kind == "row_ended") for e in stored) == 30
