"""DBOS: one workflow, with a step for each call."""

import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

from dbos import DBOS, SetWorkflowID

from benchmarks.contenders import Job
from benchmarks.contenders.transport import asker
from benchmarks.work import Work

#: SQLite takes one writer at a time, so more threads only wait for each other.
_THREADS = 2


def steps(work: Work, folder: Path) -> Job:
    database = folder / "dbos.sqlite"
    with closing(sqlite3.connect(database)) as connection:
        connection.execute("PRAGMA journal_mode=WAL")
    DBOS.destroy(destroy_registry=True)
    DBOS(
        config={
            "name": "bench",
            "application_version": "1",
            "system_database_url": f"sqlite:///{database}",
            "max_executor_threads": _THREADS,
            "log_level": "ERROR",
        }
    )
    step = DBOS.step(name="ask", retries_allowed=True, interval_seconds=0.1)(asker(work))

    @DBOS.workflow(name="review")
    async def review() -> list[str]:
        return await work.run(step)

    async def main() -> list[str]:
        with SetWorkflowID("review"):  # After a kill, this joins the workflow that launch() recovered.
            return await review()

    DBOS.launch()
    return lambda: asyncio.run(main())
