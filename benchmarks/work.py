"""The job that every contender is given."""

import asyncio
import itertools
import json
import random
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

Ask = Callable[[str], Awaitable[str]]


def answer(prompt: str) -> str:
    """What every agent says."""
    return f"re: {prompt}"


@dataclass(frozen=True)
class Work:
    """
    Ask one agent about ``calls`` claims, and return the answers in order.

    :param seconds: How long the agent takes over a call.
    :param concurrency: The most calls in flight. With 1, each call is made after the last was answered.
    :param agent: ``agentcore`` or ``cortex`` on loopback, or ``instant`` or ``slow`` in the contender's own process.
    :param own_function: The script gathers over an ``async def`` of its own, which makes the call.
    """

    calls: int
    seconds: float = 0
    concurrency: int = 100
    agent: str = "agentcore"
    own_function: bool = False

    @property
    def ideal(self) -> float:
        return -(-self.calls // self.concurrency) * self.seconds

    @property
    def patience(self) -> float:
        """The seconds that a trial in a plain process may take."""
        return 300 + self.calls / 100

    @property
    def prompts(self) -> list[str]:
        return [f"Is claim {number} unusual?" for number in range(self.calls)]

    def script(self, start: int = 0, stop: int | None = None, *, argument: str = "prompt") -> str:
        """The job, or a slice of it, as a script for a sandbox."""
        head, call = "import asyncio\n", f'ask({argument}=f"Is claim {{number}} unusual?")'
        if self.own_function:
            head, call = f"{head}async def review(number):\n    return await {call}\n", "review(number)"
        calls = f"{call} for number in range({start}, {stop or self.calls})"
        return head + (f"[await {calls}]" if self.concurrency == 1 else f"await asyncio.gather(*[{calls}])")

    async def run(self, ask: Ask) -> list[str]:
        """The job in ordinary Python."""
        if self.concurrency == 1:
            return [await ask(prompt) for prompt in self.prompts]
        return await asyncio.gather(*map(ask, self.prompts))

    def check(self, answers: list[str]) -> None:
        if list(answers) != list(map(answer, self.prompts)):
            raise ValueError(f"The answers are wrong or out of order: {str(answers)[:200]}")


@dataclass(frozen=True)
class WordyWork(Work):
    """
    Prompts of 2 KB and answers of 6 KB, in chunks of 1,000 or one after another. The script keeps each answer's end.

    :param objects: Whether there is a ``journal_path``.
    """

    objects: bool = False
    encrypted: bool = False

    def script(self, start: int = 0, stop: int | None = None, *, argument: str = "prompt") -> str:
        size = 1 if self.concurrency == 1 else 1000
        return f"""
            import asyncio
            text, ends = {prose("prompts", 20_000)!r}, []
            for first in range(0, {self.calls}, {size}):
                numbers = range(first, min(first + {size}, {self.calls}))
                prompts = [f"{{n}}:" + text[n * 7919 % 18_000 :][:2000] for n in numbers]
                ends += [said[-16:] for said in await asyncio.gather(*[ask(prompt) for prompt in prompts])]
            ends"""

    def check(self, answers: list[str]) -> None:
        if answers != [prose(str(number), 6000)[-16:] for number in range(self.calls)]:
            raise ValueError(f"The answers are wrong or out of order: {str(answers)[:200]}")


@dataclass(frozen=True)
class TableWork(WordyWork):
    """A file with a row for each call, and a file of the whole answers. ``wordy`` or not, its journal is in objects."""

    wordy: bool = True

    @property
    def patience(self) -> float:
        return 300 + self.calls / 20

    def script(self, start: int = 0, stop: int | None = None, *, argument: str = "prompt") -> str:
        return '{"id": row["id"], "answer": await ask(row["text"])}'

    def numbers(self) -> Iterable[int]:
        return range(self.calls)

    def rows(self) -> Iterator[dict[str, Any]]:
        text = prose("prompts", 20_000)
        for n in self.numbers():
            yield {"id": n, "text": f"{n}:" + (text[n * 7919 % 18_000 :][:2000] if self.wordy else " Is it urgent?")}

    def check(self, answers: Iterable[str]) -> None:
        for row, line in zip(self.rows(), answers, strict=True):
            said = prose(str(row["id"]), 6000) if self.wordy else answer(row["text"])
            if json.loads(line) != {"id": row["id"], "answer": said}:
                raise ValueError(f"The results are wrong or out of order: {line[:200]}")


@dataclass(frozen=True)
class NightWork(TableWork):
    """One Dag run over a table, with a cache beside its folder. ``new`` rows, at random places, are its own."""

    new: int = 0

    @property
    def patience(self) -> float:
        return super().patience + self.ideal

    def numbers(self) -> Iterable[int]:
        new = set(random.Random(0).sample(range(self.calls), min(self.new, self.calls)))
        return (number + self.calls * (number in new) for number in range(self.calls))


_WORDS = ["".join(random.Random(n).choices("etaoinshrdlucmfw", k=2 + n % 8)) for n in range(3000)]
_WEIGHTS = list(itertools.accumulate(1 / rank for rank in range(1, len(_WORDS) + 1)))


def prose(seed: str, length: int) -> str:
    """Made-up words, as frequent as a language's, so that the text compresses about as prose does."""
    return " ".join(random.Random(seed).choices(_WORDS, cum_weights=_WEIGHTS, k=length // 4))[:length]
