"""The log, and the events that a user's handler gets."""

import asyncio
import logging
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_managed_agents import AgentRejected, Workflow
from airflow_managed_agents.exceptions import RunLost
from airflow_managed_agents.testing.fake_agent import FakeAgent
from airflow_managed_agents.text import one_line
from tests.support.tries import Killed
from tests.support.tries import VirtualTask as Task


@pytest.fixture
def log():
    class Lines(logging.Handler):
        def emit(self, record):
            lines.append(re.sub(r"\d+\.\d+", "0", record.getMessage()))

    lines, logger, handler = [], logging.getLogger("airflow_managed_agents.workflow"), Lines()
    logger.addHandler(handler)
    yield lines
    logger.removeHandler(handler)


def test_a_retrys_log(log):
    def answer(prompt):
        read.current_call.request_id, read.current_call.output_tokens = "req-1", 7
        return {"bad": AgentRejected("too_long: 9 MB")}.get(prompt, "private")

    source = """
        await read("private")
        await fresh("private")
        try:
            await read("bad")
        except AgentRejected:
            print("skipped", end="")
    """
    task = Task(source, [read := FakeAgent("read", answer, replayable=True), FakeAgent("fresh")])
    task.run()
    assert "#1 read [read] sent, answered in 0 s, 7 tokens, request req-1" in log
    assert "#3 read [read] sent, rejected after 0 s, 7 tokens, request req-1: too_long: 9 MB" in log
    assert not any("private" in line for line in log)
    log.clear()
    task.run()
    assert [" ".join(line.split()) for line in log if not line.startswith("---")] == [
        "Workflow starts: try 2, durable.",
        "read: read on fake, replayable",
        "fresh: fresh on fake",
        "This is a retry, so it resumes the journal. To start afresh, run: "
        "managed-agents reset --dag=claims --run=manual__1 --task=review",
        "#1 read [read] replayed, saving 0 s",
        "#2 fresh [fresh] sent again (not replayable), answered in 0 s",
        "#3 read [read] replayed as rejected, saving 0 s",
        "print: skipped",
        "Workflow succeeded after 0 s.",
        "tool sent replayed rejected failed tokens seconds",
        "read 0 2 0 0 0 0",
        "fresh 1 0 0 0 0 0",
        "Replay saved 2 calls: 0 s of the agents' time and 14 reported tokens.",
        "Sent again: 1 not replayable.",
        "This try paid again for 1 finished call: 0 s of the agents' time and 0 reported tokens. To replay them, mark "
        "an agent that only reads replayable=True, and one that changes things at_most_once=True.",
        "The script caught 1 rejected or failed call.",
    ]


def test_the_summary_counts_the_calls_that_were_collected(log):
    class Remote(FakeAgent):
        async def reattach(self, run_id):
            if run_id == "gone":
                raise RunLost(run_id)
            return run_id

    async def answer(prompt):
        ask.current_call.started(prompt)
        if task.try_number == 1:
            await asyncio.Event().wait()
        return prompt

    source = "import asyncio\nawait asyncio.gather(ask('a'), ask('b'), ask('gone'))"
    task = Task(source, [ask := Remote("ask", answer, replayable=True)])
    with pytest.raises(Killed):
        task.run(kill_when=lambda: len(ask.prompts) == 3)
    assert task.run() == ["a", "b", "gone"]
    assert log[-2:] == ["Re-attached to 2 calls that had been sent before.", "Sent again: 1 in flight."]


def test_the_advice_to_reset_names_its_price(log):
    task = Task("await ticket('a')", [FakeAgent("ticket", at_most_once=True)])
    task.run(), task.run()
    assert sum("To start afresh, which repeats its at-most-once calls, run: " in line for line in log) == 1


def test_the_progress_line_gives_the_pace_the_refusals_and_the_time_left(caplog):
    ask = FakeAgent("ask", delay=2, quota="2/s")
    task = Task("import asyncio\nawait asyncio.gather(*[ask(str(i)) for i in range(600)])", [ask])
    with caplog.at_level(logging.INFO, "airflow_managed_agents.workflow"):
        task.run(durable=False)
    lines, readings = [line for line in caplog.messages if line.startswith("Progress")], task.of("progress")
    line, reading = lines[30], readings[30]
    recent = [e for e in task.events if e.kind in ("call_answered", "call_failed") and 0 <= reading.at - e.at <= 120]
    refused = sum(event.kind == "call_failed" for event in recent)
    found = re.search(
        r"(\d+) of 600 .* Pace: (\S+) a second, with (\d+)% of requests refused. About (\d+) min left", line
    )
    assert int(found[1]) == sum(event.at <= reading.at for event in task.of("call_answered"))
    assert float(found[2]) == pytest.approx((len(recent) - refused) / 120, abs=0.1)
    assert 0 < int(found[3]) == pytest.approx(100 * refused / len(recent), abs=1)
    assert int(found[4]) == pytest.approx((task.events[-1].at - reading.at) / 60, abs=0.7)
    assert sum("paced from here on" in line for line in caplog.messages) == 1


