"""The first figure of each table as bars, with whiskers from the least to the most."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.report import FIGURES
from benchmarks.results import Table

_OURS, _THEIRS = "#017cee", "#a9b1ba"


def draw(tables: list[Table], file: Path) -> None:
    lines = [tables[start : start + 2] for start in range(0, len(tables), 2)]
    heights = [max(len(table.rows) for table in line) + 3 for line in lines]
    figure = Figure(figsize=(14, 0.29 * sum(heights)), layout="constrained")
    grid = figure.add_gridspec(len(lines), len(lines[0]), height_ratios=heights)
    for position, table in enumerate(tables):
        _bars(figure.add_subplot(grid[divmod(position, 2)]), table)
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=100)


def _bars(axes: Axes, table: Table) -> None:
    name = table.figures[0]
    heading, number = FIGURES[name]
    for position, row in enumerate(table.rows):
        values = row.values(name) or [0]
        median = row.median(name) or 0
        ours = "this provider" in (row.label + table.title).lower()
        axes.barh(position, median, height=0.7, color=_OURS if ours else _THEIRS)
        axes.hlines(position, min(values), max(values), color="black", linewidth=1)
        text = "did not finish" if row.unfinished else format(median, number)
        axes.annotate(text, (max(values), position), xytext=(4, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(table.rows)), [row.label for row in table.rows])
    axes.invert_yaxis()
    axes.margins(x=0.2)
    axes.set_xlim(left=0)
    axes.set_title(table.title, loc="right", fontsize=10, fontweight="bold")
    axes.set_xlabel(f"{heading} (less is better)")
    axes.spines[["top", "right"]].set_visible(False)
