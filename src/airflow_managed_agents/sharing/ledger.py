"""A ledger's files. Its methods block."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace

from cryptography.fernet import MultiFernet

from airflow_managed_agents.exceptions import Reached, TransientAgentError, WorkflowError
from airflow_managed_agents.journal.damage import OutOfReach, Unreadable
from airflow_managed_agents.memories import Folder
from airflow_managed_agents.replay.identity import digest
from airflow_managed_agents.replay.record import CallRecord
from airflow_managed_agents.sharing.claims import Entry, Log
from airflow_managed_agents.sharing.files import VERSION, Said, name_of, pack, unpack
from airflow_managed_agents.sharing.folders import identity
from airflow_managed_agents.text import composed, one_line

_MARK = "ledger.json"
_FIELDS = [each.name for each in fields(Entry) if each.name != "said"]


class LedgerUnavailable(TransientAgentError):
    """A ledger could not be read or written. Airflow retries the task."""


def key_name(key: str) -> str:
    return name_of(key)


def name_in_ledger(record: CallRecord) -> str:
    """A call from before its tool had a ledger has only its key."""
    return record.start.entry or key_name(record.start.key or "")


class LedgerStore:
    """Raises ``LedgerUnavailable``, or ``WorkflowError`` where no retry can help."""

    def __init__(self, folder: Folder, cipher: MultiFernet | None) -> None:
        self.uri, self._folder, self._cipher = folder.uri, folder, cipher
        #: A short digest of where it is.
        self.place = digest(identity(folder))[:12]

    def exists(self) -> bool:
        with self._reaching():
            mark = self._folder.read(_MARK)
        if mark and (found := re.search(rb'"version": *(\d+)', mark)) and int(found[1]) > VERSION:
            raise WorkflowError(composed(f"The ledger {self.uri} has a newer format. Upgrade the provider."))
        return mark is not None

    def open(self) -> bool:
        """Prove that the store refuses a second create. Return whether the ledger is new."""
        mark = json.dumps({"version": VERSION}).encode()
        with self._reaching():
            is_new = self._folder.create(_MARK, mark)
            overwrites = is_new and self._folder.create(_MARK, mark)
        if overwrites:
            raise WorkflowError(
                composed(
                    f"The store of the ledger {self.uri} let one file be created twice, so two tasks could both send "
                    "a key. Nothing is sent. Use a store with conditional writes, such as S3, or a shared disk."
                )
            )
        return is_new or not self.exists()

    def read(self, name: str) -> Log:
        return self._read_on(Log(name))

    def add(self, log: Log, entry: Entry) -> bool:
        """Add it after the entries that ``log`` has. If another writer was first, read on, and return ``False``."""
        position = len(log.entries)
        entry = replace(entry, said=entry.said and entry.said.to_store(encrypted=self._cipher is not None))
        with self._reaching():
            won = self._folder.create(file := _file(log, position), self._packed(file, entry))
        if won:
            log.entries.append(entry)
            return True
        if len(self._read_on(log).entries) == position:
            raise self._unavailable(f"{file} can be neither created nor read")
        # A client that repeats a request can lose the race to its own first one.
        first = log.entries[position]
        return (first.kind, first.claim, first.at) == (entry.kind, entry.claim, entry.at)

    def erase(self, log: Log) -> int:
        """Take every answer out of a log, and return how many it had. The key stays done."""
        answers = [(position, entry) for position, entry in enumerate(log.entries) if entry.said]
        for position, entry in answers:
            log.entries[position] = entry = replace(entry, said=None, sent=None)
            with self._reaching():
                self._folder.write(file := _file(log, position), self._packed(file, entry))
        return len(answers)

    def _packed(self, file: str, entry: Entry) -> bytes:
        content = {name: value for name in _FIELDS if (value := getattr(entry, name)) is not None}
        return pack(file, content | ({"said": vars(entry.said)} if entry.said else {}), self._cipher)

    def _read_on(self, log: Log) -> Log:
        while True:
            with self._reaching():
                data = self._folder.read(file := _file(log, len(log.entries)))
            if data is None:
                return log
            try:
                content = unpack(file, data, self._cipher)
            except Unreadable as error:
                fix = "" if isinstance(error, OutOfReach) else " Restore it from a backup or an earlier version."
                problem = f"The ledger {self.uri} cannot be read: {file} {error}. Nothing is sent for that key.{fix}"
                raise WorkflowError(composed(problem)) from None
            said = Said.read(content["said"]) if "said" in content else None
            log.entries.append(Entry(said=said, **{name: content[name] for name in _FIELDS if name in content}))

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each file system has errors of its own.
            raise self._unavailable(one_line(f"{type(error).__name__}: {error}")) from error

    def _unavailable(self, cause: str) -> LedgerUnavailable:
        fix = "Check that its bucket or disk is there, and that the connection may list, read and create files in it."
        return LedgerUnavailable(composed(f"The ledger {self.uri} cannot be used ({cause}). {fix}"), reached=Reached.NO)


def _file(log: Log, position: int) -> str:
    return f"keys/{log.name}.{position}.json"
