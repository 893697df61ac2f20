"""Puts a folder in memory in the place of each cache and ledger."""

import copy
import uuid
from collections.abc import Sequence

from airflow_managed_agents.memories import Cache
from airflow_managed_agents.options import WorkflowTool
from airflow_managed_agents.sharing.folders import MemoryFolder


def in_memory(entries: Sequence[WorkflowTool]) -> list[WorkflowTool]:
    """
    The folders are empty, and tools that have one path share one.

    No journal has met them, so a try first puts what its journal holds into each ledger.
    """
    folders: dict[str, MemoryFolder] = {}

    def moved(entry: WorkflowTool) -> WorkflowTool:
        if (memory := copy.copy(entry.memory)) is None:
            return entry
        memory.path = folders.setdefault(memory.uri.rstrip("/"), MemoryFolder(f"memory://{uuid.uuid4().hex}"))
        if isinstance(memory, Cache):
            memory.version = ""  # So that the test need not give what its template reads.
        return entry.remembering_in(memory)

    return list(map(moved, entries))
