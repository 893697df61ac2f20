"""A script's timeouts and cancellations: what they count, what they stop, and that they replay."""

import pytest

from airflow_managed_agents import AgentFailed, WorkflowTool
from airflow_managed_agents.exceptions import Reached, TransientAgentError
from airflow_managed_agents.testing import Fail, FakeAgent
from airflow_managed_agents.workflow.errors import BudgetExceeded, ScriptError, UnknownOutcome
from tests.engine.cast import NEVER, Chat, agent, desk, fails
from tests.support.models import ScriptedModel
from tests.support.tries import VirtualTask as Task

#: Each gives the answer to ``TOOL(p)``, or "late" after 5 s.
LIMITS = {
    "wait_for": "return await asyncio.wait_for(TOOL(p), 5)",
    "timeout": "async with asyncio.timeout(5): return await TOOL(p)",
    "of a task": "task = asyncio.create_task(TOOL(p)); await asyncio.sleep(0); return await asyncio.wait_for(task, 5)",
    "of a gather": "return (await asyncio.wait_for(asyncio.gather(TOOL(p), return_exceptions=True), 5))[0]",
    "of a group": "return await asyncio.wait_for(in_a_group(p), 5)",
}
each_limit = pytest.mark.parametrize("limit", LIMITS.values(), ids=LIMITS)
ALL = "await asyncio.gather(*[limited(p) for p in prompts])"


def script(limit=LIMITS["wait_for"], last=ALL, tool="ask"):
    return f"""
import asyncio
async def in_a_group(p):
    async with asyncio.TaskGroup() as group:
        task = group.create_task(TOOL(p))
    return task.result()
async def limited(p):
    try:
        {limit}
    except TimeoutError:
        return "late"
{last}""".replace("TOOL", tool)


def prompts(text):
    return {"prompts": list(text)}


@each_limit
def test_a_timeout_cancels_the_remote_run_and_counts_as_a_failure(limit):
    task = Task(script(limit), [chat := Chat({"b": NEVER}, runs={})])
    assert task.run(prompts("ab")) == ["a", "late"]
    assert chat.cancelled == ["2"]
    task = Task(script(limit), [agent(faults={"a": NEVER, "b": NEVER})], max_failures=1)
    fails(task, AgentFailed, prompts("ab"), match="(?s)timeout: .*max_failures=1")


@each_limit
@pytest.mark.parametrize(
    ("options", "workflow"),
    [({}, {"max_concurrency": 1}), ({"quota": 1}, {}), ({"rate_limit": "6/min"}, {}), ({"shared": True}, {})],
)
def test_a_timeout_leaves_out_our_queue(limit, options, workflow):
    task = Task(script(limit), [FakeAgent("ask", "ok", delay=4, conversations=True, **options)], **workflow)
    assert task.run(prompts("abcdef")) == ["ok"] * 6


@pytest.mark.parametrize("reached", [Reached.NO, Reached.MAYBE])
def test_a_timeout_leaves_out_a_throttle_and_a_backoff(reached):
    refusal = TransientAgentError("busy", reached=reached, throttled=reached is Reached.NO, retry_after=20)
    task = Task(script(), [agent(faults={"a": [refusal, refusal]})], call_retries=2)
    assert task.run(prompts("a")) == ["a#1"]


def test_a_timeout_adds_up_the_calls_of_a_chain():
    task = Task(
        script(
            "return await asyncio.wait_for(chain(p), 5)", f"async def chain(p): return await ask(await ask(p))\n{ALL}"
        ),
        [FakeAgent("ask", delay=3)],
        max_concurrency=1,
    )
    assert task.run(prompts("ab")) == ["late", "late"]


def test_calls_that_hang_cannot_stop_the_clock_by_keeping_others_queued():
    source = script("return await asyncio.wait_for(asyncio.gather(ask('a'), ask('b')), 5)")
    task = Task(source, [ask := agent(faults={"a": NEVER})], max_concurrency=1)
    assert task.run(prompts("x")) == ["late"]
    assert ask.prompts == ["a"]


def test_a_timeout_on_a_queue_leaves_out_the_time_that_any_call_is_held_back():
    source = """
        import asyncio
        queue = asyncio.Queue()
        async def produce():
            for p in "ab":
                queue.put_nowait(await ask(p))
        producer = asyncio.create_task(produce())
        [await asyncio.wait_for(queue.get(), 5) for _ in "ab"]"""
    assert Task(source, [FakeAgent("ask", "ok", rate_limit="1/min")]).run() == ["ok", "ok"]


