"""The Cortex stand-in behind a front that records requests and can replace any reply."""

import asyncio
import json
import threading
from collections import defaultdict, deque
from contextlib import contextmanager

import trustme
from starlette.responses import Response

from airflow_managed_agents._rig.loopback import serve
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.calling import Caller
from airflow_managed_agents.toolsets.cortex import CortexAgentToolset
from tests.support.stand_ins import CortexServer

AUTHORITY = trustme.CA()


def event(name, data):
    return f"event: {name}\ndata: {json.dumps(data, ensure_ascii=False)}\n\n".encode()


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def table(rows, **about):
    columns = {"rowType": [{"name": "REGION"}, {"name": "PAID"}], **about}
    result_set = {"data": rows, "resultSetMetaData": columns}
    return {"type": "table", "table": {"title": "Paid", "query_id": "q1", "result_set": result_set}}


def response(*content, **fields):
    return {"role": "assistant", "status": "completed", "content": list(content), **fields}


def stream(*chunks, broken=False):
    """An ASGI app that sends these chunks as an event stream. A broken one drops its connection."""

    async def app(scope, receive, send):
        headers = [(b"content-type", b"text/event-stream")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        for chunk in chunks:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        if not broken:
            await send({"type": "http.response.body"})

    return app


def consult(toolset, prompt="hi", call=None):
    return asyncio.run(Caller(toolset).send(prompt, call or AgentCall()))


def reattach(toolset, call):
    return asyncio.run(Caller(toolset).send(call.prompt, call))


class Cortex(CortexServer):
    """Echoes prompts once ``gate`` is open. ``script[kind]`` holds ASGI apps that take the next requests."""

    def __init__(self, **options):
        super().__init__(self.echo, **options)
        self.gate = threading.Event()
        self.gate.set()
        self.script = defaultdict(deque)
        self.seen = defaultdict(list)
        self.port = None

    async def echo(self, prompt):
        while not self.gate.is_set():
            await asyncio.sleep(0.01)
        return f"re: {prompt}"

    async def front(self, scope, receive, send):
        if scope["type"] == "http":
            self.seen[kind := _kind(scope)].append(scope)
            if self.script[kind]:
                return await self.script[kind].popleft()(scope, receive, send)
        return await self.app(scope, receive, send)

    def refuse(self, kind, status, times=1, body=b"", **options):
        self.script[kind].extend([Response(body, status, **options)] * times)

    def count(self, kind):
        return len(self.seen[kind])

    def toolset(self, **options):
        names = {"database": "DB", "schema": "S", "agent_name": "A", "snowflake_conn_id": "sf"}
        return CortexAgentToolset(**{"tool_name": "ask", "description": "Answers.", **names, **options})


def _kind(scope):
    path = scope["path"]
    if "/threads" in path:
        return "new thread" if scope["method"] == "POST" else "thread"
    endings = {":run": "run", "/cancel": "cancel", "/token-request": "token"}
    return next((kind for ending, kind in endings.items() if path.endswith(ending)), "attach")


@contextmanager
def served(monkeypatch, **options):
    """Serve a :class:`Cortex`, reachable through the connection ``sf``."""
    server = Cortex(**options)

    async def app(scope, receive, send):
        await server.front(scope, receive, send)

    with serve(app, authority=AUTHORITY) as server.port, AUTHORITY.cert_pem.tempfile() as bundle:
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", bundle)
        monkeypatch.setenv("AIRFLOW_CONN_SF", json.dumps(server.connection(server.port)))
        yield server
        server.gate.set()
