"""Polls and cancels the runs of one toolset, so that a slow or broken vendor holds up no other."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from airflow_managed_agents.text import counted, one_line
from airflow_managed_agents.triggers.alarm import Alarm
from airflow_managed_agents.triggers.outside import Outside

if TYPE_CHECKING:
    from airflow_managed_agents.toolsets.base import BaseManagedAgentToolset
    from airflow_managed_agents.toolsets.remote import Recipe

T = TypeVar("T")

log = logging.getLogger("airflow_managed_agents.triggers")

_POLLS_AT_ONCE = 8
_REQUEST_SECONDS = 20.0
_BUILD_SECONDS = 120.0


class Lookout:
    """``runs`` has each call's run id."""

    def __init__(self, recipe: "Recipe", runs: dict[str, str], outside: Outside) -> None:
        self._recipe, self._runs, self._outside = recipe, runs, outside
        self._name = one_line(str(recipe.get("class")).rpartition(".")[2])
        self._building: asyncio.Future[BaseManagedAgentToolset] | None = None
        self._warned: set[str] = set()

    async def watch(self, alarm: Alarm, told: Callable[[], object]) -> None:
        """Poll until every run has ended. ``told`` is called whenever the alarm has learnt something."""
        try:
            toolset = await self._toolset()
        except Exception as error:
            log.warning(
                "The triggerer cannot build %s (%s), so a timer wakes the task for %s. To have them polled, "
                "install its module where the triggerer runs.",
                self._name,
                one_line(f"{type(error).__name__}: {error}"),
                counted(len(self._runs), "run"),
            )
            for call in self._runs:
                alarm.cannot_poll(call)
            told()
            return

        async def poll_each(calls: list[str]) -> None:
            while calls:
                await self._poll(toolset, calls.pop(), alarm)
                told()

        while calls := [call for call in reversed(self._runs) if call not in alarm.ended]:
            pollers = (poll_each(calls) for _ in range(min(len(calls), _POLLS_AT_ONCE)))
            await asyncio.gather(asyncio.sleep(alarm.interval), *pollers)

    async def cancel(self, call: str) -> bool:
        """Return whether the vendor took the request."""
        try:
            await _within(_REQUEST_SECONDS, (await self._toolset()).cancel, self._runs[call])
        except Exception as error:
            await self._warn_once("Could not cancel a run of %s (%s).", error)
            return False
        return True

    async def _toolset(self) -> "BaseManagedAgentToolset":
        self._building = self._building or asyncio.ensure_future(self._outside.toolset(self._recipe))
        return await _within(_BUILD_SECONDS, asyncio.shield, self._building)

    async def _poll(self, toolset: "BaseManagedAgentToolset", call: str, alarm: Alarm) -> None:
        asked = self._outside.now()
        try:
            status = await _within(_REQUEST_SECONDS, toolset.poll, self._runs[call])
            if status not in ("running", "completed", "ended"):
                raise ValueError("A toolset's poll must return running, completed or ended.")
        except Exception as error:
            alarm.poll_failed(call, self._outside.now())
            await self._warn_once("A poll of %s failed (%s). If that goes on, a timer wakes the task.", error)
        else:
            if status == "running":
                alarm.saw_running(call, asked)
            else:
                alarm.saw_ended(call, self._outside.now())

    async def _warn_once(self, message: str, error: Exception) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message, self._name, await self._outside.described(error))


async def _within(seconds: float, request: Callable[[Any], Awaitable[T]], argument: object) -> T:
    """A toolset's fault becomes an ordinary exception, even if it ignores its cancellation or raises one of its own."""

    async def contained() -> T:
        try:
            return await request(argument)
        except SystemExit as error:
            raise RuntimeError("The toolset called sys.exit.") from error

    task = asyncio.ensure_future(contained())
    try:
        if not (await asyncio.wait([task], timeout=seconds))[0]:
            raise TimeoutError
    finally:
        task.cancel()
    if task.cancelled():
        raise RuntimeError("The toolset cancelled its own request.")
    return task.result()
