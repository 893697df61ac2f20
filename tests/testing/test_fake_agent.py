"""FakeAgent, as a user's test would use it."""

import asyncio
import copy
from concurrent.futures import ThreadPoolExecutor

import pytest

from airflow_managed_agents import Workflow
from airflow_managed_agents.exceptions import Reached, TerminalAgentError, TransientAgentError
from airflow_managed_agents.testing import Fail, FakeAgent
from airflow_managed_agents.workflow.errors import BudgetExceeded
from tests.support.tries import VirtualTask

EACH = """
results = []
for prompt in prompts:
    try:
        results.append(await ask(prompt))
    except (AgentRejected, AgentFailed) as error:
        results.append(f"{type(error).__name__} {str(error).split(':')[0]}")
results
"""


def run(agent, *prompts, **options):
    return Workflow(EACH, toolsets=[agent], **options).run_sync({"prompts": prompts})


def test_each_list_of_answers_keeps_its_own_place():
    agent = FakeAgent("ask", ["1", "2"], by_prompt={"fraud": ["f1", {"f": 2}], "claim": str.upper})
    answers = run(agent, "a", "a fraud claim", "claim", "b", "fraud", "c")
    assert answers == ["1", "f1", "CLAIM", "2", '{"f": 2}', "2"]


def test_an_empty_list_of_answers_is_refused():
    with pytest.raises(ValueError, match=r"give \[\[\]\]"):
        FakeAgent("ask", by_prompt={"a": []})


def test_failures_that_a_script_catches_or_never_sees():
    agent = FakeAgent("ask", [Fail.REJECTED, Fail.CRASHED, Fail.TIMEOUT, Fail.THROTTLED, "ok"])
    assert run(agent, *"abcd") == ["AgentRejected content_filter", "AgentFailed crashed", "AgentFailed timeout", "ok"]
    assert agent.prompts == list("abcdd")
    assert [(call.answer, bool(call.error)) for call in agent.calls[3:]] == [(None, True), ("ok", False)]


@pytest.mark.parametrize(
    ("failure", "kind", "reached"),
    [
        (Fail.OUTAGE, TransientAgentError, Reached.MAYBE),
        (Fail.UNREACHABLE, TransientAgentError, Reached.NO),
        (Fail.TERMINAL, TerminalAgentError, Reached.NO),
    ],
)
def test_failures_that_end_the_run(failure, kind, reached):
    with pytest.raises(kind) as raised:
        run(FakeAgent("ask", failure), "a")
    assert raised.value.reached is reached


def test_tokens_count_against_the_budget():
    with pytest.raises(BudgetExceeded, match="reported 14 tokens"):
        run(FakeAgent("ask", tokens=(3, 4)), *"abc", max_tokens=10)


def test_calls_record_their_key_and_their_conversation():
    script = "for p, c in ['ax', 'by', 'cx', 'dx', 'ex']:\n  try: await ask(p, conversation=c)\n  except: pass\n"
    agent = FakeAgent("ask", by_prompt={"d": Fail.REJECTED}, conversations=True)
    Workflow(script + "await ask('f', key=7)", toolsets=[agent]).run_sync()
    assert ["".join(call.history) for call in agent.calls] == ["", "", "a", "ac", "ac", ""]
    assert agent.calls[-1].key == "7"


def test_copies_on_many_threads_share_one_script_and_one_record():
    agent = FakeAgent("ask", list(range(400)))

    async def ask_often(clone):
        return [await clone.invoke("a") for _ in range(100)]

    clones = [agent, copy.copy(agent), copy.deepcopy(agent), copy.deepcopy([agent])[0]]
    with ThreadPoolExecutor(4) as pool:
        answers = [answer for some in pool.map(asyncio.run, map(ask_often, clones)) for answer in some]
    assert sorted(answers) == [call.answer for call in agent.calls] == list(range(400))


@pytest.mark.parametrize(("quota", "first"), [("3/s", 3), (2, 2)])
def test_a_quota_throttles_without_using_up_the_answers(quota, first):
    ask = FakeAgent("ask", [str(number) for number in range(8)], quota=quota, delay=1)
    task = VirtualTask("import asyncio\nawait asyncio.gather(*[ask(str(i)) for i in range(8)])", [ask])
    assert sorted(task.run(durable=False)) == list("01234567")
    assert ask.refused[: 8 - first] == list("01234567"[first:])
    assert len(ask.refused) == len(task.of("call_failed"))


@pytest.mark.parametrize("quota", [0, "often", 1.5, True])
def test_a_quota_that_cannot_be_read_is_refused(quota):
    with pytest.raises(ValueError, match="quota, unless it is a number of calls at once, must be"):
        FakeAgent("ask", quota=quota)
