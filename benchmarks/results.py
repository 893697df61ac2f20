"""What a scenario returns: figures, and how they stand against their targets."""

import statistics
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from benchmarks.meter import Sample


class Unfinished(Exception):
    """A contender gave no result, or a wrong one."""


@dataclass
class Row:
    label: str
    samples: list[Sample] = field(default_factory=list)
    #: Why it has no figures.
    unfinished: str | None = None

    def values(self, figure: str) -> list[float]:
        return [sample[figure] for sample in self.samples if figure in sample]

    def median(self, figure: str) -> float | None:
        values = self.values(figure)
        return statistics.median(values) if values else None


@dataclass
class Target:
    """``value`` is to be at most ``limit``, or with ``at_least`` no less. ``None`` could not be measured."""

    text: str
    value: float | None
    limit: float
    at_least: bool = False
    met: bool = field(init=False)

    def __post_init__(self) -> None:
        self.met = self.value is not None and (self.value >= self.limit if self.at_least else self.value <= self.limit)


@dataclass
class Table:
    title: str
    #: The figures to show. The first is plotted.
    figures: list[str]
    rows: list[Row]
    targets: list[Target] = field(default_factory=list)


def ratio(above: float | None, below: float | None) -> float | None:
    return None if above is None or not below else above / below


def compare(rows: Iterable[Row], figure: str, base: float | None, name: str) -> None:
    """Give each sample the figure ``name``, which is its ``figure`` over ``base``."""
    for row in rows if base else ():
        for sample in row.samples:
            sample[name] = sample[figure] / base


def least(rows: Iterable[Row], figure: str) -> float | None:
    """The median of the row that does best."""
    return min((row.median(figure) for row in rows if row.samples), default=None)


def collect(trials: Mapping[str, Callable[[], Sample]], repeats: int) -> list[Row]:
    """Run the trials in turns, so that a slow spell of the machine falls on all of them."""
    rows = [Row(label) for label in trials]
    for _ in range(repeats):
        for row in rows:
            if row.unfinished:
                continue
            try:
                row.samples.append(trials[row.label]())
            except Unfinished as reason:
                row.samples, row.unfinished = [], " ".join(str(reason).split())[:200]
            latest = ", ".join(f"{name} {value:.3g}" for sample in row.samples[-1:] for name, value in sample.items())
            print(f"  {row.label}: {row.unfinished or latest}", file=sys.stderr, flush=True)
    return rows
