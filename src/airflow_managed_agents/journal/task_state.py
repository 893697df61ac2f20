"""Airflow's task state store, as a running task sees it."""

from typing import Any

from airflow.sdk import NEVER_EXPIRE  # type: ignore[attr-defined]

from airflow_managed_agents.threads import supervisor_lock


class TaskStateStore:
    """Wraps ``context["task_state_store"]``."""

    def __init__(self, accessor: Any) -> None:
        self._accessor = accessor

    def get(self, key: str) -> Any:
        with supervisor_lock:
            return self._accessor.get(key)

    def set(self, key: str, value: Any, *, keep: bool) -> None:
        with supervisor_lock:
            self._accessor.set(key, value, retention=NEVER_EXPIRE if keep else None)
