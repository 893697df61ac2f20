"""
Microsoft Foundry on loopback: Azure's own container libraries, behind a gateway and a token service.

    with FoundryServer(respond).serving() as (connection, environment):
        ...  # Define the connection, and set the environment in each process that calls the agent.
"""

import asyncio
import json
import re
import tempfile
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, urlencode

import trustme
from azure.ai.agentserver.invocations import InvocationAgentServerHost
from azure.ai.agentserver.responses import (
    InMemoryResponseProvider,
    ResponseEventStream,
    ResponsesAgentServerHost,
)
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from airflow_managed_agents._rig.loopback import serve
from tests.support.scripted import ScriptedServer, echo

AGENT_NAME = "analyst"
CLIENT_SECRET = "dummy-client-secret"
# For this tenant alone, MSAL does not ask Microsoft's own host whether it knows the authority.
TENANT = "adfs"
USAGE = {
    "input_tokens": 3,
    "output_tokens": 5,
    "total_tokens": 8,
    "input_tokens_details": {"cached_tokens": 0},
    "output_tokens_details": {"reasoning_tokens": 0},
}

_ROUTE = re.compile(r"/api/projects/p/agents/(.*)/endpoint/protocols(?:/openai)?(/(?:responses|invocations).*)")
_STOP = re.compile(rf"/api/projects/p/agents/{AGENT_NAME}/endpoint/sessions/(.+):stop")


class Seen(NamedTuple):
    """A request at the gateway. Its kind is ``run``, ``poll``, ``cancel`` or ``stop``."""

    kind: str
    path: str
    query: dict
    headers: dict
    body: bytes


def error_reply(status, code="error", message="It went wrong.", headers=None):
    return JSONResponse({"error": {"code": code, "message": message}}, status, headers)


