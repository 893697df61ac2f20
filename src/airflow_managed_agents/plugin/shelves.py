"""The API server's way to a task instance's objects, which tells its own troubles from damage to the journal."""

from collections.abc import Iterator
from contextlib import contextmanager

from airflow_managed_agents.exceptions import WorkflowError
from airflow_managed_agents.journal import settings
from airflow_managed_agents.journal.damage import OutOfReach
from airflow_managed_agents.journal.object_storage import ObjectFolder
from airflow_managed_agents.journal.shelf import Shelf
from airflow_managed_agents.journal.store import TaskInstanceKey
from airflow_managed_agents.text import one_line


class Unavailable(Exception):
    """The API server's settings are wrong, or its object storage fails. The text says which."""


def shelf_for(task: TaskInstanceKey) -> Shelf:
    try:
        shelf = settings.shelf_for(task)
    except WorkflowError as error:
        raise Unavailable(f"On Airflow's API server, {error}") from None
    if isinstance(shelf.objects, ObjectFolder):
        shelf.objects = _Explained(shelf.objects)
    return shelf


def has_objects(shelf: Shelf) -> bool:
    return isinstance(shelf.objects, _Explained) and shelf.objects.exist()


class _Explained:
    def __init__(self, folder: ObjectFolder) -> None:
        self._folder, self.prove = folder, folder.prove

    @property
    def place(self) -> str:
        with _explained("read from"):
            return self._folder.place

    def get(self, name: str, *, kept: bool) -> bytes | None:
        with _explained("read from"):
            return self._folder.get(name, kept=kept)

    def put(self, name: str, data: bytes, *, kept: bool) -> None:
        with _explained("write to"):
            self._folder.put(name, data, kept=kept)

    def exist(self) -> bool:
        with _explained("read from"):
            return self._folder.has_objects()

    def delete_all(self) -> None:
        with _explained("delete from"):
            self._folder.delete_all()


@contextmanager
def _explained(verb: str) -> Iterator[None]:
    try:
        yield
    except OutOfReach:
        raise
    except Exception as error:  # Each file system has errors of its own.
        cause = one_line(f"{type(error).__name__}: {error}")
        raise Unavailable(
            f"Airflow's API server cannot {verb} [managed_agents] journal_path ({cause}). Check its access to that."
        ) from None
