"""The result file and the failure file, which appear whole or not at all."""

import gzip
import json
import os
import posixpath
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import IO, TYPE_CHECKING, Any

from airflow_managed_agents.tables.errors import refusal
from airflow_managed_agents.tables.formats import format_of, is_zipped, need_pyarrow
from airflow_managed_agents.tables.parquet_results import Column, write_parquet
from airflow_managed_agents.tables.place import PathLike, Place, is_path, text_of

if TYPE_CHECKING:
    from airflow_managed_agents.tables.source import Source

_LINES = (".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz")
_ENDINGS = {"result_path": (*_LINES, ".parquet"), "failure_path": _LINES}


def check_suffixes(result_path: object, failure_path: object) -> None:
    """Raise ``ValueError`` for a format that cannot be written. What is still to be rendered passes."""
    for option, path in (("result_path", result_path), ("failure_path", failure_path)):
        text = text_of(path) if is_path(path) else "}"  # type: ignore[arg-type]
        if "}" not in text or "." in text.removesuffix(".gz").rpartition("}")[2]:
            _check_suffix(option, text)


def _check_suffix(option: str, text: str) -> None:
    if not text.lower().endswith(endings := _ENDINGS[option]):
        formats = "JSON Lines or Parquet" if ".parquet" in endings else "JSON Lines"
        raise ValueError(f"{option} is a file of {formats}, so {text!r} must end with one of {', '.join(endings)}.")


class Outputs:
    """Either path may be ``None``. Raises ``WorkflowError``, or ``TableUnavailable`` where a retry can help."""

    def __init__(self, result_path: PathLike | None, failure_path: PathLike | None) -> None:
        self._result, self._failure = _place(result_path, "result_path"), _place(failure_path, "failure_path")
        self.result_uri = self._result.uri if self._result else None
        self.failure_uri = self._failure.uri if self._failure else None
        self._columns = Column() if self._result and format_of(self._result.key) == "parquet" else None

    def prepare(self, source: "Source") -> None:
        """Refuse, before the first call, what would fail or do harm after the last."""
        places = [place for place in (self._result, self._failure) if place]
        if len({place.identity for place in places}) < len(places):
            raise refusal(f"result_path and failure_path are both {self.result_uri}. Give each a file of its own.")
        if self._columns:
            need_pyarrow("result_path")
        for place in places:
            if source.would_read(place):
                raise refusal(
                    f"{place.option} is {place.uri}, which rows names too. It would overwrite the input, or be read "
                    "as input by the next run. Write to another folder or name."
                )
        for place in places:
            _try_writing(place)

    def expect(self, results: list[dict[str, Any]]) -> None:
        """Raise as soon as the results so far cannot be written to one file."""
        if self._columns:
            for result in results:
                self._columns.add(result)

    def publish(self, results: Iterable[dict[str, Any]], failures: Iterable[dict[str, Any]]) -> None:
        """Write both files in full. Then the failure file appears, and the result file last."""
        with ExitStack() as stack:
            drafts = []
            for place, rows in ((self._result, results), (self._failure, failures)):
                if place:
                    with place.reaching(may_refuse=False, catch=OSError):
                        drafts.append((place, draft := stack.enter_context(_draft(place))))
                        with open(draft, "xb") as file:
                            _write(rows, file, place)
                            file.flush()
                            os.fsync(file.fileno())
            for place, draft in reversed(drafts):
                with place.reaching(may_refuse=False):
                    if place.is_local:
                        os.replace(draft, place.identity[1])
                    else:  # An object store shows an upload only once it is complete.
                        place.files.put_file(draft, place.key)


def _place(path: PathLike | None, option: str) -> Place | None:
    if path is None:
        return None
    if not is_path(path):
        raise refusal(f"{option} must be a path or a URI, not {type(path).__name__}.")
    try:
        _check_suffix(option, text_of(path))
    except ValueError as error:
        raise refusal(str(error)) from None
    return Place(path, option)


def _beside(key: str) -> str:
    """A name that no glob of ``rows`` matches."""
    return posixpath.join(posixpath.dirname(key), f".managed-agents-{uuid.uuid4().hex}.tmp")


@contextmanager
def _draft(place: Place) -> Iterator[str]:
    """A local path to write to. For a local place it is on the same disk, where renaming is one step."""
    if not place.is_local:
        with tempfile.TemporaryDirectory() as folder:
            yield os.path.join(folder, "draft")
        return
    os.makedirs(os.path.dirname(place.identity[1]), exist_ok=True)
    try:
        yield (draft := _beside(place.identity[1]))
    finally:
        with suppress(FileNotFoundError):
            os.remove(draft)


def _try_writing(place: Place) -> None:
    with place.reaching():
        place.files.invalidate_cache()
        if place.files.isdir(place.key):
            raise refusal(f"{place.option} is {place.uri}, which is a folder. Name a file.")
        with _draft(place) as draft, open(draft, "xb"):
            pass
        if not place.is_local:
            place.files.pipe_file(probe := _beside(place.key), b"")
            with suppress(PermissionError):  # Publishing needs no right to delete.
                place.files.rm_file(probe)


def _write(rows: Iterable[dict[str, Any]], file: IO[bytes], place: Place) -> None:
    if format_of(place.key) == "parquet":
        write_parquet(rows, file)
        return
    # In ASCII, failed rows read the same under the encoding= of the table that they came from.
    encode = json.JSONEncoder(ensure_ascii=place.option == "failure_path", allow_nan=False).encode
    with gzip.GzipFile("", "wb", 6, file, mtime=0) if is_zipped(place.key) else nullcontext(file) as stream:
        for row in rows:
            stream.write(f"{encode(row)}\n".encode())
