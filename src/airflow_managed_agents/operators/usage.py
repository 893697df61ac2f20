"""Tells Airflow what a task instance has used over all its tries, in an XCom and in its asset events."""

import copy
from collections.abc import Mapping
from typing import Any

from airflow.sdk import AssetAlias, BaseOperator, Context
from airflow.sdk.definitions.asset import Asset, AssetRef

from airflow_managed_agents.inspection.account import Usage
from airflow_managed_agents.journal import streams
from airflow_managed_agents.journal.bodies import Bodies
from airflow_managed_agents.journal.store import Journal, Keeping
from airflow_managed_agents.threads import supervisor_lock

KEY = "managed_agents_usage"
#: A task that is being stopped must not wait for a write of its journal that hangs.
_LOCK_SECONDS = 2


class CountingJournal(Journal):
    """Counts the earlier tries when a durable run loads them, so that they are not read twice."""

    def __init__(self, usage: Usage, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._usage = usage

    def load(self, look_up_to: int = 0, keeping: Keeping = "all") -> streams.Stored:
        stored = super().load(look_up_to, keeping)
        self._usage.add_earlier(stored.tries.values())
        return stored

    def count_earlier(self) -> None:
        """For a try that has loaded nothing and written nothing. The usage says so if this fails."""
        if not self._usage.knows_earlier:
            try:
                stored = streams.Reader(Bodies(self._store.get, self.shelf, 0), on_disk=True).read(self._try_number)
            except Exception:
                self._usage.add_earlier(None)
            else:
                self._usage.add_earlier(stored.tries.values())


def publish(usage: Usage, task: BaseOperator, context: Context, result: Any) -> None:
    data = usage.as_data()
    if not supervisor_lock.acquire(timeout=_LOCK_SECONDS):
        raise TimeoutError("Airflow has not answered an earlier request.")
    try:
        if (events := context.get("outlet_events")) is not None:
            for outlet in task.outlets:
                if isinstance(outlet, Asset | AssetRef):
                    events[outlet].extra[KEY] = copy.deepcopy(data)
                elif isinstance(outlet, AssetAlias):
                    for event in events[outlet].asset_alias_events:
                        event.extra[KEY] = copy.deepcopy(data)
        # Airflow refuses a second XCom of one name, which would fail the task.
        taken = task.do_xcom_push and task.multiple_outputs and isinstance(result, Mapping) and KEY in result
        if not taken and (push := getattr(context.get("ti"), "xcom_push", None)):
            push(key=KEY, value=data)
    finally:
        supervisor_lock.release()
