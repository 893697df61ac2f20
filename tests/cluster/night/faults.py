"""
What goes wrong in the night.

The classifier holds its answers from some row of each file on. A fault strikes while every task waits there, then the
next rows are let through, and the fault is mended once the servers or the journals show that it was felt.
"""

import time

import psutil

from tests.cluster.cluster import each
from tests.cluster.night.tickets import TICKETS, ticket_in
from tests.support.airflow import survivors

ROWS_A_STEP = 20


class Faults:
    def __init__(self, cluster, agents):
        self.cluster, self.agents = cluster, agents
        self._held_from = ROWS_A_STEP
        agents.classifier.holds = lambda prompt: ticket_in(prompt).number >= self._held_from
        agents.researcher.holds = lambda prompt: True
        #: From when to when a try that Airflow had given up on was running again.
        self.thawed = 0.0, 0.0

    def strike(self, runs):
        self._runs = runs
        self._until_all_wait()
        for fault in self._kill_a_worker, self._freeze_a_worker, self._stop_the_api_server, self._stop_the_database:
            fault()
            self._until_all_wait()
        self._cut_off_the_bucket()
        self.agents.classifier.release()
        self._kill_the_triggerer()

    def _go_on(self):
        self._held_from += ROWS_A_STEP

    def _until_all_wait(self):
        def waits(task):
            self._runs.keep_going(task)
            # Calls leave out of order, so a try that was killed or frozen may have a later row in flight.
            is_held = any(map(self.agents.classifier.holds, self._runs.in_flight(task, "classify")))
            return is_held and _is_awake(task.get()["pid"])

        for task in self._runs.tasks:
            what = f"{task.run.run_id}[{task.map_index}] to reach row {self._held_from}"
            self._runs.until(lambda task=task: waits(task), what)

    def _kill_a_worker(self):
        """It has paid a refund, and not been told so. Another refund fails in a way that leaves it unknown too."""
        cashier, (paid, unpaid) = self.agents.cashier, (TICKETS[0][number].refund_prompt for number in (25, 45))
        cashier.holds = lambda prompt: prompt == paid
        cashier.fails_once.add(unpaid)
        self._go_on()
        self._runs.until(cashier.is_holding, "a refund to be paid")
        (payer,) = (task for task in self._runs.tasks if paid in self._runs.in_flight(task, "refund"))
        self.cluster.kill_worker(self.cluster.worker_of(payer))
        self.cluster.add_worker()
        cashier.release()

    def _freeze_a_worker(self):
        """It wakes up to the answers that it was waiting for, with rows still to do that another worker has done."""
        task = self._runs.tasks[-1]
        old_try = psutil.Process(task.get()["pid"])
        frozen = self.cluster.freeze(self.cluster.worker_of(task))
        try:
            self.cluster.add_worker()
            self._go_on()
            self._until_all_wait()
            pids = {pid for task in self._runs.tasks for pid in self._earlier_pids(task)}
        finally:
            began = time.time()
            each(frozen, psutil.Process.resume)
        old_tries = [process for process in frozen if process.pid in pids]
        assert old_try in old_tries
        self._runs.until(lambda: not survivors(old_tries), "the old tries to end")
        self.thawed = began, time.time()

    def _stop_the_api_server(self):
        self.cluster.kill_api_server()
        self._go_on()
        self.cluster.start_api_server()

    def _stop_the_database(self):
        def failed_writes():
            return sum("/execution/store/" in line and "status_code=500" in line for line in self.cluster.api_log())

        before = failed_writes()
        self.cluster.postgres.crash()
        try:
            self._go_on()
            self._runs.until(lambda: failed_writes() > before, "a write to a journal to fail")
        finally:
            self.cluster.postgres.start()
        # The API server's pool still holds connections to the old database.
        self._runs.until(lambda: self.cluster.api.send("GET", "/api/v2/dags").is_success, "the database")

    def _cut_off_the_bucket(self):
        before = self._runs.tries()
        self.cluster.bucket.relay.cut = True
        try:
            self._go_on()
            self._runs.until(lambda: self._runs.tries() != before, "a try to fail for want of the bucket")
        finally:
            self.cluster.bucket.relay.cut = False

    def _kill_the_triggerer(self):
        """The research ends before there is a new one."""
        task = self._runs.until_deferred()[0]
        self._runs.until(lambda: "Polling " in "".join(task.log(task.get()["try_number"])), "a trigger to start")
        self.cluster.stop_triggerer()
        self.agents.researcher.release()
        self.cluster.start_triggerer()

    def _earlier_pids(self, task):
        tries = self.cluster.api.call("GET", f"{task.path}/{task.map_index}/tries")["task_instances"]
        return [one["pid"] for one in tries if one["state"] != "running"]


def _is_awake(pid):
    try:
        return pid is not None and psutil.Process(pid).status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