class FoundryServer(ScriptedServer):
    """
    One agent that serves both protocols.

    ``respond(prompt)`` returns the answer. For more control it returns a function from a
    ``ResponseEventStream`` to its events (Responses), or a Starlette response (Invocations).
    """

    def __init__(self, respond=echo):
        self.respond = respond
        self.token, self.token_lifetime = f"dummy-token-{uuid.uuid4().hex}", 3600
        self.crash_before_first_event = False
        self._responses = ResponsesAgentServerHost(configure_observability=None, store=InMemoryResponseProvider())
        self._responses.response_handler(self._run_response)
        self._invocations = InvocationAgentServerHost(configure_observability=None)
        self._invocations.invoke_handler(self._run_invocation)
        self.reset()

    def reset(self):
        super().reset()
        #: In step with ``prompts``: the run's session and the turns before it.
        self.sessions, self.histories = [], []
        #: The prompts of the Responses runs that were stopped.
        self.cancelled = []
        self.token_requests, self.scopes = 0, []
        #: The sessions whose sandbox is running, the most that may be, and each session that was stopped.
        self.live_sessions, self.session_quota, self.stops = set(), None, []

    def connection(self, port):
        """The Airflow connection's fields. It has no credentials, so use it only with ``environment``."""
        return {"conn_type": "azure_ai_agents", "host": f"https://127.0.0.1:{port}/api/projects/p"}

    def environment(self, port, ca_file):
        """Keeps ``DefaultAzureCredential`` to this server's token service, off any metadata address."""
        return {
            "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
            "AZURE_AUTHORITY_HOST": f"https://127.0.0.1:{port}",
            "AZURE_TENANT_ID": TENANT,
            "AZURE_CLIENT_ID": "dummy-client",
            "AZURE_CLIENT_SECRET": CLIENT_SECRET,
            "REQUESTS_CA_BUNDLE": str(ca_file),
        }

    @contextmanager
    def serving(self, authority=None):
        """Serve over TLS, and yield ``connection`` and ``environment``."""
        authority = authority or trustme.CA()
        with tempfile.TemporaryDirectory() as tmp, serve(self.app, authority=authority) as port:
            authority.cert_pem.write_to_path(ca_file := Path(tmp, "ca.pem"))
            yield self.connection(port), self.environment(port, ca_file)

    async def _gateway(self, scope, receive, send):
        request = Request(scope, receive)
        body = await request.body()
        if scope["path"].startswith(f"/{TENANT}/"):
            return await self._token_service(request, body)(scope, receive, send)
        route, stop = _ROUTE.fullmatch(scope["path"]), _STOP.fullmatch(scope["path"])
        kind = "poll" if request.method == "GET" else "cancel" if scope["path"].endswith("/cancel") else "run"
        kind = "stop" if stop else kind
        path = scope["raw_path"].decode()
        self.requests.append(Seen(kind, path, dict(request.query_params), dict(request.headers), body))
        if self._scripted[kind]:
            app = self._scripted[kind].popleft()
        elif request.headers.get("authorization") != f"Bearer {self.token}":
            app = error_reply(401, "PermissionDenied", "The token is not valid.")
        elif not stop and (not route or route[1] != AGENT_NAME):
            app = error_reply(404, "not_found", "No such agent.")
        elif request.query_params.get("api-version") != "v1":
            app = error_reply(400, "invalid_api_version", "No such API version.")
        elif stop:
            app = self._stop(stop[1])
        else:
            app = self._invocations if route[2].startswith("/invocations") else self._responses
            scope = {**scope, "path": route[2], "raw_path": route[2].encode()}
            if kind == "run":
                app, body = self._in_a_sandbox(app, scope, body)
        unread = [{"type": "http.request", "body": body}]

        async def receive_again():
            return unread.pop() if unread else await receive()

        return await app(scope, receive_again, send)

    def leave_out_the_libraries(self, patch):
        """Answer plain runs without Azure's container libraries, which cost more than both client and gateway."""
        patch(self, "_responses", self._bare_response)
        patch(self, "_invocations", self._bare_invocation)

    async def _bare_response(self, scope, receive, send):
        fields = await Request(scope, receive).json()
        text = await self._work(fields["input"], session := fields["agent_session_id"], [])
        message = {"type": "message", "content": [{"type": "output_text", "text": text}]}
        reply = {"id": "r", "status": "completed", "output": [message], "agent_session_id": session}
        await JSONResponse(reply)(scope, receive, send)

    async def _bare_invocation(self, scope, receive, send):
        request = Request(scope, receive)
        text = await self._work(
            (await request.json())["message"], session := request.query_params["agent_session_id"], []
        )
        await JSONResponse({"response": text}, headers={"x-agent-session-id": session})(scope, receive, send)

    def _in_a_sandbox(self, app, scope, body):
        """Start the session that a request names, or a new one, and tell the container which it is."""
        fields = json.loads(body) if app is self._responses else dict(Request(scope).query_params)
        session = fields.setdefault("agent_session_id", uuid.uuid4().hex)
        if session not in self.live_sessions and len(self.live_sessions) == self.session_quota:
            return error_reply(429, "session_quota_exceeded", "Too many sessions."), body
        self.live_sessions.add(session)
        if app is self._responses:
            return app, json.dumps(fields).encode()
        scope["query_string"] = urlencode(fields).encode()
        return app, body

    def _stop(self, session):
        if session not in self.live_sessions and session not in self.stops:
            return error_reply(404, "not_found", f"Session {session} was not found.")
        self.live_sessions.discard(session)
        self.stops.append(session)
        return Response(status_code=204)

    def _token_service(self, request, body):
        base = f"https://{request.url.netloc}/{TENANT}"
        if request.method == "GET":
            return JSONResponse({"authorization_endpoint": f"{base}/authorize", "token_endpoint": f"{base}/token"})
        self.token_requests += 1
        self.scopes += parse_qs(body.decode())["scope"]
        if self._scripted["token"]:
            return self._scripted["token"].popleft()
        if f"client_secret={CLIENT_SECRET}" not in body.decode().split("&"):
            refusal = {
                "error": "invalid_client",
                "error_description": "AADSTS7000215: Invalid client secret.",
            }
            return JSONResponse(refusal, 401)
        return JSONResponse({"access_token": self.token, "token_type": "Bearer", "expires_in": self.token_lifetime})

    async def _work(self, prompt, session, history):
        self.prompts.append(prompt)
        self.sessions.append(session)
        self.histories.append(history)
        return await self.work(prompt)

    async def _run_response(self, request, context, cancellation_signal):
        prompt = await context.get_input_text()
        history = [part["text"] for item in await context.get_history() for part in item["content"]]
        stream = ResponseEventStream(response_id=context.response_id, request=request)
        if not self.crash_before_first_event:
            yield stream.emit_created()
            yield stream.emit_in_progress()
        work = asyncio.ensure_future(self._work(prompt, request.get("agent_session_id"), history))
        stop = asyncio.ensure_future(cancellation_signal.wait())
        try:
            await asyncio.wait([work, stop], return_when=asyncio.FIRST_COMPLETED)
        finally:
            stop.cancel()
            if stopped := work.cancel():
                self.cancelled.append(prompt)
        if stopped:
            return
        answer = work.result()
        for event in answer(stream) if callable(answer) else _plain_answer(stream, answer):
            yield event

    async def _run_invocation(self, request):
        prompt = (await request.body()).decode()
        with suppress(ValueError, KeyError, TypeError):
            prompt = json.loads(prompt)["message"]
        session = request.state.session_id
        history = [earlier for earlier, its in zip(self.prompts, self.sessions, strict=True) if its == session]
        answer = await self._work(prompt, session, history)
        return answer if isinstance(answer, Response) else JSONResponse({"response": answer})


def _plain_answer(stream, text):
    yield from stream.output_item_message(text)
    yield stream.emit_completed(usage=USAGE)
