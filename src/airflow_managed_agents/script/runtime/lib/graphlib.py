from collections.abc import Iterator
from typing import Any

from ..errors import Error, carrier

__all__ = ["CycleError", "TopologicalSorter"]


class CycleError(Error):
    _carrier = ValueError


class TopologicalSorter:
    def __init__(self, graph: Any = None) -> None:
        #: For each node, how many it still waits for, and which wait for it.
        self._waits: dict[Any, int] = {}
        self._next: dict[Any, list[Any]] = {}
        self._ready: list[Any] = []
        self._handed_out: set[Any] = set()
        for node, predecessors in (graph or {}).items():
            self.add(node, *predecessors)

    def add(self, node: Any, *predecessors: Any) -> None:
        self._waits[node] = self._waits.get(node, 0) + len(predecessors)
        for before in predecessors:
            self._waits.setdefault(before, 0)
            self._next.setdefault(before, []).append(node)

    def prepare(self) -> None:
        self._ready = [node for node, count in self._waits.items() if not count]
        waits, reached = dict(self._waits), list(self._ready)
        for node in reached:
            reached += self._freed_by(node, waits)
        if stuck := [node for node, count in waits.items() if count]:
            raise carrier(CycleError("nodes are in a cycle", self._cycle_among(stuck)))

    def is_active(self) -> bool:
        return bool(self._ready or self._handed_out)

    def get_ready(self) -> tuple[Any, ...]:
        ready, self._ready = tuple(self._ready), []
        self._handed_out.update(ready)
        return ready

    def done(self, *nodes: Any) -> None:
        for node in nodes:
            if node not in self._handed_out:
                raise ValueError(f"node {node!r} was not passed out, or was already marked done")
            self._handed_out.remove(node)
            self._ready += self._freed_by(node, self._waits)

    def static_order(self) -> Iterator[Any]:
        self.prepare()
        order: list[Any] = []
        while ready := self.get_ready():
            order += ready
            self.done(*ready)
        return iter(order)

    def _freed_by(self, node: Any, waits: dict[Any, int]) -> list[Any]:
        freed = []
        for after in self._next.get(node, ()):
            waits[after] -= 1
            freed += [] if waits[after] else [after]
        return freed

    def _cycle_among(self, stuck: list[Any]) -> list[Any]:
        path = stuck[:1]
        while path[0] not in path[1:]:
            path.insert(0, [node for node in stuck if path[0] in self._next.get(node, ())][0])  # noqa: RUF015
        return path[: path.index(path[0], 1) + 1]
