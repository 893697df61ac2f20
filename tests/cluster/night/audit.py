"""What some runs have left behind, beside the agents' own records of the same time."""

import json
import math
from collections import Counter
from dataclasses import dataclass

from tests.cluster.night.tickets import TICKETS, Ticket, ticket_in

#: An answer that an agent gave this long before a try's last stored event may still have been on its way.
IN_TRANSIT = 5


@dataclass
class Finished:
    """One task instance."""

    tickets: list[Ticket]
    results: list[dict]
    failures: list[dict]
    counts: dict
    usage: dict
    #: As ``show --json`` prints them.
    tries: list[dict]

    def paid_for(self, tool, *, probes=False):
        """The calls whose answer a try stored when it came from the agent."""
        calls = (call for one in self.tries for call in one["calls"] + one["probes"] * probes)
        return [call for call in calls if (call["tool"], call["state"]) == (tool, "sent")]

    def was_cut_off_from(self, work):
        """Whether one of its tries can have asked for this, and was then over before it could store the answer."""
        return any(
            work.ended >= one["ended_at"] - IN_TRANSIT and one["started_at"] <= work.arrived <= following["started_at"]
            for one, following in zip(self.tries, self.tries[1:], strict=False)
        )


class Audit:
    """``work`` and ``refused`` are the agents' records, by tool, from when it was made until it is closed."""

    def __init__(self, agents):
        self._agents = agents.by_tool
        self._before = {tool: (len(agent.work), agent.refused.copy()) for tool, agent in self._agents.items()}

    def close(self, runs, thawed=(math.inf, math.inf)):
        self.work = {tool: agent.work[self._before[tool][0] :] for tool, agent in self._agents.items()}
        self.refused = {tool: agent.refused - self._before[tool][1] for tool, agent in self._agents.items()}
        self.tasks = [_finished(runs, task) for task in runs.tasks]
        self.settled, self._thawed = runs.settled, thawed
        print(f"Tries: {[[one['outcome'] for one in task.tries] for task in self.tasks]}. Settled: {self.settled}.")
        for tool, work in self.work.items():
            print(f"{tool}: {len(work)} paid, {len(self.unstored(tool))} unstored, refused {dict(self.refused[tool])}.")
            print(f"  Usage: {dict(self.usage(tool))}")
        return self

    def usage(self, tool):
        """The usage XComs' counts, added up."""
        total = Counter()
        for task in self.tasks:
            total.update(task.usage["tools"].get(tool, {}))
        return total

    def unstored(self, tool):
        """What the agent was paid for, and no journal has."""
        stored = {call["answer"] for task in self.tasks for call in task.paid_for(tool, probes=True)}
        return [work for work in self.work[tool] if work.answer not in stored]

    def is_excused(self, work):
        """For a ticket's classification or research that no journal has."""
        askers = [task for task in self.tasks if ticket_in(work.prompt) in task.tickets]
        return self._thawed[0] <= work.arrived <= self._thawed[1] or any(t.was_cut_off_from(work) for t in askers)


def _finished(runs, task):
    def rows(folder):
        (content,) = runs.cluster.bucket.objects(f"{folder}/{task.run.run_id}/{task.map_index}.jsonl").values()
        return list(map(json.loads, content.splitlines()))

    xcoms = task.xcom(), task.xcom("managed_agents_usage")
    return Finished(TICKETS[task.map_index], rows("handled"), rows("failed"), *xcoms, runs.shown(task)["tries"])
