"""
Keeps on the worker's disk what grows with a table's rows, so that memory does not.

Its files have no name, so no other process can open them, and they are gone when this one is.
"""

import itertools
import pickle
import sqlite3
import tempfile
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from airflow_managed_agents.replay.maps import Map

K = TypeVar("K", str, int)
V = TypeVar("V")
_ABSENT: Any = object()
_MARKS = 2**19


class Spool(Generic[V]):
    """A list that is only added to and read through."""

    def __init__(self) -> None:
        self._file, self._length = tempfile.TemporaryFile(), 0  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return self._length

    def extend(self, items: Iterable[V]) -> None:
        batch = list(items)
        pickle.dump(batch, self._file)
        self._length += len(batch)

    def __iter__(self) -> Iterator[V]:
        end, position = self._file.tell(), 0
        while position < end:
            back = self._file.tell()
            self._file.seek(position)
            batch, position = pickle.load(self._file), self._file.tell()
            self._file.seek(back)
            yield from batch


class DiskMap(Map[K, V]):
    """Holds in memory the ``resident`` values that were used last. It iterates in the order of its keys."""

    def __init__(self, resident: int = 256) -> None:
        self._most = resident
        self._recent: OrderedDict[K, V] = OrderedDict()
        self._changes: list[Callable[[V], None]] = []
        self._disk: sqlite3.Connection | None = None
        #: By a key's hash: whether it may be on disk. Most keys that are asked for are new, and so need no read.
        self._marks = bytearray()

    def get(self, key: K, default: Any = None) -> Any:
        if (value := self._recent.get(key, _ABSENT)) is not _ABSENT:
            self._recent.move_to_end(key)
            return value
        if not (found := self._on_disk("SELECT value, changes", key)):
            return default
        value = self[key] = self._loaded(*found)
        return value

    def __contains__(self, key: Any) -> bool:
        return self.get(key, _ABSENT) is not _ABSENT

    def __getitem__(self, key: K) -> V:
        if (value := self.get(key, _ABSENT)) is _ABSENT:
            raise KeyError(key)
        return value  # type: ignore[no-any-return]

    def __setitem__(self, key: K, value: V) -> None:
        self._recent[key] = value
        self._recent.move_to_end(key)
        if len(self._recent) > self._most:
            self._spill(len(self._recent) // 2)

    def __delitem__(self, key: K) -> None:
        """A key that it lacks is no error, since finding that out would take a read."""
        self._recent.pop(key, None)
        self._on_disk("DELETE", key)

    def __bool__(self) -> bool:
        return bool(self._recent or (self._disk and self._disk.execute("SELECT 1 FROM map LIMIT 1").fetchone()))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __iter__(self) -> Iterator[K]:
        return (key for (key,) in self._select("key"))

    def values(self) -> Iterator[V]:  # type: ignore[override]
        return itertools.starmap(self._loaded, self._select("value, changes"))

    def change_all(self, change: Callable[[V], None]) -> None:
        self._changes.append(change)
        for value in self._recent.values():
            change(value)

    def _on_disk(self, verb: str, key: K) -> Any:
        if self._disk and self._marks[hash(key) % _MARKS]:
            return self._disk.execute(f"{verb} FROM map WHERE key = ?", (key,)).fetchone()
        return None

    def _loaded(self, data: bytes, changes: int) -> V:
        value: V = pickle.loads(data)
        for change in self._changes[changes:]:
            change(value)
        return value

    def _select(self, columns: str) -> sqlite3.Cursor:
        return self._spill(len(self._recent)).execute(f"SELECT {columns} FROM map ORDER BY key")

    def _spill(self, count: int) -> sqlite3.Connection:
        if self._disk is None:
            # A journal is loaded on one thread and then used on another.
            self._disk, self._marks = sqlite3.connect("", check_same_thread=False), bytearray(_MARKS)
            weakref.finalize(self, self._disk.close).atexit = False
            self._disk.executescript("PRAGMA journal_mode = OFF; CREATE TABLE map (key UNIQUE, value, changes)")
        oldest = (self._recent.popitem(last=False) for _ in range(count))
        rows = [(key, pickle.dumps(value), len(self._changes)) for key, value in oldest]
        for key, *_ in rows:
            self._marks[hash(key) % _MARKS] = True
        self._disk.executemany("INSERT OR REPLACE INTO map VALUES (?, ?, ?)", rows)
        return self._disk
