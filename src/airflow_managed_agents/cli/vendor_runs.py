"""Polls and cancels a journal's remote runs from this machine."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, get_args

from airflow_managed_agents.inspection.runs import OpenRun
from airflow_managed_agents.threads import in_thread
from airflow_managed_agents.toolsets.base import BaseManagedAgentToolset
from airflow_managed_agents.toolsets.call import RunStatus
from airflow_managed_agents.toolsets.remote import Recipe, rebuilt

_AT_ONCE = 8
_SECONDS = 30.0
_NEEDED_HERE = "This command runs the toolset itself, so this machine needs its module, its extra and its connection"


class Failed(str):
    """Why a request came to nothing."""


class VendorRuns:
    """For one event loop. Each method returns a result for each run, in order, and raises for none."""

    def __init__(self) -> None:
        self._toolsets: dict[str, BaseManagedAgentToolset | Failed] = {}

    async def poll(self, runs: Sequence[OpenRun]) -> list[RunStatus | Failed]:
        async def status(toolset: BaseManagedAgentToolset, run_id: str) -> RunStatus | Failed:
            if (found := await toolset.poll(run_id)) not in get_args(RunStatus):
                raise ValueError(f"poll returned {found!r}, and must return running, completed or ended.")
            if found == "running" and not toolset._offers("cancel"):
                return Failed(f"{type(toolset).__name__} has no cancel(). Use the vendor's own tools.")
            return found

        return await self._each(runs, status, "Asking how it stands failed")

    async def cancel(self, runs: Sequence[OpenRun]) -> list[Failed | bool | None]:
        """``False`` is a run that had ended."""
        return await self._each(runs, lambda toolset, run_id: toolset.cancel(run_id), "The request failed")

    async def _each(
        self, runs: Sequence[OpenRun], request: Callable[[BaseManagedAgentToolset, str], Awaitable[Any]], failed: str
    ) -> list[Any]:
        room = asyncio.Semaphore(_AT_ONCE)

        async def ask(toolset: BaseManagedAgentToolset | Failed, run_id: str) -> Any:
            if isinstance(toolset, Failed):
                return toolset
            try:
                async with room, asyncio.timeout(_SECONDS):
                    return await request(toolset, run_id)
            except Exception as error:
                return Failed(f"{failed} ({_cause(error)}).")

        toolsets = [await self._toolset(run.recipe) for run in runs]
        return await asyncio.gather(*map(ask, toolsets, (run.run_id for run in runs)))

    async def _toolset(self, recipe: Recipe | None) -> BaseManagedAgentToolset | Failed:
        if recipe is None:
            return Failed("The journal does not say how to reach its agent. Use the vendor's own tools.")
        if (name := json.dumps(recipe)) not in self._toolsets:
            try:
                self._toolsets[name] = toolset = await in_thread(rebuilt, recipe)
                await in_thread(toolset.prepare)
            except Exception as error:
                self._toolsets[name] = Failed(f"{_NEEDED_HERE} ({_cause(error)}).")
        return self._toolsets[name]


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ").removesuffix(".")
