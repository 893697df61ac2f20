"""The demo's two stand-in servers, with the counts and scripted refusals that tests and benchmarks need."""

import json
import re
from collections import deque

from airflow_managed_agents._rig import agentcore_server, cortex_server

#: A server answers to any ARN. This one is for a caller that needs just one.
ARN = "arn:aws:bedrock-agentcore:us-east-1:123456789012:runtime/demo-0123456789"


class AgentCoreServer(agentcore_server.AgentCoreServer):
    """``refuse`` is called with each prompt; a ``GatewayError`` that it returns is sent instead of the answer."""

    def __init__(self, respond, *, refuse=lambda prompt: None, **options):
        super().__init__(respond, **options)
        self.refuse = refuse
        #: Errors for the next calls and for the next stops, one each.
        self.errors, self.stop_errors = deque(), deque()
        #: How many requests came for the agent, refused ones too. A session's stop is not among them.
        self.requests = 0
        #: The session id of each stop, refused ones too.
        self.stops = []
        #: The prompt and the session id of each request that reached the container, in order.
        self.prompts, self.sessions = [], []
        self.in_flight = self.max_in_flight = 0

    async def _gateway(self, request, send):
        await request.body()
        self.requests += not agentcore_server._is_stop(request)
        await super()._gateway(request, send)

    async def _stop(self, request, body, send):
        self.stops.append(request.headers[agentcore_server._SESSION_HEADER])
        return self.stop_errors.popleft() if self.stop_errors else await super()._stop(request, body, send)

    async def _invoke(self, request, body, send):
        error = self.errors.popleft() if self.errors else self.refuse(_prompt(body))
        return error or await super()._invoke(request, body, send)

    async def _forward(self, request, body, send):
        self.prompts.append(_prompt(body))
        self.sessions.append(request.headers[agentcore_server._SESSION_HEADER])
        self.in_flight += 1
        self.max_in_flight = max(self.max_in_flight, self.in_flight)
        try:
            return await super()._forward(request, body, send)
        finally:
            self.in_flight -= 1


class CortexServer(cortex_server.CortexServer):
    def __init__(self, respond, **options):
        super().__init__(respond, **options)
        #: Every prompt that started a run, in order.
        self.prompts = []
        #: How many requests asked for a run, refused ones too.
        self.run_requests = 0
        self.max_in_flight = 0
        #: The ids of the runs that were cancelled.
        self.cancelled = []
        self._failures = deque()

    def fail_next(self, status, *, times=1, headers=None):
        """Refuse the next requests for a run as the gateway would, before the agent sees them."""
        refusal = cortex_server._error(status, f"scripted {status}")
        refusal.headers.update(headers or {})
        self._failures.extend([refusal] * times)

    def _guarded(self, view):
        guarded = super()._guarded(view)

        async def counted(request):
            self.run_requests += view == self._start
            return await guarded(request)

        return counted

    async def _start(self, request):
        await request.body()
        return self._failures.popleft() if self._failures else await super()._start(request)

    def _work(self, run, prompt):
        # Not async, so that a run is on record before its task has had a turn.
        self.prompts.append(prompt)
        self.max_in_flight = max(self.max_in_flight, len(self._tasks) + 1)
        return super()._work(run, prompt)

    def _end(self, run, outcome, **metadata):
        if outcome["status"] == "cancelled":
            self.cancelled.append(run.ids["run_id"])
        super()._end(run, outcome, **metadata)


def one_gateway(servers):
    """An app for several AgentCore servers, by name. Each one's ARN is ``ARN`` with its name in place of "demo"."""

    async def app(scope, receive, send):
        if scope["type"] == "http":
            await servers[re.search(r"runtime/(\w+)-", scope["path"])[1]].app(scope, receive, send)

    return app


def _prompt(body):
    """The body's ``prompt``, or the whole body if it has another shape."""
    try:
        return str(json.loads(body)["prompt"])
    except (ValueError, LookupError, TypeError):
        return body.decode(errors="replace")
