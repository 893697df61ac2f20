"""Airflow on the CeleryExecutor, with processes that can be killed, frozen and replaced."""

import itertools
import json
from contextlib import suppress
from pathlib import Path

import psutil

from airflow_managed_agents._rig.airflow_client import wait_until
from airflow_managed_agents._rig.local_airflow import PRELOAD, LocalAirflow, _answers, _members

WORKERS, SLOTS_EACH = 2, 2

# Airflow's defaults take minutes to notice that a process is gone.
IMPATIENT = {
    "AIRFLOW__WORKERS__MIN_HEARTBEAT_INTERVAL": "3",
    "AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT": "20",
    "AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT_DETECTION_INTERVAL": "2",
    "AIRFLOW__SCHEDULER__TASK_QUEUED_TIMEOUT": "45",
    "AIRFLOW__SCHEDULER__TASK_QUEUED_TIMEOUT_CHECK_INTERVAL": "5",
    "AIRFLOW__SCHEDULER__NUM_STUCK_IN_QUEUED_RETRIES": "10",
    "AIRFLOW__SCHEDULER__ORPHANED_TASKS_CHECK_INTERVAL": "10",
    "AIRFLOW__CORE__DEFAULT_TASK_RETRY_DELAY": "0",
}


class Cluster(LocalAirflow):
    """A worker is known by its process id, which is also the session id of all its tasks."""

    def __init__(self, postgres, redis, **env):
        self.postgres = postgres
        self._worker_numbers = itertools.count(1)
        settings = {
            "AIRFLOW__CORE__EXECUTOR": "CeleryExecutor",
            "AIRFLOW__CORE__PARALLELISM": str(WORKERS * SLOTS_EACH),
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": postgres.url,
            "AIRFLOW__CELERY__BROKER_URL": redis.url,
            "AIRFLOW__CELERY__SYNC_PARALLELISM": "1",
            "AIRFLOW__CELERY__OPERATION_TIMEOUT": "30",
        }
        super().__init__(Path(__file__).parent / "dags", env=settings | IMPATIENT | env)

    def _boot(self):
        super()._boot()
        for _ in range(WORKERS):
            self.add_worker()

    @property
    def workers(self):
        return [process.pid for name, process in self._processes.items() if name.startswith("worker-")]

    def add_connection(self, conn_id, fields):
        self.api.send("DELETE", f"/api/v2/connections/{conn_id}")
        body = fields | {"connection_id": conn_id, "extra": json.dumps(fields["extra"])}
        self.api.call("POST", "/connections", json=body)

    def add_worker(self):
        name = f"worker-{next(self._worker_numbers)}"
        options = [f"--concurrency={SLOTS_EACH}", f"--celery-hostname={name}", f"--pid={self.home / name}.pid"]
        self._spawn(["celery", "worker", "--skip-serve-logs", "--without-mingle", *options], PRELOAD, name)

    def kill_worker(self, worker):
        """SIGKILL a worker and all its tasks, as when its machine is lost."""
        self._kill(next(name for name, process in self._processes.items() if process.pid == worker))

    def freeze(self, worker):
        """SIGSTOP a worker and all its tasks, as when its machine is paused. Returns those processes."""
        frozen = set()
        while running := set(_members({worker})) - frozen:
            each(running, psutil.Process.suspend)
            frozen |= running
        return frozen

    def kill_api_server(self):
        self._kill("api-server")

    def start_api_server(self):
        self._spawn(["api-server"])
        wait_until(lambda: _answers(f"{self.url}/api/v2/version"), "the API server to start", check=self.check)

    def api_log(self):
        return self._output("api-server").splitlines()

    def check(self):
        """Restart the scheduler and the Dag processor, as a deployment would: they exit when the database does."""
        for command in (["scheduler", "--skip-serve-logs"], ["dag-processor"]):
            if psutil.Process(self._processes[command[0]].pid).status() == psutil.STATUS_ZOMBIE:
                self._kill(command[0])
                self._spawn(command)
        super().check()

    def _kill(self, name):
        process = self._processes[name]
        self.freeze(process.pid)  # Or one of them could report the death of another.
        while members := _members({process.pid}):
            each(members, psutil.Process.kill)
        self._processes.pop(name).wait()


def each(processes, action):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            action(process)
