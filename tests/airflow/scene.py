"""What one test needs of the shared Airflow: servers and connections of its own, and a Dag run that uses them."""

import os
import subprocess
import sys
import uuid
from contextlib import ExitStack
from pathlib import Path

from airflow_managed_agents._rig.airflow_client import wait_until
from airflow_managed_agents._rig.loopback import serve
from airflow_managed_agents.replay import events as ev
from tests.support.airflow import clear
from tests.support.ledger import Ledger
from tests.support.stand_ins import AgentCoreServer, CortexServer


class Scene(ExitStack):
    def __init__(self, airflow, writing, abandoned):
        super().__init__()
        self.airflow, self._writing, self._abandoned = airflow, writing, abandoned
        #: The Dag run's conf. It holds each tool's connection id.
        self.conf = {}

    def agentcore(self, name="ask", **behaviour):
        """Serve an agent for the tool ``name``. Returns its server and its ledger."""
        return self._serve(name, AgentCoreServer, Ledger(**behaviour), None)

    def cortex(self, name="ask", **behaviour):
        return self._serve(name, CortexServer, Ledger(**behaviour), self.airflow.authority)

    def _serve(self, name, kind, ledger, authority):
        server = kind(ledger)
        port = self.enter_context(serve(server.app, authority=authority))
        self.callback(ledger.release)
        self.conf[name] = self.airflow.add_connection(f"agent_{uuid.uuid4().hex}", **server.connection(port))
        return server, ledger

    def start(self, dag_id, **conf):
        """Trigger a Dag, and return its task ``work``."""
        return self.airflow.api.trigger(dag_id, self.conf | conf).task("work")

    def until(self, task, probe, what):
        """Wait for something that happens while ``task`` has not ended."""

        def check():
            assert not self._abandoned.is_set()
            now = task.get()
            if now.get("state") in ("success", "failed"):
                assert probe(), f"The task ended before {what}:\n{log(task, now['try_number'])}"

        return wait_until(probe, what, check=check)

    def until_stored(self, task, count, kind=ev.CallAnswered, try_number=1):
        def stored():
            return sum(isinstance(event, kind) for event in task.journal(try_number)) >= count

        self.until(task, stored, f"{count} of {kind.kind} were stored")

    def kill(self, task):
        self.airflow.kill(task.wait("running")["pid"])

    def shell(self, command):
        """Run a line as a user who pastes it would, and return what it printed."""
        env = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "MANAGED_AGENTS_URL": self.airflow.url,
            "MANAGED_AGENTS_TOKEN": self.airflow.api.token,
        }
        with self._writing:
            done = subprocess.run(command, shell=True, env=env, input="y\n", capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


def log(task, try_number=1):
    return "\n".join(task.log(try_number))


def warnings(task, try_number=1):
    return "\n".join(record["event"] for record in task.records(try_number) if record.get("level") == "warning")


def printed_command(task, try_number, after):
    """The rest of the log's line that holds ``after``, from its ``managed-agents`` on."""
    text = log(task, try_number)
    assert after in text, text
    rest = text[text.index(after) :]
    return rest[rest.index("managed-agents ") :].partition("\n")[0]


def run_again(task, state="success"):
    """Clear a task, wait for its next try to end in ``state``, and return that try's number."""
    try_number = task.get()["try_number"] + 1
    clear(task)
    assert task.wait(state, try_number=try_number)["try_number"] == try_number
    return try_number


def stored_values(task):
    """The task's state store, by key."""
    params = {"map_index": task.map_index, "limit": 100}
    reply = task.run.api.call("GET", f"{task.path}/state-store", params=params)
    (entries,) = (value for value in reply.values() if isinstance(value, list))
    assert len(entries) == reply["total_entries"]
    return {entry["key"]: entry for entry in entries}
