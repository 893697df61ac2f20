"""A table against one with a tenth of its rows."""

from functools import partial

from benchmarks import in_process
from benchmarks.results import Table, Target, collect, ratio
from benchmarks.rig import Rig
from benchmarks.work import TableWork


def table(rig: Rig) -> list[Table]:
    """Memory and CPU a row of a table, with real text sizes and with very many rows. It takes an hour."""
    rows, targets = [], []
    for count, kind in ((rig.calls(100_000), "wordy"), (rig.calls(1_000_000), "short")):
        works = [TableWork(n, agent="local", concurrency=16, wordy=kind == "wordy") for n in (count // 10, count)]
        trials = {
            f"{work.calls:,} {kind} rows": partial(in_process.run, "durable", work, rig.folder()) for work in works
        }
        rows += (pair := collect(trials, 1))
        tenth, whole = pair
        targets.append(Target(f"Peak MB, {whole.label}", whole.median("memory"), 400))
        for figure, name in (("memory", "Memory"), ("cpu_a_call", "CPU a row")):
            growth = ratio(whole.median(figure), tenth.median(figure))
            targets.append(Target(f"{name}, {whole.label} over a tenth", growth, 1.2))
    return [Table("A large table", ["memory", "cpu_a_call", "journal", "wall"], rows, targets)]
