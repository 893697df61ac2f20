"""What the engines themselves cost, with an agent that takes no time."""

from functools import partial
from itertools import pairwise

from benchmarks import in_process
from benchmarks.contenders import TEMPORAL
from benchmarks.field import against_durable_peers, field
from benchmarks.meter import Sample
from benchmarks.results import Table, Target, collect, ratio
from benchmarks.rig import Rig
from benchmarks.work import Work

_LIBRARIES = ("plain", "durable", "asyncio", "code_mode", "dynamic_workflow", "dbos", *TEMPORAL)


def cpu(rig: Rig) -> list[Table]:
    """CPU a call, for a fan-out and for calls made one after another."""

    def table(shape: str, work: Work, share: float) -> Table:
        def trial(contender: str) -> Sample:
            return in_process.sending(work.calls, in_process.run(contender, work, rig.folder()))

        rows = field(_LIBRARIES, trial, rig.repeats)
        targets = against_durable_peers(rows, "cpu_a_call", f"CPU a call {shape}, durable", share)
        if work.concurrency > 1:
            cost = ratio(*(rows[name].median("cpu_a_call") for name in ("plain", "code_mode")))
            targets.append(Target(f"CPU a call {shape}, against CodeMode's", cost, 1 / 3))
        figures = ["cpu_a_call", "server_cpu_a_call", "wall", "over_asyncio", "memory"]
        return Table(f"{work.calls:,} instant calls {shape}", figures, list(rows.values()), targets)

    return [
        table("in one fan-out", Work(rig.calls(2000), agent="local"), 1 / 10),
        table("one after another", Work(rig.calls(300), concurrency=1, agent="local"), 1 / 3),
    ]


def scale(rig: Rig) -> list[Table]:
    """200 to 20,000 durable calls in one fan-out, and their replay."""
    sizes = [rig.calls(calls) for calls in (200, 2_000, 20_000)]
    works = {f"{calls:,}": Work(calls, agent="local") for calls in sizes}
    works[f"{sizes[-1]:,} through a function"] = Work(sizes[-1], agent="local", own_function=True)
    trial = in_process.tries(rig.folder)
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
