"""Deferral, in a third of the seeds: long runs, a triggerer that is early, late or blind, and what a waking owes."""

import asyncio
import math
import random
from collections import Counter

from airflow_managed_agents.engine.deferral.waking import News
from airflow_managed_agents.engine.outcome import Deferring
from airflow_managed_agents.replay import events as ev
from tests.simulation import audit
from tests.simulation.audit import Violation
from tests.simulation.vendor import Agent


class WatchedAgent(Agent):
    """Its runs can be polled and cancelled."""

    def __init__(self, name, vendor, *, reattaches, **options):
        super().__init__(name, vendor, reattaches=reattaches or name != "search", **options)

    async def poll(self, run_id):
        job = self._vendor.job_of(run_id)
        return "ended" if job.cancelled or job.mishap else "completed" if job.task.done() else "running"

    async def cancel(self, run_id):
        return self._vendor.cancel(run_id)


class Deferrals:
    """It has its own chance."""

    def __init__(self, seed, vendor, tally, now):
        self._rng = rng = random.Random(f"deferrals {seed}")
        self._vendor, self._tally, self._now = vendor, tally, now
        self.after = rng.choice([0.3, 0.7, 2]) if rng.random() < 1 / 3 else None
        self.agent = Agent if self.after is None else WatchedAgent
        if self.after is not None:
            vendor.stretch = lambda: rng.choice([1, 5, 12])
            vendor.lifetime = rng.choice([vendor.lifetime, 10**6])

    async def segments(self, worker, play):
        """Run a try. ``play`` runs one segment of it, and is given the news of its waking."""
        result = await play(None)
        while isinstance(result, Deferring):
            self._tally.update(["deferred", f"deferred for {result.event.due or 'runs'}"])
            try:
                news = await self._trigger(result)
                worker.step("while deferred")
                await asyncio.sleep(self._rng.choice([0, 0, 0.5, 10]))
            except asyncio.CancelledError:  # A person has marked or cleared the task.
                self._tally["cancelled runs"] += sum(
                    self._vendor.cancel(run.run_id) for run in result.runs if not run.record.start.at_most_once
                )
                raise
            result = await play(news)
        return result

    async def _trigger(self, deferring):
        tasks = {run.record.start.call: self._vendor.job_of(run.run_id).task for run in deferring.runs}
        left = min((deferring.event.until or math.inf) - self._now(), self._rng.choice([0.3, 3, 500]))
        if tasks:
            await asyncio.wait(tasks.values(), timeout=left, return_when=asyncio.FIRST_COMPLETED)
        else:
            await asyncio.sleep(left)
        if self._rng.random() < 0.1:
            return News("unwatched")
        return News("ended", [call for call, task in tasks.items() if not task.done()])


def check_one_try(shown, stored, *, corrects):
    """
    A try that has deferred reads like one that has not.

    :param shown: The events that its observers saw, and ``stored`` those in its stream.
    :param corrects: It is a model's, whose corrections ask an unmarked agent again.
    """
    kinds, stored_kinds = (Counter(event.kind for event in events) for events in (shown, stored))
    if not kinds["woke"]:
        return
    if any(stored_kinds[kind] > kinds[kind] for kind in ("script_started", "row_started", "delivered")):
        raise Violation(audit.ASTRAY, "a waking did not come to where its script was")
    once = [("row", e.row) for e in shown if isinstance(e, ev.RowEnded) and e.outcome != "waiting"]
    once += [("turn", event.number) for event in shown if isinstance(event, ev.ModelTurn)]
    if twice := [what for what, count in Counter(once).items() if count > 1]:
        raise Violation(audit.ASTRAY, f"{twice[0]} is told twice")
    answered = Counter(event.call for event in shown if isinstance(event, ev.CallAnswered))
    if not (corrects or kinds["conversation_restarted"]) and max(answered.values(), default=0) > 1:
        raise Violation(audit.PAID_AGAIN, "within one try")
