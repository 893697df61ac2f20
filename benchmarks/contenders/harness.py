"""pydantic-ai-harness's two sandboxes, under a model that writes the script at once and for free."""

import asyncio
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic_ai import Agent, UsageLimits
from pydantic_ai.messages import ModelMessage, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import AgentInfo, FunctionModel
from pydantic_ai_harness.code_mode import CodeMode
from pydantic_ai_harness.dynamic_workflow import DynamicWorkflow

from benchmarks.contenders import Job
from benchmarks.contenders.transport import asker
from benchmarks.work import Work

#: DynamicWorkflow cannot lift Monty's limit of 1,000 suspensions a script, and a call takes up to two.
_CALLS_A_SCRIPT = 450


def scripted_model(tool: str, scripts: Sequence[str]) -> FunctionModel:
    """Runs each script in a turn of its own, then gives all answers as JSON. It gives up at an error."""

    async def respond(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
        parts = [part for message in messages for part in message.parts]
        results = [part.content for part in parts if isinstance(part, ToolReturnPart)]
        # An error comes back as text. Answering anyway would end the run green, and discard its journal.
        if results and not isinstance(results[-1], list):
            raise RuntimeError(f"The script failed: {results[-1]}")
        if len(results) < len(scripts):
            return ModelResponse([ToolCallPart(tool, {"code": scripts[len(results)]}, f"script-{len(results)}")])
        return ModelResponse([TextPart(json.dumps([answer for result in results for answer in result]))])

    return FunctionModel(respond)


def code_mode_for(work: Work) -> CodeMode[Any]:
    return CodeMode(max_tool_calls=work.calls, resource_limits={"max_suspensions": 4 * work.calls + 100})


def code_mode(work: Work, folder: Path) -> Job:
    model = scripted_model("run_code", [work.script()])
    return _job(Agent(model, tools=[asker(work)], capabilities=[code_mode_for(work)]))


def dynamic_workflow(work: Work, folder: Path) -> Job:
    ask = asker(work)

    # It calls only pydantic-ai agents. The cheapest one that reaches ours has the call for its model.
    async def relay(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
        return ModelResponse([TextPart(await ask(messages[-1].parts[-1].content))])

    agents = [Agent(FunctionModel(relay), name="ask", description="Answers.")]
    starts = range(0, work.calls, _CALLS_A_SCRIPT)
    scripts = [work.script(start, min(start + _CALLS_A_SCRIPT, work.calls), argument="task") for start in starts]
    capability = DynamicWorkflow(agents=agents, max_agent_calls=work.calls)
    return _job(Agent(scripted_model("run_workflow", scripts), capabilities=[capability]))


def _job(agent: Agent[Any, str]) -> Job:
    return lambda: json.loads(asyncio.run(agent.run("Go.", usage_limits=UsageLimits(request_limit=None))).output)
