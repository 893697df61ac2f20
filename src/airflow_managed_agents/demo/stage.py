"""Sets the demo up (two agents on loopback, and an Airflow that calls them) and loses a worker on cue."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import trustme

from airflow_managed_agents._rig.agentcore_server import AgentCoreServer
from airflow_managed_agents._rig.airflow_client import LocalAirflowError, TaskInstance, wait_until
from airflow_managed_agents._rig.cortex_server import CortexServer
from airflow_managed_agents._rig.local_airflow import PRELOAD, LocalAirflow
from airflow_managed_agents._rig.loopback import serve
from airflow_managed_agents.demo.claims import CLAIMS, Analyst, TicketDesk
from airflow_managed_agents.demo.tally import Count, Tally
from airflow_managed_agents.replay import events as ev

DAG_FILE = Path(__file__).parent / "dags" / "claims_review.py"
#: The analyst is still at work on these when the worker is lost.
SLOW_CLAIMS = tuple(CLAIMS)[-4:]


class Stage:
    """One run of the demo's Dag, which begins with this object."""

    def __init__(self, airflow: LocalAirflow, analyst: Analyst, desk: TicketDesk) -> None:
        self.airflow, self._analyst, self._desk = airflow, analyst, desk
        self.task: TaskInstance = airflow.api.trigger("claims_review", run_id="demo").task("review")
        self._at_kill: tuple[list[str], list[str], list[str]] = ([], [], [])

    def lose_worker(self) -> int:
        """Kill the first try when only the slow claims are left, and return its process id."""
        pid: int = self.task.wait("running")["pid"]
        wait_until(self._is_at_rest, "the first try to reach the slow claims", check=self._check_running)
        self.airflow.kill(pid)
        self._at_kill = list(self._analyst.started), list(self._analyst.finished), list(self._desk.tickets.values())
        self._analyst.held = frozenset()
        return pid

    def report(self, try_number: int) -> list[str]:
        """What the operator wrote to a try's log, without Airflow's own lines."""
        records = self.task.records(try_number)
        lines = [record["event"] for record in records if record.get("logger", "").endswith("AgentWorkflowOperator")]
        return [line for line in lines if not line.startswith("::")]

    def tally(self) -> Tally:
        started, finished, tickets = self._at_kill
        return Tally(
            analyst=Count(started, finished, self._analyst.started[len(started) :]),
            desk=Count(tickets, tickets, list(self._desk.tickets.values())[len(tickets) :]),
            flagged=list(self._analyst.flagged),
            tickets=dict(self._desk.tickets),
        )

    def _is_at_rest(self) -> bool:
        # A kill while a ticket is being opened would, rightly, stop the retry for a person to settle it. So wait
        # until the journal has every run's id, every answer so far, and a ticket for each unusual claim.
        if len(self._analyst.finished) < len(CLAIMS) - len(SLOW_CLAIMS):
            return False
        events = self.task.journal(1)
        runs = sum(isinstance(event, ev.RemoteRunStarted) for event in events)
        ended = sum(isinstance(event, ev.CallEnded) for event in events)
        return runs == len(CLAIMS) and ended == len(self._analyst.finished) + len(self._analyst.flagged)

    def _check_running(self) -> None:
        self.airflow.check()
        if (now := self.task.get())["state"] != "running" or now["try_number"] != 1:
            raise LocalAirflowError("The first try ended early. Its last lines:\n" + "\n".join(self.task.log(1)[-30:]))


@contextmanager
def staged() -> Iterator[Stage]:
    """Start everything and trigger the Dag. It all stops when the block ends."""
    analyst, desk = Analyst(seconds=1.0, held=SLOW_CLAIMS), TicketDesk(seconds=0.5)
    cortex, agentcore, authority = CortexServer(analyst), AgentCoreServer(desk), trustme.CA()
    with (
        serve(cortex.app, authority=authority) as cortex_port,
        serve(agentcore.app) as agentcore_port,
        authority.cert_pem.tempfile() as bundle,
    ):
        # The user's own AWS settings, such as a profile, have no part in this.
        env: dict[str, str | None] = {name: None for name in os.environ if name.startswith("AWS_")}
        env |= dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
        env |= {"AWS_EC2_METADATA_DISABLED": "true", "REQUESTS_CA_BUNDLE": bundle}
        connections = {
            "snowflake_default": cortex.connection(cortex_port),
            "aws_default": agentcore.connection(agentcore_port),
        }
        with LocalAirflow(DAG_FILE.parent, env=env, connections=connections, preload=PRELOAD) as airflow:
            yield Stage(airflow, analyst, desk)
