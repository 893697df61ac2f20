"""Models that play a list of turns: in process, and behind an OpenAI-compatible server."""

import asyncio
import json

from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from airflow_managed_agents import WorkflowToolset
from airflow_managed_agents.threads import BlockingRunner


def write(code, **more):
    return ToolCallPart("run_workflow", {"code": code, **more})


def status(number, **more):
    return ToolCallPart("run_workflow_status", {"id": number, **more})


def say(text):
    return TextPart(text)


class ScriptedModel:
    """
    Plays ``turns``, and then says "done". A turn is a script, a part, a list of parts, or an exception.

    Its place in the list follows from the messages, so it takes up a dialogue whose first turns were replayed.
    """

    def __init__(self, *turns):
        self.turns = list(turns)
        #: The number of each turn that was asked for, the tools that came with it, and the last messages.
        self.asked, self.tools, self.messages = [], [], []
        self.model = FunctionModel(self._respond)

    async def _respond(self, messages, info):
        if not info.function_tools and info.instructions:
            return ModelResponse([TextPart(f"{info.instructions}: {messages[-1].parts[-1].content}")])
        position = sum(isinstance(message, ModelResponse) for message in messages)
        self.asked.append(position + 1)
        self.tools.append(info.function_tools)
        self.messages = list(messages)
        turn = self.turns[position] if position < len(self.turns) else say("done")
        if isinstance(turn, Exception):
            raise turn
        turn = write(turn) if isinstance(turn, str) else turn
        return ModelResponse(turn if isinstance(turn, list) else [turn])

    @property
    def told(self):
        """All that came after the prompt: tool results, corrections and messages."""
        parts = [part for message in self.messages if message.kind == "request" for part in message.parts]
        return [part.content for part in parts[1:]]

    async def answer_at(self, turn):
        """An agent's answer that comes once the model has been asked for that turn."""
        while turn not in self.asked:
            await asyncio.sleep(0.01)
        return "late"

    def run(self, toolsets, *, deps=None, **options):
        """Run a plain agent with a ``WorkflowToolset``, and return what the model was told."""
        toolset = toolsets if isinstance(toolsets, WorkflowToolset) else WorkflowToolset(toolsets, **options)
        self.result = BlockingRunner().run(Agent(self.model, toolsets=[toolset]).run("Go.", deps=deps))
        return self.told


class ChatServer:
    """OpenAI's chat completions. It writes each of ``scripts`` in turn, then repeats the last tool result."""

    def __init__(self, *scripts):
        self.scripts = list(scripts)
        #: The body of each request.
        self.requests = []
        self.app = Starlette(routes=[Route("/v1/chat/completions", self._complete, methods=["POST"])])

    @staticmethod
    def connection(port):
        host, extra = f"http://127.0.0.1:{port}/v1", {"model": "openai-chat:scripted"}
        return {"conn_type": "pydanticai", "host": host, "password": "loopback-model-key", "extra": extra}

    @property
    def turns(self):
        """The number of the turn that each request asked for."""
        return [1 + sum(message["role"] == "assistant" for message in body["messages"]) for body in self.requests]

    async def _complete(self, request):
        if request.headers.get("authorization") != "Bearer loopback-model-key":
            return JSONResponse({"error": {"message": "Incorrect API key.", "code": "invalid_api_key"}}, 401)
        self.requests.append(body := await request.json())
        turn = self.turns[-1]
        if turn <= len(self.scripts):
            function = {"name": "run_workflow", "arguments": json.dumps({"code": self.scripts[turn - 1]})}
            message = {
                "content": None,
                "tool_calls": [{"id": f"call_{turn}", "type": "function", "function": function}],
            }
        else:
            message = {"content": body["messages"][-1]["content"]}
        reason = "tool_calls" if "tool_calls" in message else "stop"
        return JSONResponse(
            {
                "id": f"chatcmpl-{len(self.requests)}",
                "object": "chat.completion",
                "created": 1,
                "model": body["model"],
                "choices": [{"index": 0, "finish_reason": reason, "message": {"role": "assistant", **message}}],
                "usage": {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120},
            }
        )
