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
