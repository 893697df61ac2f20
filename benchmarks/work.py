"""The job that every contender is given."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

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
    :param agent: ``agentcore`` or ``cortex`` on loopback, or ``instant`` in the contender's own process.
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
