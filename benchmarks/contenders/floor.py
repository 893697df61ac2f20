"""The least that the work can cost: no sandbox, no budget, no record."""

import asyncio
from pathlib import Path

from benchmarks.contenders import Job
from benchmarks.contenders.transport import asker
from benchmarks.work import Work


def bare(work: Work, folder: Path) -> Job:
    ask = asker(work)
    return lambda: asyncio.run(work.run(ask))
