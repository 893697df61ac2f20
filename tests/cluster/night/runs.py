"""Runs of the example Dag as the person on call sees them, and what that person does when one stops."""

import json
import time

from click.testing import CliRunner

from airflow_managed_agents._rig.airflow_client import wait_until
from airflow_managed_agents.cli import main
from tests.cluster.night.tickets import FILES
from tests.support.airflow import clear

PATIENCE = 420


class Runs:
    def __init__(self, cluster, agents, *run_ids):
        self.cluster, self.agents = cluster, agents
        self.runs = [cluster.api.trigger("nightly_tickets", run_id=run_id) for run_id in run_ids]
        #: A task's map index is its file's number.
        self.tasks = [run.task("handle", file) for run in self.runs for file in range(FILES)]
        #: What each settlement said.
        self.settled = []

    def until(self, probe, what):
        """The probes cost the API server more than the tasks do, so they are a second apart."""

        def check():
            self.cluster.check()
            time.sleep(0.75)

        began, found = time.monotonic(), wait_until(probe, what, timeout=PATIENCE, check=check)
        print(f"{time.strftime('%X')} Waited {time.monotonic() - began:.0f} s for {what}.")
        return found

    def states(self):
        return [task.get().get("state") for task in self.tasks]

    def tries(self):
        return [task.get()["try_number"] for task in self.tasks]

    def shown(self, task):
        """Its journal, as ``show --json`` prints it."""
        outcome = self._command("show", task, "--json")
        assert outcome.exit_code == 0, outcome.output
        return json.loads(outcome.stdout)

    def in_flight(self, task, tool):
        """The prompts of a running task's calls, by its journal."""
        now = task.get()
        tries = self.shown(task)["tries"] if now.get("state") == "running" else []
        calls = [call for one in tries if one["number"] == now["try_number"] for call in one["calls"]]
        return [call["arguments"]["prompt"] for call in calls if (call["tool"], call["state"]) == (tool, "in_flight")]

    def keep_going(self, task):
        """An outage costs no more than a retry, unless the try has met an unknown outcome. That is settled later."""
        if task.get().get("state") == "failed":
            assert_stopped_on_an_unknown_outcome(task)
            clear(task)

    def until_deferred(self):
        """Settle what stops, until a task has given up its worker. Returns those that have."""
        for _ in range(4):
            self.until(lambda: set(self.states()) <= {"deferred", "failed"}, "each task to defer or fail")
            if deferred := [task for task in self.tasks if task.get()["state"] == "deferred"]:
                return deferred
            self._settle_and_clear()
        raise AssertionError("No task deferred.")

    def finish(self):
        """Settle what stops, until all have succeeded."""
        for _ in range(4):
            self.until(lambda: set(self.states()) <= {"success", "failed"}, "each task to end")
            if set(self.states()) == {"success"}:
                return
            self._settle_and_clear()
        raise AssertionError("The tasks kept failing.")

    def _settle_and_clear(self):
        failed = [task for task in self.tasks if task.get()["state"] == "failed"]
        for task in failed:
            self._settle(task)
        for run in {task.run.run_id: task.run for task in failed}.values():
            run.wait()  # A clear that meets the scheduler ending the run leaves its tasks unscheduled.
            self.cluster.api.call("POST", f"{run.path}/clear", json={"dry_run": False, "only_failed": True})

    def _settle(self, task):
        """Look each unknown refund up in the cashier's own records, and say what is there."""
        assert_stopped_on_an_unknown_outcome(task)
        shown = self.shown(task)
        arguments = {
            call["call"]: call["arguments"] for one in shown["tries"] for call in one["calls"] if call["arguments"]
        }
        for call in shown["unknown"]:
            on_file = self.agents.cashier.answers_to(arguments[call]["prompt"])
            outcome = self._command(
                "settle", task, f"--call={call}", f"--answer={on_file[0]}" if on_file else "--resend"
            )
            if outcome.exit_code == 0:
                self.settled.append("answer" if on_file else "resend")
            else:
                assert "has been settled elsewhere" in outcome.output, outcome.output

    def _command(self, name, task, *arguments):
        server = "--url", self.cluster.url, "--token", self.cluster.api.token
        which = "--dag=nightly_tickets", f"--run={task.run.run_id}", "--task=handle", f"--map-index={task.map_index}"
        return CliRunner().invoke(main, [name, *server, *which, *arguments], catch_exceptions=False)


def assert_stopped_on_an_unknown_outcome(task):
    lines = task.log(task.get()["try_number"])
    assert any(line.startswith("UnknownOutcome: ") for line in lines), "\n".join(lines[-40:])
