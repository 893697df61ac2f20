"""An agent that runs in the test's own process."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from airflow_managed_agents.toolsets.base import BaseManagedAgentToolset

__all__ = ["FakeAgent"]


class FakeAgent(BaseManagedAgentToolset):
    """A managed agent whose answers and failures are scripted."""

    def __init__(
        self, tool_name: str, answers: Any = None, *, delay: float | Callable[[str], float] = 0, **options: Any
    ) -> None:
        super().__init__(tool_name=tool_name, **{"description": f"A fake of {tool_name}.", **options})
        self._answers = answers
        self._delay = delay
        #: Every prompt received, in order.
        self.prompts: list[str] = []

    @property
    def agent_ref(self) -> Mapping[str, str]:
        return {"platform": "fake", "name": self.tool_name}

    async def invoke(self, prompt: str) -> Any:
        position = len(self.prompts)
        self.prompts.append(prompt)
        if seconds := self._delay(prompt) if callable(self._delay) else self._delay:
            await asyncio.sleep(seconds)
        answer = self._answers
        if answer is None:
            answer = f"{self.tool_name}({prompt})"
        elif callable(answer):
            answer = answer(prompt)
        elif isinstance(answer, Sequence) and not isinstance(answer, str):
            answer = answer[min(position, len(answer) - 1)]
        if inspect.isawaitable(answer):
            answer = await answer
        if isinstance(answer, Exception):
            raise answer
        return answer
