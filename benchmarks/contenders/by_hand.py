"""
The code that a user of asyncio, DBOS or Temporal writes: what to do for one call, and what to do with the results.

All three run the same, so their figures differ only by what runs it.
"""

import asyncio
import hashlib
import time
from collections.abc import Awaitable, Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from botocore.exceptions import ClientError

from benchmarks import sqlite
from benchmarks.contenders.transport import asker
from benchmarks.text import KEPT, prompt
from benchmarks.work import FAILURES, RESULTS, ROWS, Ask, NightWork, Work, each, read_lines, write_lines

Step = Callable[[Any], Awaitable[str]]

_BACKOFF_SECONDS = 0.5


class Questions:
    """``step`` is what an engine runs and records. ``each`` is its workflow, and is given that step as wrapped."""

    def __init__(self, work: Work) -> None:
        self.step = asker(work)

    @staticmethod
    async def each(positions: range, step: Step, at_once: int) -> list[str]:
        async def end_of_answer(position: int) -> str:
            return (await step(prompt(position)))[-KEPT:]

        return await each(positions, end_of_answer, at_once)

    def end(self, ends: list[str]) -> list[str]:
        return ends


class Night:
    """
    The same for a table, with a rate limit, retries and a cache.

    A step takes a row's position and leaves its answer in the cache, so the engine's own record holds no text.

    :param cache: The SQLite database for the answers.
    """

    each = staticmethod(each)

    def __init__(self, work: NightWork, folder: Path, cache: Path | str) -> None:
        self._work, self._folder, self._ask = work, folder, _paced(asker(work), work.rate)
        self._cache = sqlite.connect(cache)
        self._cache.execute("CREATE TABLE IF NOT EXISTS answers (prompt BLOB PRIMARY KEY, answer TEXT)")

    @cached_property
    def _rows(self) -> list[dict[str, Any]]:
        return list(read_lines(self._folder / ROWS))

    async def step(self, position: int) -> str:
        """Return the row's error, or no text."""
        text, error = self._rows[position]["text"], ""
        if self._cached(text) is not None:
            return ""
        for attempt in range(self._work.attempts):
            if attempt:
                await asyncio.sleep(_BACKOFF_SECONDS * 2 ** (attempt - 1))
            try:
                self._cache.execute("REPLACE INTO answers VALUES (?, ?)", [_key(text), await self._ask(text)])
                return ""
            except ClientError as failure:
                error = str(failure)
        return error

    def end(self, errors: list[str]) -> None:
        ended = list(zip(self._rows, errors, strict=True))
        results = ({"id": row["id"], "answer": self._cached(row["text"])} for row, error in ended if not error)
        write_lines(self._folder / RESULTS, results)
        write_lines(self._folder / FAILURES, (row | {"_error": error} for row, error in ended if error))

    def _cached(self, text: str) -> str | None:
        found = self._cache.execute("SELECT answer FROM answers WHERE prompt = ?", [_key(text)]).fetchone()
        return found and found[0]


def program(work: Work, folder: Path, *, lasting: bool) -> Questions | Night:
    """Unless it is ``lasting``, nothing outlives the process."""
    if isinstance(work, NightWork):
        return Night(work, folder, folder.parent / "answers.sqlite" if lasting else ":memory:")
    return Questions(work)


def _key(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()


def _paced(ask: Ask, rate: int) -> Ask:
    """Spaces the requests evenly, after a first burst of under a second's worth. A throttled one queues again."""
    free_at = 0.0

    async def paced(text: str) -> str:
        nonlocal free_at
        while True:
            now = time.monotonic()
            free_at = max(free_at + 1 / rate, now - 0.8)
            await asyncio.sleep(free_at - now)
            try:
                return await ask(text)
            except ClientError as error:
                if error.response["Error"]["Code"] != "ThrottlingException":
                    raise

    return paced