@each_limit
def test_a_retry_times_out_the_same_call_and_does_not_send_it(limit):
    tools = [ask := agent(faults={"b": NEVER}), last := agent("last", {"x": Fail.OUTAGE})]
    task = Task(script(limit, f"[{ALL}, await last('x')][0]"), tools)
    fails(task, TransientAgentError, prompts("ab"))
    assert task.run(prompts("ab")) == ["a#1", "late"]
    assert (ask.prompts, last.prompts) == (["a", "b"], ["x", "x"])


@pytest.mark.parametrize(
    ("source", "options"),
    [("import asyncio\n[await asyncio.wait_for(ask('a'), 5)]", {}), (script(), {"max_failures": 0})],
)
def test_a_timeout_that_ended_the_try_is_retried_and_its_call_is_sent_again(source, options):
    fails(task := Task(source, [agent(faults={"a": NEVER})], **options), AgentFailed, prompts("a"), match="timeout: ")
    assert task.run(prompts("a")) == ["a#1"]


def test_a_timeout_before_a_side_effect_stands_for_good():
    tools = [ask := agent(faults={"a": NEVER}), ticket := desk()]
    task = Task(script(last="await ticket(await limited('a'))"), tools)
    first = task.run()
    task.clear()
    assert task.run(on_clear="resume") == first == "late#1"
    assert (ask.prompts, ticket.prompts) == (["a"], ["late"])


@pytest.mark.parametrize("seconds", ["0.5", "5"])
def test_one_calls_recorded_timeout_ends_no_other_call(seconds):
    source = script(last="first = await pick('x')\n[await limited(first), await last('x')][0]").replace("5", seconds)
    tools = [FakeAgent("pick", ["a", "b"]), agent(faults={"a": NEVER}, delay=0.1), agent("last", {"x": Fail.OUTAGE})]
    fails(task := Task(source, tools), TransientAgentError)
    assert task.run() == "b#1"


DECIDES = """
    import asyncio
    gate = asyncio.Semaphore(2)
    async def work(p):
        async with gate:
            return await ask(p)
    async def one(p):
        try:
            await asyncio.wait_for(work(p), 60)
        except TimeoutError:
            return await ticket(f"escalate {p}", key=f"escalate {p}")
        return await ticket(f"pay {p}", key=f"pay {p}")
    [await asyncio.gather(*[one(p) for p in prompts]), await last("x")]"""


@pytest.mark.parametrize("items", ["abxn", "abnx", "nabx", "x", "nx"])
def test_a_timeout_stays_with_its_own_item_when_the_items_change(items):
    task = Task(DECIDES, [agent(faults={"x": NEVER}, delay=1), ticket := desk(), agent("last", {"x": Fail.OUTAGE})])
    fails(task, TransientAgentError, prompts("abx"))
    task.clear()
    task.run(prompts(items))
    assert sorted(ticket.prompts) == ["escalate x", "pay a", "pay b", *["pay n"] * ("n" in items)]


@pytest.mark.parametrize(
    "wait",
    [
        "await asyncio.wait_for(asyncio.shield(ask('a')), 5)",
        "await next(asyncio.as_completed([ask('a')], timeout=5))",
        "done = asyncio.Queue()\nasync def f(): done.put_nowait(await ask('a'))\nt = asyncio.create_task(f())\n"
        "await asyncio.wait_for(done.get(), 5)",
    ],
)
def test_an_uncaught_timeout_that_cancels_no_call_is_retried_too(wait):
    ask = FakeAgent("ask", "ok", replayable=True, delay=lambda _: 99 if len(ask.calls) == 1 else 1, timeout=50)
    fails(task := Task(f"import asyncio\n{wait}", [ask]), AgentFailed, match="timeout: ")
    assert task.run() == "ok"


def test_calls_that_are_cancelled_after_a_timeout_on_a_queue_count_as_failures():
    source = """
        import asyncio
        worker = asyncio.create_task(ask("a"))
        try:
            await asyncio.wait_for(asyncio.Event().wait(), 5)
        except TimeoutError:
            worker.cancel()
        1"""
    fails(Task(source, [agent(faults={"a": NEVER})], max_failures=0), AgentFailed, match="max_failures=0")


def test_a_call_that_is_never_awaited_is_an_error_after_a_timeout_too():
    source = script(last="await limited('a')\nfiled = [ticket(p) for p in 'ab']\nlen(filed)")
    fails(Task(source, [agent(faults={"a": NEVER}), desk()]), ScriptError, match="never awaited")


def test_an_edit_that_lifts_the_timeout_sends_the_call():
    task = Task(
        script(last=f"[{ALL}, await last('x')][0]"), [agent(faults={"a": NEVER}), agent("last", {"x": Fail.OUTAGE})]
    )
    fails(task, TransientAgentError, prompts("a"))
    task.script = task.script.replace(", 5)", ", 50)")
    assert task.run(prompts("a")) == ["a#1"]


