"""Runs many scripts on a few workers. Between its steps a script is parked as bytes, so no two share a variable."""

import asyncio
from collections import deque
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

from airflow_managed_agents.script.execution import Execution
from airflow_managed_agents.script.requests import Printer
from airflow_managed_agents.script.rewrite import Program
from airflow_managed_agents.script.sandbox import Sandbox, Visit
from airflow_managed_agents.script.steps import Killed, Moment, Step

#: The steps that a worker takes in one hop, and the bytes that they may be parked in.
_AT_ONCE, _BYTES_AT_ONCE = 32, 4 * 2**20


class Workers:
    """:param parked: Holds each script that waits, by its seed."""

    def __init__(self, sandboxes: Sequence[Sandbox], parked: MutableMapping[str, bytes]) -> None:
        self._idle, self.parked, self.printer = list(sandboxes), parked, Printer()
        self.limits = sandboxes[0].limits
        self._waiting: deque[tuple[Visit, asyncio.Future[Step]]] = deque()
        self._serving: set[asyncio.Task[None]] = set()
        self._at_once = 1
        #: How many scripts have yet to end their first step.
        self.starting = 0

    @property
    def are_behind(self) -> bool:
        return len(self._waiting) >= self._at_once

    async def step(self, visit: Visit) -> Step:
        self._waiting.append((visit, done := asyncio.Future[Step]()))
        if self._idle:
            self._serving.add(task := asyncio.create_task(self._serve(self._idle.pop())))
            task.add_done_callback(self._serving.discard)
        return await done

    def close(self) -> None:
        for task in self._serving:
            task.cancel()

    async def _serve(self, sandbox: Sandbox) -> None:
        while self._waiting:
            taken = [self._waiting.popleft() for _ in range(min(self._at_once, len(self._waiting)))]
            taken = [(visit, done) for visit, done in taken if not done.cancelled()]
            try:
                visits = [visit._replace(parked=self.parked.get(visit.execution.seed)) for visit, _ in taken]
                for (visit, done), (step, parked) in zip(taken, await sandbox.host(visits), strict=True):
                    if parked:
                        self.parked[visit.execution.seed] = parked
                    self._at_once = min(_BYTES_AT_ONCE // len(parked or b" ") + 1, self._at_once + 1, _AT_ONCE)
                    if not done.cancelled():
                        done.set_result(step)
            except Exception as error:
                for _, done in taken:
                    if not done.done():
                        done.set_exception(error)
        self._idle.append(sandbox)


class ParkedScript:
    """Steps a script as a ``Sandbox`` does, on whichever worker is free."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._execution: Execution | None = None
        self.was_killed = False

    async def start(self, program: Program, inputs: dict[str, Any], seed: str, now: Moment, room: int) -> Step:
        self._execution = Execution(program, seed, self._workers.limits, Printer(self._workers.printer))
        self._workers.starting += 1
        try:
            return await self._step(Visit(self._execution, now, room, inputs))
        finally:
            self._workers.starting -= 1

    async def deliver(self, results: Mapping[int, Any], now: Moment, room: int) -> Step:
        assert self._execution
        return await self._step(Visit(self._execution, now, room)) if self._execution.give(results) else Step()

    async def _step(self, visit: Visit) -> Step:
        step = await self._workers.step(visit)
        self.was_killed = isinstance(step.raised, Killed)
        return step

    def close(self) -> None:
        if self._execution:
            del self._workers.parked[self._execution.seed]
