"""What a segment takes over from the one before it."""

import math
from collections.abc import Collection
from typing import NamedTuple

from airflow_managed_agents.engine.bus import Bus
from airflow_managed_agents.engine.deferral.recap import Recap
from airflow_managed_agents.replay import events as ev

#: The seconds that a run is given which the trigger has just seen running, in case it has ended since.
_ONE_LOOK = 2.0


class News(NamedTuple):
    """Why a task was woken, and the calls whose runs were last seen running."""

    why: ev.WhyWoken
    running: Collection[str] = ()


class Waking:
    """
    It is made before ``Woke`` is emitted. In a try's first segment there is nothing to take over.

    :param patience: The seconds that a run is given to be collected, before it is taken to be running still.
    """

    def __init__(self, bus: Bus, news: News | None = None, patience: float = 0.0) -> None:
        segments = bus.history.segments
        self._bus, self._patience, self._running = bus, patience, set(news.running if news else ())
        self.deferred = (news and segments.deferred) or ev.Deferred(runs=[])
        self._open = dict(segments.open) if news else {}
        self.sends = dict(self.deferred.sends or {})
        #: The last turn that the model had taken.
        self.turns = segments.last_turn if news else 0

    def look_at(self, call: str) -> float:
        """How long this call's run is waited for, before its script's sleeps go on and the task may defer again."""
        return min(_ONE_LOOK, self._patience) if call in self._running else self._patience

    def had_opened(self, row: int) -> bool:
        return row <= (self.deferred.rows or 0)

    def recap(self, scope: str, row: int | None = None) -> Recap:
        """For the next pass over a script. Only its first in this segment has anything to go over."""
        if (began := self._open.pop(scope, None)) is not None:
            return Recap(self._bus, len(self._bus.history.given(scope)), began)
        return Recap(self._bus, math.inf if row is not None and self.had_opened(row) else None)
