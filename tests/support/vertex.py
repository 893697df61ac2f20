"""
Vertex AI Agent Engine on loopback: Google's own ADK runner, behind a gateway and a token service.

    server = VertexServer(respond)
    with serve(server.app) as port:
        ...  # Define a connection from server.connection(port), then:
        AgentEngineToolset(**server.arguments(port), adk=True, ...)
"""

import asyncio
import functools
import json
import uuid
from contextlib import suppress
from typing import Any, NamedTuple

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import InMemoryRunner
from google.genai import types
from pydantic_core import to_jsonable_python
from starlette.requests import Request
from starlette.responses import JSONResponse, StreamingResponse

from tests.support.scripted import ScriptedServer, echo

ENGINE = "projects/my-project/locations/us-central1/reasoningEngines/42"
USAGE = types.GenerateContentResponseUsageMetadata(
    prompt_token_count=3, candidates_token_count=5, thoughts_token_count=2
)

_KINDS = {"async_create_session": "session", "async_get_session": "lookup"}


class Seen(NamedTuple):
    """A request at the gateway. Its kind is ``run``, ``session`` (one is opened), ``lookup`` (of one) or ``token``."""

    kind: str
    url: str
    headers: dict
    body: Any


def error_reply(code, status="UNKNOWN", message="It went wrong.", headers=None):
    return JSONResponse({"error": {"code": code, "message": message, "status": status}}, code, headers)


def execution_failed(details):
    message = f"Reasoning Engine Execution failed.\nSee the logs.\nError Details: {details}"
    return error_reply(400, "FAILED_PRECONDITION", message)


def agent_raised(error, arguments):
    return execution_failed(json.dumps({"detail": f"Exception: {error}\nRequest Data: {arguments}"}))


def raw_reply(*chunks, cut=False):
    """A 200 with these chunks. With ``cut``, the connection drops after them."""

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        for chunk in chunks:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await asyncio.sleep(0.002)
        if not cut:
            await send({"type": "http.response.body"})

    return app


def lines(*events, cut=False):
    return raw_reply(*[json.dumps(event).encode() + b"\n" for event in events], cut=cut)


def says(*parts, **fields):
    """What the model replies."""
    parts = [types.Part(text=part) if isinstance(part, str) else part for part in parts]
    fields = {"finish_reason": "STOP", "usage_metadata": USAGE, **fields}
    return LlmResponse(content=types.Content(role="model", parts=parts), **fields)


def calls_tool(name, **arguments):
    return types.Part.from_function_call(name=name, args=arguments)


@functools.cache
def _private_key():
    # Every toolset loads it, and checking a key of the usual size takes longer than the rest of most tests.
    key = rsa.generate_private_key(public_exponent=65537, key_size=1024)
    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return pem.decode()


class _Model(BaseLlm):
    server: Any

    async def generate_content_async(self, llm_request, stream=False):
        texts = [part.text for content in llm_request.contents for part in content.parts if part.text]
        self.server.histories.append(texts[:-1])
        files = [part.file_data for part in llm_request.contents[-1].parts if part.file_data]
        self.server.files += [(file.file_uri, file.mime_type) for file in files]
        answer = await self.server.work(texts[-1])
        yield answer if isinstance(answer, LlmResponse) else says(answer)


