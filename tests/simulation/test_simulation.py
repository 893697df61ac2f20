"""The simulation passes, and repeats itself."""

import re
from collections import Counter

from tests.simulation.scenario import Scenario, simulate
from tests.simulation.scripts import Block, Program
from tests.simulation.vendor import Agent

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
    others += ["deferred for runs", "deferred for sleep", "cancelled runs"]
    assert [what for what in faults + others if not tally[what]] == []
    assert tally["finished"] + tally["bad row"] >= 0.98 * len(SEEDS)


class ExpiringSession(Scenario):
    """Between two turns, an unmarked tool runs and the script sleeps for longer than the session lasts."""

    async def play(self):
        kinds = ("long conversation", "long sleep", "fan-out", "long conversation")
        self._program = Program(tuple((Block(f"b{n}", kind, 1, ""),) for n, kind in enumerate(kinds)), kinds)
        self._model, self._unmarked, self._replayed_tools = None, True, {"search", "chat"}
        self.vendor.lifetime, self.vendor.leak_rate = 4, 0
        self._agents = [
            Agent(name, self.vendor, reattaches=False, replayable=name in self._replayed_tools)
            for name in ("ask", "search", "chat")
        ]
        await self._try()
        await self._try()


def test_a_session_that_expires_after_an_unmarked_tool_has_run_costs_one_retry():
    expired, last = simulate(0, ExpiringSession).story
    assert "has to start over" in expired
    assert last.endswith("green")


def stored(scenario):
    """Every stored event, less the real times that pydantic-ai puts into a model's turn."""
    events = [event for worker in scenario._workers for event in scenario._events(worker)]
    assert "damaged" not in {event.kind for event in events}
    return re.sub(r"'(request_timestamp|duration)': '[^']*'", "", repr(events))


def test_a_seed_decides_everything():
    for seed in range(10):
        first, second = simulate(seed), simulate(seed)
        assert (first.story, stored(first)) == (second.story, stored(second))
