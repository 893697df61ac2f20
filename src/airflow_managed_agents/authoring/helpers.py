"""Agents that a model defines for one script."""

import builtins
from collections.abc import Collection, Sequence
from typing import Any

from pydantic_ai import Agent
from typing_extensions import TypedDict

from airflow_managed_agents.exceptions import ScriptError
from airflow_managed_agents.options import WorkflowTool, check_name
from airflow_managed_agents.script.analysis import MODULES
from airflow_managed_agents.tools.agent import AgentOptions, AgentTool
from airflow_managed_agents.tools.base import Tool

_MOST = 20


class Helper(TypedDict):
    """Becomes `async def <name>(prompt: str) -> str` in this script only. It has no tools."""

    name: str
    instructions: str


def helper_tools(helpers: Sequence[Helper], taken: Collection[str], options: AgentOptions) -> list[Tool]:
    """Raises ``ScriptError`` for a definition that the model must correct."""
    if len(helpers) > _MOST:
        raise ScriptError(f"A script may have {_MOST} helpers, not {len(helpers)}.")
    tools: list[Tool] = []
    for helper in helpers:
        name = helper["name"]
        try:
            check_name(name, "helper", "Rename it.")
        except ValueError as error:
            raise ScriptError(str(error)) from None
        # Python reads some other letters as ASCII ones, and such a name could stand for a configured agent's.
        if not name.isascii() or name in (*taken, *MODULES, *dir(builtins), *(tool.name for tool in tools)):
            raise ScriptError(f"The helper name {name!r} is taken or is not ASCII. Rename it.")
        agent: Agent[Any, str] = Agent(name=name, instructions=helper["instructions"])
        # With no tools it changes nothing, so its answers can be replayed.
        tool = AgentTool(WorkflowTool(agent, replayable=True), agent, options)
        tool.holds_conversations = False
        tools.append(tool)
    return tools
