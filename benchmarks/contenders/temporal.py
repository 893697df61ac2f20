"""Temporal: an activity for each call, in child workflows that stay within its limits. One process is the worker."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy, WorkflowIDConflictPolicy
from temporalio.runtime import Runtime, TelemetryConfig
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks import servers
from benchmarks.contenders import Job, by_hand
from benchmarks.work import NightWork, Work, each

#: The most calls of one workflow. Local activities are all recorded in one message, of at most 4 MB. The night's
#: steps carry no text, and there it is a history that should stay under 10,240 events.
_CALLS_WITH_TEXT, _CALLS_WITHOUT = 400, 1000
_RETRIES = RetryPolicy(initial_interval=timedelta(seconds=0.1))
#: Local activities run within a workflow task, and are all run again if that times out. The default is 10 s.
_LOCAL_TASK_TIMEOUT = timedelta(seconds=30)


@dataclass
class Share:
    start: int
    stop: int
    at_once: int


class _Plan(NamedTuple):
    """What the trial's workflows share. The SDK takes only a class at the top of a module, so it is no closure."""

    most: int
    each: Callable[[range, int], Awaitable[list[str]]]
    task_timeout: timedelta | None


def activities(work: Work, folder: Path, *, local: bool = False) -> Job:
    program = by_hand.program(work, folder, lasting=True)
    most = _CALLS_WITHOUT if isinstance(work, NightWork) else _CALLS_WITH_TEXT
    # Only this timeout tells the server that a killed worker's activity is lost.
    timeout = timedelta(seconds=15 * work.seconds or 60)
    execute = workflow.execute_local_activity if local else workflow.execute_activity
    step = partial(execute, "ask", result_type=str, start_to_close_timeout=timeout, retry_policy=_RETRIES)

    @activity.defn(name="ask")
    async def ask(item: Any) -> str:
        return await program.step(item)

    task_timeout = _LOCAL_TASK_TIMEOUT if local else None
    Review.plan = _Plan(most, lambda numbers, at_once: program.each(numbers, step, at_once), task_timeout)

    async def start_worker() -> tuple[Client, asyncio.Task[None]]:
        quiet = Runtime(telemetry=TelemetryConfig(logging=None), worker_heartbeat_interval=None)
        client, slots = await Client.connect(servers.temporal_address(), runtime=quiet), 2 * work.concurrency + 10
        worker = Worker(
            client,
            task_queue=folder.name,
            workflows=[Review],
            activities=[ask],
            workflow_runner=UnsandboxedWorkflowRunner(),
            no_remote_activities=local,
            max_concurrent_activities=slots,
            max_concurrent_local_activities=slots,
            max_eager_activity_reservations_per_workflow_task=slots,
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=2),  # The wait for a killed worker.
        )
        return client, asyncio.create_task(worker.run())

    runner = asyncio.Runner()
    client, working = runner.run(start_worker())

    async def main() -> list[str]:
        result = await client.execute_workflow(
            Review.run,
            Share(0, work.calls, work.concurrency),
            id=folder.name,
            task_queue=folder.name,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,  # After a kill, this joins the running one.
            task_timeout=task_timeout,
            request_eager_start=True,
        )
        working.cancel()
        return result

    return lambda: program.end(runner.run(main()))


local_activities = partial(activities, local=True)


@workflow.defn
class Review:
    """Makes its share of the calls, or divides that among children which run side by side."""

    plan: _Plan

    @workflow.run
    async def run(self, share: Share) -> list[str]:
        if share.stop - share.start <= self.plan.most:
            return await self.plan.each(range(share.start, share.stop), share.at_once)
        starts = range(share.start, share.stop, self.plan.most)
        at_once = -(-share.at_once // len(starts))
        shares = [Share(start, min(start + self.plan.most, share.stop), at_once) for start in starts]
        child = partial(workflow.execute_child_workflow, Review.run, task_timeout=self.plan.task_timeout)
        parts = await each(shares, child, share.at_once)
        return [kept for part in parts for kept in part]
