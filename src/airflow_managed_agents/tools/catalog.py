"""Turns a user's ``toolsets`` into the functions that a script can call."""

import copy
from collections.abc import Iterable
from contextlib import AsyncExitStack
from functools import cached_property
from typing import Any, NamedTuple, Self

from pydantic_ai import RunContext
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.models.test import TestModel
from pydantic_ai.usage import RunUsage

from airflow_managed_agents.exceptions import WorkflowError
from airflow_managed_agents.options import WorkflowTool, check_modes, check_name
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.tools.agent import AgentOptions, AgentTool
from airflow_managed_agents.tools.base import Tool
from airflow_managed_agents.tools.function import FunctionTool
from airflow_managed_agents.tools.local import as_part_of_a_workflow
from airflow_managed_agents.tools.managed import ManagedTool
from airflow_managed_agents.tools.unmasked import unmasked
from airflow_managed_agents.toolsets.base import BaseManagedAgentToolset
from airflow_managed_agents.toolsets.common_ai import CommonAgentToolset
from airflow_managed_agents.toolsets.hooks import adopted
from airflow_managed_agents.toolsets.leaves import leaves


class _Source(NamedTuple):
    """The entry of ``toolsets`` that a tool came from."""

    label: str
    tools: int


class Catalog:
    """
    The tools of one run, by name. Toolsets stay entered until ``resources`` is closed.

    :param context: What each entry's ``when`` is called with.
    :param ctx: The pydantic-ai run that the workflow is part of, if any.
    :param agents: How local agents are run.
    """

    def __init__(
        self,
        resources: AsyncExitStack,
        *,
        durable: bool,
        context: Any,
        ctx: RunContext[Any] | None = None,
        agents: AgentOptions | None = None,
    ) -> None:
        self.tools: dict[str, Tool] = {}
        #: Tools that ``when`` kept from this run. A script may name them, as long as it does not call them.
        self.withheld: set[str] = set()
        self._sources: dict[str, _Source] = {}
        self._resources = resources
        self._durable = durable
        self._context = context
        self._agents = agents or AgentOptions()
        self._outer_ctx = ctx

    @cached_property
    def _ctx(self) -> RunContext[Any]:
        # A pydantic-ai toolset needs a run's context, and that needs a model, though none is run. It is built on
        # first use, since any model loads a large price list that a workflow of managed agents alone never needs.
        return self._outer_ctx or RunContext(deps=None, model=TestModel(), usage=RunUsage())

    async def add(self, entries: Iterable[WorkflowTool]) -> None:
        try:
            for entry in entries:
                if entry.when is not None and not entry.when(self._context):
                    self.withheld.update([entry.known_name] if entry.known_name else getattr(entry.tool, "tools", ()))
                    continue
                tools = await self._tools_of(entry)
                source = _Source(getattr(entry.tool, "label", type(entry.tool).__name__), len(tools))
                for tool in tools:
                    check_name(tool.name, "tool", "Give it another with toolset.renamed({...}).")
                    if tool.name in self.tools:
                        raise ValueError(_clash(tool.name, self._sources.get(tool.name, source), source))
                    if tool.shared and (problem := tool.why_no_conversation()):
                        raise ValueError(f"{tool.name!r} cannot be shared: {problem}.")
                    self.tools[tool.name], self._sources[tool.name] = tool, source
            check_modes({name: tool.mode for name, tool in self.tools.items()}, durable=self._durable)
        except ValueError as error:
            raise WorkflowError(str(error)) from error

    @property
    def names(self) -> set[str]:
        return self.tools.keys() | self.withheld

    @property
    def at_most_once(self) -> set[str]:
        return {name for name, tool in self.tools.items() if tool.mode == "at_most_once"}

    @property
    def agents(self) -> dict[str, str]:
        return {name: tool.agent for name, tool in self.tools.items()}

    def describe(self) -> dict[str, ev.ToolInfo]:
        described: dict[str, ev.ToolInfo] = {}
        for name, tool in self.tools.items():
            info = described[name] = {"platform": tool.platform, "agent": tool.agent, "mode": tool.mode}
            if tool.mode == "at_most_once" and tool.output_schema is not None:
                info["schema"] = tool.output_schema
            if self._durable and any(recipes := tool.recipes()):
                info["recipes"] = recipes
            if tool.memory:
                info["ledger" if tool.has_ledger else "cache"] = tool.memory.uri
        return described

    def with_tools(self, tools: Iterable[Tool]) -> Self:
        """A catalog of these tools instead."""
        other = copy.copy(self)
        other.tools = {tool.name: tool for tool in tools}
        return other

    async def _tools_of(self, entry: WorkflowTool) -> list[Tool]:
        source = adopted(entry.tool)
        if isinstance(source, AbstractAgent):
            return [AgentTool(entry, source, self._agents)]
        if isinstance(source, BaseManagedAgentToolset):
            for member in (source, *source.fallback):
                await self._resources.enter_async_context(member)
            return [ManagedTool(entry, source)]
        for agent in leaves(source, CommonAgentToolset):
            if agent is not source and (entry.mode == "at_most_once" or getattr(agent, "shared", False)):
                raise ValueError(
                    f"{agent.id} cannot be at_most_once or shared inside {type(source).__name__}, which hides how its "
                    "calls end. List the toolset itself, and rename it with WorkflowTool(toolset, name=...)."
                )
            if agent is not source and getattr(agent, "_rate_limit", None) and not entry.rate:
                raise ValueError(
                    f"The rate_limit of {agent.id} cannot hold inside {type(source).__name__}. List the toolset "
                    "itself, or set it around the wrapper with WorkflowTool(..., rate_limit=)."
                )
            if agent is not source and getattr(agent, "_shared_memory", None) and not entry.memory:
                raise ValueError(
                    f"The cache or ledger of {agent.id} cannot hold inside {type(source).__name__}. List the toolset "
                    "itself, and rename it with WorkflowTool(toolset, name=...)."
                )
        with as_part_of_a_workflow():
            toolset = await source.for_run(self._ctx)
        toolset = await self._resources.enter_async_context(toolset)
        toolset = await toolset.for_run_step(self._ctx)
        called = unmasked(toolset)
        found = await called.get_tools(self._ctx)
        if len(found) != 1 and (entry.name or entry.description):
            raise ValueError(
                f"WorkflowTool's name and description are for one tool, but {toolset.label} has {len(found)}. "
                "Use toolset.renamed({...}) or toolset.prefixed(...)."
            )
        return [FunctionTool(entry, toolset, called, tool, self._ctx) for tool in found.values()]


def _clash(name: str, first: _Source, second: _Source) -> str:
    problem = f"Two tools are named {name!r}: one of {first.label} and one of {second.label}."
    for source in (second, first):
        if source.tools == 1:
            return f"{problem} Rename that of {source.label} with WorkflowTool(..., name=)."
    return f'{problem} Add .prefixed("other") to the second, and call its tools by names such as other_{name}.'
