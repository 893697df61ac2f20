"""A night's table, against an agent that is slow, has a quota and fails."""

from dataclasses import replace
from pathlib import Path

from benchmarks.contenders import TEMPORAL
from benchmarks.field import field
from benchmarks.kills import Moment
from benchmarks.meter import Sample
from benchmarks.results import Table, Target, compare
from benchmarks.rig import Rig
from benchmarks.work import NightWork

_CONTENDERS = ("durable", "asyncio", "dbos", *TEMPORAL)
_CPU = ("cpu_a_call", "server_cpu_a_call")


def night(rig: Rig) -> list[Table]:
    """10,000 rows under a quota: a first night, a second one, and one with a SIGKILL half-way."""
    work = NightWork(rig.calls(10_000), seconds=1, concurrency=250, uneven=True, rate=160)
    # At the full rate the limit can be one core, and not the quota.
    paced = replace(work, calls=rig.calls(2_500), rate=40)
    #: Each contender's cache is beside its folders.
    homes: dict[str, Path] = {}

    def first_night(work: NightWork) -> Table:
        def trial(contender: str) -> Sample:
            homes[contender] = rig.folder()
            return rig.at_home(contender, work, rig.folder(homes[contender]))

        rows, title = field(_CONTENDERS, trial, rig.few_repeats), f"{work.calls:,} rows at {work.rate} a second"
        compare(rows.values(), "wall", ideal := work.ideal, "over_ideal")
        return Table(
            f"A night of {title} (ideal: {ideal:.1f} s)",
            ["wall", "over_ideal", "over_asyncio", *_CPU, "memory", "server_memory", "throttled"],
            list(rows.values()),
            [Target(f"A night of {title}, against the ideal", rows["durable"].median("over_ideal"), 1.05)],
        )

    def second_night(contender: str) -> Sample:
        return rig.at_home(contender, replace(work, new=work.calls // 20), rig.folder(homes[contender]))

    def killed_night(contender: str) -> Sample:
        return rig.at_home(contender, work, rig.folder(rig.folder()), [Moment(work.calls // 2)])

    tables = [first_night(paced), first_night(work)]
    second, killed = field(_CONTENDERS, second_night, 1), field(_CONTENDERS, killed_night, 1)
    return [
        *tables,
        Table("The second night, 95% unchanged", ["paid_again", "wall", "over_asyncio", *_CPU], list(second.values())),
        Table("A night with a SIGKILL half-way", ["paid_again"], list(killed.values())),
    ]