class VertexServer(ScriptedServer):
    """
    One engine, with a custom agent's ``query`` method and an ADK agent's methods.

    ``respond(prompt)`` returns what ``query`` returns, or the ADK model's text or whole ``LlmResponse``.
    """

    def __init__(self, respond=echo):
        self.respond = respond
        self.token, self.token_lifetime = f"dummy-token-{uuid.uuid4().hex}", 3600
        self.model = _Model(model="scripted", server=self)
        self.reset()

    def reset(self):
        super().reset()
        #: The texts that came before the last in each model request.
        self.histories = []
        #: The URI and media type of each file that the model was given.
        self.files = []
        #: Whether the stream of a run that raised ends as if the run had finished.
        self.hides_crashes = False
        self.deploy(LlmAgent(name="analyst", model=self.model))

    def deploy(self, agent):
        """Serve an ADK agent, workflow or ``App``."""
        #: What has the ADK methods. A test may put Google's own ``AdkApp`` here.
        self.adk = _AdkMethods(agent if isinstance(agent, App) else App(name="engine", root_agent=agent))

    def connection(self, port):
        """The Airflow connection's fields: a service account whose tokens come from this server."""
        key = {
            "type": "service_account",
            "client_email": "airflow@my-project.invalid",
            "private_key": _private_key(),
            "token_uri": f"http://127.0.0.1:{port}/token",
        }
        return {"conn_type": "google_cloud_platform", "extra": {"keyfile_dict": json.dumps(key)}}

    @staticmethod
    def arguments(port):
        """What the toolset needs besides the connection."""
        return {
            "project_id": "my-project",
            "location": "us-central1",
            "agent_engine_id": "42",
            "api_endpoint": f"http://127.0.0.1:{port}",
        }

    async def _gateway(self, scope, receive, send):
        reply = await self._reply_to(Request(scope, receive))
        with suppress(_Broken):
            await reply(scope, receive, send)

    async def _reply_to(self, request):
        path = request.url.path
        body = await request.body() if path == "/token" else await request.json()
        kind = "token" if path == "/token" else _KINDS.get(body["class_method"], "run")
        self.requests.append(Seen(kind, str(request.url), dict(request.headers), body))
        if self._scripted[kind]:
            return self._scripted[kind].popleft()
        if kind == "token":
            return JSONResponse({"access_token": self.token, "expires_in": self.token_lifetime})
        if request.headers.get("authorization") != f"Bearer {self.token}":
            return error_reply(401, "UNAUTHENTICATED", "Request had invalid authentication credentials.")
        engine, _, verb = path.rpartition(":")
        if engine != f"/v1/{ENGINE}":
            return error_reply(404, "NOT_FOUND", "The ReasoningEngine does not exist.")
        methods = {
            ("query", "query"): self.query,
            ("query", "async_create_session"): self.adk.async_create_session,
            ("query", "async_get_session"): self.adk.async_get_session,
            ("streamQuery", "async_stream_query"): self.async_stream_query,
        }
        try:
            if (verb, body["class_method"]) not in methods:
                raise LookupError(f"User-specified method `{body['class_method']}` not found.")
            result = methods[verb, body["class_method"]](**body["input"])
            if verb == "streamQuery":
                return StreamingResponse(result, media_type="application/json")
            return JSONResponse({"output": to_jsonable_python(await result)})
        except Exception as error:
            return agent_raised(error, body["input"])

    async def query(self, *, input, year=None):
        self.prompts.append(input)
        return await self.work(input)

    async def async_stream_query(self, *, message, **more):
        self.prompts.append(message)
        try:
            async for event in self.adk.async_stream_query(message=message, **more):
                yield json.dumps(event) + "\n"
        except Exception as error:
            if not self.hides_crashes:
                raise _Broken from error


class _AdkMethods:
    """Stands in for ``AdkApp``, which is slow to import. ``test_vertex_sdk.py`` runs the real one."""

    def __init__(self, app):
        self._runner = InMemoryRunner(app=app)
        self._runner.auto_create_session = True
        self._sessions, self._name = self._runner.session_service, app.name

    async def async_create_session(self, *, user_id):
        return await self._sessions.create_session(app_name=self._name, user_id=user_id)

    async def async_get_session(self, *, user_id, session_id):
        if session := await self._sessions.get_session(app_name=self._name, user_id=user_id, session_id=session_id):
            return session
        raise RuntimeError("Session not found.")

    async def async_stream_query(self, *, message, user_id, session_id=None, **more):
        session_id = session_id or (await self.async_create_session(user_id=user_id)).id
        content = types.UserContent(message) if isinstance(message, str) else types.Content.model_validate(message)
        async for event in self._runner.run_async(user_id=user_id, session_id=session_id, new_message=content, **more):
            yield json.loads(event.model_dump_json(exclude_none=True))


class _Broken(Exception):
    """The status has gone out, so all that the runtime can do about a crash is to drop the connection."""
