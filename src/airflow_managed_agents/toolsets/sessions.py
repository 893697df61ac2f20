"""Stops the sessions that a vendor bills, beside the calls and never in their way."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

from airflow_managed_agents.masking import masked
from airflow_managed_agents.text import Quoting, composed, counted, one_line
from airflow_managed_agents.toolsets.failures import Failure

_AT_ONCE = 32
_STOP_SECONDS = 30.0
#: The waits before a stop is sent again, after a throttle or an outage.
_PAUSES = (0.5, 1.0, 2.0, 4.0, 8.0)
#: A run that has ended waits for its stops until none has succeeded for this long.
_PATIENCE = 30.0
_WORTH_A_WARNING = 100
_COST = "Each is billed, and counts against the quota of live sessions, until it idles out: typically for 15 minutes."


def check_end_sessions(value: object) -> bool | None:
    if not isinstance(value, bool | None):
        raise ValueError(f"end_sessions must be True, False or None, not {value!r}.")
    return value


class Keeper(Protocol):
    """What this module uses of the contract."""

    @property
    def tool_name(self) -> str: ...
    async def end_session(self, session: str) -> None: ...
    def classify(self, error: BaseException) -> Failure: ...


class Session(NamedTuple):
    agent: Keeper
    id: str
    #: Whether it is to be stopped once it has served.
    ends: bool


class SessionStopper:
    """Serves one run. Whatever goes wrong is told to ``warn``, once for each agent."""

    def __init__(self, warn: Callable[[str], object]) -> None:
        self._warn = warn
        self._waiting: deque[Session] = deque()
        self._workers: set[asyncio.Task[None]] = set()
        self._left: Counter[str] = Counter()
        self._warned: set[str] = set()
        self._stopped = self._open = 0

    def release(self, session: Session) -> None:
        """The session has served."""
        if not session.ends:
            self._leave(session.agent)
            return
        self._waiting.append(session)
        self._open += 1
        if len(self._workers) < _AT_ONCE:
            self._workers.add(asyncio.create_task(self._work()))

    async def finish(self, at_most: float | None = None) -> None:
        """Wait for the stops that are under way, for as long as they get on, or for ``at_most`` seconds."""
        try:
            while self._workers:
                before = self._stopped
                await asyncio.wait(self._workers, timeout=at_most or _PATIENCE)
                if at_most or self._stopped == before:
                    break
        finally:
            for worker in self._workers:
                worker.cancel()
        if self._open:
            self._warn(f"{counted(self._open, 'session')} could not be stopped in time, and may be billed until idle.")

    async def _work(self) -> None:
        try:
            while self._waiting:
                await self._stop(self._waiting.popleft())
                self._open -= 1
        finally:
            self._workers.discard(asyncio.current_task())

    async def _stop(self, session: Session) -> None:
        agent = session.agent
        for pause in (*_PAUSES, None):
            try:
                await asyncio.wait_for(agent.end_session(session.id), _STOP_SECONDS)
            except Exception as error:
                if pause is None or not (failure := agent.classify(error)).is_outage:
                    self._refused(agent, error)
                    return
                await asyncio.sleep(max(pause, min(failure.retry_after or 0, _PATIENCE)))
            else:
                self._stopped += 1
                return

    def _refused(self, agent: Keeper, error: Exception) -> None:
        if agent.tool_name not in self._warned:
            self._warned.add(agent.tool_name)
            self._warn(
                composed(
                    f"A session of {agent.tool_name} could not be stopped. {_COST} Allow the connection to stop "
                    f"sessions, or set end_sessions=False. {type(error).__name__}: ",
                    Quoting(one_line(masked(str(error)), 500)),
                )
            )

    def _leave(self, agent: Keeper) -> None:
        self._left[agent.tool_name] += 1
        if self._left[agent.tool_name] == _WORTH_A_WARNING + 1:
            self._warn(
                f"{agent.tool_name} has left over {_WORTH_A_WARNING} sessions running. {_COST} If the agent "
                "does no work after it has answered, set end_sessions=True."
            )
