"""A model that writes a program as one script for each stage, with mistakes on the way, and never the same twice."""

import asyncio
import json
import re
from datetime import UTC, datetime

from pydantic_ai import Agent
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import ModelResponse, RetryPromptPart, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from airflow_managed_agents.authoring.dialogue import Dialogue
from airflow_managed_agents.authoring.settings import Settings
from tests.simulation.machine import current_try

#: What a first draft ends with. One is refused, and the other fails once all its calls are paid.
_MISTAKES = ("\ndef", "\n1 / 0")


class Model:
    """It keeps nothing between turns: like a real one, it goes on from the messages that it is sent."""

    def __init__(self, rng, program, on_turn):
        self._rng, self._program, self._on_turn = rng, program, on_turn
        self._drafts = [rng.sample(_MISTAKES, rng.choice([0, 0, 1, 2])) for _ in program.stages]
        self._background = [rng.random() < 0.3 and not any(b.converses for b in stage) for stage in program.stages]
        self._turns = 0

    async def run(self, entries, options, host):
        dialogue = Dialogue(
            agent=Agent(FunctionModel(self._respond)),
            prompt="Go.",
            system_prompt="",
            usage_limits=None,
            entries=entries,
            options=options,
            settings=Settings(max_retries=12, background=True),
        )
        return json.loads(output) if isinstance(output := await dialogue.run(host), str) else output

    async def _respond(self, messages, info):
        worker, self._turns = current_try.get(), self._turns + 1
        worker.step("before a turn")
        if worker.dead or self._rng.random() < worker.mishap_rate / 2:
            raise ModelHTTPError(503, "simulated")
        self._on_turn(1 + sum(isinstance(message, ModelResponse) for message in messages))
        part = self._next_part([part for message in messages for part in message.parts])
        await asyncio.sleep(self._rng.choice([0, 0.2, 2]))
        worker.step("after a turn")
        return ModelResponse([part], timestamp=datetime.fromtimestamp(0, UTC), run_id="run", conversation_id="talk")

    def _next_part(self, parts):
        results, drafts, running = [], [], None
        for part in parts:
            if isinstance(part, ToolCallPart) and "code" in part.args:
                drafts.append(part.args["code"])
            elif isinstance(reply := getattr(part, "content", None), dict) and not isinstance(part, RetryPromptPart):
                running = reply["id"] if reply.get("status") == "running" else None
                if "result" in reply:
                    results, drafts = [*results, reply["result"]], []
        if running:
            return self._call("run_workflow_status", id=running)
        if (stage := len(results)) == len(self._program.stages):
            return TextPart(json.dumps({name: [i for r in results for i in r[name]] for name in ("calls", "naps")}))
        # A correction keeps its draft's words, as the model is told to. A new script has words of its own.
        x = (
            re.search(r"^x = '(.*)'$", drafts[0], re.M)[1]
            if drafts
            else f"{results[-1]['x'] if results else ''}t{self._turns}"
        )
        mistake = "".join(self._drafts[stage][len(drafts) :][:1])
        code = self._program.source_of([self._program.stages[stage]], x) + mistake
        return self._call("run_workflow", code=code, background=self._background[stage])

    def _call(self, tool, **arguments):
        return ToolCallPart(tool, arguments, tool_call_id=f"call-{self._turns}")
