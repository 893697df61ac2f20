"""The public conformance suite, for each way of calling a Foundry agent."""

import asyncio
import json
from contextlib import contextmanager
from typing import Any, ClassVar

import pytest
from starlette.responses import JSONResponse, StreamingResponse

from airflow_managed_agents.testing.conformance import Scenario, ToolsetConformance
from tests.support.foundry import error_reply
from tests.support.foundry_fixtures import *  # noqa: F403
from tests.support.foundry_fixtures import agent, answering, until

GATEWAY_ERRORS = {
    Scenario.REJECTED: (400, "content_filter"),
    Scenario.BAD_CREDENTIALS: (401, "PermissionDenied"),
    Scenario.OUTAGE: (503, "ServiceUnavailable"),
    Scenario.THROTTLED: (429, "session_quota_exceeded"),
}


class TestResponses(ToolsetConformance):
    options: ClassVar[dict[str, Any]] = {}

    @pytest.fixture(autouse=True)
    def _use(self, server):
        self.server = server

    def body(self, text):
        message = {"type": "message", "content": [{"type": "output_text", "text": text}]}
        return {"id": "r1", "status": "completed", "output": [message]}

    def failure(self, words):
        return lambda stream: [stream.emit_failed(message=words)]

    @contextmanager
    def stage(self, play):
        server = self.server
        server.token, server.respond = play.secret, answering(play.text)

        async def pieces():
            body = json.dumps(self.body(play.text), ensure_ascii=False).encode()
            if play.scenario is Scenario.CUT_STREAM:
                yield body[:-2]
                raise ConnectionResetError
            for piece in play.split(body):
                yield piece

        async def silence(prompt):
            await until(play.over.is_set)
            return "late"

        if play.scenario in GATEWAY_ERRORS:
            server.script(error_reply(*GATEWAY_ERRORS[play.scenario]))
        elif play.scenario in (Scenario.SPLIT_TEXT, Scenario.CUT_STREAM):
            server.script(StreamingResponse(pieces(), media_type="application/json"))
        elif play.scenario is Scenario.OVERSIZE:
            server.script(JSONResponse(self.body(play.text)))
        elif play.scenario is Scenario.ERROR_IN_200:
            server.respond = answering(self.failure(play.text))
        elif play.scenario is Scenario.TIMEOUT:
            server.respond = silence
        yield agent(**play.options, **self.options), server.count
        asyncio.run(until(lambda: not server.in_flight))


class TestBackgroundResponses(TestResponses):
    options: ClassVar[dict[str, Any]] = {"background": True}


class TestInvocations(TestResponses):
    options: ClassVar[dict[str, Any]] = {"protocol": "invocations"}

    def body(self, text):
        return {"response": text}

    def failure(self, words):
        return JSONResponse({"error": words})
