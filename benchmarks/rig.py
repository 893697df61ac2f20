"""What scenarios run on."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks import in_process
from benchmarks.agents import Agents, served
from benchmarks.kills import Moment
from benchmarks.meter import Sample
from benchmarks.work import Work

if TYPE_CHECKING:
    from benchmarks.in_airflow import AirflowTrials

_REPEATS = 3


class Rig(ExitStack):
    """Starts the agents and Airflow when a scenario first asks for them, and stops them on the way out."""

    def __init__(self, scratch: Path, *, repeats: int | None, size: float) -> None:
        super().__init__()
        self._scratch, self._size = scratch, size
        self.repeats = repeats or (_REPEATS if size >= 1 else 1)
        #: For the slowest trials, and those that count and do not time.
        self.few_repeats = repeats or 1

    def calls(self, count: int) -> int:
        return max(1, round(count * self._size))

    def folder(self, parent: Path | None = None) -> Path:
        return Path(tempfile.mkdtemp(dir=parent or self._scratch))

    def at_home(self, contender: str, work: Work, folder: Path, kills: Sequence[Moment] = ()) -> Sample:
        """Run each where its users do: this provider in Airflow, all of which is counted, and a peer on its own."""
        if contender == "durable":
            return self.airflow.run(contender, work, folder, kills, with_airflow=True)
        return in_process.run(contender, work, folder, self.agents, kills)

    @cached_property
    def agents(self) -> Agents:
        return self.enter_context(served(self._scratch))

    @cached_property
    def airflow(self) -> "AirflowTrials":
        from benchmarks.in_airflow import started

        return self.enter_context(started(self.agents, self._scratch))
