"""The mappings that a history keeps its growing state in. A table's run hands in ones that spill to disk."""

from abc import abstractmethod
from collections.abc import Callable, MutableMapping
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Map(MutableMapping[K, V]):
    """A value may be changed in place only right after it was looked up, and not while iterating."""

    @abstractmethod
    def change_all(self, change: Callable[[V], None]) -> None:
        """Apply ``change`` to each value that it has now, at the latest when that is next read."""


class InMemory(dict[K, V], Map[K, V]):
    def change_all(self, change: Callable[[V], None]) -> None:
        for value in self.values():
            change(value)


NewMap = Callable[[], Map[Any, Any]]
