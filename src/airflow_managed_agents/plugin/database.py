"""The one module that touches Airflow's tables. The page reads them itself, since REST cannot say "no change"."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from airflow.models.dagrun import DagRun
from airflow.models.log import Log
from airflow.models.task_state_store import TaskStateStoreModel as Entry
from airflow.models.taskinstance import TaskInstance
from airflow.utils.sqlalchemy import with_row_locks
from sqlalchemy import ColumnElement, delete, func, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from airflow_managed_agents.inspection.settle import Refused
from airflow_managed_agents.inspection.view import TaskState
from airflow_managed_agents.journal import streams
from airflow_managed_agents.journal.store import TaskInstanceKey
from airflow_managed_agents.replay.identity import digest


class StoredTask:
    """One task instance and its journal, within one transaction."""

    def __init__(self, session: Session, key: TaskInstanceKey) -> None:
        self._session, self.key = session, key

    def state(self, *, lock: bool = False) -> TaskState | None:
        """With ``lock``, nobody can clear or start the task until the transaction ends."""
        query = select(TaskInstance.state, TaskInstance.try_number, TaskInstance.max_tries)
        query = query.where(*self._is_mine(TaskInstance))
        if lock:
            query = with_row_locks(query, session=self._session, of=TaskInstance, key_share=False)
        row = self._session.execute(query).first()
        return None if row is None else TaskState(*row)

    def is_mapped(self) -> bool:
        query = select(TaskInstance.map_index).where(*self._is_mine(TaskInstance)[:-1], TaskInstance.map_index >= 0)
        return self._session.scalar(query.limit(1)) is not None

    def version(self, state: TaskState) -> str:
        """Changes whenever the task's state or its journal does, and reads no value."""
        query = select(func.count(), func.max(Entry.updated_at)).where(*self._is_journal())
        count, written_at = self._session.execute(query).one()
        return digest(state.state, state.try_number, state.max_tries, count, str(written_at))

    def values(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, text in self._session.execute(select(Entry.key, Entry.value).where(*self._is_journal())):
            values[key] = text  # What is not JSON then reads as damage.
            with suppress(ValueError):
                values[key] = json.loads(text)
        return values

    def keep(self, values: Mapping[str, Any]) -> None:
        """Add keys that never expire. Unlike the store's own ``set``, this overwrites none."""
        key = self.key
        run = self._session.scalar(select(DagRun.id).where(DagRun.dag_id == key.dag_id, DagRun.run_id == key.run_id))
        self._session.add_all(
            Entry(**vars(key), dag_run_id=run, key=name, value=json.dumps(value)) for name, value in values.items()
        )
        try:
            self._session.flush()
        except IntegrityError:
            raise Refused("Somebody settled a call at the same moment. Look again, then try again.") from None

    def forget(self) -> None:
        self._session.execute(delete(Entry).where(*self._is_journal()).execution_options(synchronize_session=False))

    def audit(self, event: str, user: str, details: Mapping[str, Any]) -> None:
        self._session.add(Log(event=event, owner=user, extra=json.dumps(details), **vars(self.key)))

    def _is_mine(self, table: type[TaskInstance | Entry]) -> list[ColumnElement[bool]]:
        return [getattr(table, name) == value for name, value in vars(self.key).items()]

    def _is_journal(self) -> list[ColumnElement[bool]]:
        # Not LIKE, which SQLite matches whatever the case.
        return [*self._is_mine(Entry), func.substr(Entry.key, 1, len(streams.PREFIX)) == streams.PREFIX]
