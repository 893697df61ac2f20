"""What the engines themselves cost, with an agent that takes no time."""

from functools import partial
from itertools import pairwise
from pathlib import Path

from benchmarks import in_process
from benchmarks.contenders import LABELS
from benchmarks.meter import Sample
from benchmarks.results import Table, Target, Unfinished, collect, ratio
from benchmarks.rig import Rig
from benchmarks.work import Work

_LIBRARIES = ("plain", "durable", "asyncio", "code_mode", "dynamic_workflow", "dbos")


def cpu(rig: Rig) -> list[Table]:
    """CPU a call, for a fan-out and for calls made one after another."""

    def trial(contender: str, work: Work) -> Sample:
        return in_process.run(contender, work, rig.folder())

    def table(shape: str, work: Work) -> Table:
        rows = collect({LABELS[name]: partial(trial, name, work) for name in _LIBRARIES}, rig.repeats)
        return Table(f"{work.calls:,} instant calls {shape}", ["cpu_a_call", "wall", "memory"], rows)

    fan_out = table("in one fan-out", Work(rig.calls(2000), agent="instant"))
    cost = {name: row.median("cpu_a_call") for name, row in zip(_LIBRARIES, fan_out.rows, strict=True)}
    fan_out.targets = [
        Target("CPU a call, against CodeMode's", ratio(cost["plain"], cost["code_mode"]), 1 / 3),
        Target("CPU a call, durable, against DBOS's", ratio(cost["durable"], cost["dbos"]), 1 / 10),
    ]
    return [fan_out, table("one after another", Work(rig.calls(300), concurrency=1, agent="instant"))]


def scale(rig: Rig) -> list[Table]:
    """1,000 to 100,000 durable calls, and their replay."""
    sizes = [rig.calls(calls) for calls in (1_000, 10_000, 100_000)]
    works = {f"{calls:,}": Work(calls, agent="instant") for calls in sizes}
    works[f"{sizes[-1]:,} through a function"] = Work(sizes[-1], agent="instant", own_function=True)
    journals: dict[Work, Path] = {}

    def trial(work: Work, kind: str) -> Sample:
        if kind == "first try":
            journals[work] = rig.folder()
        sample = in_process.run("durable", work, journals[work])
        if sample["sent"] != (work.calls if kind == "first try" else 0):
            raise Unfinished(f"it sent {sample['sent']:,} calls")
        return sample

    kinds = ("first try", "replay")
    trials = {f"{name}, {kind}": partial(trial, work, kind) for kind in kinds for name, work in works.items()}
    rows = {row.label: row for row in collect(trials, rig.repeats)}
    targets = []
    for kind in kinds:
        for fewer, more in pairwise(sizes):
            growth = ratio(*(rows[f"{calls:,}, {kind}"].median("cpu_a_call") for calls in (more, fewer)))
            targets.append(Target(f"CPU a call at {more:,} against {fewer:,}, {kind}", growth, 1.3))
        for name in (name for name, work in works.items() if work.calls == sizes[-1]):
            targets.append(Target(f"Peak MB at {name}, {kind}", rows[f"{name}, {kind}"].median("memory"), 500))
    figures = ["cpu_a_call", "wall", "memory", "journal"]
    return [Table("This provider, durable, by number of instant calls", figures, list(rows.values()), targets)]
