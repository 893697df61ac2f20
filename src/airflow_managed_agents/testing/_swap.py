"""Puts fakes in the place of a workflow's agents."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai.agent import AbstractAgent

from airflow_managed_agents.options import WorkflowTool
from airflow_managed_agents.testing.fake_agent import FakeAgent
from airflow_managed_agents.toolsets.base import BaseManagedAgentToolset
from airflow_managed_agents.toolsets.common_ai import CommonAgentToolset, set_timeout, tool_name_of
from airflow_managed_agents.toolsets.hooks import adopted
from airflow_managed_agents.toolsets.leaves import with_leaves

_KEPT = ("output_type", "_output", "shared", "max_concurrency", "holds_conversations")


def swapped(entries: Sequence[WorkflowTool], fakes: Sequence[FakeAgent]) -> list[WorkflowTool]:
    """Give every agent's place, modes, output type, cache and ledger to the fake of its name. No real agent is left."""
    if not isinstance(fakes, Sequence) or not all(isinstance(fake, FakeAgent) for fake in fakes):
        raise TypeError(f"fakes must be a list of FakeAgent, not {fakes!r}.")
    by_name = {fake.tool_name: fake for fake in fakes}
    if len(by_name) < len(fakes):
        raise ValueError("Two fakes have the same tool name. Give one for each agent.")
    names: list[str] = []

    def stand_in(real: Any, name: str | None) -> Any:
        if not isinstance(real, CommonAgentToolset | AbstractAgent):
            return real
        names.append(name := name or (tool_name_of(real) if isinstance(real, CommonAgentToolset) else "?"))
        if name in by_name:
            return _dressed_as(adopted(real), by_name[name])
        if isinstance(real, FakeAgent) and all(isinstance(other, FakeAgent) for other in real.fallback):
            return real
        raise ValueError(f"{name!r} has no fake, and the real agent would be called. Add FakeAgent({name!r}).")

    result = []
    for entry in entries:
        if isinstance(entry.tool, CommonAgentToolset | AbstractAgent):
            fake = stand_in(entry.tool, entry.known_name)
            result.append(replace(entry, tool=fake, rate_limit=entry.rate_limit if fake.quota else None))
        else:
            result.append(_visited(entry, lambda leaf: stand_in(leaf, None)))
    if unused := sorted(by_name.keys() - set(names)):
        raise ValueError(f"No agent is named {unused[0]!r}. The agents are: {', '.join(names) or 'none'}.")
    return result


def with_each_fake(entries: Sequence[WorkflowTool], change: Callable[[FakeAgent], FakeAgent]) -> list[WorkflowTool]:
    return [_visited(entry, lambda leaf: change(leaf) if isinstance(leaf, FakeAgent) else leaf) for entry in entries]


def _visited(entry: WorkflowTool, visit: Callable[[Any], Any]) -> WorkflowTool:
    return replace(entry, tool=with_leaves(entry.tool, visit))


def _dressed_as(real: Any, fake: FakeAgent) -> FakeAgent:
    fake = copy.copy(fake)
    fake.replayable = getattr(real, "replayable", False)
    fake.at_most_once = getattr(real, "at_most_once", False)
    fake._shared_memory = getattr(real, "_shared_memory", None)
    fake.send_schema = False  # So that a test sees the prompts as the script wrote them.
    if isinstance(real, BaseManagedAgentToolset):
        set_timeout(fake, real.timeout)
        fake._real, fake.takes_files = real, all(member.takes_files for member in (real, *real.fallback))
        for name in _KEPT:
            setattr(fake, name, getattr(real, name))
        if fake.quota:  # Otherwise it would only make the test slow.
            fake._rate_limit = real._rate_limit
    else:
        fake.holds_conversations, fake.takes_files = isinstance(real, AbstractAgent), False
    return fake
