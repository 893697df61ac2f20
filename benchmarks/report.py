"""The figures as text, for the terminal and the docs."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import psutil
from tabulate import tabulate

from benchmarks import temporal_server
from benchmarks.results import Row, Table, Target

#: Each figure's heading and number format.
FIGURES = {
    "wall": ("Wall time, s", ",.2f"),
    "over_ideal": ("Over the ideal", ".3f"),
    "over_asyncio": ("Over bare asyncio's", ",.2f"),
    "task": ("Task duration, s", ",.2f"),
    "cpu_a_call": ("CPU a call, µs", ",.0f"),
    "server_cpu_a_call": ("Of that in servers", ",.0f"),
    "server_memory": ("Servers' memory, MB", ",.0f"),
    "paid_again": ("Calls paid again", ",.0f"),
    "throttled": ("Throttled", ",.0f"),
    "memory": ("Peak memory, MB", ",.0f"),
    "sent": ("Calls paid", ",.0f"),
    "reads": ("Reads", ",.0f"),
    "journal": ("Journal, MB", ",.1f"),
    "in_flight": ("Most in flight", ",.0f"),
    "writes": ("Store writes", ",.0f"),
    "after_503": ("Paid again after a 503", ",.0f"),
    "after_kill": ("Paid again after a kill", ",.0f"),
    "held_share": ("With a worker, %", ".1f"),
    "held": ("With a worker, s", ",.0f"),
    "wakings": ("Wakings", ",.0f"),
    "goodput": ("Goodput, %", ".1f"),
    "refusals": ("Refusals a call", ".2f"),
    "parse": ("Default settings, ms", ",.0f"),
    "parse_cold": ("No pre-import, ms", ",.0f"),
}
_PACKAGES = (
    "airflow-provider-managed-agents",
    "apache-airflow",
    "apache-airflow-providers-common-ai",
    "pydantic-ai-slim",
    "pydantic-ai-harness",
    "pydantic-monty",
    "dbos",
    "temporalio",
    "boto3",
)
_BEGIN, _END = "<!-- figures: written by `python -m benchmarks {}--update-docs` -->", "<!-- end of figures -->"


def machine() -> dict[str, str]:
    """Call it before the run: it also measures how busy the machine is without one."""
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 2**30
    versions = [f"Python {platform.python_version()}", *(f"{name} {version(name)}" for name in _PACKAGES)]
    return {
        "hardware": f"{cores} cores of {model[1] if model else platform.machine()}, {memory:.0f} GB, Linux",
        "busy": f"{psutil.cpu_percent(1):.0f}%",
        "versions": ", ".join(versions + ([temporal_server.version()] if temporal_server.PROGRAM else [])),
    }


def figures(table: Table, style: str) -> str:
    headings = ["", *(FIGURES[figure][0] for figure in table.figures), "Runs"]
    rows = [[row.label, *(_cell(row, figure) for figure in table.figures), len(row.samples)] for row in table.rows]
    notes = [f"\n\n{row.label} did not finish: `{row.unfinished}`" for row in table.rows if row.unfinished]
    return tabulate(rows, headings, style, disable_numparse=True) + "".join(notes)


def targets(tables: list[Table]) -> str:
    return tabulate(_verdicts(tables), ["", "Measured", "Target", ""], disable_numparse=True)


def _summary(tables: list[Table]) -> str:
    """The docs have what was measured, and no target."""
    return tabulate([row[:2] for row in _verdicts(tables)], ["", "Measured"], "github", disable_numparse=True)


def _verdicts(tables: list[Table]) -> list[list[str]]:
    return [_verdict(target) for table in tables for target in table.targets]


def update_page(page: Path, about: dict[str, str], tables: list[Table]) -> None:
    """Rewrite the figures of the scenarios that have no section of their own."""
    parts = [
        "![The first column of each table below, as bars](images/performance.png)",
        "### Summary",
        _summary(tables),
        *(f"### {table.title}\n\n{figures(table, 'github')}" for table in tables),
    ]
    _rewrite(page, _BEGIN.format(""), about, parts)


def update_section(page: Path, about: dict[str, str], scenario: str, table: Table) -> None:
    _rewrite(page, _BEGIN.format(f"{scenario} "), about, [_summary([table]), figures(table, "github")])


def _rewrite(page: Path, marker: str, about: dict[str, str], parts: list[str]) -> None:
    before, rest = page.read_text().split(marker)
    _, after = rest.split(_END, 1)
    where = f"Measured on {about['hardware']}, {about['busy']} busy before the run.\n{about['versions']}."
    page.write_text(before + "\n\n".join([marker, where, *parts, _END]) + after)


def _cell(row: Row, figure: str) -> str:
    if not (values := row.values(figure)):
        return "-"
    median, least, most = (
        format(value, FIGURES[figure][1]) for value in (row.median(figure), min(values), max(values))
    )
    return median if least == most else f"{median} ({least} to {most})"


def _verdict(target: Target) -> list[str]:
    measured = "-" if target.value is None else _number(target.value)
    limit = f"{'at least' if target.at_least else 'at most'} {_number(target.limit)}"
    return [target.text, measured, limit, "met" if target.met else "MISSED"]


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{round(value, 3):g}"
