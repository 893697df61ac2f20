"""Runs many scripts on a few workers. Between its steps a script is parked as bytes, so no two share a variable."""

import asyncio
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

from airflow_managed_agents.script.execution import Execution
from airflow_managed_agents.script.requests import Printer
from airflow_managed_agents.script.rewrite import Program
from airflow_managed_agents.script.sandbox import Sandbox
from airflow_managed_agents.script.steps import Moment, Step


class Workers:
    """:param parked: Holds each script that waits, by its seed."""

    def __init__(self, sandboxes: Sequence[Sandbox], parked: MutableMapping[str, bytes]) -> None:
        self.idle, self.parked, self.printer = list(sandboxes), parked, Printer()
        self.turns = asyncio.Semaphore(len(sandboxes))
        self.limits = sandboxes[0].limits


class ParkedScript:
    """Steps a script as a ``Sandbox`` does, on whichever worker is free."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._execution: Execution | None = None

    async def start(self, program: Program, inputs: dict[str, Any], seed: str, now: Moment, room: int) -> Step:
        self._execution = Execution(program, seed, self._workers.limits, Printer(self._workers.printer))
        return await self._step(self._execution, inputs, now, room)

    async def deliver(self, results: Mapping[int, Any], now: Moment, room: int) -> Step:
        assert self._execution
        return await self._step(self._execution, None, now, room) if self._execution.give(results) else Step()

    def close(self) -> None:
        if self._execution:
            self._workers.parked.pop(self._execution.seed, None)

    async def _step(self, execution: Execution, inputs: dict[str, Any] | None, now: Moment, room: int) -> Step:
        workers = self._workers
        async with workers.turns:
            sandbox = workers.idle.pop()
            try:
                origin = workers.parked[execution.seed] if inputs is None else inputs
                step, parked = await sandbox.visit(execution, origin, now, room)
            finally:
                workers.idle.append(sandbox)
        if parked:
            workers.parked[execution.seed] = parked
        return step
