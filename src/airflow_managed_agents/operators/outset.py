"""What a try began with. Airflow renders a task anew at each waking, and the script must not see that."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from airflow_managed_agents.exceptions import JournalUnavailable, TransientAgentError, WorkflowError
from airflow_managed_agents.journal import format, streams
from airflow_managed_agents.journal.damage import Unreadable
from airflow_managed_agents.journal.shelf import Shelf
from airflow_managed_agents.journal.store import Store
from airflow_managed_agents.masking import masked
from airflow_managed_agents.operators import tagged
from airflow_managed_agents.replay.identity import digest
from airflow_managed_agents.text import composed

T = TypeVar("T")


class Outset:
    """Named values. They are stored when the try first defers, and all later segments are given those."""

    def __init__(self, store: Store, shelf: Shelf, try_number: int) -> None:
        self._store, self._shelf, self._stream = store, shelf, f"{streams.try_stream(try_number)}/outset"
        self._values: dict[str, Any] = {}
        self.is_stored = False

    def keep(self, name: str, fresh: Callable[[], T]) -> T:
        """Return the value as the try began with it. One that is no plain data is taken as it is now."""
        if not self.is_stored:
            self._values[name] = value = fresh()
            return value
        return self.recall(name, fresh) if name in self._values else fresh()

    def recall(self, name: str, fresh: Callable[[], object]) -> Any:
        """A text that holds a secret is stored as its digest, and looked for in what ``fresh`` returns."""
        texts = cache(lambda: {digest(text): text for text in tagged.texts_in(fresh())})

        def find(mark: str) -> str:
            if mark not in texts():
                raise TransientAgentError(
                    composed(
                        f"A text in {name} holds a secret, so it was not stored, and it has changed while the task was "
                        "deferred. Set [managed_agents] encryption_keys, with which it is stored."
                    )
                )
            return texts()[mark]

        return tagged.decode(self._values[name], find)

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def load(self) -> bool:
        """Return whether the try has stored any."""
        try:
            if (first := self._store.get(streams.part_key(self._stream, 0))) is None:
                return False
            parts = [format.unseal(first)]
            keys = (streams.part_key(self._stream, index) for index in range(1, parts[0]["count"]))
            parts += [format.unseal(self._store.get(key)) for key in keys]
            self._values = format.unpack(parts, self._shelf).rows[0]["values"]
        except Unreadable as error:
            raise WorkflowError(composed(f"What this try began with {error}. Then clear the task.")) from None
        except Exception as error:
            raise JournalUnavailable(f"The journal could not be read: {error!r}") from error
        self.is_stored = True
        return True

    def store(self, more: dict[str, Any]) -> None:
        if self.is_stored:
            return
        row = {}
        for name, value in (self._values | more).items():
            try:
                row[name] = tagged.encode(value, self._mark)
            except TypeError:
                continue
        try:
            parts, _ = format.pack([{"kind": "outset", "values": row}], format.SIZES, self._shelf, keep=False)
            for index, part in enumerate(parts):
                self._store.set(streams.part_key(self._stream, index), part, keep=False)
        except Exception as error:
            raise JournalUnavailable(f"The journal could not be written: {error!r}") from error

    def _mark(self, text: str) -> str | None:
        return None if self._shelf.encrypts or masked(text) is text else digest(text)
