"""Airflow on the CeleryExecutor, with processes that can be killed, frozen and replaced."""

import itertools
import os
from contextlib import suppress

import psutil
import trustme
from cryptography.fernet import Fernet

from airflow_managed_agents._rig.airflow_client import wait_until
from airflow_managed_agents._rig.local_airflow import PRELOAD, LocalAirflow, _answers, _members
from tests.cluster.services import S3_PACKAGES
from tests.support.airflow import SharedAirflow

WORKERS, SLOTS_EACH = 2, 2

# Airflow's defaults take minutes to notice that a process is gone.
IMPATIENT = {
    "AIRFLOW__WORKERS__MIN_HEARTBEAT_INTERVAL": "3",
    "AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT": "30",
    "AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT_DETECTION_INTERVAL": "2",
    "AIRFLOW__SCHEDULER__TASK_QUEUED_TIMEOUT": "45",
    "AIRFLOW__SCHEDULER__TASK_QUEUED_TIMEOUT_CHECK_INTERVAL": "5",
    "AIRFLOW__SCHEDULER__NUM_STUCK_IN_QUEUED_RETRIES": "10",
    "AIRFLOW__SCHEDULER__ORPHANED_TASKS_CHECK_INTERVAL": "10",
    "AIRFLOW__CORE__DEFAULT_TASK_RETRY_DELAY": "0",
}


class Cluster(LocalAirflow):
    """A worker is known by its process id, which is also the session id of all its tasks."""

    #: Tasks trust its certificates, if ``REQUESTS_CA_BUNDLE`` names it.
    authority = trustme.CA()
    add_connection, add_variable = SharedAirflow.add_connection, SharedAirflow.add_variable

    def __init__(self, dag_folder, postgres, redis, bucket, **env):
        self.postgres, self.bucket, self.key = postgres, bucket, Fernet.generate_key()
        self._worker_numbers = itertools.count(1)
        settings = {
            "AIRFLOW__CORE__EXECUTOR": "CeleryExecutor",
            "AIRFLOW__CORE__PARALLELISM": str(WORKERS * SLOTS_EACH),
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": postgres.url,
            "AIRFLOW__CELERY__BROKER_URL": redis.url,
            "AIRFLOW__CELERY__SYNC_PARALLELISM": "1",
            "AIRFLOW__CELERY__OPERATION_TIMEOUT": "30",
            # On a busy machine, the API server's first reply to a task takes longer than all of the default attempts.
            "AIRFLOW__WORKERS__EXECUTION_API_TIMEOUT": "60",
            "AIRFLOW__MANAGED_AGENTS__JOURNAL_PATH": f"{bucket.uri}/journals",
            "AIRFLOW__MANAGED_AGENTS__ENCRYPTION_KEYS": self.key.decode(),
            "PYTHONPATH": f"{os.environ['PYTHONPATH']}{os.pathsep}{S3_PACKAGES}",
        }
        connections = {"store": bucket.connection()}
        super().__init__(dag_folder, env=settings | IMPATIENT | env, connections=connections, triggerer=True)

    def _boot(self):
        super()._boot()
        for _ in range(WORKERS):
            self.add_worker()

    def add_worker(self, queue="default", **env):
        """Start a worker with these variables over the cluster's, and return it."""
        name = f"worker-{next(self._worker_numbers)}"
        options = [f"--concurrency={SLOTS_EACH}", f"--celery-hostname={name}", f"--pid={self.home / name}.pid"]
        command = ["celery", "worker", "--skip-serve-logs", "--without-mingle", f"--queues={queue}", *options]
        shared, self.env = self.env, self.env | env
        try:
            return self._spawn(command, PRELOAD, name).pid
        finally:
            self.env = shared

    def worker_of(self, task):
        return os.getsid(task.get()["pid"])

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
        """Restart those that exit when the database does, as a deployment would."""
        for command in (["scheduler", "--skip-serve-logs"], ["triggerer", "--skip-serve-logs"], ["dag-processor"]):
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
