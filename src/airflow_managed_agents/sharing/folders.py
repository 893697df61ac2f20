"""The places that a ledger or a cache can be in."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from airflow.sdk import ObjectStoragePath

from airflow_managed_agents.exceptions import WorkflowError
from airflow_managed_agents.memories import Folder
from airflow_managed_agents.stores import LOCAL, check_installed, file_system, usual_scheme
from airflow_managed_agents.text import composed, is_template
from airflow_managed_agents.threads import supervisor_lock


def folder_at(path: str | Folder, what: str) -> Folder:
    """Raises ``WorkflowError`` for a path that cannot be right. ``what`` is what is there, such as ``the ledger``."""
    if not isinstance(path, str):
        return path
    check_path(path, what, known=path)
    with _refusing(path, what), supervisor_lock:  # A path looks up its connection as it is made.
        root = ObjectStoragePath(path)
    return DiskFolder(root.path) if root.protocol in LOCAL else BucketFolder(root)


def check_path(path: str, what: str, *, known: str) -> None:
    """The same from the text alone. ``known`` is the path, or one that stands for it until it is rendered."""
    check_installed(known, f"The path of {what}", "the workers")
    with _refusing(path, what):
        if is_template(known):
            raise ValueError("it holds a template, which only this provider's operators render")
        url = urlsplit(known)
        host = url.netloc.rpartition("@")[2]
        # The host of file://data/ledger would be taken for a folder in the working one.
        if url.scheme in LOCAL and (host or not url.path.startswith("/")):
            raise ValueError("it is relative, and each process has a working folder of its own")
        if url.scheme == "memory":
            raise ValueError("it is in the memory of one process")
        ObjectStoragePath(url._replace(netloc=host).geturl())


@contextmanager
def _refusing(path: str, what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, ImportError) as error:
        fix = "Give a URI such as s3://conn_id@bucket/folder or file:///mnt/folder."
        raise WorkflowError(composed(f"The path {path} of {what} cannot be used: {error}. {fix}")) from None


def identity(folder: Folder) -> str:
    """The same for two spellings of one place, whatever their connections."""
    return getattr(folder, "identity", folder.uri)


class DiskFolder:
    """A file is written under another name first, so that a crash leaves no part of one."""

    def __init__(self, root: str) -> None:
        self._root = os.path.normpath(root)
        self.uri, self.identity = f"file://{self._root}", f"file://{os.path.realpath(root)}"

    def read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError), open(os.path.join(self._root, name), "rb") as file:
            return file.read()
        return None

    def write(self, name: str, data: bytes) -> None:
        with self._drafted(name, data, lasting=False) as (draft, path):
            os.replace(draft, path)

    def create(self, name: str, data: bytes) -> bool:
        with suppress(FileExistsError), self._drafted(name, data, lasting=True) as (draft, path):
            os.link(draft, path)
            folder = os.open(os.path.dirname(path), os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
            return True
        return False

    @contextmanager
    def _drafted(self, name: str, data: bytes, *, lasting: bool) -> Iterator[tuple[str, str]]:
        path = os.path.join(self._root, name)
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        except FileExistsError as error:
            raise NotADirectoryError(error.filename) from None
        try:
            with open(draft := f"{path}.{secrets.token_hex(8)}.tmp", "wb") as file:
                file.write(data)
                if lasting:
                    file.flush()
                    os.fsync(file.fileno())
            yield draft, path
        finally:
            with suppress(FileNotFoundError):
                os.remove(draft)


class BucketFolder:
    """It uses the path's file system directly, since the path's own methods report each object to lineage."""

    def __init__(self, root: ObjectStoragePath) -> None:
        self._root, self._prefix = root, root.path.rstrip("/")
        self.uri, self.identity = str(root).rstrip("/"), f"{usual_scheme(root.protocol)}://{self._prefix}"

    def read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            # Without a start, s3fs first asks for the size, which a stale listing can answer.
            return bytes(self._files.cat_file(f"{self._prefix}/{name}", start=0))
        return None

    def write(self, name: str, data: bytes) -> None:
        self._files.pipe_file(f"{self._prefix}/{name}", data)

    def create(self, name: str, data: bytes) -> bool:
        try:
            with self._files.open(f"{self._prefix}/{name}", "xb") as file:
                file.write(data)
        except Exception:  # Each store reports a lost race in its own way.
            if self.read(name) is None:
                raise
            return False
        return True

    @cached_property
    def _files(self) -> Any:
        return file_system(self._root)


class MemoryFolder:
    def __init__(self, uri: str = "memory://") -> None:
        self.uri, self.files = uri, dict[str, bytes]()

    def read(self, name: str) -> bytes | None:
        return self.files.get(name)

    def write(self, name: str, data: bytes) -> None:
        self.files[name] = data

    def create(self, name: str, data: bytes) -> bool:
        copy = bytes(bytearray(data))  # One step, so that threads cannot both win.
        return self.files.setdefault(name, copy) is copy
