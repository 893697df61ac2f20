"""A gather over one tool goes to the host in batches, and must behave as if each call went alone."""

import asyncio
import sys
import threading

import pytest
from pydantic_ai import FunctionToolset

from airflow_managed_agents import AgentRejected, Workflow
from airflow_managed_agents.engine.machine import Machine
from airflow_managed_agents.journal.memory import MemoryStore
from airflow_managed_agents.script.batches import BATCH_SIZE, FEWEST_BATCHES, Batches, slot
from airflow_managed_agents.script.sandbox import Sandbox
from airflow_managed_agents.testing import Fail, FakeAgent
from airflow_managed_agents.workflow.errors import BudgetExceeded
from tests.support.tries import Killed, Task, VirtualTask

FAN_OUT = "await asyncio.gather(*[ask(str(n)) for n in range(count)])"
#: Batches of four calls, and a last one of one.
SEVERAL = 4 * FEWEST_BATCHES + 1


def run(script, *toolsets, count=SEVERAL, **options):
    workflow = Workflow(f"import asyncio\n{script}", toolsets=toolsets, max_concurrency=SEVERAL, **options)
    return workflow.run_sync({"count": count})


def last_first(failures=None, apart=0.0005):
    """An agent that answers later calls sooner."""

    async def answer(prompt):
        await asyncio.sleep((SEVERAL - int(prompt)) * apart)
        return (failures or {}).get(int(prompt), f"re {prompt}")

    return FakeAgent("ask", answer)


@pytest.mark.parametrize("count", [0, 1, FEWEST_BATCHES, SEVERAL, (BATCH_SIZE + 1) * FEWEST_BATCHES + 1])
def test_answers_come_in_the_order_asked(count):
    assert run(FAN_OUT, last_first(), count=count, max_calls=count) == [f"re {n}" for n in range(count)]


def test_the_sandbox_waits_for_one_future_a_batch(monkeypatch):
    pending, deliver = [], Sandbox.deliver
    monkeypatch.setattr(
        Sandbox, "deliver", lambda *args: pending.append(args[0]._execution._state.pending_call_ids) or deliver(*args)
    )
    run(FAN_OUT, last_first())
    assert len(pending[0]) == FEWEST_BATCHES + 1


@pytest.mark.parametrize(
    "call",
    [
        "place(n, 'x', 'y')",
        "place(n, last='y', middle='x')",
        "place(*[n, 'x'], last='y')",
        "place(n, **{'last': 'y', 'middle': 'x'})",
        "place(last='y', **{'first': n}, middle='x')",
    ],
)
def test_arguments_arrive_as_written(call):
    def place(first: int, middle: str, last: str) -> str:
        return f"{first}{middle}{last}"

    script = f"await asyncio.gather(*[{call} for n in range(3)])"
    assert run(script, FunctionToolset([place])) == ["0xy", "1xy", "2xy"]


@pytest.mark.parametrize(("prompt", "answer"), [(200_000, 1), (1, 300_000)])
def test_large_texts_need_little_more_memory_than_their_own(prompt, answer):
    script = f"len(await asyncio.gather(*[ask('x' * {prompt} + str(n)) for n in range(64)]))"
    ask = FakeAgent("ask", lambda prompt: asyncio.sleep(0.01, "y" * answer))
    limits = {"max_memory": 32 * 2**20}
    workflow = Workflow(f"import asyncio\n{script}", toolsets=[ask], max_concurrency=1, resource_limits=limits)
    assert workflow.run_sync() == 64


def test_calls_with_one_key_share_an_answer_across_batches():
    ask = FakeAgent("ask", lambda prompt: prompt)
    answers = run("await asyncio.gather(*[ask(str(n), key=n % 2) for n in range(count)])", ask)
    assert answers == [str(n % 2) for n in range(SEVERAL)]
    assert len(ask.calls) == 2


def test_the_script_gets_the_first_failure_and_goes_on_while_the_rest_end():
    ask = last_first({3: Fail.CRASHED, 100: Fail.CRASHED, 103: Fail.REJECTED}, apart=0.1)
    script = f"""import asyncio
try:
    {FAN_OUT}
except AgentRejected as refusal:
    await asyncio.sleep(30)
    return [str(refusal), await ask("7")]"""
    task = VirtualTask(script, [ask], max_concurrency=SEVERAL)
    assert task.run({"count": SEVERAL}, durable=False) == ["content_filter: ask refused the prompt.", "re 7"]
    assert len(task.of("call_failed")) == 3


def test_calls_and_an_uncaught_failure_name_the_line():
    events = []
    with pytest.raises(AgentRejected, match=r"line 2: await asyncio\.gather"):
        run(FAN_OUT, last_first({65: Fail.REJECTED}), on_event=events.append)
    assert {event.line for event in events if event.kind == "call_started"} == {2}


