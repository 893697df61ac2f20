"""One AgentCore runtime on loopback: AWS's own container library, behind a stand-in for the gateway."""

import logging
import math
import re
import uuid
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from bedrock_agentcore import BedrockAgentCoreApp
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_SESSION_HEADER = "x-amzn-bedrock-agentcore-runtime-session-id"
_PATH = re.compile("/runtimes/arn:.+/(invocations|stopruntimesession)")


@dataclass(frozen=True)
class GatewayError:
    """An error that the service sends in place of the container's reply."""

    status: int = 503
    code: str = "ServiceUnavailableException"
    message: str = "The service is unavailable."
    headers: Mapping[str, str] = field(default_factory=dict)

    def response(self) -> JSONResponse:
        headers = {"x-amzn-ErrorType": self.code, **self.headers}
        return JSONResponse({"message": self.message}, self.status, headers)


class AgentCoreServer:
    """
    Serve ``.app`` with :func:`loopback.serve`, once per agent. Signatures are required but not verified.

    :param respond: The agent: from prompt to answer. It runs on the container's own event loop. If it
        raises, the caller gets a 424.
    :param session_quota: The most sessions that may be live. None expires, and a stop does not interrupt the agent.
    """

    def __init__(self, respond: Callable[[str], Awaitable[str]], *, session_quota: float = math.inf) -> None:
        self.respond = respond
        self.session_quota = session_quota
        #: The endpoint and the id of each session that has not been stopped.
        self.live_sessions: set[tuple[str, str]] = set()

        async def entrypoint(payload: dict[str, Any]) -> dict[str, str]:
            return {"result": await self.respond(payload["prompt"])}

        container = BedrockAgentCoreApp()
        container.entrypoint(entrypoint)
        container.logger.setLevel(logging.CRITICAL)  # It writes a line to stderr for every call.
        self.container: ASGIApp = container

        # A plain function, since uvicorn takes a bound method for an app of the older ASGI 2.
        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "http":
                await self._gateway(Request(scope, receive), _with_header(send, "x-amzn-requestid", str(uuid.uuid4())))

        self.app: ASGIApp = app

    @staticmethod
    def connection(port: int) -> dict[str, Any]:
        """The fields of an Airflow connection that leads here."""
        extra = {"region_name": "us-east-1", "endpoint_url": f"http://127.0.0.1:{port}"}
        return {"conn_type": "aws", "login": "LOOPBACKKEYID", "password": "loopback-dummy", "extra": extra}

    async def _gateway(self, request: Request, send: Send) -> None:
        body = await request.body()
        serve = self._stop if _is_stop(request) else self._invoke
        if error := _check(request) or await serve(request, body, send):
            await error.response()(request.scope, request.receive, send)

    async def _stop(self, request: Request, body: bytes, send: Send) -> GatewayError | None:
        if (session := _session(request)) not in self.live_sessions:
            return GatewayError(404, "ResourceNotFoundException", "No such session.")
        self.live_sessions.remove(session)
        await Response(headers={_SESSION_HEADER: session[1]})(request.scope, request.receive, send)
        return None

    async def _invoke(self, request: Request, body: bytes, send: Send) -> GatewayError | None:
        if (session := _session(request)) not in self.live_sessions and len(self.live_sessions) >= self.session_quota:
            return GatewayError(402, "ServiceQuotaExceededException", "maxVms limit exceeded")
        self.live_sessions.add(session)
        return await self._forward(request, body, _with_header(send, _SESSION_HEADER, session[1]))

    async def _forward(self, request: Request, body: bytes, send: Send) -> GatewayError | None:
        """Pass the container's reply on, unless it is an error: of that, the service keeps the status."""
        unread = [{"type": "http.request", "body": body}]
        status = 0

        async def receive() -> Message:
            return unread.pop() if unread else await request.receive()

        async def relay(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            if status < 400:
                await send(message)

        await self.container({**request.scope, "path": "/invocations"}, receive, relay)
        if status < 400:
            return None
        return GatewayError(424, "RuntimeClientError", f"Received error ({status}) from runtime.")


def _is_stop(request: Request) -> bool:
    return bool(request.scope["path"].endswith("/stopruntimesession"))


def _session(request: Request) -> tuple[str, str]:
    return request.query_params.get("qualifier", "DEFAULT"), request.headers[_SESSION_HEADER]


def _check(request: Request) -> GatewayError | None:
    if request.method != "POST" or not _PATH.fullmatch(request.scope["path"]):
        return GatewayError(404, "UnknownOperationException", "No such operation.")
    if not request.headers.get("authorization", "").startswith("AWS4-HMAC-SHA256 "):
        return GatewayError(403, "AccessDeniedException", "The request is not signed.")
    if not re.fullmatch("[A-Za-z0-9][A-Za-z0-9_-]{32,99}", request.headers.get(_SESSION_HEADER, "")):
        return GatewayError(400, "ValidationException", "The session id is not valid.")
    return None


def _with_header(send: Send, name: str, value: str) -> Send:
    async def stamped(message: Message) -> None:
        if message["type"] == "http.response.start":
            others = [header for header in message.get("headers", ()) if header[0].lower() != name.encode()]
            message = {**message, "headers": [*others, (name.encode(), value.encode())]}
        await send(message)

    return stamped
