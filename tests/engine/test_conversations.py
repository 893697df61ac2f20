"""Conversations with an agent that forgets idle sessions."""

import asyncio

import pytest

from airflow_managed_agents.exceptions import TransientAgentError
from airflow_managed_agents.testing import Fail, FakeAgent
from tests.engine.cast import Chat, agent, fails
from tests.support.recorded import outage
from tests.support.tries import VirtualTask as Task

TWO_TURNS = """\
import asyncio
async def talk(name):
    await chat("a", conversation=name)
    return await chat("b", conversation=name)
await asyncio.gather(*[talk(str(i)) for i in range(count)])
"""


class Forgetful(FakeAgent):
    """Answers with its session's turns. Like a real vendor, it silently begins anew in a session that it forgot."""

    holds_conversations, conversation_lifetime = True, 900

    def __init__(self, task, seconds=40, **options):
        super().__init__("chat", self._turn, **options)
        self.now, self.seconds, self.sessions = task.machine.now, seconds, {}
        task.toolsets = [*task.toolsets, self]

    async def _turn(self, prompt):
        call = self.current_call
        session = call.handle = call.handle or str(len(self.prompts))
        said, used = self.sessions.get(session, ("", 0))
        said = (said if self.now() - used <= self.conversation_lifetime else "") + prompt
        await asyncio.sleep(self.seconds)
        self.sessions[session] = said, self.now()
        return said


@pytest.mark.parametrize("durable", [True, False])
def test_second_turns_do_not_queue_past_their_sessions(durable):
    chat = Forgetful(task := Task(TWO_TURNS, []), replayable=True)
    assert task.run({"count": 400}, durable=durable) == ["ab"] * 400
    assert (len(chat.prompts), task.of("conversation_restarted")) == (800, [])


def test_a_turn_whose_session_expires_in_the_queue_never_leaves():
    source = """
        import asyncio
        await chat("a", conversation="c")
        hog = asyncio.create_task(slow("x"))
        await asyncio.sleep(1)
        [await chat("b", conversation="c"), await hog][0]
    """
    task = Task(source, [FakeAgent("slow", replayable=True, delay=1000, timeout=2000)], max_concurrency=1)
    chat = Forgetful(task, replayable=True)
    assert (task.run(), chat.prompts) == ("ab", ["a", "a", "b"])


def test_all_expired_conversations_start_over_in_one_pass():
    source = """
        import asyncio
        names = [str(i) for i in range(200)]
        await asyncio.gather(*[chat("a", conversation=name) for name in names])
        await ask("gate")
        await asyncio.gather(*[chat("b", conversation=name) for name in names])
    """
    chat = Forgetful(task := Task(source, [agent(faults={"gate": outage()})]), seconds=1, replayable=True)
    fails(task, TransientAgentError)
    task.machine.epoch += 1000
    assert task.run() == ["ab"] * 200
    assert (len(task.of("script_started")), len(task.of("conversation_restarted")), len(chat.prompts)) == (2, 200, 600)


def test_a_script_is_not_rerun_after_a_tool_that_cannot_be_replayed():
    source = """
        import asyncio
        await chat("a", conversation="c")
        await send_email("hello")
        await asyncio.sleep(1000)
        await chat("b", conversation="c")
    """
    chat = Forgetful(task := Task(source, [email := FakeAgent("send_email")], max_calls=3))
    fails(task, TransientAgentError, match="it was idle for.* left to a retry", durable=False)
    assert (email.prompts, chat.prompts) == (["hello"], ["a"])


def test_a_turn_that_an_unmarked_tool_rewords_costs_one_retry_and_the_error_says_why():
    source = """
        await ask("a", conversation="c")
        await ask(await pick("x"), conversation="c")
        await last("x")
    """
    task = Task(source, [chat := Chat(), FakeAgent("pick", ["b", "c", "d"]), agent("last", {"x": Fail.OUTAGE})])
    fails(task, TransientAgentError)
    fails(task, TransientAgentError, match="a turn that the script has not seen.* left to a retry")
    task.run()
    assert chat.prompts == ["a", "b", "a", "d"]


def test_a_branch_that_polls_does_not_starve_the_call_that_it_waits_for():
    source = """
        import asyncio
        async def poll():
            while not last.done():
                await ask("poll")
        first, last = asyncio.create_task(poll()), asyncio.create_task(ask("last"))
        await asyncio.gather(first, poll(), poll())
        await last
    """
    assert Task(source, [FakeAgent("ask", delay=1)], max_concurrency=1).run(durable=False) == "ask(last)"
