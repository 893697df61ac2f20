"""The agents and the steps that the tests of durable replay share."""

import asyncio
import itertools

import pytest

from airflow_managed_agents.exceptions import RunLost
from airflow_managed_agents.journal import format, streams
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.testing.fake_agent import FakeAgent

FAN_OUT = "import asyncio\nawait asyncio.gather(*[ask(p) for p in prompts])"
CAUGHT = "try:\n    first = await ask('a')\nexcept (AgentRejected, AgentFailed) as e:\n    first = str(e)\n"
NEVER = object()


def agent(name="ask", faults=None, **options):
    """Never answers the same twice. ``faults`` maps a prompt to what happens to its first calls."""
    faults = {prompt: list(f) if isinstance(f, list) else [f] for prompt, f in (faults or {}).items()}
    serial = itertools.count(1)

    async def answer(prompt):
        fault = faults[prompt].pop(0) if faults.get(prompt) else None
        if fault is NEVER:
            await asyncio.Event().wait()
        return fault or f"{prompt}#{next(serial)}"

    return FakeAgent(name, answer, **(options if "at_most_once" in options else {"replayable": True, **options}))


def desk(faults=None, **options):
    return agent("ticket", faults, at_most_once=True, **options)


def fails(task, error, inputs=None, match=None, **options):
    with pytest.raises(error, match=match) as raised:
        task.run(inputs, **options)
    return raised.value


def settle(task, call, action, answer=None):
    event = ev.Settled(at=task.machine.now(), call=call, after_try=task.try_number, action=action, answer=answer)
    (part,) = format.encode([event], durable=True)
    task.store.set(streams.part_key(streams.SETTLEMENTS, task.stored().settlements.parts), part, keep=True)
    task.clear()


def slow_to_mark(task):
    """The write of the next try's first start mark takes a second."""
    delays = [1]
    task.machine.write_delay = lambda: delays.pop() if delays and task.of("call_started") else 0.001


def reasons(task):
    return [event.why for event in task.of("call_started")]


class Chat(FakeAgent):
    """Keeps each session's history, and answers with it. Its runs can be re-attached while ``runs`` has them."""

    holds_conversations = True

    def __init__(self, faults=(), runs=None, **options):
        super().__init__("ask", self._turn, **(options or {"replayable": True}))
        self.sessions, self.faults, self.runs, self.cancelled = [], dict(faults), runs, []

    async def _turn(self, prompt):
        call = self.current_call
        if call.handle is None:
            call.handle = str(len(self.sessions))
            self.sessions.append([])
        (history := self.sessions[int(call.handle)]).append(prompt)
        if self.runs is not None:
            self.runs[run_id := str(len(self.prompts))] = call.handle, "".join(history)
            call.started(run_id)
        if (fault := self.faults.pop(prompt, None)) is NEVER:
            await asyncio.Event().wait()
        return fault or "".join(history)

    async def reattach(self, run_id):
        if run_id not in self.runs:
            raise RunLost("gone")
        self.current_call.handle, answer = self.runs[run_id]
        return answer

    async def cancel(self, run_id):
        self.cancelled.append(run_id)
