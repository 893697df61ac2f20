"""One Dag run on the cluster: its agents, the person who settles its calls, and the audit at its end."""

import random
import re
from collections import defaultdict
from contextlib import ExitStack

from click.testing import CliRunner

from airflow_managed_agents._rig.agentcore_server import GatewayError
from airflow_managed_agents._rig.airflow_client import wait_until
from airflow_managed_agents._rig.loopback import serve
from airflow_managed_agents.cli import main
from airflow_managed_agents.replay import events as ev
from tests.cluster.cluster import SLOTS_EACH, WORKERS
from tests.support.ledger import Ledger
from tests.support.stand_ins import AgentCoreServer, CortexServer

BATCHES = [[f"claim-{batch}-{number}" for number in range(12)] for batch in range(6)]


def claim_in(text):
    """The batch and the number of the claim that a prompt or an answer is about."""
    return tuple(map(int, re.search(r"claim-(\d+)-(\d+)", text).groups()))


class Agent(Ledger):
    """Until it is released, it holds its answer for these claims of each batch."""

    def __init__(self, *numbers):
        super().__init__(hold=lambda prompt: claim_in(prompt)[1] in numbers, seconds=lambda _: random.uniform(0, 0.3))
        #: For each batch, the workers that have called, in order.
        self.callers = defaultdict(list)

    async def __call__(self, request):
        prompt, _, worker = request.partition(" from ")
        if worker:
            self.callers[claim_in(prompt)[0]].append(int(worker))
        return await super().__call__(prompt)

    def answers_about(self, claim):
        return [answer for answers in self.answers.values() for answer in answers if claim_in(answer) == claim]


class Trial(ExitStack):
    """
    Begins with each of the cluster's slots in the middle of a batch.

    Such a batch has stored answers, calls that are still queued, and a call of each agent in flight.
    """

    def __init__(self, cluster, authority):
        super().__init__()
        self.cluster, self._authority = cluster, authority
        self.agents = {"ask": Agent(6, 7), "ticket": Agent(0), "notify": Agent(1)}
        self.analyst, self.desk, self.notifier = self.agents.values()
        #: What each settlement said.
        self.settled = []

    def begin(self):
        # One ticket fails in a way that leaves its outcome unknown, though it was not opened.
        failures = {(5, 3): GatewayError(500, "InternalServerException", "Something went wrong.")}
        self._connect("ask", AgentCoreServer(self.analyst))
        self._connect("ticket", AgentCoreServer(self.desk, refuse=lambda prompt: failures.pop(claim_in(prompt), None)))
        self._connect("notify", CortexServer(self.notifier), self._authority)
        self.callback(self.release)
        self.run = self.cluster.api.trigger("claims", {"batches": BATCHES} | {name: name for name in self.agents})
        self.tasks = [self.run.task("work", index) for index in range(len(BATCHES))]
        self.until(lambda: len(self._halfway()) >= WORKERS * SLOTS_EACH, "each slot to be in the middle of a batch")

    def until(self, probe, what):
        return wait_until(probe, what, check=self.cluster.check)

    def release(self):
        for agent in self.agents.values():
            agent.release()

    def batches_of(self, worker):
        """Those that this worker was the first to run."""
        return [batch for batch, callers in list(self.analyst.callers.items()) if callers[0] == worker]

    def finish(self):
        """Let the run end. Settle and clear each task that waits for a person, until all have succeeded."""
        for _ in range(4):
            if self.run.wait(240) == "success":
                return
            failed = [task for task in self.tasks if task.get()["state"] != "success"]
            for task in failed:
                self._settle(task)
            body = {"dry_run": False, "only_failed": True}
            self.cluster.api.call("POST", f"{self.run.path}/clear", json=body)
        raise AssertionError("The run kept failing.")

    def audit(self):
        """Compare the results and the journals with the agents' own records."""
        for batch, task in enumerate(self.tasks):
            result = task.xcom()
            assert len(result) == len(BATCHES[batch])
            for number, (finding, ticket, notice) in enumerate(result):
                claim = batch, number
                assert finding in self.analyst.answers_about(claim)
                assert self.desk.answers_about(claim) == self.desk.answers[finding] == [ticket]
                assert self.notifier.answers_about(claim) == self.notifier.answers[ticket] == [notice]
            stored = [event for event in self._journal(task) if isinstance(event, ev.CallAnswered)]
            assert sum(event.tool == "ask" for event in stored) == len(result)
            for event in stored:
                paid = self.agents[event.tool].answers_about(claim_in(event.answer))
                assert paid[-1] == event.answer, f"A stored call was paid again: {paid}"
        tries = [task.get()["try_number"] for task in self.tasks]
        print(f"Tries: {tries}. Settled: {self.settled}. In flight, and paid again: {len(self.analyst.paid_again)}.")

    def _connect(self, conn_id, server, authority=None):
        self.cluster.add_connection(
            conn_id, server.connection(self.enter_context(serve(server.app, authority=authority)))
        )

    def _halfway(self):
        held = [claim_in(prompt) for agent in self.agents.values() for prompt in list(agent.held)]
        return [batch for batch in range(len(BATCHES)) if all((batch, number) in held for number in (0, 1, 6, 7))]

    def _journal(self, task):
        return [event for number in range(1, task.get()["try_number"] + 1) for event in task.journal(number)]

    def _settle(self, task):
        """Do as a person would: look each unknown call up in the agent's own records, and say what is there."""
        last_try = task.get()["try_number"]
        unknown = [event for event in task.journal(last_try) if isinstance(event, ev.OutcomeUnknown)]
        assert unknown, "A task failed with nothing to settle:\n" + "\n".join(task.log(last_try)[-30:])
        prompts = {e.call: e.arguments["prompt"] for e in self._journal(task) if isinstance(e, ev.CallStarted)}
        for event in unknown:
            on_file = self.agents[event.tool].answers_about(claim_in(prompts[event.call]))
            arguments = [
                "settle",
                *("--url", self.cluster.url, "--token", self.cluster.api.token),
                *("--dag=claims", f"--run={self.run.run_id}", "--task=work", f"--map-index={task.map_index}"),
                f"--call={event.call}",
                f"--answer={on_file[0]}" if on_file else "--resend",
            ]
            outcome = CliRunner().invoke(main, arguments, catch_exceptions=False)
            assert outcome.exit_code == 0, outcome.output
            self.settled.append("answer" if on_file else "resend")
