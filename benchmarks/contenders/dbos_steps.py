"""DBOS: one workflow, with a step for each call."""

import asyncio
from pathlib import Path

from dbos import DBOS, SetWorkflowID

from benchmarks import sqlite
from benchmarks.contenders import Job, by_hand
from benchmarks.work import Work

#: SQLite takes one writer at a time, so more threads only wait for each other.
_THREADS = 2


def steps(work: Work, folder: Path) -> Job:
    DBOS.destroy(destroy_registry=True)
    DBOS(
        config={
            "name": "bench",
            "application_version": "1",
            "system_database_url": f"sqlite:///{folder / 'dbos.sqlite'}",
            "db_engine_kwargs": {"connect_args": {"factory": sqlite.Connection}},
            "max_executor_threads": _THREADS,
            "log_level": "ERROR",
        }
    )
    program = by_hand.program(work, folder, lasting=True)

    @DBOS.step(name="ask", retries_allowed=True, interval_seconds=0.1)
    async def step(item: str | int) -> str:
        return await program.step(item)

    @DBOS.workflow(name="review")
    async def review() -> list[str]:
        return await program.each(range(work.calls), step, work.concurrency)

    async def main() -> list[str]:
        with SetWorkflowID("review"):  # After a kill, this joins the workflow that launch() recovered.
            return await review()

    DBOS.launch()
    return lambda: program.end(asyncio.run(main()))
