"""A workbench, as the pydantic-ai tools of one agent run."""

import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Annotated, Any, NotRequired, Self

from pydantic import Field, TypeAdapter, with_config
from pydantic_ai import RunContext
from pydantic_ai.tools import GenerateToolJsonSchema, ToolDefinition
from pydantic_ai.toolsets import ToolsetTool
from typing_extensions import TypedDict

from airflow_managed_agents.authoring import description
from airflow_managed_agents.authoring.helpers import Helper
from airflow_managed_agents.authoring.settings import Settings
from airflow_managed_agents.authoring.workbench import Workbench, open_workbench
from airflow_managed_agents.engine.run import Host
from airflow_managed_agents.options import Options, WorkflowTool
from airflow_managed_agents.toolsets.common_ai import AirflowToolset

_CODE = Annotated[str, Field(description="The script.")]
_HELPERS = Annotated[list[Helper], Field(description="Agents of your own, on your model. Each call of one counts.")]
_BACKGROUND = Annotated[bool, Field(description="Return the script's id at once. It can hold no conversation.")]
_ID = Annotated[int, Field(description="Your scripts are numbered from 1, in the order that you wrote them.")]
_WAIT = Annotated[bool, Field(description="Wait until the script has ended. True unless you say otherwise.")]


class ModelTools(AirflowToolset):
    """The tools over a workbench that someone else opens and closes."""

    replayable = False

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._reminders: dict[int, str | None] = {}

    @property
    def id(self) -> str:
        return f"workflow-{self._settings.tool_name}"

    def attach(self, workbench: Workbench) -> Self:
        """The tools are described once, so that the model's prompt cache holds for the whole run."""
        self._workbench, settings, run = workbench, self._settings, workbench.run
        fields: dict[str, Any] = {"code": _CODE}
        fields |= {"helpers": NotRequired[_HELPERS]} if settings.inline_agents else {}
        fields |= {"background": NotRequired[_BACKGROUND]} if settings.background else {}
        tools = [
            self._tool(settings.tool_name, description.guide(run.catalog.tools.values(), run.budget.options), fields)
        ]
        if settings.background:
            tools.append(
                self._tool(settings.status_tool_name, description.STATUS_GUIDE, {"id": _ID, "wait": NotRequired[_WAIT]})
            )
        self._tools = {tool.tool_def.name: tool for tool in tools}
        return self

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        self._workbench.raise_failure()  # Before another turn of the model is paid for.
        return self._tools

    async def execute_tool(
        self, name: str, tool_args: dict[str, Any], *, ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        workbench = self._workbench
        if name == self._settings.tool_name:
            helpers, background = tool_args.get("helpers", []), tool_args.get("background", False)
            reply = await workbench.submit(tool_args["code"], helpers, background, ctx.run_step)
        else:
            reply = await workbench.status(tool_args["id"], tool_args.get("wait", True), ctx.run_step)
        self._remind(ctx)
        return reply

    def _remind(self, ctx: RunContext[Any]) -> None:
        """Give the model one more turn, should it conclude with a script in the background unread."""
        unread = self._workbench.unread
        for number in self._reminders.keys() - unread:
            if reminder := self._reminders.pop(number):
                ctx.dequeue(reminder)
        for number in sorted(unread - self._reminders.keys()):
            text = (
                f"You have not read how script {number} ended. Call {self._settings.status_tool_name}, then conclude."
            )
            self._reminders[number] = ctx.enqueue(text, priority="when_idle")

    def _tool(self, name: str, text: str, fields: dict[str, Any]) -> ToolsetTool[Any]:
        adapter = TypeAdapter(with_config(extra="forbid")(TypedDict("Arguments", fields)))  # type: ignore[operator]
        definition = ToolDefinition(
            name=name,
            description=text,
            parameters_json_schema=adapter.json_schema(schema_generator=GenerateToolJsonSchema),
            # The order of scripts decides which one corrects which, and a retry must find the same.
            sequential=True,
            defer_loading=self._settings.defer_loading,
        )
        # The failures that a retry replays are not held against the model again.
        retries = self._settings.max_retries + self._workbench.earlier_failures
        validator: Any = adapter.validator
        return ToolsetTool(toolset=self, tool_def=definition, max_retries=retries, args_validator=validator)


class StandaloneTools(ModelTools):
    """The tools of one run of a ``WorkflowToolset``. Entering them opens a workbench with no journal."""

    def __init__(
        self,
        entries: Sequence[WorkflowTool],
        revealed: Sequence[WorkflowTool],
        options: Options,
        settings: Settings,
        ctx: RunContext[Any],
    ) -> None:
        super().__init__(settings)
        self._entries, self._revealed, self._options, self._ctx = entries, revealed, options, ctx
        self._resources = AsyncExitStack()

    async def __aenter__(self) -> Self:
        self._known, self._handled = len(self._revealed), sys.exception()
        entries, host = [*self._entries, *self._revealed[: self._known]], Host(context=self._ctx)
        workbench = open_workbench(entries, self._options, self._settings, host, self._ctx)
        return self.attach(await self._resources.enter_async_context(workbench))

    async def __aexit__(self, *args: Any) -> None:
        # pydantic-ai passes its toolsets no exception, but the one that ends the run is being handled meanwhile.
        error = args[1] or sys.exception()
        if error is None or error is self._handled:
            await self._resources.aclose()
        else:
            await self._resources.__aexit__(type(error), error, error.__traceback__)

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        if new := self._revealed[self._known :]:
            self._known += len(new)
            run = self._workbench.run
            before = set(run.catalog.tools)
            await run.catalog.add(new)
            if tools := [tool for name, tool in run.catalog.tools.items() if name not in before]:
                await self._workbench.lookups.open(tools)
                run.bus.tell(f"Revealed to the model: {', '.join(tool.name for tool in tools)}.")
                ctx.enqueue(description.announcement(tools, self._settings))
        return await super().get_tools(ctx)