def test_a_fan_out_can_be_a_branch_beside_a_sleep():
    script = f"""async def branch():
    return {FAN_OUT}
async def nap():
    await asyncio.sleep(0.01)
await asyncio.gather(branch(), nap(), ask('1'))"""
    assert run(script, last_first()) == [[f"re {n}" for n in range(SEVERAL)], None, "re 1"]


def test_one_call_past_the_budget_costs_nothing():
    ask = last_first()
    with pytest.raises(BudgetExceeded):
        run(FAN_OUT, ask, max_calls=SEVERAL - 1)
    assert not ask.calls


@pytest.mark.parametrize(
    "arguments",
    ["()", "(), []", "(), [1]", "(1,), [('a',)]", "('prompt', 'key'), [('a',)]", f"(), [('a',)] * {BATCH_SIZE + 1}"],
)
def test_a_batch_of_the_scripts_own_making_is_refused(arguments):
    ask = FakeAgent("ask")
    script = "try:\n    return await _wf_host_ask_batch('ask', 1, {})\nexcept NameError:\n    return 'refused'"
    assert run(script.format(arguments), ask) == "refused"
    assert run(script.format("(), [('a',)]"), ask) == ["ask(a)"]
    assert len(ask.calls) == 1


def test_a_batch_ends_once_and_in_the_order_of_its_last_result():
    batches, first, second = Batches(), AgentRejected("first"), AgentRejected("second")
    (a, b), (c, d, e) = batches.open(1, 2), batches.open(2, 3)
    assert batches.settle({b: "b"}) == {}
    assert list(batches.settle({d: first, slot(3): "alone", c: second, a: "a"}).items()) == [
        (2, first),
        (3, "alone"),
        (1, ["a", "b"]),
    ]
    assert batches.settle({e: "e"}) == {}


def test_a_retry_pays_only_for_the_calls_that_a_batch_lacked():
    slow = {"1", "66"}

    async def answer(prompt):
        if prompt in slow:
            await asyncio.Event().wait()
        return f"re {prompt}"

    ask = FakeAgent("ask", answer, replayable=True)
    task = Task(f"import asyncio\n{FAN_OUT}", [ask])
    with pytest.raises(Killed):
        task.run({"count": SEVERAL}, kill_when=lambda: len(ask.calls) == SEVERAL)
    slow.clear()
    assert task.run({"count": SEVERAL}) == [f"re {n}" for n in range(SEVERAL)]
    assert [call.prompt for call in ask.calls[SEVERAL:]] == ["1", "66"]


def test_calls_wait_for_a_store_that_has_fallen_behind():
    ask, sent_meanwhile = FakeAgent("ask", replayable=True), []

    class Slow(MemoryStore):
        def set(self, key, value, *, keep):
            if ask.calls and not sent_meanwhile:
                threading.Event().wait(1)
                sent_meanwhile.append(len(ask.calls))
            super().set(key, value, keep=keep)

    task = Task(f"import asyncio\n{FAN_OUT}", [ask], Slow(), max_calls=Machine.most_unstored)
    assert len(task.run({"count": Machine.most_unstored})) == Machine.most_unstored
    assert sent_meanwhile[0] <= Machine.most_unstored / 2 + 16


@pytest.mark.parametrize("sent_by_then", range(9, 40, 6))
@pytest.mark.parametrize("answer", ["yes", AgentRejected("needs_input: which?")], ids=["answered", "rejected"])
def test_a_kill_costs_no_more_slow_calls_than_may_be_in_flight(sent_by_then, answer):
    ask = FakeAgent("ask", answer, replayable=True, delay=lambda prompt: 0.2 + int(prompt) % 7 / 50)
    script = "import asyncio\nasked = [ask(str(n)) for n in range(count)]\n"
    script += "[str(each) for each in await asyncio.gather(*asked, return_exceptions=True)]"
    task = VirtualTask(script, [ask], max_concurrency=4, max_failures=None)
    task.machine.write_delay = lambda: 0.1
    with pytest.raises(Killed):
        task.run({"count": 60}, kill_when=lambda: len(ask.calls) >= sent_by_then)
    assert len(task.run({"count": 60})) == 60
    # A rejection that was stored, but that the script had not gone on from, is tried again on purpose.
    tried_again = sum(start.why == "failed before" for start in task.of("call_started"))
    assert 0 < len(ask.calls) - 60 - tried_again <= 4


def test_an_agent_that_exits_lets_the_calls_in_flight_end():
    async def answer(prompt):
        await asyncio.sleep(int(prompt))
        return sys.exit(3) if task.try_number == 1 and prompt == "1" else prompt

    ask = FakeAgent("ask", answer, replayable=True)
    task = VirtualTask(f"import asyncio\n{FAN_OUT}", [ask])
    with pytest.raises(RuntimeError, match=r"called sys.exit\(3\)"):
        task.run({"count": 3})
    assert task.run({"count": 3}) == ["0", "1", "2"]
    assert [call.prompt for call in ask.calls[3:]] == ["1"]
