"""
An A2A agent on loopback: a2a-sdk's own server, behind a gateway that checks a token.

    server = A2AServer(respond)
    with serve(server.app) as port:
        ...  # Define a connection from server.connection(port).
"""

import asyncio
import json
import uuid
from collections import defaultdict
from typing import Any, NamedTuple

from a2a.helpers import new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from a2a.server.routes import create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill, Message, Part, Role
from google.protobuf.json_format import MessageToDict
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse

from tests.support.scripted import ScriptedServer, echo

KINDS = {"GetTask": "poll", "tasks/get": "poll", "CancelTask": "cancel", "tasks/cancel": "cancel"}
# A handler that is collected while a task waits for input runs that task's clean-up inside the garbage
# collector, where its queue's lock can hang any thread. Kept alive, the task ends with the server's loop.
HANDLERS = []


class Seen(NamedTuple):
    """A request at the gateway. Its kind is ``card``, ``run``, ``poll`` or ``cancel``."""

    kind: str
    path: str
    headers: dict
    body: Any


def error_reply(status, message="It went wrong.", headers=None):
    return JSONResponse({"message": message}, status, headers)


def rpc_error(code, message="It went wrong.", status=200):
    return JSONResponse({"jsonrpc": "2.0", "id": 1, "error": {"code": code, "message": message}}, status)


def event(**result):
    """One event of a 1.0 stream."""
    return f"data: {json.dumps({'jsonrpc': '2.0', 'id': 1, 'result': result}, ensure_ascii=False)}\n\n".encode()


def stream_reply(*chunks, cut=False, ping=False):
    """An event stream of these chunks. Then the connection drops (``cut``), or idles for good (``ping``)."""

    async def app(scope, receive, send):
        headers = [(b"content-type", b"text/event-stream")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        for chunk in chunks:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await asyncio.sleep(0.002)
        if ping:
            await receive()
            gone = asyncio.ensure_future(receive())
            while not (await asyncio.wait([gone], timeout=0.05))[0]:
                await send({"type": "http.response.body", "body": b": ping\n\n", "more_body": True})
        if not cut:
            await send({"type": "http.response.body"})

    return app


def reread(body, receive):
    """A ``receive`` for an app behind a gateway that has read the request's body."""
    unread = [{"type": "http.request", "body": body}]

    async def replay():
        return unread.pop() if unread else await receive()

    return replay


class Executor(AgentExecutor):
    def __init__(self, server):
        self.server = server

    async def execute(self, context, event_queue):
        server, prompt = self.server, context.get_user_input()
        server.prompts.append(prompt)
        server.tasks.append(context.task_id)
        server.messages.append(MessageToDict(context.message))
        server.histories.append(list(server.contexts[context.context_id]))
        server.contexts[context.context_id].append(prompt)
        if not server.uses_tasks:
            parts = [Part(text=await server.work(prompt))]
            reply = Message(message_id="m", role=Role.ROLE_AGENT, context_id=context.context_id, parts=parts)
            return await event_queue.enqueue_event(reply)
        if not context.current_task:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        await task.start_work(task.new_agent_message([Part(text="Looking into it.")]))
        answer = await server.work(prompt)
        if callable(answer):
            return await answer(task)
        await task.add_artifact([Part(text=answer)])
        return await task.complete()

    async def cancel(self, context, event_queue):
        self.server.cancelled.append(context.task_id)
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


class A2AServer(ScriptedServer):
    """
    One agent. It serves every version and binding, and its card offers the one that is asked for.

    ``respond(prompt)`` returns the answer, or an async function that ends the task with its ``TaskUpdater``.
    Without ``uses_tasks`` the agent replies with a bare message.
    """

    def __init__(self, respond=echo, *, version="1.0", binding="JSONRPC", streaming=True, uses_tasks=True):
        self.respond = respond
        self.version, self.binding, self.streaming, self.uses_tasks = version, binding, streaming, uses_tasks
        self.token = f"dummy-token-{uuid.uuid4().hex}"
        #: The address in the card, if not the server's own.
        self.advertised_url = None
        self.reset()

    def reset(self):
        super().reset()
        #: In step with ``prompts``: the run's task, the turns before it, and the whole message.
        self.tasks, self.histories, self.messages = [], [], []
        self.contexts = defaultdict(list)
        #: The ids of the tasks that were stopped.
        self.cancelled = []
        self.forget_tasks()

    def forget_tasks(self):
        handler = DefaultRequestHandler(Executor(self), InMemoryTaskStore(), self._card("http://unused"))
        HANDLERS.append(handler)
        routes = create_jsonrpc_routes(handler, "/", enable_v0_3_compat=True)
        self._agent = Starlette(routes=routes + create_rest_routes(handler, enable_v0_3_compat=True))

    def connection(self, port):
        """The Airflow connection's fields."""
        return {"conn_type": "http", "host": "127.0.0.1", "port": port, "password": self.token}

    async def _gateway(self, scope, receive, send):
        request, path = Request(scope, receive), scope["path"]
        raw = await request.body()
        body = json.loads(raw or "{}")
        if request.method == "GET":
            kind = "poll" if "/tasks/" in path else "card"
        else:
            kind = "cancel" if path.endswith(":cancel") else KINDS.get(body.get("method"), "run")
        self.requests.append(Seen(kind, path, dict(request.headers), body))
        if self._scripted[kind]:
            app = self._scripted[kind].popleft()
        elif kind == "card":
            app = JSONResponse(self._card_json(self.advertised_url or str(request.base_url)))
        elif self.token and request.headers.get("authorization") != f"Bearer {self.token}":
            app = error_reply(401, "The token is not valid.")
        else:
            app = self._agent
        await app(scope, reread(raw, receive), send)

    def _card(self, url):
        return AgentCard(
            name="Analyst",
            description="Answers questions.",
            version="1",
            supported_interfaces=[
                AgentInterface(url=url, protocol_binding=self.binding, protocol_version=self.version)
            ],
            capabilities=AgentCapabilities(streaming=self.streaming),
            default_input_modes=["text/plain"],
            default_output_modes=["text/plain"],
            skills=[AgentSkill(id="ask", name="Ask", description="Answers.", tags=["claims"])],
        )

    def _card_json(self, url):
        card = agent_card_to_dict(self._card(url))
        if self.version == "0.3":
            del card["supportedInterfaces"]  # An older server knows only url and preferredTransport.
        return card
