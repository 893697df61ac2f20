"""The trigger of a deferred workflow."""

from collections.abc import AsyncIterator
from typing import Any, Literal, TypedDict

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_managed_agents.toolsets.remote import Recipe


class Watched(TypedDict):
    """A remote run. ``call`` is its call's identity, and ``recipe`` a position in the trigger's ``recipes``."""

    call: str
    run_id: str
    recipe: int | None
    #: Whether to cancel it when a person marks or clears the task.
    cancel: bool


class News(TypedDict):
    """The trigger's event. ``running`` are the calls whose runs it saw running at its last look."""

    why: Literal["ended", "deadline", "timer"]
    running: list[str]


class AgentRunsTrigger(BaseTrigger):
    """
    Wakes a task when a run has ended or a deadline has come. Times are seconds since the epoch.

    :param waiting_since: When the oldest run was sent, in this try.
    :param until: When the task must be woken at the latest, if ever.
    """

    def __init__(
        self,
        *,
        runs: list[Watched],
        recipes: list[Recipe],
        deferred_at: float,
        waiting_since: float,
        until: float | None,
        poll_interval: float,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.runs, self.recipes, self.poll_interval = runs, recipes, poll_interval
        self.deferred_at, self.waiting_since, self.until = deferred_at, waiting_since, until

    def serialize(self) -> tuple[str, dict[str, Any]]:
        names = ("runs", "recipes", "deferred_at", "waiting_since", "until", "poll_interval")
        return f"{__name__}.{type(self).__name__}", {name: getattr(self, name) for name in names}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        raise NotImplementedError
        yield
