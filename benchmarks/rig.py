"""What scenarios run on."""

import tempfile
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from benchmarks.in_airflow import AirflowTrials

_REPEATS = 3


class Rig(ExitStack):
    """Starts Airflow when a scenario first asks for it, and stops it on the way out."""

    def __init__(self, scratch: Path, *, repeats: int | None, quick: bool) -> None:
        super().__init__()
        self._scratch, self._quick = scratch, quick
        self.repeats = repeats or (1 if quick else _REPEATS)
        #: For the slowest trials, and those that count and do not time.
        self.few_repeats = repeats or 1

    def calls(self, count: int) -> int:
        return count // 10 if self._quick else count

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))

    @cached_property
    def airflow(self) -> "AirflowTrials":
        from benchmarks.in_airflow import started

        return self.enter_context(started(self._scratch))
