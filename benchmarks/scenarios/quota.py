"""How close each contender gets to what a quota allows."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from benchmarks import rationed
from benchmarks.results import Row, Table, Target, collect
from benchmarks.rig import Rig
from benchmarks.work import Work
from tests.support.quotas import AtOnce, Bucket, FixedWindow, Quota, shortest_time

_CONTENDERS = {"default": "this provider", "told": "this provider with rate_limit", "botocore": "botocore adaptive"}
#: The trials mostly wait, so they run side by side. Their first bursts are kept this many seconds apart.
_APART = 6


def quota(rig: Rig) -> list[Table]:
    """Goodput and refusals under a quota, beside botocore's adaptive retries. It takes half an hour."""

    def case(
        label: str, make: Callable[[], Quota], concurrency: int, calls: int, seconds: float = 2, **more: Any
    ) -> rationed.Case:
        work, tasks = Work(rig.calls(calls), seconds, concurrency), more.get("tasks", 1)
        ideal = shortest_time(make(), work.calls * tasks, seconds, concurrency * tasks)
        return rationed.Case(label, make, ideal, work, **more)

    minute = partial(FixedWindow, 50, 60)
    cases = [
        case("Four tasks on 50 a minute", minute, 16, 300, tasks=4),
        case("Four tasks on 5 a second", partial(Bucket, 5), 16, 300, tasks=4),
        case("4 at once, 30 s calls, Retry-After", partial(AtOnce, 4), 16, 100, 30, retry_after=1),
        case("50 a minute", minute, 16, 300, rate_limit="50/min"),
        case("2 a second, Retry-After", partial(Bucket, 2), 100, 300, retry_after=1, rate_limit="2/s"),
        case("1 a second", partial(Bucket, 1), 16, 100, rate_limit="1/s"),
        case("5 a second", partial(Bucket, 5), 100, 300, rate_limit="5/s"),
        case("10 at once", partial(AtOnce, 10), 100, 300),
    ]
    trials = [(each, name) for each in cases for name in _CONTENDERS if name != "told" or each.rate_limit]

    def measure(position: int) -> Row:
        time.sleep(position * _APART)
        each, name = trials[position]
        return collect({f"{each.label}: {_CONTENDERS[name]}": partial(rationed.run, each, name)}, rig.few_repeats)[0]

    with ThreadPoolExecutor(len(trials)) as threads:
        rows = dict(zip(trials, threads.map(measure, range(len(trials))), strict=True))

    def figures(figure: str, name: str, chosen: list[rationed.Case]) -> list[float]:
        """A contender that did not finish has no goodput, and counts as refused every time."""
        values = [rows[each, name].median(figure) for each in chosen]
        return [float(figure == "refusals") if value is None else value for value in values]

    alone, shared = [each for each in cases if each.tasks == 1], [each for each in cases if each.tasks > 1]
    told = [each for each in cases if each.rate_limit]
    pairs = zip(figures("goodput", "botocore", cases), figures("goodput", "default", cases), strict=True)
    targets = [
        Target("Least goodput of one task, %", min(figures("goodput", "default", alone)), 90, at_least=True),
        Target("Least goodput of four tasks, %", min(figures("goodput", "default", shared)), 85, at_least=True),
        Target("Most points behind botocore", max(0, *(theirs - ours for theirs, ours in pairs)), 2),
        Target("Most refusals a call", max(figures("refusals", "default", cases)), 0.2),
        Target("Least goodput with rate_limit, %", min(figures("goodput", "told", told)), 97, at_least=True),
        Target("Most refusals a call with rate_limit", max(figures("refusals", "told", told)), 0.05),
    ]
    return [Table("Under a quota", ["wall", "goodput", "refusals"], list(rows.values()), targets)]
