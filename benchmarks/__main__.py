"""``python -m benchmarks [NAME]... [--repeats N] [--size SHARE] [--update-docs]``"""

import json
import signal
import sys
from dataclasses import asdict

import click

from benchmarks import plot, report, temporal_server
from benchmarks.isolation import ROOT, isolated
from benchmarks.rig import Rig
from benchmarks.scenarios import LONG, SCENARIOS

_RESULTS = ROOT / "benchmarks" / "results"
_PAGE = ROOT / "docs" / "performance.md"


@click.command(epilog="\b\n" + "\n".join(f"{name:8}{scenario.__doc__}" for name, scenario in SCENARIOS.items()))
@click.argument("names", nargs=-1, type=click.Choice(list(SCENARIOS)))
@click.option("--repeats", type=click.IntRange(min=1), help="Runs of each trial. By default 3, and 1 of the slowest.")
@click.option(
    "--size",
    type=click.FloatRange(min=0.01),
    default=1,
    help="Times the usual number of calls. Below 1, each trial runs once, to try the suite: its figures mean little.",
)
@click.option("--update-docs", is_flag=True, help="Rewrite the figures and the plot of docs/performance.md.")
def main(names: tuple[str, ...], repeats: int | None, size: float, update_docs: bool) -> None:
    """
    Run the named scenarios, or all but the long ones.

    The exit status is 1 if a contender did not finish, whatever the targets.
    """
    if update_docs and (size != 1 or not set(names) <= set(LONG)):
        raise click.UsageError(f"--update-docs needs the full size, and either no name or only {', '.join(LONG)}.")
    if sys.platform != "linux":
        raise click.UsageError("The benchmarks read CPU and memory as Linux reports them. Run them on Linux.")
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    about, tables, others = report.machine(), [], []
    click.echo(f"{about['hardware']}, {about['busy']} busy.\n{about['versions']}.")
    if not temporal_server.PROGRAM:
        click.echo(temporal_server.MISSING)
    with isolated() as scratch, Rig(scratch, repeats=repeats, size=size) as rig:
        for name, scenario in SCENARIOS.items():
            if name in (names or SCENARIOS.keys() - LONG):
                click.echo(f"\n{name}: {scenario.__doc__}", err=True)
                for table in scenario(rig):
                    tables.append(table)
                    if update_docs and name in LONG:
                        report.update_section(_PAGE, about, name, table)
                    else:
                        others.append(table)
                    click.echo(f"\n{table.title}\n{report.figures(table, 'simple')}")
    if any(table.targets for table in tables):
        click.echo(f"\n{report.targets(tables)}")
    plot.draw(tables, _RESULTS / "figures.png")
    (_RESULTS / "figures.json").write_text(json.dumps({**about, "tables": list(map(asdict, tables))}, indent=1))
    click.echo(f"\nEvery sample and a plot are in {_RESULTS.relative_to(ROOT)}/.")
    if update_docs and others:
        plot.draw(others, ROOT / "docs" / "images" / "performance.png")
        report.update_page(_PAGE, about, others)
    sys.exit(any(row.unfinished for table in tables for row in table.rows))


if __name__ == "__main__":
    main()
