"""A large journal, and its replay."""

from dataclasses import replace
from functools import partial

from benchmarks import in_process
from benchmarks.results import Table, Target, collect
from benchmarks.rig import Rig
from benchmarks.work import Work


def journal(rig: Rig) -> list[Table]:
    """Memory, database size and reads, with and without journal_path."""
    chunks = Work(rig.calls(50_000), chunk=1000, agent="local", objects=True)
    chain = Work(rig.calls(10_000), agent="local", concurrency=1, objects=True)
    two, three = ("first try", "replay"), ("first try", "first resume", "second resume")
    runs = {
        f"{chunks.calls:,} in chunks": (chunks, two),
        f"{chunks.calls:,} in chunks, encrypted": (replace(chunks, encrypted=True), two),
        f"{chunks.calls:,} in chunks, no journal_path": (replace(chunks, objects=False), two),
        f"A chain of {chain.calls:,}": (chain, three),
        f"A chain of {chain.calls:,}, no journal_path": (replace(chain, objects=False), three),
    }
    trial = in_process.tries(rig.folder)
    trials = {f"{name}: {kind}": partial(trial, work, kind) for name, (work, kinds) in runs.items() for kind in kinds}
    rows = {row.label: row for row in collect(trials, 1)}
    in_chunks, _, _, in_a_chain, _ = runs
    targets = [
        *(Target(f"Peak MB in chunks, {kind}", rows[f"{in_chunks}: {kind}"].median("memory"), 350) for kind in two),
        Target("MB in the database after both", rows[f"{in_chunks}: replay"].median("journal"), 5),
        Target("Reads of a chain's second resume", rows[f"{in_a_chain}: second resume"].median("reads"), 200),
    ]
    return [Table("A large journal", ["memory", "journal", "reads", "wall"], list(rows.values()), targets)]
