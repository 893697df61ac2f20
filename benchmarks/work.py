"""The jobs that contenders are given."""

import asyncio
import json
import random
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.text import KEPT, QUESTIONS, answer, number_of, prompt
from tests.support.quotas import Bucket, shortest_time

T = TypeVar("T")
R = TypeVar("R")
Ask = Callable[[str], Awaitable[str]]

#: A table's files, in its trial's folder.
ROWS, RESULTS, FAILURES = "rows.jsonl", "results.jsonl", "failures.jsonl"


async def each(items: Sequence[T], do: Callable[[T], Awaitable[R]], at_once: int) -> list[R]:
    """Items start in their order, whichever ends first, which is what DBOS and Temporal need to replay them."""
    results: list[Any] = [None] * len(items)
    left = enumerate(items)

    async def take_turns() -> None:
        for position, item in left:
            results[position] = await do(item)

    await asyncio.gather(*(take_turns() for _ in range(min(at_once, len(items)))))
    return results


@dataclass(frozen=True)
class Work:
    """
    Ask one agent ``calls`` questions, and return the end of each answer, in order.

    :param seconds: How long the agent takes over a call.
    :param concurrency: The most calls in flight. With 1, each call is made after the last was answered.
    :param agent: ``agentcore`` or ``cortex`` on loopback, or ``local`` in the contender's own process.
    :param uneven: A call takes from half to one and a half times ``seconds``.
    :param own_function: The script gathers over an ``async def`` of its own, which makes the call.
    :param chunk: The most calls that the script gathers at a time.
    :param objects: This provider has a ``journal_path``.
    :param encrypted: This provider has ``encryption_keys``.
    """

    calls: int
    seconds: float = 0
    concurrency: int = 100
    agent: str = "agentcore"
    uneven: bool = False
    own_function: bool = False
    chunk: int | None = None
    objects: bool = False
    encrypted: bool = False

    @property
    def ideal(self) -> float:
        return -(-self.calls // self.concurrency) * self.seconds

    @property
    def patience(self) -> float:
        """The seconds that a trial may take."""
        return 600 + self.calls / 20 + self.ideal

    @property
    def to_pay(self) -> int:
        """The answers that the job cannot do without."""
        return self.calls

    @property
    def prompts(self) -> list[str]:
        return list(map(prompt, range(self.calls)))

    def latency(self, prompt: str) -> float:
        """It is the same for every contender."""
        return self.seconds * (random.Random(number_of(prompt)).uniform(0.5, 1.5) if self.uneven else 1)

    def script(self, start: int = 0, stop: int | None = None, *, argument: str = "prompt") -> str:
        """The job, or a slice of it, as a script for a sandbox."""
        stop, lines = stop or self.calls, ["import asyncio", f"questions = {QUESTIONS!r}"]
        call = f'ask({argument}=f"{{n}}:" + questions[n % {len(QUESTIONS)}])'
        if self.concurrency == 1:
            return "\n".join([*lines, f"[(await {call})[-{KEPT}:] for n in range({start}, {stop})]"])
        if self.own_function:
            lines, call = [*lines, "async def review(n):", f"    return await {call}"], "review(n)"
        chunk = self.chunk or self.calls
        lines += [
            "ends = []",
            f"for first in range({start}, {stop}, {chunk}):",
            f"    numbers = range(first, min(first + {chunk}, {stop}))",
            f"    ends += [said[-{KEPT}:] for said in await asyncio.gather(*[{call} for n in numbers])]",
            "ends",
        ]
        return "\n".join(lines)

    def prepare(self, folder: Path) -> None:
        """Put there what the job reads."""

    def check(self, result: Any, folder: Path) -> None:
        if list(result) != [answer(prompt(number))[-KEPT:] for number in range(self.calls)]:
            raise ValueError(f"The answers are wrong or out of order: {str(result)[:200]}")


@dataclass(frozen=True)
class TableWork(Work):
    """A file with a row for each call, and a file of the whole answers. Unless ``wordy``, both are a few words."""

    objects: bool = True
    wordy: bool = True

    def script(self, start: int = 0, stop: int | None = None, *, argument: str = "prompt") -> str:
        return '{"id": row["id"], "answer": await ask(row["text"])}'

    def numbers(self) -> Iterable[int]:
        return range(self.calls)

    def is_bad(self, number: int) -> bool:
        return False

    def rows(self) -> Iterator[dict[str, Any]]:
        return ({"id": n, "text": prompt(n) if self.wordy else f"{n}: Is it urgent?"} for n in self.numbers())

    def prepare(self, folder: Path) -> None:
        write_lines(folder / ROWS, self.rows())

    def check(self, result: Any, folder: Path) -> None:
        good = (row for row in self.rows() if not self.is_bad(row["id"]))
        for row, written in zip(good, read_lines(folder / RESULTS), strict=True):
            if written != {"id": row["id"], "answer": answer(row["text"])}:
                raise ValueError(f"The results are wrong or out of order: {str(written)[:200]}")
        failed = [row["id"] for row in read_lines(folder / FAILURES)]
        if failed != list(filter(self.is_bad, self.numbers())):
            raise ValueError(f"The wrong rows failed: {str(failed)[:200]}")


@dataclass(frozen=True)
class CachedWork(TableWork):
    """One Dag run over a table, with a cache beside its folder. ``new`` rows, at random places, are its own."""

    new: int = 0

    def numbers(self) -> Iterable[int]:
        good = [number for number in range(self.calls) if not self.is_bad(number)]
        new = set(random.Random(0).sample(good, self.new))
        return (number + self.calls * (number in new) for number in range(self.calls))


@dataclass(frozen=True)
class NightWork(CachedWork):
    """
    The agent allows ``rate`` requests a second, fails one row in a hundred once, and fails one row always.

    :param attempts: How often a contender sends a call before it gives the row up.
    """

    rate: int = 1
    attempts: int = 3

    @property
    def to_pay(self) -> int:
        return self.new or self.calls - 1

    @property
    def ideal(self) -> float:
        """Of a first night: the requests at the quota's pace, those that fail too, and then one call's mean time."""
        once = sum(self.fails_once(number) and not self.is_bad(number) for number in range(self.calls))
        return shortest_time(Bucket(self.rate), self.to_pay + once + self.attempts, self.seconds, self.concurrency)

    def is_bad(self, number: int) -> bool:
        return number == self.calls // 3

    def fails_once(self, number: int) -> bool:
        return number % 100 == 37


def read_lines(file: Path) -> Iterator[dict[str, Any]]:
    with file.open() as lines:
        yield from map(json.loads, lines)


def write_lines(file: Path, rows: Iterable[dict[str, Any]]) -> None:
    with file.open("w") as lines:
        lines.writelines(f"{json.dumps(row)}\n" for row in rows)
