"""A local stand-in for Snowflake's Cortex Agents REST API, written from its reference."""

import asyncio
import itertools
import json
import math
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

Json = dict[str, Any]


class NeedsInput(Exception):
    """Raised by ``respond``: the agent asks this question instead of answering."""


@dataclass
class _Run:
    #: Empty for a run outside a thread.
    ids: Json
    request_id: str = field(default_factory=lambda: str(uuid.uuid4()))
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    ended_at: float = float("inf")
    response: Json = field(default_factory=dict)
    task: asyncio.Task[None] | None = None


class CortexServer:
    """
    Serves any agent and version, with threads, background runs, re-attach and cancel. Serve :attr:`app` over TLS.

    It has only what the toolset asks for: a run is always streamed, and a stream starts at its first event.

    :param respond: The agent's job. It returns the answer's text, or a list of content items. If it raises,
        the run fails inside its 200.
    :param token: The programmatic access token that :meth:`connection` holds.
    :param run_quota: The most runs that may go on at once. A request for one more gets a 429.
    """

    #: How long a finished run's stream can still be attached to.
    stream_lifetime = 300.0

    def __init__(
        self,
        respond: Callable[[str], Awaitable[str | list[Json]]],
        *,
        token: str = "stand-in-token",
        run_quota: float = math.inf,
    ) -> None:
        self.respond = respond
        self.token = token
        self.run_quota = run_quota
        #: How many requests that quota has refused.
        self.over_quota = 0
        #: Each thread's messages, oldest first.
        self.threads: dict[int, list[Json]] = {}
        self._runs: dict[str, _Run] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._ids = itertools.count(1)
        routes = [
            ("POST", "/databases/{database}/schemas/{schema}/agents/{agent}:run", self._start),
            ("POST", "/databases/{database}/schemas/{schema}/agents/{agent}/versions/{version}:run", self._start),
            ("POST", "/cortex/threads", self._create_thread),
            ("GET", "/cortex/threads/{thread_id:int}", self._describe_thread),
            ("GET", "/cortex/agent/runs/{run_id}", self._attach),
            ("POST", "/cortex/agent/runs/{run_id}/cancel", self._cancel),
        ]
        self.app = Starlette(
            routes=[Route(f"/api/v2{path}", self._guarded(view), methods=[verb]) for verb, path, view in routes]
        )

    def connection(self, port: int) -> Json:
        """The fields of an Airflow connection. ``REQUESTS_CA_BUNDLE`` must name the server's authority."""
        extra = {"account": "local", "host": f"127.0.0.1:{port}", "authenticator": "programmatic_access_token"}
        return {"conn_type": "snowflake", "login": "local", "password": self.token, "extra": extra}

    def accepts(self, token: str, token_type: str) -> bool:
        return (token, token_type) == (self.token, "PROGRAMMATIC_ACCESS_TOKEN")

    def _guarded(self, view: Callable[[Request], Awaitable[Response]]) -> Callable[..., Awaitable[Response]]:
        async def guarded(request: Request) -> Response:
            token = request.headers.get("Authorization", "").removeprefix("Bearer ")
            if not self.accepts(token, request.headers.get("X-Snowflake-Authorization-Token-Type", "")):
                return _error(401, "The token is invalid or has expired.")
            return await view(request)

        return guarded

    async def _create_thread(self, request: Request) -> Response:
        self.threads[thread_id := next(self._ids)] = []
        return JSONResponse({"thread_id": thread_id})

    async def _describe_thread(self, request: Request) -> Response:
        if (thread_id := request.path_params["thread_id"]) not in self.threads:
            return _error(404, "No such thread.")
        newest = self.threads[thread_id][::-1][:20]  # Snowflake's default page size.
        return JSONResponse({"metadata": {"thread_id": thread_id}, "messages": newest})

    async def _start(self, request: Request) -> Response:
        body = await request.json()
        if refusal := self._check(body):
            return refusal
        if len(self._tasks) >= self.run_quota:
            self.over_quota += 1
            return _error(429, "Too many runs at once.")
        message = body["messages"][-1]
        run = _Run({})
        if thread_id := body.get("thread_id"):
            message_id = self._store(thread_id, body["parent_message_id"] or None, message)
            run.ids = {"run_id": f"{thread_id}-{message_id}", "thread_id": thread_id}
            run.ids["user_message_id"] = message_id
            self._runs[run.ids["run_id"]] = run
        prompt = "".join(item["text"] for item in message["content"])
        run.task = asyncio.create_task(self._work(run, prompt))
        self._tasks.add(run.task)
        run.task.add_done_callback(self._tasks.discard)
        return _stream(run)

    def _check(self, body: Json) -> Response | None:
        if "thread_id" not in body:
            return _error(400, "A background run needs a thread.") if body.get("background") else None
        if body["thread_id"] not in self.threads:
            return _error(404, "No such thread.")
        parents = [m["message_id"] for m in self.threads[body["thread_id"]] if m["role"] == "assistant"]
        if body.get("parent_message_id") not in (0, *parents) or len(body["messages"]) != 1:
            return _error(400, "Send one message, whose parent is 0 or a message of the agent's.")
        return None

    async def _attach(self, request: Request) -> Response:
        if not (run := self._runs.get(request.path_params["run_id"])):
            return _error(404, "No such run.")
        if time.monotonic() - run.ended_at >= self.stream_lifetime:
            return _error(409, "The run's stream has expired.")
        return _stream(run)

    async def _cancel(self, request: Request) -> Response:
        if not (run := self._runs.get(request.path_params["run_id"])):
            return _error(404, "No such run.")
        if run.ended.is_set() or run.task is None:
            return _error(409, "The run has ended.")
        run.task.cancel()
        self._end(run, {"status": "cancelled", "content": []})
        return JSONResponse({"metadata": run.response["metadata"]})

    async def _work(self, run: _Run, prompt: str) -> None:
        try:
            answer = await self.respond(prompt)
        except NeedsInput as question:
            answer = [{"type": "text", "text": str(question), "is_elicitation": True}]
        except Exception as crash:
            error = {"code": "399504", "message": str(crash), "request_id": run.request_id}
            self._end(run, {"status": "error", "content": [], "error": error})
            return
        content = [{"type": "text", "text": answer, "annotations": []}] if isinstance(answer, str) else answer
        # A word stands for a token.
        words = sum(len(str(item.get("text", "")).split()) for item in content)
        tokens = {"input_tokens": {"total": len(prompt.split())}, "output_tokens": {"total": words}}
        self._end(run, {"status": "completed", "content": content}, usage={"tokens_consumed": [tokens]})

    def _end(self, run: _Run, outcome: Json, **metadata: Any) -> None:
        message = {"role": "assistant", **outcome}
        if run.ids:
            parent_id = run.ids["user_message_id"]
            metadata["assistant_message_id"] = self._store(run.ids["thread_id"], parent_id, message)
        run.response = message | {"metadata": run.ids | metadata}
        run.ended_at = time.monotonic()
        run.ended.set()

    def _store(self, thread_id: int, parent_id: int | None, message: Json) -> int:
        stored = {"message_id": (message_id := next(self._ids)), "parent_id": parent_id}
        stored_text = {"role": message["role"], "message_payload": json.dumps(message)}
        self.threads[thread_id].append(stored | stored_text)
        return message_id


