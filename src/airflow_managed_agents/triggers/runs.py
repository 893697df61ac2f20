"""The trigger of a deferred workflow."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypedDict

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_managed_agents.text import counted, moment, one_line
from airflow_managed_agents.triggers.alarm import Alarm, Why
from airflow_managed_agents.triggers.lookout import Lookout, log
from airflow_managed_agents.triggers.outside import Outside

if TYPE_CHECKING:  # The triggerer imports this module on its event loop.
    from airflow_managed_agents.toolsets.remote import Recipe

#: Together they are within the 30 s that Airflow gives ``on_kill`` by default.
_STATE_SECONDS, _CANCEL_SECONDS = 4.0, 23.0


class Watched(TypedDict):
    """A remote run. ``call`` is its call's identity, and ``recipe`` a position in the trigger's ``recipes``."""

    call: str
    run_id: str
    recipe: int | None
    #: Whether to cancel it when a person marks or clears the task.
    cancel: bool


class News(TypedDict):
    """The trigger's event. ``running`` are the calls whose runs it saw running at its last look."""

    why: Why
    running: list[str]


class AgentRunsTrigger(BaseTrigger):
    """
    Wakes a task when a run has ended or a deadline has come. Times are seconds since the epoch.

    :param waiting_since: When the oldest run was sent, in this try.
    :param until: When the task must be woken at the latest, if ever.
    """

    _outside = Outside()

    def __init__(
        self,
        *,
        runs: list[Watched],
        recipes: list["Recipe"],
        deferred_at: float,
        waiting_since: float,
        until: float | None,
        poll_interval: float,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.runs, self.recipes, self.poll_interval = runs, recipes, poll_interval
        self.deferred_at, self.waiting_since, self.until = deferred_at, waiting_since, until
        self._ended: set[str] = set()

    def serialize(self) -> tuple[str, dict[str, Any]]:
        names = ("runs", "recipes", "deferred_at", "waiting_since", "until", "poll_interval")
        return f"{__name__}.{type(self).__name__}", {name: getattr(self, name) for name in names}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        try:
            news = await self._wait()
        except Exception as error:  # Airflow would fail the try.
            log.warning("The trigger failed (%s), so a timer wakes the task.", one_line(repr(error)))
            (blind := self._alarm({"": None})).cannot_poll("")
            at, why = blind.rings()
            await asyncio.sleep(at - self._outside.now())
            news = News(why=why, running=[])
        # Nothing may follow: Airflow calls on_kill if the trigger is still there once its event has been stored.
        yield TriggerEvent(news)

    async def on_kill(self) -> None:
        """Cancel the runs that may be cancelled, since a person has marked or cleared the task."""
        if not (going := [run for run in self.runs if run["call"] not in self._ended]):
            return
        if await self._is_still_deferred():
            log.info("Another triggerer watches the task now, so no run is cancelled.")
            return
        requests = [
            asyncio.ensure_future(self._lookouts[run["recipe"]].cancel(run["call"]))
            for run in going
            if run["cancel"] and run["recipe"] is not None
        ]
        try:
            done = (await asyncio.wait(requests, timeout=_CANCEL_SECONDS))[0] if requests else set()
        finally:
            for request in requests:
                request.cancel()
        cancelled = sum(request.result() for request in done)
        log.info("The task was marked or cleared: cancelled %d of its %s.", cancelled, counted(len(going), "run"))
        if cancelled < len(going):
            log.warning(
                "%s may still be going, for a later try to collect or for `managed-agents cancel` to stop.",
                counted(len(going) - cancelled, "run"),
            )

    @cached_property
    def _lookouts(self) -> dict[int, Lookout]:
        runs: dict[int, dict[str, str]] = {}
        for run in self.runs:
            if run["recipe"] is not None:
                runs.setdefault(run["recipe"], {})[run["call"]] = run["run_id"]
        return {position: Lookout(self.recipes[position], ids, self._outside) for position, ids in runs.items()}

    def _alarm(self, kept_for: dict[str, float | None]) -> Alarm:
        return Alarm(
            kept_for,
            deferred_at=self.deferred_at,
            waiting_since=self.waiting_since,
            until=self.until,
            poll_interval=self.poll_interval,
        )

    async def _wait(self) -> News:
        kept_for = {
            run["call"]: None if run["recipe"] is None else self.recipes[run["recipe"]].get("kept_for")
            for run in self.runs
        }
        alarm = self._alarm(kept_for)
        self._ended = alarm.ended
        for call in (unpolled := [run["call"] for run in self.runs if run["recipe"] is None]):
            alarm.cannot_poll(call)
        log.info("%s", self._introduction(len(unpolled), alarm.interval))

        learnt = asyncio.Event()
        watching = [asyncio.ensure_future(lookout.watch(alarm, learnt.set)) for lookout in self._lookouts.values()]
        for task in watching:
            task.add_done_callback(lambda _: learnt.set())
        try:
            while (left := alarm.rings()[0] - self._outside.now()) > 0:
                await _pause(learnt, left)
                for task in watching:
                    if task.done():
                        task.result()
        finally:
            for task in watching:
                task.cancel()

        why = alarm.rings()[1]
        reasons = {
            "ended": f"{len(alarm.ended):,} of {counted(len(self.runs), 'run')} ended",
            "deadline": "its deadline has come",
            "timer": "it is time to look at what cannot be polled",
        }
        log.info("Waking the task: %s.", reasons[why])
        return News(why=why, running=alarm.running)

    def _introduction(self, unpolled: int, interval: float) -> str:
        sentences = []
        if polled := len(self.runs) - unpolled:
            sentences.append(f"Polling {counted(polled, 'run')} every {interval:g} s.")
        if unpolled:
            sentences.append(f"A timer stands in for {counted(unpolled, 'run')} that cannot be polled.")
        if self.until is not None:
            sentences.append(f"The deadline is {moment(self.until)}.")
        return " ".join(sentences) or "Waiting for a timer."

    async def _is_still_deferred(self) -> bool:
        """Airflow also calls ``on_kill`` in a triggerer that had stalled, whose triggers another one has taken."""
        with suppress(Exception):
            state = await asyncio.wait_for(self._outside.state_of(self.task_instance), _STATE_SECONDS)
            return state == "deferred"
        return False


async def _pause(event: asyncio.Event, seconds: float) -> None:
    """Unlike ``asyncio.timeout``, this never replaces the message by which Airflow knows its own cancellation."""
    timer = asyncio.get_running_loop().call_later(min(seconds, 60), event.set)  # The wall clock may be set meanwhile.
    try:
        await event.wait()
    finally:
        timer.cancel()
        event.clear()
