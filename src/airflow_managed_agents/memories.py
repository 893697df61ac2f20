"""``Cache`` and ``Ledger``: where a tool's calls are remembered across Dag runs. These are settings, and do no I/O."""

import os
import re
from collections.abc import Hashable, Iterable, Sequence
from datetime import timedelta
from typing import Any, Protocol, runtime_checkable

from airflow.sdk import ObjectStoragePath

__all__ = ["Cache", "Ledger"]


@runtime_checkable
class Folder(Protocol):
    """Blocking access to small files, each of which appears whole or not at all. Any thread may use it."""

    uri: str

    def read(self, name: str) -> bytes | None: ...
    def write(self, name: str, data: bytes) -> None: ...
    def create(self, name: str, data: bytes) -> bool:
        """Write it unless it exists, and return whether it did."""


class _Memory:
    agent_template_fields: Sequence[str] = ("path",)

    def __init__(self, path: str | os.PathLike[str] | ObjectStoragePath) -> None:
        if not isinstance(path, str | os.PathLike | ObjectStoragePath | Folder) or path == "":
            raise ValueError(f"{type(self).__name__} needs a path such as s3://conn_id@bucket/folder, not {path!r}.")
        #: A URI. The test kit puts a folder in memory here.
        self.path: str | Folder = path if isinstance(path, Folder) else str(path)

    @property
    def uri(self) -> str:
        return self.path.uri if isinstance(self.path, Folder) else str(self.path)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


class Ledger(_Memory):
    """
    Has an at-most-once tool send each ``key`` at most once, whichever Dag, run, task or tool asks.

    :param path: A folder in object storage or on a shared disk, for one kind of action. Templated.
    """


class Cache(_Memory):
    """
    Keeps a replayable tool's answers for other tasks and later runs.

    :param path: A folder in object storage or on a disk. Tools can share one. Templated.
    :param ttl: How long an answer is used for.
    :param version: Entries of another version are not used. Change it when the agent has changed. Templated.
    """

    agent_template_fields = ("path", "version")

    def __init__(self, path: str | os.PathLike[str] | ObjectStoragePath, *, ttl: timedelta, version: str = "") -> None:
        super().__init__(path)
        if not isinstance(ttl, timedelta) or ttl <= timedelta(0):
            raise ValueError(f"ttl must be a positive timedelta, such as timedelta(days=30), not {ttl!r}.")
        if not isinstance(version, str):
            raise ValueError(f"version must be a string, not {version!r}.")
        self.ttl, self.version = ttl, version


def check_memories(name: str, cache: Any, ledger: Any, *, replayable: bool, at_most_once: bool) -> None:
    if not isinstance(cache, Cache | None) or not isinstance(ledger, Ledger | None):
        raise TypeError("cache takes a Cache(path, ttl=...), and ledger a Ledger(path).")
    if cache and not replayable:
        raise ValueError(f"{name} has a cache, which is only for a tool that is marked replayable=True.")
    if ledger and not at_most_once:
        raise ValueError(f"{name} has a ledger, which is only for a tool that is marked at_most_once=True.")


def place_of(ledger: Ledger) -> str:
    """The same for two spellings of one path, as far as their text shows it."""
    return re.sub(r"^file://|(?<=://)[^/]*@|/+$", "", ledger.uri)


def shared_ledger(places: Iterable[tuple[str, Hashable]]) -> str | None:
    """Take the name of each tool that has a ledger, with where that is. Say so if two have the same."""
    owners: dict[Hashable, str] = {}
    for name, place in places:
        if place in owners:
            return (
                f"{owners[place]} and {name} have the same ledger, so a key of one would be taken for done in the "
                "other. A ledger is for one kind of action: give each a path of its own."
            )
        owners[place] = name
    return None
