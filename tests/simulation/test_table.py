"""The simulation passes for tables too."""

from collections import Counter

from tests.simulation.scenario import simulate
from tests.simulation.table import TableScenario

SEEDS = range(60)


def test_the_invariants_hold():
    tally = sum((simulate(seed, TableScenario).tally for seed in SEEDS), Counter())
    wanted = ["killed before a write", "stopped after a write", "edit", "clear", "answer", "replayed", "sessions ended"]
    assert [what for what in wanted if not tally[what]] == []
    assert tally["finished"] >= 0.9 * len(SEEDS)
