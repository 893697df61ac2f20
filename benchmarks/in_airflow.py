"""Runs one trial as a task of a real Airflow, against the loopback agents."""

import json
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any

from airflow_managed_agents._rig.airflow_client import DagRun
from airflow_managed_agents._rig.local_airflow import LocalAirflow
from benchmarks import servers
from benchmarks.agents import Agents
from benchmarks.kills import Kills, Moment
from benchmarks.meter import Sample, a_call, sandbox_memory
from benchmarks.results import Unfinished
from benchmarks.work import TableWork, Work

#: Tasks at once. Only task mapping uses more than one, and it is out of CPU well before this.
SLOTS = 8
# Asking the API server takes from the cores that the trial runs on, so it is asked often only once there is a reading.
_POLL_SECONDS = 0.5
_POLL_SECONDS_WHILE_MEASURING = 15
# Every task is forked from a process that has imported every contender, so none pays for imports.
_PRELOAD = (
    "benchmarks.contenders.operators",
    "benchmarks.contenders.temporal",
    "airflow.providers.snowflake.hooks.snowflake",
)


class AirflowTrials:
    def __init__(self, airflow: LocalAirflow, agents: Agents, scratch: Path) -> None:
        self._airflow, self._agents, self._scratch = airflow, agents, scratch

    def run(
        self,
        contender: str,
        work: Work,
        folder: Path | None = None,
        kills: Sequence[Moment] = (),
        *,
        fail_after: int | None = None,
        with_airflow: bool = False,
    ) -> Sample:
        """
        The task is retried after a kill or a failure, and must end with the right answers.

        :param fail_after: The agent sends one 503, after so many calls.
        :param with_airflow: All of Airflow's own processes count as the contender's servers.
        """
        folder = folder or Path(tempfile.mkdtemp(dir=self._scratch))
        work.prepare(folder)
        with servers.serving(contender, self._airflow.pids if with_airflow else ()) as env:
            self._agents.reset(work, fail_after=fail_after)
            conf = {"kind": type(work).__name__, "work": asdict(work), "folder": str(folder), "env": env}
            run = self._airflow.api.trigger(contender + "_table" * isinstance(work, TableWork), conf)
            sandbox = self._watch(run, folder, to_come := Kills(self._agents, kills), work.patience)
        to_come.check()
        tally, tasks = self._agents.tally(), self._tasks(run)
        if fail_after is not None and not tally.failed:
            raise Unfinished("the 503 was never sent")
        if kills and all(task["try_number"] == 1 for task in tasks):
            raise Unfinished("the task ended before it could be killed")
        readings = [json.loads(file.read_text()) for file in folder.glob("[0-9]*.json")]
        began = min(datetime.fromisoformat(task["start_date"]) for task in tasks)
        duration = (max(datetime.fromisoformat(task["end_date"]) for task in tasks) - began).total_seconds()
        mapped = contender == "mapping"
        writes = folder / "writes.json"
        sample = readings[0] | {"cpu": sum(reading["cpu"] for reading in readings)}
        return {
            **sample,
            **a_call(sample, work.calls),
            **tally.figures(work),
            "wall": duration if mapped else sample["wall"],
            "task": duration,
            "memory": max(reading["memory"] for reading in readings) + sandbox,
            **(json.loads(writes.read_text()) if writes.exists() else {}),
        }

    def _watch(self, run: DagRun, folder: Path, kills: Kills, patience: float) -> float:
        """Wait for the run to succeed, and return the peak memory of its sandboxes."""

        def running() -> list[int]:
            return sorted(int(file.stem) for file in folder.glob("*.pid"))

        def kill() -> None:
            self._airflow.kill(oldest := running()[0])  # Of mapped tasks, that one's call is in flight.
            (folder / f"{oldest}.pid").unlink(missing_ok=True)

        deadline, polled, sandbox = time.monotonic() + patience, 0.0, 0.0
        while (now := time.monotonic()) < deadline:
            if pids := running():
                kills.strike(kill)
            if pids and not kills and run.dag_id != "mapping":
                sandbox = max(sandbox, sandbox_memory(pids[-1]))
            measuring = pids and not any(folder.glob("[0-9]*.json"))
            if now > polled + (_POLL_SECONDS_WHILE_MEASURING if measuring else _POLL_SECONDS):
                self._airflow.check()
                state, polled = run.api.call("GET", run.path)["state"], now
                if state == "failed":
                    raise Unfinished(self._last_words(run))
                if state == "success":
                    return sandbox
            time.sleep(0.02 if kills else 0.25)
        run.api.call("PATCH", run.path, json={"state": "failed"})
        raise Unfinished(f"no result within {patience:,.0f} s")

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
def started(agents: Agents, scratch: Path) -> Iterator[AirflowTrials]:
    env = {"REQUESTS_CA_BUNDLE": str(agents.authority), "AIRFLOW__CORE__PARALLELISM": str(SLOTS)}
    connections = {**agents.connections, "model": {"conn_type": "pydanticai", "extra": {"model": "test"}}}
    dags = Path(__file__).parent / "dags"
    with LocalAirflow(dags, env=env, connections=connections, preload=_PRELOAD) as airflow:
        trials = AirflowTrials(airflow, agents, scratch)
        trials.run("asyncio", Work(100))  # The first request of each kind is slow, in Airflow and in the agents.
        yield trials
