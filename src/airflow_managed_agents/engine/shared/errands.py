"""Runs a store's blocking work, many at a time, and lets a try wait for what it has left running."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from airflow_managed_agents.engine.machine import Machine
from airflow_managed_agents.threads import SerialThread

T = TypeVar("T")

AT_ONCE = 32


class Errands:
    def __init__(self, machine: Machine) -> None:
        self._machine, self._turns = machine, asyncio.Semaphore(AT_ONCE)
        self._threads: list[SerialThread] = []
        self._idle: list[SerialThread] = []
        self._running: dict[asyncio.Task[None], None] = {}

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        async with self._turns:
            if not self._idle:
                self._threads.append(thread := self._machine.thread())
                self._idle.append(thread)
            thread = self._idle.pop()
            try:
                return await thread.run(function, *args)
            finally:
                self._idle.append(thread)

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        """``work`` deals with its own errors."""
        self._running[task := asyncio.create_task(work)] = None
        task.add_done_callback(self._running.pop)

    async def finish(self) -> None:
        if self._running:
            await asyncio.wait(list(self._running))

    def close(self) -> None:
        for task in self._running:
            task.cancel()
        for thread in self._threads:
            thread.close()
