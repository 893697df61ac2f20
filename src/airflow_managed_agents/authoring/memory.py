"""
What a run keeps in its journal of the dialogue with its model: each turn, and all that the model was told.

A retry gives the model's turns back in order and tells it the same things, so it arrives where the last try was. A
script that had ended is not run again, or a fresh answer would contradict the turns after it.
"""

from typing import Any

from airflow_managed_agents.engine.scope import Scope
from airflow_managed_agents.exceptions import ReplayError
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.text import composed

_BASIS = "dialogue"


class Memory:
    """
    Named values of one dialogue. A journal's earlier dialogue goes on only while what it rests on is unchanged.

    :param task: Identifies what the model was asked to do.
    """

    def __init__(self, run: Scope, task: str) -> None:
        self._bus, self._catalog = run.bus, run.catalog
        basis = run.bus.history.remembered.get(_BASIS)
        if basis is None:
            basis = {"number": 1, "task": task, "agents": {}}
        elif change := self._change(basis, task):
            if run.bus.history.holds_at_most_once:
                raise ReplayError(
                    composed(
                        f"{change} since the last try, so the model would plan anew, and might repeat the at-most-once "
                        "calls that were made. Undo the change, or check what the agents have done and discard the "
                        f"journal. Then clear the task.\n  {run.bus.command('reset')}"
                    )
                )
            run.bus.tell(f"{change} since the last try, so the model is asked afresh.", warning=True)
            basis = {"number": basis["number"] + 1, "task": task, "agents": {}}
        self._basis: dict[str, Any] = basis
        run.bus.emit(ev.Remembered(name=_BASIS, value=basis))

    def get(self, name: str) -> Any:
        return self._bus.history.remembered.get(f"{self._basis['number']}/{name}")

    def under(self, prefix: str) -> list[Any]:
        prefix = f"{self._basis['number']}/{prefix}"
        return [value for name, value in self._bus.history.remembered.items() if name.startswith(prefix)]

    async def keep(self, name: str, value: Any) -> None:
        """In a durable run, return once the value is stored."""
        self._bus.emit(ev.Remembered(name=f"{self._basis['number']}/{name}", value=value))
        await self._bus.commit()

    def rest_on(self, tools: set[str]) -> None:
        """Take note that the model is about to be told what these tools answered."""
        agents = {name: tool.agent for name, tool in self._catalog.tools.items() if name in tools}
        self._basis = {**self._basis, "agents": self._basis["agents"] | agents}
        self._bus.emit(ev.Remembered(name=_BASIS, value=self._basis))

    def _change(self, basis: dict[str, Any], task: str) -> str | None:
        if basis["task"] != task:
            return "The prompt or the system prompt has changed"
        tools = self._catalog.tools
        changed = [name for name, agent in basis["agents"].items() if name in tools and tools[name].agent != agent]
        return f"The agent behind {changed[0]} has changed" if changed else None
