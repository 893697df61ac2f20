"""The agent as a coroutine in the contender's own process."""

import asyncio

from benchmarks.text import answer
from benchmarks.work import Ask, Work


class Calls:
    count = 0


def asker(work: Work) -> Ask:
    async def ask(prompt: str) -> str:
        Calls.count += 1
        if work.seconds:
            await asyncio.sleep(work.latency(prompt))
        return answer(prompt)

    return ask
