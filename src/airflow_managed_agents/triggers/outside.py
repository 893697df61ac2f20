"""
All that the trigger takes from outside its event loop. Tests hand in one that runs in virtual time.

Every trigger of a triggerer shares that loop, and importing a toolset takes seconds. So threads do the imports.
"""

import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from airflow_managed_agents.text import one_line
from airflow_managed_agents.threads import in_thread, supervisor_lock

if TYPE_CHECKING:
    from airflow_managed_agents.toolsets.base import BaseManagedAgentToolset
    from airflow_managed_agents.toolsets.remote import Recipe


class Outside:
    def now(self) -> float:
        """Seconds since the epoch."""
        return time.time()

    async def toolset(self, recipe: "Recipe") -> "BaseManagedAgentToolset":
        return await in_thread(_prepared, recipe)

    async def described(self, error: BaseException) -> str:
        """A vendor's error without the data that it may quote: the triggerer cannot tell if the task is private."""
        return await in_thread(_described, error)

    async def state_of(self, task_instance: Any) -> str | None:
        return await in_thread(_state_of, task_instance)


def _prepared(recipe: "Recipe") -> "BaseManagedAgentToolset":
    from airflow_managed_agents.toolsets.remote import rebuilt

    try:
        toolset = rebuilt(recipe)
    except SystemExit as error:  # In a coroutine, it would end the triggerer.
        raise ImportError(f"Its module called sys.exit({error.code!r}).") from None
    with suppress(Exception):  # A poll will meet the same fault, which may have passed by the next one.
        toolset.prepare()
    return toolset


def _described(error: BaseException) -> str:
    from airflow_managed_agents.observe.privacy import outline_of

    return one_line(f"{type(error).__name__}: {outline_of(error)}".removesuffix(": "))


def _state_of(ti: Any) -> str | None:
    from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

    with supervisor_lock:
        states = RuntimeTaskInstance.get_task_states(
            ti.dag_id, map_index=ti.map_index, task_ids=[ti.task_id], run_ids=[ti.run_id]
        )
    return next(iter(states.get(ti.run_id, {}).values()), None)
