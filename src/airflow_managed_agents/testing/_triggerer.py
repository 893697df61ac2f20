"""Stands in for Airflow's triggerer. It wakes a task as soon as a fake's run has ended or a deadline has come."""

import asyncio
import time
from functools import partial
from typing import Any

from airflow.sdk.exceptions import TaskDeferred

from airflow_managed_agents.testing._runs import RUNS
from airflow_managed_agents.threads import BlockingRunner
from airflow_managed_agents.triggers.runs import AgentRunsTrigger, News


def over_all_segments(task: Any, context: Any) -> Any:
    """Run one try, however often it defers."""
    segment = partial(task.execute, context)
    while True:
        try:
            return segment()
        except TaskDeferred as deferred:
            if not isinstance(deferred.trigger, AgentRunsTrigger):
                raise
            news = BlockingRunner[News]().run(_wait(deferred.trigger))
            segment = partial(task.resume_execution, deferred.method_name, {"event": news}, context)


async def _wait(trigger: AgentRunsTrigger) -> News:
    def seconds_left() -> dict[str, float]:
        return {each["call"]: run.seconds_left if (run := RUNS.get(each["run_id"])) else 0 for each in trigger.runs}

    await asyncio.sleep(min([*seconds_left().values(), (trigger.until or 0) - time.time()]))
    running = [call for call, left in seconds_left().items() if left]
    return News(why="ended" if len(running) < len(trigger.runs) else "deadline", running=running)
