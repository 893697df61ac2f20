"""Long remote runs in virtual time, and a triggerer for the tasks that wait for them."""

import asyncio
import math
from dataclasses import dataclass

from airflow_managed_agents import BaseManagedAgentToolset
from airflow_managed_agents.exceptions import RunLost
from airflow_managed_agents.replay import events as ev
from tests.support.tries import VirtualTask

HOUR = 3600


@dataclass
class Run:
    prompt: str
    began: float
    ends: float
    cancelled: bool = False


class Researcher(BaseManagedAgentToolset):
    """A prompt that ends with ``:N`` takes N seconds. ``errors`` has, by prompt, what its next sends raise."""

    holds_conversations = True

    def __init__(self, name="research", *, errors=None, **options):
        super().__init__(tool_name=name, description=name, **options)
        self.runs, self.errors, self.now = [], errors or {}, None

    @property
    def agent_ref(self):
        return {"platform": "test", "name": self.tool_name}

    @property
    def prompts(self):
        return [run.prompt for run in self.runs]

    @property
    def most_at_once(self):
        return max(sum(other.began <= run.began < other.ends for other in self.runs) for run in self.runs)

    async def invoke(self, prompt):
        if self.errors.get(prompt):
            raise self.errors[prompt].pop(0)
        self.runs.append(Run(prompt, self.now(), self.now() + float(prompt.partition(":")[2] or 0)))
        self.current_call.started(run_id := str(len(self.runs) - 1))
        return await self.reattach(run_id)

    async def reattach(self, run_id):
        run = self.runs[int(run_id)]
        await asyncio.sleep(max(run.ends - self.now(), 0.1))
        if run.cancelled:
            raise RunLost("cancelled")
        self.current_call.output_tokens = 10
        return f"{run.prompt}#{run_id}"

    async def poll(self, run_id):
        run = self.runs[int(run_id)]
        return "ended" if run.cancelled else "completed" if run.ends <= self.now() else "running"

    async def cancel(self, run_id):
        run = self.runs[int(run_id)]
        run.cancelled, run.ends = run.ends > self.now(), min(run.ends, self.now())


def deferring(script, *toolsets, kind=VirtualTask, **options):
    task = kind(f"import asyncio, time\n{script}", toolsets, **{"deferrable": True, **options})
    for toolset in toolsets:
        toolset.now = task.machine.now
    return task


def wake(task, deferred, late=0):
    """Let time pass until the trigger would fire, and ``late`` seconds more. Then run the next segment."""
    agents, stored = {each.tool_name: each for each in task.toolsets}, list(task.stored().for_replay())
    tools = {event.call: event.tool for event in stored if isinstance(event, ev.CallStarted)}
    ids = {event.call: int(event.run_id) for event in stored if isinstance(event, ev.RemoteRunStarted)}
    ends = {call: agents[tools[call]].runs[ids[call]].ends for call in deferred.runs}
    fires = max(min([*ends.values(), deferred.until or math.inf]), task.machine.now() + 30)
    task.machine.epoch = fires + late
    running = [call for call, end in ends.items() if end > fires]
    return task.wake("ended" if len(running) < len(ends) else "deadline", running)


def finish(task, inputs=None, late=0):
    """Run the next try over all its segments."""
    result = task.run(inputs)
    while isinstance(result, ev.Deferred):
        assert len(task.of("deferred")) < 200
        result = wake(task, result, late)
    return result


def seconds_on_a_worker(task):
    edges = [event.at for event in task.events if event.kind in ("run_started", "deferred", "woke", "run_ended")]
    return sum(edges[1::2]) - sum(edges[::2])
