"""A script's clocks and sleeps, when much time passes between tries."""

import pytest

from airflow_managed_agents.exceptions import TransientAgentError
from airflow_managed_agents.testing.fake_agent import FakeAgent
from tests.engine.cast import agent, fails
from tests.support.recorded import outage
from tests.support.tries import Killed
from tests.support.tries import VirtualTask as Task

BUDGETED = """\
import time
began, done = time.{clock}(), []
while len(done) < 10 and time.{clock}() - began < 120:
    done.append(await ask(str(len(done))))
len(done)
"""


def retried_300_s_later(source):
    task = Task(source, [agent(faults={"2": outage()}, delay=5)])
    fails(task, TransientAgentError)
    task.machine.epoch += 300
    return task.run(), [notice.text for notice in task.of("notice") if notice.warning]


def test_the_monotonic_clock_leaves_out_the_gap_between_tries():
    assert retried_300_s_later(BUDGETED.format(clock="monotonic")) == (10, [])


def test_the_wall_clock_does_not_and_the_log_says_so():
    done, (warning,) = retried_300_s_later(BUDGETED.format(clock="time"))
    assert (done, "time.monotonic()" in warning) == (3, True)


def test_an_old_delivery_after_a_new_one_does_not_bring_the_gap_back():
    source = "import time\nbegan = time.monotonic()\n{}await ask('1')\nawait ask('2')\ntime.monotonic() - began"
    task = Task(source.format(""), [agent(faults={"2": outage()}, delay=5)])
    fails(task, TransientAgentError)
    task.machine.epoch += 300
    task.script = source.format("await ask('0')\n")
    assert task.run() == pytest.approx(15, abs=1)


@pytest.mark.parametrize("sleep", ["await asyncio.sleep(3600)", "time.sleep(3600)"])
@pytest.mark.parametrize(("gap", "left"), [(0, 600), (120, 480), (7200, 0)])
def test_a_sleep_ends_at_its_first_deadline(sleep, gap, left):
    task = Task(f"import asyncio, time\n{sleep}\nawait ask('a')", [FakeAgent("ask", replayable=True)])
    began = task.machine.now()
    for seconds in (5, 10):
        with pytest.raises(Killed):
            task.run(kill_when=lambda seconds=seconds: task.machine.now() > began + seconds)
    task.machine.epoch = resumed = began + 3000 + gap
    task.run()
    assert task.machine.now() - resumed == pytest.approx(left, abs=1)


@pytest.mark.parametrize(
    "wait",
    [
        "await asyncio.wait([call], timeout=60)",
        "print('é😀'); await asyncio.wait([call], timeout=60)",
        "timer = asyncio.create_task(asyncio.sleep(60))\nwhile not (call.done() or timer.done()):\n"
        "    await asyncio.sleep(0.5)",
    ],
)
def test_the_gap_does_not_run_out_a_timeout(wait):
    source = f"import asyncio\ncall = asyncio.create_task(ask('2'))\n{wait}\ncall.done()"
    assert retried_300_s_later(source) == (True, [])


@pytest.mark.parametrize("replayable", [True, False])
@pytest.mark.parametrize("between", ["pass", "await asyncio.sleep(2)"])
@pytest.mark.parametrize("down_at", "12")
def test_the_gap_does_not_win_a_race_against_a_chain_of_calls(down_at, between, replayable):
    source = (
        f"import asyncio\nasync def work():\n    for step in '123':\n        await ask(step)\n        {between}\n"
        "job, timer = asyncio.create_task(work()), asyncio.create_task(asyncio.sleep(60))\n"
        "await asyncio.wait([job, timer], return_when=asyncio.FIRST_COMPLETED)\njob.done()"
    )
    task = Task(source, [agent(faults={down_at: outage()}, delay=5, replayable=replayable)])
    fails(task, TransientAgentError)
    task.machine.epoch += 300
    assert task.run() is True


def test_a_script_that_only_polls_for_a_sleep_does_not_prolong_it():
    source = "import asyncio\ntimer = asyncio.create_task(asyncio.sleep(60))\n"
    task = Task(source + "while not timer.done():\n    await asyncio.sleep(0.5)", [])
    began = task.machine.now()
    with pytest.raises(Killed):
        task.run(kill_when=lambda: task.machine.now() > began + 5)
    task.machine.epoch = resumed = began + 300
    task.run()
    assert task.machine.now() - resumed < 1


EACH = """\
import asyncio, time
for item in items:
    await ask(item)
    {sleep}
await ask('last')
"""


@pytest.mark.parametrize("sleep", ["await asyncio.sleep(60)", "time.sleep(60)"])
@pytest.mark.parametrize(("items", "sleeps"), [("nab", 1), ("anb", 1), ("abn", 1), ("ba", 0), ("b", 0), ("n", 1)])
def test_after_an_edit_each_item_keeps_its_own_sleep(sleep, items, sleeps):
    task = Task(EACH.format(sleep=sleep), [agent(faults={"last": [outage(), outage()]})])
    fails(task, TransientAgentError, {"items": "ab"})
    began = task.machine.now()
    fails(task, TransientAgentError, {"items": items})
    task.run({"items": items})
    assert task.machine.now() - began == pytest.approx(60 * sleeps, abs=1)


@pytest.mark.parametrize("sleep", ["await asyncio.sleep(60)", "time.sleep(60)"])
def test_a_new_item_in_front_sleeps_before_it_goes_on(sleep):
    source = f"import asyncio, time\nfor item in items:\n    await ask(item)\n    {sleep}\n    await ask(item * 2)"
    task = Task(source, [agent()])
    task.run({"items": "a"})
    task.clear()
    task.run({"items": "na"}, on_clear="resume")
    first, second = task.of("call_started")
    assert second.at - first.at == pytest.approx(60, abs=1)


@pytest.mark.parametrize(("prompt", "done"), [("slow", False), ("quick", True)])
def test_a_timeout_that_ran_out_is_replayed_only_for_the_same_calls(prompt, done):
    source = "import asyncio\ncall = asyncio.create_task(ask({!r}))\nawait asyncio.wait([call], timeout=60)\n"
    source += "done = call.done()\nawait call\ndone"
    task = Task(source.format("slow"), [agent(delay=lambda prompt: 90 if prompt == "slow" else 5)])
    assert task.run() is False
    task.clear()
    task.script = source.format(prompt) + "  # Edited."
    assert task.run(on_clear="resume") is done