def test_resends_probes_and_giving_up_are_in_the_log_and_its_table(log):
    ask = FakeAgent("ask", by_prompt={"bad": OSError("503")}, replayable=True, delay=3)
    script = "await ask('a')\ntry:\n    await ask('bad')\nexcept AgentFailed:\n    pass\nawait ask('b')"
    task = Task(script, [ask], call_retries=1, give_up_after=2)
    task.run()
    assert [line.partition(",")[0] for line in log if line.startswith("#")] == [
        "#1 ask [ask] sent",
        "#2 ask [ask] sent",
        "#3 ask [ask] sent as a probe",
        "#2 ask [ask] sent again (call_retries)",
        "#4 ask [ask] sent as a probe",
        "#2 ask: gave_up: it failed 2 times while ask answered other calls. OSError: 503",
        "#5 ask [ask] sent",
    ]
    heading = next(position for position, line in enumerate(log) if line.startswith("tool"))
    counts = dict(zip(re.split(r"  +", log[heading]), log[heading + 2].split(), strict=True))
    assert [counts[name] for name in ("sent", "failed", "resent", "gave up")] == [str(len(ask.calls)), "2", "1", "1"]
    assert all(0 <= event.finished <= event.asked <= 3 for event in task.of("progress"))


def test_a_long_run_is_folded_and_shows_progress(log):
    async def answer(prompt):
        while prompt == "29" and not any("29 of 30" in line for line in log):
            await asyncio.sleep(0.01)

    Task("[await ask(str(i)) for i in range(30)]", [FakeAgent("ask", answer)]).run(durable=False)
    depth, folded = 0, []
    for line in log:
        depth += line.startswith("::group::") - line.startswith("::endgroup::")
        assert depth in (0, 1)
        if depth and not line.startswith("::"):
            folded.append(line.split()[0])
    assert (depth, folded) == (0, [f"#{number}" for number in range(21, 31)])


@pytest.mark.parametrize(
    "source",
    [
        "result = 1",
        "if True:\n    [1]\nelse:\n    [2]",
        "try:\n    await ask('a')\nexcept AgentRejected:\n    'skipped'",
        "if 1:\n    await ask('a')\nelse:\n    await ask('b')",
    ],
)
def test_a_result_that_goes_nowhere_is_warned_of(log, source):
    assert Workflow(source, toolsets=[FakeAgent("ask")]).run_sync() is None
    assert any(line.startswith("script, line 1: The script's result is None") for line in log)


def test_a_task_that_crashed_unseen_is_warned_of(log):
    source = "import asyncio\nasync def f(): 1 / 0\nawait asyncio.wait([asyncio.create_task(f())])\n1"
    Workflow(source, toolsets=[]).run_sync()
    assert any(line.startswith("script, line 3: a task ended with ZeroDivisionError") for line in log)


def test_built_ins_that_only_the_type_checker_lacks_are_not_warned_of(log):
    assert Workflow("','.join(map(str, filter(None, [0, 1])))", toolsets=[]).run_sync() == "1"
    assert not any("type checker" in line for line in log)


def test_printing_is_cut_at_its_limit(log):
    assert Workflow("for _ in range(30): print('é' * 50_000)\n1", toolsets=[]).run_sync() == 1
    assert 2**20 - 100 < sum(line.count("é") for line in log) * 2 <= 2**20
    assert sum("limit of 1 MB" in line for line in log) == 1


def test_an_agent_cannot_forge_log_lines(log):
    forged = "x\n::endgroup::\r\x1b[2J##[group]%s"
    source = "print(await ask('a'))\ntry:\n    await ask('b')\nexcept AgentRejected:\n    pass"
    Workflow(source, toolsets=[FakeAgent("ask", [forged, AgentRejected(forged)])]).run_sync()
    assert sum("[2J" in line for line in log) == 2
    assert not any(re.search(r"::endgroup::|##\[group]|[\n\r\x1b]", line) for line in log)


@given(st.lists(st.sampled_from([":", "::", "group", "end", "#", "[", "]", "::group::", "\n", "\ud800", "é"])))
def test_no_text_survives_as_a_fold_mark(pieces):
    line = one_line("".join(pieces))
    assert not re.search(r"::(end)?group::|##\[(end)?group]|\n", line)
    assert line.encode().decode() == line


def test_on_event_sees_the_run_and_cannot_change_it(log):
    kinds = []

    def meddle(event):
        kinds.append(event.kind)
        if event.kind == "delivered":
            event.calls.clear()
        raise RuntimeError("handler bug")

    assert Workflow("print(1)\nawait ask('a')", toolsets=[FakeAgent("ask")], on_event=meddle).run_sync() == "ask(a)"
    assert kinds == [
        "run_started", "script_started", "printed", "call_queued", "call_started", "call_answered", "delivered",
        "script_ended", "run_ended",
    ]  # fmt: skip
    assert sum("event handler failed" in line for line in log) == 1