async def _events(run: _Run) -> AsyncIterator[tuple[str, Json]]:
    if run.ids:
        user = {"role": "user", "message_id": run.ids["user_message_id"], "run_id": run.ids["run_id"]}
        yield "metadata", {"metadata": user}
    await run.ended.wait()
    if "error" in run.response:
        yield "error", run.response["error"]
        return
    for index, item in enumerate(run.response["content"]):
        if item["type"] == "text":
            yield "response.text.delta", {"content_index": index, "text": item["text"]}
    if message_id := run.response["metadata"].get("assistant_message_id"):
        yield "metadata", {"metadata": {"role": "assistant", "message_id": message_id}}
    yield "response", run.response


def _stream(run: _Run) -> Response:
    async def frames() -> AsyncIterator[str]:
        numbers = itertools.count()
        async for name, data in _events(run):
            yield f"event: {name}\ndata: {json.dumps(data | {'sequence_number': next(numbers)})}\n\n"
        yield "event: done\ndata: [DONE]\n\n"

    headers = {"Content-Type": "text/event-stream", "X-Snowflake-Request-ID": run.request_id}
    return StreamingResponse(frames(), headers=headers)


def _error(status: int, message: str) -> Response:
    request_id = str(uuid.uuid4())
    body = {"code": str(status), "message": message, "request_id": request_id}
    return JSONResponse(body, status, {"X-Snowflake-Request-ID": request_id})
