"""SQLite as every contender outside Airflow has it: a commit outlives a killed process, and waits for no disk."""

import sqlite3
from pathlib import Path
from typing import Any

PRAGMAS = ("journal_mode=wal", "synchronous=normal")


class Connection(sqlite3.Connection):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for pragma in PRAGMAS:
            self.execute(f"PRAGMA {pragma}")


def connect(file: Path | str) -> Connection:
    """Each statement is committed."""
    return Connection(file, isolation_level=None, check_same_thread=False)
