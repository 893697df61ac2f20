"""The simulation passes, and repeats itself."""

import re
from collections import Counter

from airflow_managed_agents.journal import streams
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
    others += ["model", "turns", "rename", "respell", "secrets", "resent", "probes", "gave up", "fail"]
    assert [what for what in faults + others if not tally[what]] == []
    assert tally["finished"] + tally["bad row"] >= 0.98 * len(SEEDS)


def test_a_session_that_expires_after_an_unmarked_tool_has_run_costs_one_retry():
    *_, expired, last = simulate(7678).story
    assert "has to start over" in expired
    assert last.endswith("green")


def stored(scenario):
    """Every stored event, less the real times that pydantic-ai puts into a model's turn."""
    store = scenario.store
    tries = range(1, streams.last_try(store.values) + 1)
    events = [event for number in tries for event in streams.read_stream(store.get, streams.try_stream(number)).events]
    return re.sub(r"'(request_timestamp|duration)': '[^']*'", "", repr(events))


def test_a_seed_decides_everything():
    for seed in range(10):
        first, second = simulate(seed), simulate(seed)
        assert (first.story, stored(first)) == (second.story, stored(second))
