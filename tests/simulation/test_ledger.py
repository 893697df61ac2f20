"""Several task instances send no key twice, and would without the ledger's rules."""

from collections import Counter

import pytest

from airflow_managed_agents.engine.shared import claiming
from airflow_managed_agents.sharing.ledger import LedgerStore
from tests.simulation import audit
from tests.simulation.ledger import LedgerScenario
from tests.simulation.scenario import simulate

SEEDS = range(80)


def test_the_invariants_hold():
    tally = sum((simulate(seed, LedgerScenario).tally for seed in SEEDS), Counter())
    faults = [
        f"{fault} {when} a file" for fault in ("killed", "superseded", "failed writes") for when in ("before", "after")
    ]
    assert [what for what in (*faults, "cache", "ledger", "answer", "upgraded") if not tally[what]] == []


@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [
        (LedgerStore, "add", lambda add: lambda *args: add(*args) or True),
        (claiming, "is_unused", lambda is_unused: lambda claim, history: claim.kind == "claim"),
        (claiming.Claiming, "open", lambda open_: lambda self, records: open_(self, [])),
    ],
)
def test_it_fails_without_a_rule(monkeypatch, owner, name, broken):
    monkeypatch.setattr(owner, name, broken(getattr(owner, name)))
    with pytest.raises(audit.Violation, match=audit.SENT_TWICE):
        any(not simulate(seed, LedgerScenario) for seed in range(300))
