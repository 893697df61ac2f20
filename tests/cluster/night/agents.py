"""The night's three agents on loopback, each with its own record of what it was paid for."""

import asyncio
import json
import math
import random
import time
import uuid
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass

from airflow_managed_agents._rig.agentcore_server import GatewayError
from airflow_managed_agents._rig.loopback import serve
from tests.cluster.night.tickets import CHOKING, PRIVATE, ticket_in
from tests.support.quotas import Bucket
from tests.support.stand_ins import ARN, AgentCoreServer, CortexServer, one_gateway

THROTTLE = GatewayError(429, "ThrottlingException", "Rate exceeded.")
CRASH = GatewayError(500, "InternalServerException", "Something went wrong.")


@dataclass
class Work:
    """One request that an agent took on. No two have the same answer."""

    prompt: str
    answer: str
    arrived: float
    ended: float = math.inf


class Agent:
    """It does its work when a request arrives, and answers once ``holds(prompt)`` is false."""

    seconds = 0.2, 0.5

    def __init__(self):
        self.holds = lambda prompt: False
        self.work = []
        #: How many requests were refused, by status.
        self.refused = Counter()
        #: The next request with one of these prompts fails, with nothing done.
        self.fails_once = set()

    def answers_to(self, prompt):
        """A prompt may have had an output_type's schema added."""
        return [work.answer for work in self.work if work.prompt.startswith(prompt)]

    def is_holding(self):
        return any(work.ended == math.inf and self.holds(work.prompt) for work in self.work)

    def release(self):
        self.holds = lambda prompt: False

    def refuse(self, prompt):
        if error := self._refusal(prompt):
            self.refused[error.status] += 1
        return error

    async def __call__(self, prompt):
        self.work.append(work := Work(prompt, self._answer(prompt), time.time()))
        await asyncio.sleep(random.uniform(*self.seconds))
        while self.holds(prompt):
            await asyncio.sleep(0.1)
        work.ended = time.time()
        return work.answer

    def _answer(self, prompt):
        return f"For {PRIVATE}: {uuid.uuid4()}"

    def _refusal(self, prompt):
        if prompt in self.fails_once:
            self.fails_once.remove(prompt)
            return CRASH
        return None


class Classifier(Agent):
    """Takes about a second, answers with 6 KB, allows 8 requests a second, and fails one in a hundred."""

    seconds = 0.5, 1.5

    def __init__(self):
        super().__init__()
        self._quota, self._admitted, self._unlucky = Bucket(8), 0, set()

    def _answer(self, prompt):
        draft = f"Dear Ms {PRIVATE}, {random.randbytes(3000).hex(' ', 20)}"
        return json.dumps({"action": ticket_in(prompt).action, "draft": draft})

    def _refusal(self, prompt):
        if not self._quota.admit(time.monotonic()):
            return THROTTLE
        self._admitted += 1
        # No good ticket fails twice, or one would be given up now and then.
        if self._admitted % 100 == 0 and prompt not in self._unlucky:
            self._unlucky.add(prompt)
            return GatewayError()
        return CRASH if ticket_in(prompt) == CHOKING else None


class Agents(ExitStack):
    """Inside ``with``, the example Dag's connections and variables lead to them."""

    def __init__(self, cluster):
        super().__init__()
        self._cluster = cluster
        self.by_tool = {"classify": Classifier(), "refund": Agent(), "research": Agent()}
        self.classifier, self.cashier, self.researcher = self.by_tool.values()

    def __enter__(self):
        agents = {"triage_agent": self.classifier, "refund_agent": self.cashier}
        runtimes = {name: AgentCoreServer(agent, refuse=agent.refuse) for name, agent in agents.items()}
        for name in runtimes:
            self._cluster.add_variable(name, ARN.replace("demo", name))
        port = self.enter_context(serve(one_gateway(runtimes)))
        self._cluster.add_connection("aws_default", **AgentCoreServer.connection(port))
        self.cortex = CortexServer(self.researcher)
        self.cortex.stream_lifetime = math.inf
        port = self.enter_context(serve(self.cortex.app, authority=self._cluster.authority))
        self._cluster.add_connection("snowflake_default", **self.cortex.connection(port))
        for agent in self.by_tool.values():
            self.callback(agent.release)
        return self
