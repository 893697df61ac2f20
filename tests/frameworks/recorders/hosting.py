"""Serving an agent in this process, and the script that every framework's model plays."""

from dataclasses import dataclass

import httpx
from bedrock_agentcore import BedrockAgentCoreApp

PROMPT = "What is 2 + 3?"
SOURCE = {"title": "Sums", "url": "https://example.com/sums", "text": "2 + 3 = 5"}


class RateLimitError(Exception):
    """Named and worded as OpenAI's and Anthropic's clients do."""


@dataclass
class Turn:
    """One reply of a model. It takes 12 tokens, 10 of them from a cache, and gives 4."""

    pieces: tuple[str, ...] = ()
    tool: tuple[str, dict] | None = None
    finish: str = "stop"
    cites: bool = False
    error: Exception | None = None


LOOK = Turn(("Let me add.",), tool=("add", {"a": 2, "b": 3}), finish="tool_calls")
ANSWER = Turn(("The sum", " is 5"))
SCRIPTS = {
    "answer": [ANSWER],
    "tool": [LOOK, ANSWER],
    "typed": [Turn(('I guess {"total": 4}.',), LOOK.tool, LOOK.finish), Turn(('{"total"', ": 5}"))],
    "cited": [Turn(ANSWER.pieces, cites=True)],
    "length": [Turn(("The sum",), finish="length")],
    "filtered": [Turn(("Sorry.",), finish="content_filter")],
    "crash": [LOOK, Turn(("The sum",), error=ValueError("no model"))],
    "throttle": [LOOK, Turn(error=RateLimitError("Error code: 429 - Please try again in 7s."))],
}


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def post(app, payload):
    """Return the file suffix that stands for the reply's content type, and its body."""
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://agent") as client:
        reply = (await client.post("/invocations", json=payload)).raise_for_status()
    return "sse" if reply.headers["content-type"].startswith("text/event-stream") else "json", reply.text


async def returned(value):
    async def entrypoint(payload):
        return value

    return await _invoke(entrypoint)


async def streamed(events):
    async def entrypoint(payload):
        async for event in events:
            yield event

    return await _invoke(entrypoint)


async def _invoke(entrypoint):
    app = BedrockAgentCoreApp()
    app.entrypoint(entrypoint)
    return await post(app, {"prompt": PROMPT})
