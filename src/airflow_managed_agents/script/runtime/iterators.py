"""Iterators that do no work until they are asked. Monty runs a generator expression at once, and has no ``yield``."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .errors import Error, carrier, caught


def lazily(items: Iterable[Any], step: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    """One ``for`` clause of a generator expression. ``step`` gives all that follows from one item."""
    return itertools.chain.from_iterable(map(step, items))


class Search:
    """Ends a comprehension's loops at its first element, for ``any``, ``all`` and ``next``."""

    def __init__(self, items: Iterable[Any], outer: "Search | None" = None) -> None:
        self._items, self._outer, self._found = iter(items), outer or self, False

    def __iter__(self) -> "Search":
        return self

    def __next__(self) -> Any:
        if self._outer._found:
            raise StopIteration
        return next(self._items)

    def stop(self) -> bool:
        self._found = True
        return True


def extend(items: Any, more: Iterable[Any]) -> None:
    """Monty's own reads all before it adds any, and a generator may look at what has been added."""
    for item in more:
        items.append(item)


def first(found: list[Any], *default: Any) -> Any:
    return next(iter(found), *default)


class Generator:
    """``resume`` runs a generator function to its next ``yield``, and returns the value in a tuple, or ``None``."""

    def __init__(self, resume: Any) -> None:
        self._resume = resume

    def __iter__(self) -> "Generator":
        return self

    def __next__(self) -> Any:
        resume, self._resume = self._resume, None  # An exception ends it too.
        if not (yielded := resume and resume()):
            raise StopIteration
        self._resume = resume
        return yielded[0]

    def close(self) -> None:
        self._resume = None


class StopAsyncIteration(Error):
    pass


class AsyncGenerator:
    def __init__(self, resume: Any) -> None:
        self._resume = resume

    def __aiter__(self) -> "AsyncGenerator":
        return self

    async def __anext__(self) -> Any:
        if not (yielded := await self._advance()):
            raise carrier(StopAsyncIteration())
        return yielded[0]

    async def aclose(self) -> None:
        self._resume = None

    async def _advance(self) -> Any:
        resume, self._resume = self._resume, None
        if yielded := resume and await resume():
            self._resume = resume
        return yielded


async def advance(iterator: Any) -> Any:
    """The next item of an asynchronous iterator in a tuple, or ``None``."""
    if isinstance(iterator, AsyncGenerator):
        return await iterator._advance()
    try:
        return (await iterator.__anext__(),)
    except Exception as error:
        if not isinstance(caught(error), StopAsyncIteration):
            raise
    return None


async def drained(items: Any) -> list[Any]:
    iterator, found = items.__aiter__(), []
    while item := await advance(iterator):
        found.append(item[0])
    return found
