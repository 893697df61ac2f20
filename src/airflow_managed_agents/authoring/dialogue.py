"""A model's whole run as one workflow, so that its own turns are in the journal beside its scripts' calls."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai import Agent, RunContext
from pydantic_ai import exceptions as pai
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.capabilities.abstract import WrapModelRequestHandler
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.usage import RunUsage, UsageLimits

from airflow_managed_agents.authoring.gate import Gate
from airflow_managed_agents.authoring.model_tools import ModelTools
from airflow_managed_agents.authoring.settings import Settings
from airflow_managed_agents.authoring.workbench import Workbench, open_workbench
from airflow_managed_agents.engine.run import Host
from airflow_managed_agents.exceptions import WorkflowError
from airflow_managed_agents.masking import masked
from airflow_managed_agents.options import Options, WorkflowTool
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.identity import digest
from airflow_managed_agents.text import Quoting, composed
from airflow_managed_agents.tools.agent import classify_model_error
from airflow_managed_agents.toolsets.failures import Bucket

_RESPONSE = TypeAdapter(ModelResponse)


class _Pause(Exception):
    """Ends pydantic-ai's run before its next request, for which it has no other way."""


@dataclass
class _Turns(AbstractCapability[Any]):
    """Answers the agent's nth request with the recorded nth turn, and records a turn before anything acts on it."""

    workbench: Workbench
    gate: Gate | None
    #: Every turn so far, as JSON data.
    taken: list[Any] = field(default_factory=list)

    @property
    def is_paused(self) -> bool:
        return bool(self.gate and self.gate.waiting) or self.workbench.is_deferring

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: WrapModelRequestHandler
    ) -> ModelResponse:
        if self.is_paused:
            raise _Pause
        number = len(self.taken) + 1
        approved = self.gate.approved.turns if self.gate and self.gate.approved else []
        turn = approved[number - 1] if number <= len(approved) else self.workbench.memory.get(f"turn/{number}")
        bus, clock = self.workbench.run.bus, asyncio.get_running_loop().time
        event, began = ev.ModelTurn(number=number, model=ctx.model.model_name, replayed=turn is not None), clock()
        if turn is None:
            turn = masked(_RESPONSE.dump_python(await handler(request_context), mode="json"))
            event.seconds = round(clock() - began, 4)
        response = _RESPONSE.validate_python(turn)
        event.input_tokens, event.output_tokens = response.usage.input_tokens, response.usage.output_tokens
        bus.emit(event, again=number <= self.workbench.run.waking.turns)
        if not event.replayed:
            await self.workbench.memory.keep(f"turn/{number}", turn)
        self.taken.append(turn)
        return response

    async def forget_last(self) -> None:
        """Let the next try ask again for a turn that was of no use, unless it holds a script, which may have acted."""
        if self.taken and self.workbench.last_writing_turn < len(self.taken):
            await self.workbench.memory.keep(f"turn/{len(self.taken)}", None)


@dataclass(frozen=True, kw_only=True)
class Dialogue:
    """``agent`` has a model, the ``system_prompt`` as its instructions, and no tools."""

    agent: Agent[Any, Any]
    prompt: str
    system_prompt: str
    usage_limits: UsageLimits | None
    entries: Sequence[WorkflowTool]
    options: Options
    settings: Settings

    async def run(self, host: Host, gate: Gate | None = None) -> Any:
        """Return the model's output, the ``Proposal`` of a script that waits at the ``gate``, or ``Deferring``."""
        assert isinstance(self.agent.model, Model)
        ctx = RunContext(deps=None, model=self.agent.model, usage=RunUsage())
        task = digest(masked(self.prompt), masked(self.system_prompt))
        opened = open_workbench(self.entries, self.options, self.settings, host, ctx, task=task, gate=gate)
        async with opened as workbench:
            turns = _Turns(workbench, gate)
            output = await self._converse(workbench, turns, ctx.usage)
            if gate and gate.waiting:
                await workbench.pause()
                tools = workbench.run.catalog.tools.values()
                listed = [f"{tool.name}: {tool.agent} on {tool.platform}, {tool.mode}" for tool in tools]
                return replace(gate.waiting, prompt=masked(self.prompt), tools=listed, turns=turns.taken)
            if gate and gate.approved and not gate.used:
                raise WorkflowError(
                    "The approved script did not run: the task's tool_name, inline_agents or background has changed "
                    "since the model wrote it. Undo that, or start a new Dag run."
                )
        return workbench.run.lull.outcome or output

    async def _converse(self, workbench: Workbench, turns: _Turns, usage: RunUsage) -> Any:
        try:
            result = await self.agent.run(
                self.prompt,
                toolsets=[ModelTools(self.settings).attach(workbench)],
                capabilities=[turns],
                usage=usage,
                usage_limits=self.usage_limits,
                infer_name=False,
            )
        except _Pause:
            return None
        except (pai.AgentRunError, pai.UserError) as error:
            if turns.is_paused:
                return None
            if isinstance(error, pai.UnexpectedModelBehavior) and not isinstance(error, pai.ModelAPIError):
                await turns.forget_last()
            if isinstance(error, pai.ToolRetriesExceeded):
                cause = f"The model wrote no working script within max_retries={self.settings.max_retries}."
                last = Quoting(str(workbench.last_error or error))
                raise WorkflowError(composed(cause, " The last error was: ", last)) from None
            if classify_model_error(error).bucket is not Bucket.TRANSIENT:
                text = composed(f"The model's run failed: {type(error).__name__}: ", Quoting(str(error)))
                raise WorkflowError(text) from error
            raise
        return result.output
