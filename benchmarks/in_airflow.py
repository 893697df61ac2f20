"""Runs one trial as a task of a real Airflow, against the loopback agents."""

import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from airflow_managed_agents._rig.airflow_client import DagRun
from airflow_managed_agents._rig.local_airflow import LocalAirflow
from benchmarks.agents import Agents, served
from benchmarks.meter import Sample, sandbox_memory
from benchmarks.results import Unfinished
from benchmarks.work import Work

Fault = Literal["503", "kill"] | None

#: Tasks at once. Only task mapping uses more than one, and it is out of CPU well before this.
SLOTS = 8
_TRIAL_SECONDS = 600
# Asking the API server takes from the cores that the trial runs on, so it is asked often only once there is a reading.
_POLL_SECONDS = 0.5
_POLL_SECONDS_WHILE_MEASURING = 15
# Every task is forked from a process that has imported every contender, so none pays for imports.
_PRELOAD = ("benchmarks.contenders.operators", "airflow.providers.snowflake.hooks.snowflake")


class AirflowTrials:
    def __init__(self, airflow: LocalAirflow, agents: Agents, scratch: Path) -> None:
        self._airflow, self._agents, self._scratch = airflow, agents, scratch

    def run(self, contender: str, work: Work, fault: Fault = None) -> Sample:
        """A fault strikes half-way through. The task has one retry, and must end with the right answers."""
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        self._agents.reset(work.seconds, refuse_after=work.calls // 2 if fault == "503" else None)
        run = self._airflow.api.trigger(contender, {"work": asdict(work), "folder": str(folder)})
        sandbox = self._watch(run, folder, work.calls // 2 if fault == "kill" else None)
        tally = self._agents.tally()
        if fault == "503" and not tally.refused:
            raise Unfinished("the 503 was never sent")
        readings = [json.loads(file.read_text()) for file in folder.glob("[0-9]*.json")]
        tasks = self._tasks(run)
        if fault == "kill" and all(task["try_number"] == 1 for task in tasks):
            raise Unfinished("the task ended before it could be killed")
        began = min(datetime.fromisoformat(task["start_date"]) for task in tasks)
        duration = (max(datetime.fromisoformat(task["end_date"]) for task in tasks) - began).total_seconds()
        mapped = contender == "mapping"
        writes = folder / "writes.json"
        return {
            "wall": duration if mapped else readings[0]["wall"],
            "task": duration,
            "cpu_a_call": sum(reading["cpu"] for reading in readings) / work.calls * 1e6,
            "memory": max(reading["memory"] for reading in readings) + sandbox,
            "in_flight": tally.max_in_flight,
            "paid_again": tally.paid - work.calls,
            **(json.loads(writes.read_text()) if writes.exists() else {}),
        }

    def _watch(self, run: DagRun, folder: Path, kill_after: int | None) -> float:
        """Wait for the run to succeed, and return the peak memory of its sandboxes."""
        deadline, polled, sandbox = time.monotonic() + _TRIAL_SECONDS, 0.0, 0.0
        while (now := time.monotonic()) < deadline:
            pids = [int(file.stem) for file in folder.glob("*.pid")]
            if kill_after and pids and self._agents.tally().paid > kill_after:
                self._airflow.kill(min(pids))  # Of mapped tasks, the oldest: its call is in flight.
                kill_after = None
            if pids and run.dag_id != "mapping":
                sandbox = max(sandbox, sandbox_memory(max(pids)))
            measuring = pids and not any(folder.glob("[0-9]*.json"))
            if now > polled + (_POLL_SECONDS_WHILE_MEASURING if measuring else _POLL_SECONDS):
                self._airflow.check()
                state, polled = run.api.call("GET", run.path)["state"], now
                if state == "failed":
                    raise Unfinished(self._last_words(run))
                if state == "success":
                    return sandbox
            time.sleep(0.02 if kill_after else 0.25)
        run.api.call("PATCH", run.path, json={"state": "failed"})
        raise Unfinished(f"no result within {_TRIAL_SECONDS} s")

    def _tasks(self, run: DagRun) -> list[dict[str, Any]]:
        tasks: list[dict[str, Any]] = []
        while True:
            page = run.api.call("GET", f"{run.path}/taskInstances", params={"offset": len(tasks), "limit": 100})
            tasks += page["task_instances"]
            if len(tasks) >= page["total_entries"]:
                return [task for task in tasks if task["task_id"] == "review"]

    def _last_words(self, run: DagRun) -> str:
        for task in self._tasks(run):
            if task["state"] == "failed":
                for record in run.task("review", task["map_index"]).records(task["try_number"]):
                    for error in record.get("error_detail") or ():
                        return f"{error['exc_type']}: {error['exc_value']}"
        return "the Dag run failed"


@contextmanager
def started(scratch: Path) -> Iterator[AirflowTrials]:
    with served(scratch) as agents:
        env = {"REQUESTS_CA_BUNDLE": str(agents.authority), "AIRFLOW__CORE__PARALLELISM": str(SLOTS)}
        connections = {**agents.connections, "model": {"conn_type": "pydanticai", "extra": {"model": "test"}}}
        dags = Path(__file__).parent / "dags"
        with LocalAirflow(dags, env=env, connections=connections, preload=_PRELOAD) as airflow:
            trials = AirflowTrials(airflow, agents, scratch)
            trials.run("asyncio", Work(100))  # The first request of each kind is slow, in Airflow and in the agents.
            yield trials