@each_limit
def test_an_at_most_once_call_that_has_left_is_waited_for_and_gives_its_answer(limit):
    task = Task(script(limit, tool="ticket"), [ticket := desk(delay=60)])
    assert task.run(prompts("a")) == task.run(prompts("a")) == ["a#1"]
    assert ticket.prompts == ["a"]


def test_the_cancellation_then_comes_at_the_next_wait():
    source = script(
        "return await asyncio.wait_for(both(p), 5)", f"async def both(p): return await ask(await ticket(p))\n{ALL}"
    )
    assert Task(source, [ask := agent(), desk(delay=60)]).run(prompts("a")) == ["late"]
    assert ask.prompts == []


RECALL = """
    import asyncio
    tasks = [asyncio.create_task(ticket(p)) for p in "ab"]
    await asyncio.sleep(1)
    for task in tasks:
        task.cancel()
    found = [str(each) for each in await asyncio.gather(*tasks, return_exceptions=True)]
    [found, await last("x")][0]"""


def test_an_at_most_once_call_that_is_still_queued_is_never_sent_in_any_try():
    task = Task(RECALL, [ticket := desk(delay=9, max_concurrency=1), agent("last", {"x": Fail.OUTAGE})], max_failures=0)
    fails(task, TransientAgentError)
    assert task.run() == ["a#1", ""]
    assert ticket.prompts == ["a"]


HIDERS = [
    ALL,
    "await asyncio.gather(*[TOOL(p) for p in prompts], return_exceptions=True)",
    "task = asyncio.create_task(TOOL('a'))\nawait other('x')\ntask.cancel()\nawait asyncio.wait([task])\n1",
    "try:\n    async with asyncio.TaskGroup() as g:\n        g.create_task(TOOL('a'))\nexcept* Exception: ...\n1",
]


@pytest.mark.parametrize("hider", HIDERS)
@pytest.mark.parametrize("options", [{}, {"call_retries": 2}])
def test_nothing_hides_an_outage_or_an_unknown_outcome(hider, options):
    other = FakeAgent("other", delay=0.3, replayable=True)
    for durable in (True, False):
        tools = [FakeAgent("ask", Fail.OUTAGE, replayable=True), other]
        fails(Task(script(last=hider), tools, **options), TransientAgentError, prompts("a"), durable=durable)
    tools = [desk({"a": Fail.OUTAGE}, delay=9), other]
    fails(Task(script(last=hider, tool="ticket"), tools, **options), UnknownOutcome, prompts("a"))


@pytest.mark.parametrize("hider", HIDERS)
def test_nothing_hides_a_spent_budget(hider):
    tools = [WorkflowTool(FakeAgent("ask"), max_calls=1), FakeAgent("other")]
    fails(Task(script(last=f"await ask('first')\n{hider}"), tools), BudgetExceeded, prompts("a"))


def test_a_cancelled_turn_goes_on_so_that_the_next_one_has_a_known_history():
    source = script("return await asyncio.wait_for(ask(p, conversation='c'), 5)", "[await limited(p) for p in 'ab']")
    chat = Chat(runs={}, replayable=True, delay=lambda prompt: 60 * (prompt == "a"))
    assert Task(source, [chat]).run() == ["late", "ab"]
    assert chat.cancelled == []


def test_a_cancelled_call_goes_on_for_another_with_its_key():
    later = "async def later(): return await ask(await asyncio.sleep(1, 'a'), key='k')"
    source = script(
        "return await asyncio.wait_for(ask(p, key='k'), 5)", f"{later}\nawait asyncio.gather(limited('a'), later())"
    )
    assert Task(source, [ask := agent(delay=60)]).run() == ["late", "a#1"]
    assert ask.prompts == ["a"]


def test_a_key_can_be_tried_again_after_a_timeout():
    source = script("return await asyncio.wait_for(ask(p, key='k'), 5)", "[await limited('a'), await limited('a')]")
    task = Task(source, [ask := agent(faults={"a": NEVER})])
    assert task.run() == task.run() == ["late", "a#1"]
    assert ask.prompts == ["a", "a"]


def test_tasks_that_wait_for_each_other_are_an_error():
    fails(Task("import asyncio\nawait asyncio.Event().wait()", []), ScriptError, match="wait for each other")


def test_a_model_cannot_wait_for_ever_behind_a_timeout():
    told, _ = ScriptedModel("import asyncio\nawait asyncio.wait_for(asyncio.Event().wait(), 1e6)", "1").run([agent()])
    assert "sleeps add up to over" in told
