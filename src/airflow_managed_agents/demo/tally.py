"""What the agents counted, before and after the worker was lost, and whether that keeps the promises."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from airflow_managed_agents.demo.claims import CLAIMS


@dataclass(frozen=True)
class Count:
    """One agent's calls, each given as the claim that it was about."""

    #: What had started, and what of it had finished, when the worker was killed.
    before: Sequence[str]
    finished_before: Sequence[str]
    #: What started after that.
    after: Sequence[str]

    @property
    def replayed(self) -> int:
        return len(set(self.finished_before) - set(self.after))

    @property
    def reattached(self) -> int:
        return len(set(self.before) - set(self.finished_before) - set(self.after))

    @property
    def new(self) -> int:
        return len(set(self.after) - set(self.before))

    @property
    def paid_again(self) -> int:
        calls = [*self.before, *self.after]
        return len(calls) - len(set(calls))


@dataclass(frozen=True)
class Tally:
    analyst: Count
    desk: Count
    #: How many requests the analyst's quota refused. They are not among its calls.
    refused: int
    #: The claims that the analyst found unusual, and the claim of each ticket at the desk.
    flagged: Sequence[str]
    tickets: Mapping[str, str]

    def faults(self, results: Sequence[Mapping[str, Any]], failures: Sequence[Mapping[str, Any]]) -> list[str]:
        """What is wrong with these counts, or with the rows of the task's two files beside them."""
        faults = [
            f"The {name} was paid again for {count.paid_again} of its calls."
            for name, count in (("analyst", self.analyst), ("ticket desk", self.desk))
            if count.paid_again
        ]
        opened = Counter(self.tickets.values())
        faults += [
            f"Tickets for {claim}: {opened[claim]}, where {int(claim in self.flagged)} was due."
            for claim in CLAIMS
            if opened[claim] != (claim in self.flagged)
        ]
        if sorted(row["claim"] for row in (*results, *failures)) != sorted(CLAIMS):
            faults.append("The two files do not have one row for each claim.")
        if {row["ticket"]: row["claim"] for row in results if row["ticket"]} != self.tickets:
            faults.append("The results do not name the tickets that the desk opened.")
        return faults
