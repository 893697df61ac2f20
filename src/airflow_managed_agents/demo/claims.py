"""The demo's claims and its two agents. Plain Python stands in for a model, and each agent counts its calls."""

import asyncio
import csv
import json
import re
import statistics
from collections.abc import Collection
from pathlib import Path

from airflow_managed_agents._rig.cortex_server import NeedsInput

#: The kind of each claim, and the amount paid.
CLAIMS: dict[str, tuple[str, int | None]] = {
    "C-101": ("windscreen", 420),
    "C-102": ("water damage", 3_100),
    "C-103": ("windscreen", 2_950),
    "C-104": ("theft", 1_250),
    "C-105": ("water damage", None),
    "C-106": ("theft", 9_800),
    "C-107": ("windscreen", 380),
    "C-108": ("water damage", 2_700),
    "C-109": ("theft", 1_400),
    "C-110": ("windscreen", 460),
    "C-111": ("water damage", 14_600),
    "C-112": ("theft", 990),
}
_UNUSUAL_RATIO = 3


def write_claims(path: Path) -> None:
    """Write the demo's table, as CSV."""
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(("claim", "kind", "paid"))
        table.writerows((claim, kind, paid) for claim, (kind, paid) in CLAIMS.items())


class Analyst:
    """
    Compares a claim with the median of its kind, and asks back about one that has no amount.

    :param seconds: How long an answer takes.
    :param held: Claims that get no answer for as long as they are in :attr:`held`.
    """

    def __init__(self, *, seconds: float = 0.0, held: Collection[str] = ()) -> None:
        self._seconds = seconds
        self.held = frozenset(held)
        #: The claim of each run that started, that ended, and that ended with "unusual".
        self.started: list[str] = []
        self.finished: list[str] = []
        self.flagged: list[str] = []

    async def __call__(self, prompt: str) -> str:
        self.started.append(claim := _claim_in(prompt))
        await asyncio.sleep(self._seconds)
        while claim in self.held:
            await asyncio.sleep(0.05)
        self.finished.append(claim)
        kind, amount = CLAIMS.get(claim, ("", None))
        if amount is None:
            raise NeedsInput(f"{claim} has no amount on file. What was paid?")
        ratio = amount / statistics.median(paid for its, paid in CLAIMS.values() if its == kind and paid)
        if unusual := ratio >= _UNUSUAL_RATIO:
            self.flagged.append(claim)
        return json.dumps({"unusual": unusual, "reason": f"${amount:,} is {ratio:.1f} times the median for {kind}"})


class TicketDesk:
    """Opens a new ticket for every request, as a real desk would: it does not look for duplicates."""

    def __init__(self, *, seconds: float = 0.0) -> None:
        self._seconds = seconds
        #: The claim of each ticket, by its number.
        self.tickets: dict[str, str] = {}

    async def __call__(self, prompt: str) -> str:
        number = f"FRAUD-{len(self.tickets) + 1}"
        self.tickets[number] = _claim_in(prompt)
        await asyncio.sleep(self._seconds)
        return number


def _claim_in(prompt: str) -> str:
    if found := re.search(r"\bC-\d+", prompt):
        return found[0]
    raise ValueError("The prompt names no claim.")
