"""Agents with a quota or a schedule of outages, and tasks that share one, in virtual time."""

import asyncio
import logging
from dataclasses import dataclass

from airflow_managed_agents import BaseManagedAgentToolset
from airflow_managed_agents.engine.run import Host, run_script
from airflow_managed_agents.exceptions import Reached, TransientAgentError
from airflow_managed_agents.options import Options, as_entries
from airflow_managed_agents.script.source import Script
from tests.support.virtual import VirtualMachine

FAN_OUT = "import asyncio\nawait asyncio.gather(*[ask(str(i)) for i in range(n)])"
_SILENT = logging.Logger("rationed", logging.CRITICAL)
_ONE_WAY = 0.005


@dataclass
class Request:
    at: float
    prompt: str
    admitted: bool


class Rationed(BaseManagedAgentToolset):
    """Its requests take a few ms each way. ``seconds`` is a call's time, or a function that draws one."""

    def __init__(self, quota, seconds, chance, retry_after=None, **options):
        super().__init__(tool_name="ask", description="Has a quota.", **options)
        self._quota, self._seconds, self._chance, self._retry_after = quota, seconds, chance, retry_after
        self.requests = []

    @property
    def agent_ref(self):
        return {"platform": "rationed", "name": "ask"}

    async def invoke(self, prompt):
        await asyncio.sleep(_ONE_WAY * (0.5 + self._chance.random()))
        now = asyncio.get_running_loop().time()
        self.requests.append(request := Request(now, prompt, self._quota.admit(now)))
        if request.admitted:
            try:
                await asyncio.sleep(self._seconds(self._chance) if callable(self._seconds) else self._seconds)
            finally:
                self._quota.release()
        await asyncio.sleep(_ONE_WAY)
        if not request.admitted:
            raise TransientAgentError("429", reached=Reached.NO, throttled=True, retry_after=self._retry_after)
        return f"re: {prompt}"


@dataclass
class Shared:
    """What the quota saw of the tasks that shared it."""

    seconds: float
    agents: list[Rationed]
    concurrency: int

    @property
    def refusals_a_call(self):
        """Each task's first burst is left out."""
        refused = sum(not request.admitted for agent in self.agents for request in agent.requests[self.concurrency :])
        return refused / sum(map(len, self.admitted))

    @property
    def admitted(self):
        return [[request.at for request in agent.requests if request.admitted] for agent in self.agents]


def share(quota, *, calls, seconds=2, concurrency=16, tasks=1, apart=0.3, seed=0, **options):
    """Run ``tasks`` fan-outs with default options, each for one try. ``options`` are the agent's."""
    machine = VirtualMachine(seed)
    agents = [Rationed(quota, seconds, machine.chance, **options) for _ in range(tasks)]

    async def one(position, agent):
        await asyncio.sleep(position * apart)
        host, limits = Host(machine=machine, logger=_SILENT), Options(max_calls=calls, max_concurrency=concurrency)
        answers = await run_script(Script.from_text(FAN_OUT), {"n": calls}, as_entries([agent]), limits, host)
        assert answers == [f"re: {number}" for number in range(calls)]

    async def every():
        await asyncio.gather(*(one(*each) for each in enumerate(agents)))

    with machine.running() as loop:
        loop.run_until_complete(every())
        return Shared(loop.time(), agents, concurrency)
