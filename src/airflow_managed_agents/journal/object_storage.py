"""A task instance's objects, beneath ``[managed_agents] journal_path``."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from airflow.sdk import ObjectStoragePath

from airflow_managed_agents.journal.store import TaskInstanceKey
from airflow_managed_agents.replay.identity import digest
from airflow_managed_agents.stores import LOCAL, file_system
from airflow_managed_agents.text import one_line

_MARK = "kept/place"


class ObjectFolder:
    """It uses the path's file system directly, since the path's own methods report each object to lineage."""

    def __init__(self, root: ObjectStoragePath, task: TaskInstanceKey) -> None:
        self._root, self._is_local = root, root.protocol in LOCAL
        # A run's id is anybody's text, so it is in no path.
        self._own = digest(task.dag_id, task.run_id, task.task_id, task.map_index)
        self._base, self._mark = root.path.rstrip("/"), ""

    @property
    def place(self) -> str:
        """A local folder is known by a mark in it too, since its path is there even where it is not mounted."""
        if self._is_local and not self._mark:
            with self._explained(), suppress(FileNotFoundError):
                self._mark = Path(self._base, _MARK).read_text()
        return digest(self._root.protocol or "file", self._base, *filter(None, [self._mark]))[:6]

    def prove(self, *, kept: bool) -> None:
        """Raise now if objects cannot be stored, rather than when the first holds an answer that was paid for."""
        probe = f"{self._folder(kept)}.probe"
        with self._explained():
            if self._is_local:
                for folder in map(os.path.dirname, (probe, mark := f"{self._base}/{_MARK}")):
                    os.makedirs(folder, exist_ok=True)
                with suppress(FileExistsError), open(mark, "x") as file:
                    file.write(secrets.token_hex(8))
            self._files.pipe_file(probe, b"")
        with suppress(Exception):  # Workers need not be allowed to delete.
            self._files.rm_file(probe)

    def get(self, name: str, *, kept: bool) -> bytes | None:
        with self._explained():
            files = self._files
            try:
                # Without a start, s3fs first asks for the size: a second request, which a stale listing can answer.
                return bytes(files.cat_file(f"{self._folder(kept)}/{name}", start=0))
            except FileNotFoundError as error:
                if not self._lacks_only_the_object(error):
                    raise
        return None

    def put(self, name: str, data: bytes, *, kept: bool) -> None:
        with self._explained():
            if not self._is_local:
                self._files.pipe_file(f"{self._folder(kept)}/{name}", data)
                return
            os.makedirs(self._folder(kept), exist_ok=True)
            with open(f"{self._folder(kept)}/{name}", "xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())  # The pointer to it will outlive a crash of this machine.

    def delete_all(self) -> None:
        for folder in map(self._folder, (False, True)):
            self._files.invalidate_cache(folder)
            with suppress(FileNotFoundError):
                self._files.rm(folder, recursive=True)
        if self.has_objects():  # s3fs passes over the objects that it may not delete.
            raise PermissionError("Some of the task's objects were not deleted.")

    def has_objects(self) -> bool:
        self._files.invalidate_cache()
        return any(self._files.exists(self._folder(kept)) for kept in (False, True))

    def _lacks_only_the_object(self, error: FileNotFoundError) -> bool:
        """A missing bucket raises the same error. Taken for an expired object, it would have every call sent again."""
        if self._is_local:
            return True
        if isinstance(reply := getattr(error.__cause__, "response", None), dict):
            return bool(reply.get("Error", {}).get("Code") == "NoSuchKey")
        return bool(self._files.exists(self._root.bucket))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each file system has errors of its own.
            cause = one_line(f"{type(error).__name__}: {error}")
            what, fix = f"bucket {self._root.bucket}", "it exists, and the endpoint and credentials of its connection"
            if self._is_local:
                what, fix = f"folder {self._base}", "it is mounted, and that this user may write to it"
            problem = f"The {what} of [managed_agents] journal_path cannot be used ({cause}). Check that {fix}."
            raise OSError(problem) from error

    def _folder(self, kept: bool) -> str:
        return f"{self._base}/{'kept' if kept else 'expiring'}/{self._own}"

    @cached_property
    def _files(self) -> Any:
        return file_system(self._root)
