"""The simulation passes, and repeats itself."""

from collections import Counter

from tests.simulation.scenario import simulate

SEEDS = range(300)


def test_the_invariants_hold():
    tally = sum((simulate(seed).tally for seed in SEEDS), Counter())
    faults = [
        f"{fault} {when} a {what}"
        for fault in ("killed", "stopped", "superseded", "failed writes")
        for when in ("before", "after")
        for what in ("write", "send")
    ]
    others = ["clear", "edit", "undo", "answer", "resend", "release", "replayed", "reattached", "started over"]
    others += ["model", "turns"]
    assert [what for what in faults + others if not tally[what]] == []
    assert tally["finished"] >= 0.98 * len(SEEDS)


def test_a_seed_decides_everything():
    for seed in range(10):
        first, second = simulate(seed), simulate(seed)
        assert (first.story, first.store.values) == (second.story, second.store.values)
