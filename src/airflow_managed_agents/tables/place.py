"""A path or a glob in a store. It uses the file system directly, since a path reports every read to lineage."""

import errno
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import has_magic
from typing import Any

from airflow.sdk import ObjectStoragePath
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate

from airflow_managed_agents.exceptions import WorkflowError
from airflow_managed_agents.stores import LOCAL, check_installed, file_system
from airflow_managed_agents.tables.errors import TableUnavailable, refusal
from airflow_managed_agents.tables.globs import matches
from airflow_managed_agents.text import composed, one_line
from airflow_managed_agents.threads import supervisor_lock

PathLike = str | os.PathLike[str] | ObjectStoragePath

_BLOCK = 8 * 2**20
_WRONG_PLACE = (PermissionError, FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError)


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike | ObjectStoragePath)


def text_of(path: PathLike) -> str:
    return str(path) if isinstance(path, ObjectStoragePath) else os.fspath(path)


def _path(uri: str, option: str, **connection: Any) -> ObjectStoragePath:
    if "::" in uri:
        raise refusal(f"{option}: {one_line(uri)} has '::', where Airflow's paths cut a name off. Rename it.")
    return ObjectStoragePath(uri, **connection)


class Place:
    """:param option: The operator's option that names it."""

    def __init__(self, given: PathLike, option: str) -> None:
        self.option, self.uri = option, text_of(given)
        check_installed(self.uri, option, "the workers")
        with self.reaching():
            try:
                with supervisor_lock:  # A path looks up its connection as it is made.
                    path = given if isinstance(given, ObjectStoragePath) else _path(self.uri, option)
                    self.is_local = path.protocol in LOCAL
                    if self.is_local:
                        path = _path(f"file://{os.path.abspath(os.path.expanduser(path.path))}", option)
                # Airflow imports every provider's file system to find one, which takes about 50 MB.
                self.files: Any = LocalFileSystem() if self.is_local else file_system(path)
            except (ValueError, ImportError) as error:
                raise refusal(
                    f"{option} cannot be used: {one_line(str(error))}. Give a URI such as s3://conn_id@bucket/key or "
                    "file:///data/key, and install its file system."
                ) from None
        self.path, self.key, self.uri = path, str(path.path), str(path)
        #: The same for two spellings of one file, whatever their connections.
        self.identity = (path.protocol, os.path.realpath(self.key) if self.is_local else self.key)

    def at(self, key: str) -> "Place":
        """Another file of the same store."""
        with supervisor_lock:
            return Place(_path(f"{self.path.protocol}://{key}", self.option, conn_id=self.path.conn_id), self.option)

    def listing(self) -> dict[str, dict[str, Any]]:
        """What the store now says of each match, by key. A file that has this very name is the only match."""
        is_glob = has_magic(self.key)
        with self.reaching(may_refuse=not is_glob):
            self.files.invalidate_cache()
            with suppress(FileNotFoundError, NotADirectoryError):
                return {self.key: self.files.info(self.key)}
            found = matches(self.files, self.key) if is_glob else {}
        return {key: info for key, info in found.items() if not key.endswith("/_SUCCESS")}

    def would_match(self, other: "Place") -> bool:
        pairs = ((self.key, other.key), (self.identity[1], other.identity[1]))
        return self.identity[0] == other.identity[0] and any(re.match(glob_translate(a), b) for a, b in pairs)

    @contextmanager
    def opened(self) -> Iterator["io.BufferedReader[Any]"]:
        with self.reaching():
            try:
                file = self.files.open(self.key, "rb", block_size=_BLOCK)
            except FileNotFoundError:
                raise self.changed() from None
        with file, io.BufferedReader(_Reader(self, file), 2**16) as reader:
            yield reader

    def changed(self) -> TableUnavailable:
        return TableUnavailable(
            composed(f"{self.uri} changed or went away while the task ran. The next try lists and reads rows anew.")
        )

    @contextmanager
    def reaching(self, *, may_refuse: bool = True, catch: type[Exception] = Exception) -> Iterator[None]:
        """Sort a store's errors. With ``may_refuse``, a wrong place or a missing permission ends the task for good."""
        try:
            yield
        except (WorkflowError, TableUnavailable):
            raise
        except catch as error:  # Each file system has errors of its own.
            cause = one_line(f"{type(error).__name__}: {error}")
            text = composed(
                f"{self.option}: {self.uri} cannot be used ({cause}). Check that its folder or bucket exists, the "
                "permissions, and the endpoint and credentials of its connection."
            )
            is_wrong = isinstance(error, _WRONG_PLACE) or getattr(error, "errno", None) == errno.EROFS
            raise (WorkflowError if may_refuse and is_wrong else TableUnavailable)(text) from error


class _Reader(io.RawIOBase):
    """Tells a store's errors from a damaged file's, since gzip and pyarrow raise ``OSError`` too."""

    def __init__(self, place: Place, file: Any) -> None:
        self._place, self._file = place, file

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return int(self._file.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        with self._place.reaching(may_refuse=False):
            data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
