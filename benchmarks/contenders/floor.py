"""The least that the work can cost: no sandbox, no budget, no record."""

import asyncio
from pathlib import Path

from benchmarks.contenders import Job, by_hand
from benchmarks.work import Work


def bare(work: Work, folder: Path) -> Job:
    program = by_hand.program(work, folder, lasting=False)
    return lambda: program.end(asyncio.run(program.each(range(work.calls), program.step, work.concurrency)))
