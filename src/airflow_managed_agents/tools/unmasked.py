"""common.ai's toolsets mask their results for a model. A script needs them as they are."""

from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset

from airflow_managed_agents.toolsets.base import BaseManagedAgentToolset
from airflow_managed_agents.toolsets.calling import Caller
from airflow_managed_agents.toolsets.common_ai import AirflowToolset
from airflow_managed_agents.toolsets.leaves import leaves, with_leaves


class _Unmasked(WrapperToolset[Any]):
    wrapped: AirflowToolset

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if isinstance(self.wrapped, BaseManagedAgentToolset):
            return await Caller(self.wrapped).consult(tool_args["prompt"], for_a_model=False)
        return await self.wrapped.execute_tool(name, tool_args, ctx=ctx, tool=tool)


def unmasked(toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
    if not any(map(_only_masks, leaves(toolset, object))):
        return toolset
    bare: AbstractToolset[Any] = with_leaves(toolset, lambda leaf: _Unmasked(leaf) if _only_masks(leaf) else leaf)
    return bare


def _only_masks(leaf: object) -> bool:
    """A subclass with a ``call_tool`` of its own may do more in it."""
    return isinstance(leaf, AirflowToolset) and type(leaf).call_tool is AirflowToolset.call_tool
