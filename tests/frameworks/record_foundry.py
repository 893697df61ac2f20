"""
Write ``foundry_replies.json``: what Agent Framework's hosts for Foundry reply, on a scripted model.

Those hosts ask for other versions of Azure's libraries than the tests use, so they get their own environment:

    python -m venv .venv-foundry
    .venv-foundry/bin/pip install agent-framework-foundry-hosting bedrock-agentcore httpx
    PYTHONPATH=tests/support/guard .venv-foundry/bin/python tests/frameworks/record_foundry.py
"""

import asyncio
import json
import logging
import os
import tempfile
from pathlib import Path

import httpx
from agent_framework import Executor, WorkflowBuilder, WorkflowContext, handler, response_handler
from agent_framework_foundry_hosting import InvocationsHostServer, ResponsesHostServer, WorkflowTurn
from recorders.agent_framework import agents
from recorders.hosting import PROMPT

QUIET = {"configure_observability": None}


class Step(Executor):
    """Does what the prompt says."""

    @handler
    async def start(self, order: str, context: WorkflowContext[None, object]) -> None:
        await context.yield_output({"total": float("nan") if order == "bad_output" else 5})
        if order == "crash":
            raise ValueError("no model")
        if order == "interrupt":
            await context.request_info("May I pay?", bool)

    @response_handler
    async def resume(self, question: str, reply: bool, context: WorkflowContext[None, object]) -> None:
        await context.yield_output(reply)


def workflow_host():
    async def parse(request):
        body = await request.json()
        return WorkflowTurn(input=body["message"], stream=body.get("stream", False))

    def build(request):
        return WorkflowBuilder(name="adder", start_executor=Step("step")).build()

    return InvocationsHostServer(workflow=build, parse_request=parse, **QUIET)


def requests():
    for name, agent in agents().items():
        yield f"responses_{name}", ResponsesHostServer(agent, **QUIET), "/responses", {"input": PROMPT}
    for form, more in (("invocations", {}), ("stream", {"stream": True})):
        for name, agent in agents().items():
            yield f"{form}_{name}", InvocationsHostServer(agent, **QUIET), "/invocations", {"message": PROMPT, **more}
        for order in ("answer", "crash", "bad_output", "interrupt"):
            yield f"{form}_workflow_{order}", workflow_host(), "/invocations", {"message": order, **more}


async def main():
    logging.disable(logging.CRITICAL)
    replies = {}
    for name, app, path, body in requests():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://agent") as client:
            reply = await client.post(path, json=body)
        headers = {key: value for key, value in reply.headers.items() if key.startswith(("content-type", "x-platform"))}
        replies[name] = {"status_code": reply.status_code, "headers": headers, "content": reply.text}
    Path(__file__).with_name("foundry_replies.json").write_text(json.dumps(replies, indent=1) + "\n")


with tempfile.TemporaryDirectory() as os.environ["AGENTSERVER_STATE_ROOT"]:
    asyncio.run(main())
