"""A task instance's objects, beneath ``[managed_agents] journal_path``."""

import os
from contextlib import suppress
from functools import cached_property
from typing import Any

from airflow.sdk import ObjectStoragePath

from airflow_managed_agents.journal.store import TaskInstanceKey
from airflow_managed_agents.replay.identity import digest
from airflow_managed_agents.threads import supervisor_lock


class ObjectFolder:
    """It uses the path's file system directly, since the path's own methods report each object to lineage."""

    def __init__(self, root: ObjectStoragePath, task: TaskInstanceKey) -> None:
        self._root, self._is_local = root, root.protocol in ("", "file", "local")
        # A run's id is anybody's text, so it is in no path.
        self._own = digest(task.dag_id, task.run_id, task.task_id, task.map_index)
        self.place = digest(root.protocol or "file", root.path.rstrip("/"))[:6]

    def get(self, name: str, *, kept: bool) -> bytes | None:
        try:
            return bytes(self._files.cat_file(f"{self._folder(kept)}/{name}"))
        except FileNotFoundError:
            return None

    def put(self, name: str, data: bytes, *, kept: bool) -> None:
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

    def _folder(self, kept: bool) -> str:
        return f"{self._root.path.rstrip('/')}/{'kept' if kept else 'expiring'}/{self._own}"

    @cached_property
    def _files(self) -> Any:
        with supervisor_lock:  # It looks up a connection.
            return self._root.fs
