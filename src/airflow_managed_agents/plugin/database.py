"""The one module that touches Airflow's tables. The page reads them itself, since REST cannot say "no change"."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from airflow.models.dagrun import DagRun
from airflow.models.log import Log
from airflow.models.task_state_store import TaskStateStoreModel as Entry
from airflow.models.taskinstance import TaskInstance
from airflow.state import TaskScope, get_state_backend
from airflow.state.metastore import MetastoreBackend
from airflow.utils.sqlalchemy import with_row_locks
from sqlalchemy import ColumnElement, case, delete, func, or_, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from airflow_managed_agents.inspection.settle import Refused, keys_to_reset
from airflow_managed_agents.inspection.view import TaskState
from airflow_managed_agents.journal import streams
from airflow_managed_agents.journal.bodies import Get
from airflow_managed_agents.journal.store import TaskInstanceKey
from airflow_managed_agents.plugin.follower import walk
from airflow_managed_agents.replay.identity import digest

#: So many values, of up to 64 KB each, are read at once.
_BATCH = 100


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

    def other(self, key: TaskInstanceKey) -> "StoredTask":
        return type(self)(self._session, key)

    def is_mapped(self) -> bool:
        query = select(TaskInstance.map_index).where(*self._is_mine(TaskInstance)[:-1], TaskInstance.map_index >= 0)
        return self._session.scalar(query.limit(1)) is not None

    def version(self, state: TaskState) -> str:
        """Changes whenever the task's state or its journal does, and reads no value."""
        query = select(func.count(), func.max(Entry.updated_at)).where(*self._is_journal())
        count, written_at = self._session.execute(query).one()
        return digest(state.state, state.try_number, state.max_tries, count, str(written_at))

    def listing(self) -> tuple[dict[str, Any], Callable[[list[str]], Get]]:
        """What ``Follower.read`` takes: each key's stamp, and what reads the values a few at a time."""
        # Heads come with the list. One that was read later could count a part that the list lacks, which is damage.
        is_head = or_(Entry.key.endswith("/head"), Entry.key == streams.LATEST)
        query = select(Entry.key, Entry.id, Entry.updated_at, case((is_head, Entry.value))).where(*self._is_journal())
        stamps, heads = {}, {}
        for key, number, written_at, text in self._session.execute(query.order_by(Entry.id)):
            stamps[key] = number, written_at.timestamp()
            if text is not None:
                heads[key] = _parsed(text)

        def source(expected: list[str]) -> Get:
            places = {key: place for place, key in enumerate(expected)}
            batch: dict[str, str] = {}

            def get(key: str) -> Any:
                if key in heads or key not in stamps:
                    return heads.get(key)
                if key not in batch:
                    keys = expected[places[key] : places[key] + _BATCH] if key in places else [key]
                    rows = select(Entry.key, Entry.value).where(Entry.id.in_([stamps[each][0] for each in keys]))
                    batch.clear()
                    batch.update(self._session.execute(rows.where(*self._is_mine(Entry))).tuples().all())
                return _parsed(batch[key]) if key in batch else None

            return get

        return stamps, source

    def get(self, key: str) -> Any:
        text = self._session.scalar(select(Entry.value).where(*self._is_mine(Entry), Entry.key == key))
        return None if text is None else _parsed(text)

    def commit(self) -> None:
        self._session.commit()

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


class _InCustomBackend(StoredTask):
    """With a custom ``[state_store] backend``, the journal is not in the table, and its keys cannot be listed."""

    def version(self, state: TaskState) -> str:
        return digest(state.state, state.try_number, state.max_tries, self.listing()[0])

    def listing(self) -> tuple[dict[str, Any], Callable[[list[str]], Get]]:
        stamps = {}

        def get(key: str) -> Any:
            if (value := self.get(key)) is not None:
                stamps[key] = digest(value)
            return value

        state = self.state()
        walk(get, state.try_number if state else 0)
        return stamps, lambda expected: self.get

    def get(self, key: str) -> Any:
        text = get_state_backend().get(self._scope, key, session=self._session)
        return None if text is None else _parsed(text)

    def keep(self, values: Mapping[str, Any]) -> None:
        for key, value in values.items():
            get_state_backend().set(self._scope, key, json.dumps(value), session=self._session)

    def forget(self) -> None:
        for key in keys_to_reset(self.listing()[0]):
            get_state_backend().delete(self._scope, key, session=self._session)

    @property
    def _scope(self) -> TaskScope:
        return TaskScope(**vars(self.key))


def stored_task(session: Session, key: TaskInstanceKey) -> StoredTask:
    return (StoredTask if type(get_state_backend()) is MetastoreBackend else _InCustomBackend)(session, key)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text  # It then reads as damage.
