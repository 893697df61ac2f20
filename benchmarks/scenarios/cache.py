"""Two nights of one table, which share a cache."""

from functools import partial

from benchmarks import in_process
from benchmarks.meter import Sample
from benchmarks.results import Table, Target, collect, ratio
from benchmarks.rig import Rig
from benchmarks.work import CachedWork


def cache(rig: Rig) -> list[Table]:
    """What a second night pays and takes when 95% of its rows are in a cache. It takes 25 minutes."""
    count, shared = rig.calls(20_000), rig.folder()

    def night(run_id: str, new: int) -> Sample:
        (folder := shared / run_id).mkdir()
        work = CachedWork(count, seconds=2, concurrency=32, agent="local", uneven=True, new=new)
        return in_process.run("durable", work, folder)

    trials = {
        f"First night, {count:,} rows": partial(night, "first", 0),
        "Second night, 95% unchanged": partial(night, "second", count // 20),
    }
    first, second = rows = collect(trials, 1)
    targets = [
        Target("Calls paid on the second night", second.median("sent"), count // 20),
        Target("Its time, against the first night's", ratio(second.median("wall"), first.median("wall")), 0.1),
    ]
    return [Table("A second night with a cache", ["wall", "sent", "cpu_a_call", "memory"], rows, targets)]
