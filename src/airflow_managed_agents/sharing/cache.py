"""A cache's entries. Its methods block."""

from typing import Any, NamedTuple

from cryptography.fernet import MultiFernet

from airflow_managed_agents.memories import Folder
from airflow_managed_agents.replay.events import Payer
from airflow_managed_agents.sharing.files import Said, name_of, pack, unpack


class Hit(NamedTuple):
    said: Said
    by: Payer | None


def entry_name(tool: str, agent: str, version: str, arguments: Any, schema: Any, occurrence: int, **more: str) -> str:
    return f"answers/{name_of(tool, agent, version, arguments, schema, occurrence, *sorted(more.items()))}.json"


class CacheStore:
    def __init__(self, folder: Folder, cipher: MultiFernet | None) -> None:
        self.uri, self._folder, self._cipher = folder.uri, folder, cipher

    def get(self, name: str, *, since: float) -> Hit | None:
        """Raises as :func:`unpack` does. An entry from before ``since`` has expired."""
        if (data := self._folder.read(name)) is None:
            return None
        content = unpack(name, data, self._cipher)
        return Hit(Said.read(content), content["by"]) if content["at"] > since else None

    def put(self, name: str, said: Said, *, by: Payer | None, at: float) -> None:
        if not (said := said.to_store(encrypted=self._cipher is not None)).masked:
            self._folder.write(name, pack(name, {"at": at, "by": by, **vars(said)}, self._cipher))
