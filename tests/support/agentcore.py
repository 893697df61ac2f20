"""Containers for the loopback AgentCore gateway: scripted bytes, and Strands with a stand-in model."""

import asyncio
import json
from contextlib import contextmanager

from bedrock_agentcore import BedrockAgentCoreApp
from starlette.requests import Request

from airflow_managed_agents._rig.loopback import serve
from airflow_managed_agents.toolsets.agentcore import AgentCoreToolset
from tests.support.stand_ins import ARN, AgentCoreServer

JSON, EVENTS = "application/json", "text/event-stream"


async def echo(prompt):
    return f"re: {prompt}"


def toolset(**options):
    defaults = {"tool_name": "ask", "description": "Answers.", "agent_runtime_arn": ARN, "aws_conn_id": "aws"}
    return AgentCoreToolset(**defaults | options)


def sse(*events):
    return "".join(f"data: {json.dumps(event, ensure_ascii=False)}\n\n" for event in events).encode()


def container(entrypoint):
    """AWS's server library around any entrypoint."""
    app = BedrockAgentCoreApp()
    app.entrypoint(entrypoint)
    return app


def raw(content_type, chunks, *, status=200, headers=(), cut=False, pause=0.0):
    """A container that sends exactly these chunks, and with ``cut`` then drops the connection."""

    async def app(scope, receive, send):
        await Request(scope, receive).body()
        gone = asyncio.ensure_future(receive())
        fields = [(b"content-type", content_type.encode()), *headers]
        await send({"type": "http.response.start", "status": status, "headers": fields})
        for chunk in chunks:
            if gone.done():
                return
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await asyncio.sleep(pause)
        if not cut:
            await send({"type": "http.response.body"})

    return app


@contextmanager
def served(add_connection, **extra):
    """Yield a running server that the connection ``aws`` leads to."""
    server = AgentCoreServer(echo)
    with serve(server.app) as port:
        fields = server.connection(port)
        add_connection("aws", **fields | {"extra": fields["extra"] | extra})
        yield server


def strands_agent(*turns):
    """A real Strands agent whose model plays ``turns``: each a text and a stop reason, or an exception."""
    from strands import Agent, tool
    from strands.models import Model

    script = list(turns)

    class ScriptedModel(Model):
        def update_config(self, **config):
            pass

        def get_config(self):
            return {}

        def structured_output(self, *args, **kwargs):
            raise NotImplementedError

        async def stream(self, *args, **kwargs):
            if isinstance(turn := script.pop(0), Exception):
                raise turn
            text, stop_reason = turn
            yield {"messageStart": {"role": "assistant"}}
            for piece in (text[:2], text[2:]):
                yield {"contentBlockDelta": {"delta": {"text": piece}}}
            yield {"contentBlockStop": {}}
            if stop_reason == "tool_use":
                yield {"contentBlockStart": {"start": {"toolUse": {"name": "look_up", "toolUseId": "t1"}}}}
                yield {"contentBlockDelta": {"delta": {"toolUse": {"input": "{}"}}}}
                yield {"contentBlockStop": {}}
            yield {"messageStop": {"stopReason": stop_reason}}
            usage = {"inputTokens": 3, "outputTokens": 1, "totalTokens": 4}
            yield {"metadata": {"usage": usage, "metrics": {"latencyMs": 1}}}

    @tool
    def look_up() -> str:
        """Look the stock up."""
        return "42"

    return Agent(model=ScriptedModel(), tools=[look_up], callback_handler=None)
