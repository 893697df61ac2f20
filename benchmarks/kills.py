"""When a trial's process gets a SIGKILL."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from benchmarks.agents import Agents
from benchmarks.results import Unfinished

#: Of one trial.
MOST_KILLS = 20


class Moment(NamedTuple):
    """``seconds`` after the agent has been paid for more than ``calls`` since the start, or since the last kill."""

    calls: int
    seconds: float = 0


class Kills:
    def __init__(self, agents: Agents | None, moments: Iterable[Moment]) -> None:
        self._agents, self._moments, self._paid = agents, deque(moments), 0

    def __bool__(self) -> bool:
        """Whether any is still to come."""
        return bool(self._moments)

    def strike(self, kill: Callable[[], None]) -> bool:
        """Ask often. It calls ``kill`` if the next moment has come, and says whether it did."""
        if not self or self._agents.tally().paid - self._paid <= self._moments[0].calls:
            return False
        time.sleep(self._moments.popleft().seconds)
        kill()
        self._paid = self._agents.tally().paid
        return True

    def check(self) -> None:
        if self:
            raise Unfinished("it ended before it could be killed")
