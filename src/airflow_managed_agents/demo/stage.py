"""Sets the demo up (two agents on loopback, and an Airflow that calls them) and loses a worker on cue."""

import json
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import trustme

from airflow_managed_agents._rig.agentcore_server import AgentCoreServer
from airflow_managed_agents._rig.airflow_client import LocalAirflowError, TaskInstance, wait_until
from airflow_managed_agents._rig.cortex_server import CortexServer
from airflow_managed_agents._rig.local_airflow import PRELOAD, LocalAirflow
from airflow_managed_agents._rig.loopback import serve
from airflow_managed_agents.demo.claims import CLAIMS, Analyst, TicketDesk, write_claims
from airflow_managed_agents.demo.tally import Count, Tally
from airflow_managed_agents.replay import events as ev

DAG_FILE = Path(__file__).parent / "dags" / "claims_review.py"
#: The analyst is still at work on these when the worker is lost.
SLOW_CLAIMS = tuple(CLAIMS)[-4:]
#: How many claims the analyst takes at once. The Dag is not told.
QUOTA = 6
#: The seconds for which the slow claims may keep the others from starting.
_PATIENCE = 10.0


class Stage:
    """One run of the demo's Dag, which begins with this object."""

    def __init__(
        self, airflow: LocalAirflow, folder: Path, cortex: CortexServer, analyst: Analyst, desk: TicketDesk
    ) -> None:
        self.airflow, self._folder = airflow, folder
        self._cortex, self._analyst, self._desk = cortex, analyst, desk
        self.task: TaskInstance = airflow.api.trigger("claims_review", run_id="demo").task("review")
        self._at_kill: tuple[list[str], list[str], list[str]] = ([], [], [])

    def lose_worker(self) -> int:
        """Kill the first try when only the slow claims are left, and return its process id."""
        pid: int = self.task.wait("running")["pid"]
        # No answer comes before the first refusal, so that a slow machine meets the quota too.
        wait_until(lambda: self._cortex.over_quota, "the first try to meet the quota", check=self._check_running)
        self._analyst.held = frozenset(SLOW_CLAIMS)
        self._let_every_claim_start()
        wait_until(self._is_at_rest, "the first try to reach the slow claims", check=self._check_running)
        self.airflow.kill(pid)
        self._at_kill = list(self._analyst.started), list(self._analyst.finished), list(self._desk.tickets.values())
        self._analyst.held = frozenset()
        return pid

    def report(self, try_number: int) -> list[str]:
        """What the operator wrote to a try's log, without Airflow's own lines."""
        records = self.task.records(try_number)
        lines = [record["event"] for record in records if "AgentForEach" in record.get("logger", "")]
        return [line for line in lines if not line.startswith("::")]

    def rows(self, name: str) -> list[dict[str, Any]]:
        """The rows of a file that the task has written."""
        return [json.loads(line) for line in (self._folder / name).read_text().splitlines()]

    def tally(self) -> Tally:
        started, finished, tickets = self._at_kill
        return Tally(
            analyst=Count(started, finished, self._analyst.started[len(started) :]),
            desk=Count(tickets, tickets, list(self._desk.tickets.values())[len(tickets) :]),
            refused=self._cortex.over_quota,
            flagged=list(self._analyst.flagged),
            tickets=dict(self._desk.tickets),
        )

    def _let_every_claim_start(self) -> None:
        # On a busy machine the task may settle on so few calls at once that the slow claims take every place.
        analyst, deadline = self._analyst, time.monotonic() + _PATIENCE

        def have_all_started() -> bool:
            nonlocal deadline
            if len(analyst.started) >= len(CLAIMS):
                return True
            in_flight = [claim for claim in analyst.started if claim not in analyst.finished]
            if not in_flight or not analyst.held.issuperset(in_flight):
                deadline = time.monotonic() + _PATIENCE
            elif time.monotonic() > deadline:
                analyst.held -= {in_flight[0]}
            return False

        wait_until(have_all_started, "the first try to start every claim", check=self._check_running)

    def _is_at_rest(self) -> bool:
        # A kill while a ticket is being opened would, rightly, stop the retry for a person to settle it. So wait
        # until the journal has every run's id, every answer so far, and a ticket for each unusual claim.
        if CLAIMS.keys() - self._analyst.finished - self._analyst.held:
            return False
        events = self.task.journal(1)
        runs = sum(isinstance(event, ev.RemoteRunStarted) for event in events)
        ends = [event for event in events if isinstance(event, ev.CallAnswered | ev.CallFailed)]
        ended = sum(end.outcome != "throttled" for end in ends)
        return runs == len(CLAIMS) and ended == len(self._analyst.finished) + len(self._analyst.flagged)

    def _check_running(self) -> None:
        self.airflow.check()
        if (now := self.task.get())["state"] != "running" or now["try_number"] != 1:
            try:
                lines = self.task.log(1)[-30:]
            except LocalAirflowError as error:  # Airflow keeps no record of a try that fails before it runs.
                advice = "Airflow could not start the first try. If this machine is very busy, run the demo again."
                raise LocalAirflowError(advice) from error
            raise LocalAirflowError("The first try ended early. Its last lines:\n" + "\n".join(lines))


@contextmanager
def staged() -> Iterator[Stage]:
    """Start everything and trigger the Dag. It all stops when the block ends."""
    analyst, desk = Analyst(seconds=1.0, held=CLAIMS), TicketDesk(seconds=0.5)
    cortex, agentcore, authority = CortexServer(analyst, run_quota=QUOTA), AgentCoreServer(desk), trustme.CA()
    with (
        serve(cortex.app, authority=authority) as cortex_port,
        serve(agentcore.app) as agentcore_port,
        authority.cert_pem.tempfile() as bundle,
        tempfile.TemporaryDirectory(prefix="claims-") as folder,
    ):
        write_claims(Path(folder, "claims.csv"))
        # The user's own AWS settings, such as a profile, have no part in this.
        env: dict[str, str | None] = {name: None for name in os.environ if name.startswith("AWS_")}
        env |= dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
        env |= {"AWS_EC2_METADATA_DISABLED": "true", "REQUESTS_CA_BUNDLE": bundle, "AIRFLOW_VAR_CLAIMS_FOLDER": folder}
        connections = {
            "snowflake_default": cortex.connection(cortex_port),
            "aws_default": agentcore.connection(agentcore_port),
        }
        with LocalAirflow(DAG_FILE.parent, env=env, connections=connections, preload=PRELOAD) as airflow:
            yield Stage(airflow, Path(folder), cortex, analyst, desk)
