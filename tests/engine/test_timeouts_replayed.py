"""Which timeout a later try repeats, and when it lets one expire that did not before."""

import pytest

from airflow_managed_agents.exceptions import TransientAgentError
from airflow_managed_agents.testing import Fail, FakeAgent
from tests.engine.cast import agent, desk, fails
from tests.support.tries import VirtualTask as Task

EDITS = {"retry": "", "comment": "# a comment", "edit": "edited = True"}
each_edit = pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)


def failed_once(source, tools, write_delay=0.001):
    """The script leaves its result in ``found``. Its first try then meets an outage."""
    source = f"import asyncio, time{source}\nawait last('x')\nfound"
    task = Task(source, [*tools, agent("last", {"x": Fail.OUTAGE})])
    task.machine.write_delay = lambda: write_delay
    fails(task, TransientAgentError)
    return task


def edited(task, edit):
    task.script = f"{edit}\n{task.script}" if edit else task.script
    return task


BETWEEN = """
try:
    async with asyncio.timeout(5):
        first = await ask("a")
        PAUSE
        await second(first)
    found = "pay"
except TimeoutError:
    found = "escalate"
await ticket(found, key=found)"""


@each_edit
@pytest.mark.parametrize("pause", ["pass", "await asyncio.sleep(0)", "time.sleep(0.01)", "await asyncio.sleep(0.05)"])
def test_a_timeout_that_is_up_between_two_calls_stands(pause, edit):
    tools = [agent(delay=4.9), agent("second", delay=0.01), ticket := desk()]
    task = failed_once(BETWEEN.replace("PAUSE", pause), tools, 0.2)  # It is up while the first answer is being stored.
    assert edited(task, edit).run() == "escalate"
    assert ticket.prompts == ["escalate"]


POLLS = """
try:
    async with asyncio.timeout(60):
        while await ask("ready?") != "yes":
            await asyncio.sleep(25)
    found = "pay"
except TimeoutError:
    found = "escalate"
await ticket(found, key=found)"""


@each_edit
def test_a_timeout_that_is_up_while_a_poll_sleeps_stands(edit):
    tools = [ask := FakeAgent("ask", ["no", "no", "no", "yes"], replayable=True, delay=1), ticket := desk()]
    assert edited(failed_once(POLLS, tools), edit).run() == "escalate"
    assert (len(ask.prompts), ticket.prompts) == (3, ["escalate"])


SHARE_A_CALL = """
shared = asyncio.create_task(slow("s"))
async def early():
    await ask("a")
    await asyncio.shield(shared)
async def one(name, pause, wait):
    await asyncio.sleep(pause)
    try:
        await asyncio.wait_for(wait(), 5)
    except TimeoutError:
        return await ticket(f"escalate {name}", key=f"escalate {name}")
    return await ticket(f"pay {name}", key=f"pay {name}")
found = await asyncio.gather(one("a", 0, early), one("b", 2, lambda: asyncio.shield(shared)))"""


@each_edit
def test_of_two_timeouts_over_one_call_the_same_one_expires(edit):
    task = failed_once(SHARE_A_CALL, [agent(delay=3), agent("slow", delay=6), ticket := desk()])
    edited(task, edit).run()
    assert ticket.prompts == ["escalate a", "pay b"]


LIMITED = """
async def fill(queue):
    queue.put_nowait(await ask("a"))
async def through_a_queue():
    asyncio.create_task(fill(queue := asyncio.Queue()))
    return await queue.get()
try:
    found = await asyncio.wait_for(WAIT, 5)
except TimeoutError:
    found = "late"
"""
each_wait = pytest.mark.parametrize("wait", ["ask('a')", "asyncio.shield(ask('a'))", "through_a_queue()"])


@each_wait
def test_a_timeout_that_the_script_never_saw_is_not_repeated(wait):
    ask = FakeAgent("ask", "ok", delay=lambda _: 4.9 if len(ask.calls) == 1 else 1)
    task = failed_once(LIMITED.replace("WAIT", wait), [ask], 0.2)
    assert (len(task.of("slept")), task.of("calls_cancelled")) == (1, [])
    assert task.run() == "ok"


@each_wait
def test_a_timeout_ends_a_call_that_was_answered_before_and_now_hangs(wait):
    ask = FakeAgent("ask", "ok", delay=lambda _: 1 if len(ask.calls) == 1 else 500)
    task = failed_once(LIMITED.replace("WAIT", wait) + "await second('b')", [ask, second := agent("second")])
    began = task.machine.now()
    assert task.run() == "late"
    assert (task.of("delivered")[-1].at - began < 60, second.prompts) == (True, ["b"])


def test_a_call_that_now_hangs_times_out_though_the_record_waits_for_one_that_it_keeps_queued():
    source = """
async def one(prompt, pause):
    await asyncio.sleep(pause)
    try:
        return await asyncio.wait_for(ask(prompt), 5)
    except TimeoutError:
        return "late"
found = await asyncio.gather(one("a", 0), one("b", 0.1))
await second("b")"""
    ask = FakeAgent("ask", "ok", delay=lambda prompt: 0.5 if prompt == "b" else 1 if len(ask.calls) == 1 else 500)
    task = failed_once(source, [ask, agent("second")])
    task.options["max_concurrency"] = 1
    assert task.run() == ["late", "ok"]
