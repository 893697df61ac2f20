"""The loopback agents, in a process of their own so that their CPU is nobody's."""

import asyncio
import multiprocessing
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.meter import Sample
from benchmarks.text import answer, number_of
from benchmarks.work import NightWork, Work
from tests.support.quotas import Bucket


@dataclass(frozen=True)
class Tally:
    """What the servers saw since :meth:`Agents.reset`."""

    #: Requests that reached an agent, and so were billed.
    paid: int
    #: Those that got a 503, and a 429.
    failed: int
    throttled: int
    max_in_flight: int

    def figures(self, work: Work) -> Sample:
        if work.agent == "local":
            return {}
        paid_again = self.paid - work.to_pay
        return {"in_flight": self.max_in_flight, "paid_again": paid_again, "throttled": self.throttled}


class Agents:
    def __init__(self, pipe: Connection, authority: Path) -> None:
        self._pipe = pipe
        #: The certificate that signed the Cortex server's.
        self.authority = authority
        #: The fields of the Airflow connections ``agentcore`` and ``cortex``.
        self.connections: dict[str, dict[str, Any]] = pipe.recv()

    def reset(self, work: Work, *, fail_after: int | None = None) -> None:
        """They are the work's agent from now on. AgentCore sends one 503, once it has let in ``fail_after``."""
        self._pipe.send((work, fail_after))
        self._pipe.recv()

    def tally(self) -> Tally:
        self._pipe.send(None)
        return self._pipe.recv()


@contextmanager
def served(folder: Path) -> Iterator[Agents]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    authority = folder / "authority.pem"
    process = context.Process(target=_serve, args=(theirs, authority), daemon=True)
    process.start()
    theirs.close()
    try:
        yield Agents(ours, authority)
    finally:
        process.kill()
        process.join()


class _Servers:
    def __init__(self) -> None:
        from tests.support.stand_ins import AgentCoreServer, CortexServer

        self.agentcore = AgentCoreServer(self._respond, refuse=self._refuse)
        self.cortex = CortexServer(self._respond)
        self.reset(Work(0), None)

    def reset(self, work: Work, fail_after: int | None) -> None:
        self._work, self._fail_after = work, fail_after
        self._quota = Bucket(work.rate) if isinstance(work, NightWork) else None
        self._failed: list[int] = []
        self._throttled = 0
        for server in (self.agentcore, self.cortex):
            server.prompts.clear()
            server.max_in_flight = 0

    def tally(self) -> Tally:
        paid = len(self.agentcore.prompts) + len(self.cortex.prompts)
        in_flight = max(self.agentcore.max_in_flight, self.cortex.max_in_flight)
        return Tally(paid, len(self._failed), self._throttled, in_flight)

    async def _respond(self, prompt: str) -> str:
        await asyncio.sleep(self._work.latency(prompt))
        return answer(prompt)

    def _refuse(self, prompt: str) -> Any:
        from airflow_managed_agents._rig.agentcore_server import GatewayError

        if self._quota and not self._quota.admit(time.monotonic()):
            self._throttled += 1
            return GatewayError(429, "ThrottlingException", "Rate exceeded.")
        if self._fails(number := number_of(prompt)):
            self._failed.append(number)
            return GatewayError()
        return None

    def _fails(self, number: int) -> bool:
        if isinstance(work := self._work, NightWork):
            return work.is_bad(number) or (work.fails_once(number) and number not in self._failed)
        return not self._failed and len(self.agentcore.prompts) == self._fail_after


def _serve(pipe: Connection, authority_file: Path) -> None:
    import trustme

    from airflow_managed_agents._rig.loopback import serve

    servers, authority = _Servers(), trustme.CA()
    authority.cert_pem.write_to_path(str(authority_file))
    with serve(servers.agentcore.app) as plain, serve(servers.cortex.app, authority=authority) as secure:
        pipe.send({"agentcore": servers.agentcore.connection(plain), "cortex": servers.cortex.connection(secure)})
        try:
            while True:
                if settings := pipe.recv():
                    servers.reset(*settings)
                pipe.send(servers.tally())
        except (EOFError, KeyboardInterrupt):
            os._exit(0)  # The runner is gone, and the container's threads would keep this process alive.
