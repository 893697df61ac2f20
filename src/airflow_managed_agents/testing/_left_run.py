"""What a deferred task does with a toolset, for the conformance suite."""

import asyncio
from collections.abc import Callable
from typing import Any

from airflow_managed_agents.threads import in_thread
from airflow_managed_agents.toolsets.base import BaseManagedAgentToolset
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.calling import Caller
from airflow_managed_agents.toolsets.remote import Recipe, checked_recipe, rebuilt


def sound_recipe(toolset: BaseManagedAgentToolset) -> Recipe | None:
    try:
        recipe = checked_recipe(toolset)
    except Exception as error:
        raise AssertionError(f"The triggerer could not build this toolset: {error}") from error
    if recipe and (lacks := [name for name in ("reattach", "poll") if not toolset._offers(name)]):
        raise AssertionError(f"A toolset with polling_arguments() needs {lacks[0]}() too.")
    return recipe


async def leave(toolset: BaseManagedAgentToolset, prompt: str, call: AgentCall) -> str:
    """Start a run and stop waiting for it, as a task does when it defers. Return its id."""
    sending, loop = asyncio.create_task(Caller(toolset).send(prompt, call)), asyncio.get_running_loop()

    def detach() -> None:
        call.durable = True
        sending.cancel()

    call.on_started = lambda: loop.call_soon_threadsafe(detach)
    (ending,) = await asyncio.gather(sending, return_exceptions=True)
    if call.run_id is None:
        raise AssertionError(f"A deferrable call must announce its run with started(). It ended in {ending!r:.200}.")
    return call.run_id


async def watch_and_cancel(recipe: Recipe, run_id: str, require: Callable[[bool, str], Any]) -> None:
    """Do to a run that is going what the trigger does."""
    toolset = await in_thread(rebuilt, recipe)
    status = await toolset.poll(run_id)
    require(status == "running", f"poll() must say 'running' of a run that has no answer yet, not {status!r}.")
    if not toolset._offers("cancel"):
        return
    await toolset.cancel(run_id)
    while (status := await toolset.poll(run_id)) == "running":
        await asyncio.sleep(0.05)
    require(status == "ended", f"poll() must say 'ended' of a run that was cancelled, not {status!r}.")
    try:
        await toolset.cancel(run_id)
    except Exception as error:
        raise AssertionError(f"Cancelling a run that has ended must be no error, but raised {error!r}.") from error
