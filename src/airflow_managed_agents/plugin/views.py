"""The views that one process of the API server keeps, within a bound on their memory."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from airflow_managed_agents.inspection.view import TaskState, View
from airflow_managed_agents.journal.bodies import Bodies
from airflow_managed_agents.journal.damage import Unreadable
from airflow_managed_agents.journal.store import TaskInstanceKey
from airflow_managed_agents.plugin.database import StoredTask
from airflow_managed_agents.plugin.follower import Follower
from airflow_managed_agents.plugin.shelves import Unavailable, shelf_for

#: Room for two tasks of 100,000 calls. The view that was read last stays even if it is larger.
_MOST_BYTES = 450 * 2**20
_MOST_VIEWS = 32
#: So many journals are decoded at once, since each takes memory before the bound can count it.
_MOST_READS = 2


class Opened(NamedTuple):
    view: View
    version: str
    #: Reads the view's stashed texts.
    bodies: Bodies


@dataclass
class _Kept:
    lock: threading.Lock = field(default_factory=threading.Lock)
    follower: Follower = field(default_factory=Follower)
    view: View | None = None
    version: str = ""
    size: int = 0


class Views:
    def __init__(self) -> None:
        self._kept: OrderedDict[TaskInstanceKey, _Kept] = OrderedDict()
        self._lock, self._reads = threading.Lock(), threading.Semaphore(_MOST_READS)

    @contextmanager
    def open(self, task: StoredTask, state: TaskState, *, recheck: bool = True) -> Iterator[Opened]:
        """
        The view stays as it is until the block ends.

        :param recheck: Look again at what could not be read, since an object can come back with no change to a key.
        """
        shelf = shelf_for(task.key)
        with self._lock:
            kept = self._kept.setdefault(task.key, _Kept())
            self._kept.move_to_end(task.key)
        with kept.lock:
            try:
                version = task.version(state)
                if (recheck and kept.follower.read_again_what_failed()) or not kept.view or version != kept.version:
                    kept.view = None
                    with self._reads:
                        try:
                            kept.view, kept.version = kept.follower.read(*task.listing(), shelf, state), version
                        finally:
                            kept.size = kept.follower.size
                            self._make_room(kept)
                yield Opened(kept.view, version, Bodies(task.get, shelf))
            except Unreadable as error:
                self.forget(task.key)
                raise Unavailable(f"The journal has changed since it was read: a part {error}. Look again.") from None

    def forget(self, key: TaskInstanceKey) -> None:
        with self._lock:
            self._kept.pop(key, None)

    def _make_room(self, spared: _Kept) -> None:
        with self._lock:
            for key in [key for key, kept in self._kept.items() if kept is not spared]:
                if len(self._kept) > _MOST_VIEWS or sum(kept.size for kept in self._kept.values()) > _MOST_BYTES:
                    del self._kept[key]
