"""The toolset that a user configures. It holds no state of any run."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool
from pydantic_ai.usage import UsageLimits

from airflow_managed_agents.authoring.settings import MAX_CALLS, Settings
from airflow_managed_agents.exceptions import WorkflowError
from airflow_managed_agents.options import Options, ResourceLimits, Toolsets, WorkflowTool, as_entries, picked
from airflow_managed_agents.replay.events import Observer
from airflow_managed_agents.toolsets.common_ai import AirflowToolset
from airflow_managed_agents.toolsets.leaves import leaves, template_fields, with_templates

__all__ = ["WorkflowToolset"]

NO_NESTING = "Workflows do not nest. Take the WorkflowToolset out, and list its toolsets in the outer workflow."


class WorkflowToolset(AirflowToolset):
    """
    Gives a model one tool, which runs a sandboxed Python script of the model's own over ``toolsets``.

    It works in ``AgentOperator`` and in any pydantic-ai ``Agent``. There is no journal there, so a retry of the task
    pays for every call again, and at-most-once tools are refused; ``LLMWorkflowOperator`` has one.

    :param toolsets: Managed-agent toolsets, other pydantic-ai toolsets, ``Agent`` objects, or ``WorkflowTool``, whose
        ``when`` is called with the run's ``RunContext``.
    :param max_calls: One exact ceiling for all the scripts of an agent run.
    :param max_retries: How many times in a row the model may correct a script.
    :param tool_name: The tool's name.
    :param defer_loading: Hide the tool, with its list of agents, until the model searches for it.
    :param forward_usage: Add what local agents use to the calling run's usage, and so hold it to that run's limits.
    :param inherit_model: Run local agents on the calling run's model.
    :param sub_agent_usage_limits: Limits for each single call of a local or inline agent.
    :param inline_agents: Let the model define agents for one script. They run on its own model, with no tools.
    :param background: Let the model start a script without waiting, and read its result through a second tool.

    ``max_concurrency``, ``max_tokens``, ``throttle_wait``, ``call_retries``, ``give_up_after``, ``max_failures``,
    ``on_event`` and ``resource_limits`` are those of :class:`~airflow_managed_agents.Workflow`.
    """

    # AgentOperator's own replay would restore a script's result, but not the budget or conversations that it used.
    replayable = False
    agent_template_fields: Sequence[str] = ("_inner_fields",)

    def __init__(
        self,
        toolsets: Toolsets,
        *,
        max_calls: int = MAX_CALLS,
        max_retries: int = Settings.max_retries,
        tool_name: str = Settings.tool_name,
        defer_loading: bool = False,
        forward_usage: bool = True,
        inherit_model: bool = False,
        sub_agent_usage_limits: UsageLimits | None = None,
        inline_agents: bool = False,
        background: bool = False,
        max_concurrency: int = Options.max_concurrency,
        max_tokens: int | None = None,
        throttle_wait: float = Options.throttle_wait,
        call_retries: int = Options.call_retries,
        give_up_after: int | None = None,
        max_failures: float | None = Options.max_failures,
        on_event: Observer | None = None,
        resource_limits: ResourceLimits = None,
    ) -> None:
        self._settings, self._options = picked(Settings, locals()), picked(Options, locals()).check_for(durable=False)
        self._entries = refuse_nesting(as_entries(toolsets))
        # Shared with the copy that an operator renders, and with every run.
        self._revealed: list[WorkflowTool] = []

    def __repr__(self) -> str:
        return f"WorkflowToolset(tool_name={self._settings.tool_name!r})"

    @property
    def id(self) -> str:
        return f"workflow-{self._settings.tool_name}"

    def reveal(self, toolset: AbstractToolset[Any] | AbstractAgent[Any, Any] | WorkflowTool) -> None:
        """
        Add an agent, for every run of this toolset from now on. Revealing one again does nothing.

        A run in progress tells its model in a message, so the tool's description and the prompt cache stay as they
        are. The toolset's templated fields are not rendered.
        """
        if not any(toolset is entry or toolset is entry.tool for entry in self._revealed):
            self._revealed.append(refuse_nesting(as_entries([*self._entries, *self._revealed, toolset]))[-1])

    async def for_run(self, ctx: RunContext[Any]) -> AbstractToolset[Any]:
        # Imported here, so that parsing a Dag file loads neither the engine nor Monty.
        from airflow_managed_agents.authoring.model_tools import StandaloneTools
        from airflow_managed_agents.tools.local import in_workflow

        if in_workflow.get():
            raise WorkflowError(NO_NESTING)
        return StandaloneTools(self._entries, self._revealed, self._options, self._settings, ctx)

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        raise _outside_a_run()

    async def execute_tool(
        self, name: str, tool_args: dict[str, Any], *, ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        raise _outside_a_run()

    @property
    def _inner_fields(self) -> list[dict[str, Any]]:
        """The inner toolsets' templated fields, as a value that an operator can render and assign back."""
        inner = (leaf for entry in self._entries for leaf in leaves(entry.tool, object) if template_fields(leaf))
        return [{name: getattr(leaf, name) for name in template_fields(leaf)} for leaf in inner]

    @_inner_fields.setter
    def _inner_fields(self, rendered: list[dict[str, Any]]) -> None:
        values = iter(rendered)

        def assign(leaf: object) -> None:
            for name, value in next(values).items():
                setattr(leaf, name, value)

        self._entries = [replace(entry, tool=with_templates(entry.tool, assign)) for entry in self._entries]


def refuse_nesting(entries: list[WorkflowTool]) -> list[WorkflowTool]:
    """Refuse a ``WorkflowToolset`` among the entries, or among their agents' own toolsets."""
    for entry in entries:
        toolsets = entry.tool.toolsets if isinstance(entry.tool, AbstractAgent) else [entry.tool]
        if any(leaves(toolset, WorkflowToolset) for toolset in toolsets):
            raise ValueError(NO_NESTING)
    return entries


def _outside_a_run() -> WorkflowError:
    return WorkflowError(
        "WorkflowToolset keeps one budget for each pydantic-ai run, so it cannot be used outside one. Give it to an "
        "Agent or to AgentOperator, or enter the toolset that `await toolset.for_run(ctx)` returns."
    )
