"""A store that lives in one process, for tests and benchmarks."""

import json
from typing import Any


class MemoryStore:
    """Like Airflow's store, it holds only strict JSON."""

    def __init__(self, values: dict[str, Any] | None = None) -> None:
        self.values = {} if values is None else values
        self.kept: set[str] = set()
        self.writes = 0

    def get(self, key: str) -> Any:
        return self.values.get(key)

    def set(self, key: str, value: Any, *, keep: bool) -> None:
        self.values[key] = json.loads(json.dumps(value, allow_nan=False))
        self.writes += 1
        if keep:
            self.kept.add(key)


class MemoryObjects:
    """Object storage of the same kind."""

    place = "memory"

    def __init__(self) -> None:
        self.values: dict[tuple[bool, str], bytes] = {}

    def prove(self, *, kept: bool) -> None:
        pass

    def get(self, name: str, *, kept: bool) -> bytes | None:
        return self.values.get((kept, name))

    def put(self, name: str, data: bytes, *, kept: bool) -> None:
        self.values[kept, name] = data

    def delete_all(self) -> None:
        self.values.clear()
