"""Where a running task keeps what outlives its worker."""

from typing import NamedTuple

from airflow.sdk import Context

from airflow_managed_agents.journal.settings import shelf_for
from airflow_managed_agents.journal.shelf import Shelf
from airflow_managed_agents.journal.store import TaskInstanceKey
from airflow_managed_agents.journal.task_state import TaskStateStore


class Place(NamedTuple):
    task: TaskInstanceKey
    try_number: int
    store: TaskStateStore
    shelf: Shelf


def place_of(context: Context) -> Place | None:
    """Return nothing outside Airflow's task runner."""
    ti, accessor = context.get("ti"), context.get("task_state_store")
    if ti is None or accessor is None:
        return None
    task = TaskInstanceKey(ti.dag_id, ti.run_id, ti.task_id, -1 if ti.map_index is None else ti.map_index)
    return Place(task, ti.try_number, TaskStateStore(accessor), shelf_for(task))
