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
