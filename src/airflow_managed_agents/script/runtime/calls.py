"""
Calls that know their line, and of which none can go unawaited.

Monty hands a host function's call over at once, awaited or not. So a tool is a coroutine here and, as in Python,
nothing is sent until it is awaited. Each coroutine that might never be is counted until it starts.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from . import host

#: How many coroutines each line has made and not yet started. Line 0 is for a tool that something like ``map`` called.
unstarted = {0: 0}
#: The line of the coroutine that started last.
_here = [0]


async def ask_later(tool: str, line: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return await host.ask(tool, line, args, kwargs)


def as_function(tool: str, ask: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    def function(*args: Any, **kwargs: Any) -> Awaitable[Any]:
        unstarted[0] += 1
        return of_a_tool(ask, tool, args, kwargs)

    return function


async def of_a_tool(ask: Callable[..., Awaitable[Any]], tool: str, args: Any, kwargs: Any) -> Any:
    unstarted[0] -= 1
    return await ask(tool, _here[0], args, kwargs)


async def _nothing() -> None:
    pass


Coroutine = type(_nothing())


def track(line: int, wrap: Callable[[Any], Any], value: Any) -> Any:
    """``wrap`` calls :func:`start`. It is named after the line, so even the coroutine's repr in a prompt gives that."""
    if type(value) is not Coroutine:
        return value
    unstarted[line] = unstarted.get(line, 0) + 1
    return wrap(value)


def start(line: int, coroutine: Any) -> Any:
    unstarted[line] -= 1
    _here[0] = line
    return coroutine


def fan_out(tool: str, line: int, keywords: tuple[str, ...], rows: list[Any]) -> list[Awaitable[list[Any]]]:
    """For ``await gather(*[tool(...) for ...])``. A task for each call would take many times the memory."""
    size = min(len(rows) // host.fewest_batches, host.batch_size) or 1
    return [host.ask_batch(tool, line, keywords, rows[first : first + size]) for first in range(0, len(rows), size)]


async def joined(batches: list[Awaitable[list[Any]]]) -> list[Any]:
    return [answer for batch in await asyncio.gather(*batches) for answer in batch]
