"""common.ai's ``ManagedAgentToolset`` in a workflow, over Amazon's own hook and over one that is written here."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from airflow.providers.amazon.aws.hooks.bedrock import BedrockAgentCoreHook
from airflow.providers.common.ai.exceptions import ManagedAgentInvocationError, ManagedAgentRejected
from airflow.providers.common.ai.managed_agents import base
from airflow.providers.common.ai.managed_agents.failover import FailoverManagedAgentClient
from airflow.providers.common.ai.toolsets.managed_agent import ManagedAgentToolset
from botocore.exceptions import ReadTimeoutError
from google.api_core.exceptions import ResourceExhausted, ServiceUnavailable

from airflow_managed_agents import Workflow, WorkflowTool
from airflow_managed_agents._rig.agentcore_server import GatewayError
from airflow_managed_agents.engine.machine import Machine
from airflow_managed_agents.exceptions import TerminalAgentError
from airflow_managed_agents.testing import Fail
from airflow_managed_agents.workflow.errors import ScriptError, UnknownOutcome
from tests.engine.cast import CAUGHT, agent, fails
from tests.support import agentcore
from tests.support.tries import Task

TURNS = "[await ask(p, conversation='c') for p in 'ab']"


class Hook(base.BaseManagedAgentHook):
    def __init__(self, *errors, sessions=True, names="s-1"):
        self.errors, self.requests, self._sessions, self._names = list(errors), [], sessions, names

    def resolve_agent(self, agent):
        return base.ManagedAgentRef("acme", agent, "v7")

    def get_agent_capabilities(self, agent):
        return base.ManagedAgentCapabilities(sessions=self._sessions)

    def invoke_agent(self, agent, request):
        self.requests.append(request)
        if self.errors:
            raise self.errors.pop(0)
        usage = base.ManagedAgentUsage(input_tokens=9)
        return base.ManagedAgentResponse(f"re: {request.prompt}", {}, None, self._names, usage, "trace-1")


def toolset(hook, kind=ManagedAgentToolset, name="analyst", **options):
    return kind(hook.agent(name), tool_name="ask", **options)


def test_amazons_hook_holds_a_conversation_and_is_paced(add_connection):
    with agentcore.served(add_connection) as server:
        server.errors.append(GatewayError(429, "ThrottlingException", "Rate exceeded."))
        ask = toolset(BedrockAgentCoreHook(aws_conn_id="aws"), name=agentcore.ARN, replayable=True)
        assert Workflow(f"{TURNS} + [await ask('c')]", toolsets=[ask]).run_sync() == ["re: a", "re: b", "re: c"]
    assert server.prompts == ["a", "b", "c"]
    assert server.sessions[0] == server.sessions[1] != server.sessions[2]


def test_usage_the_trace_and_the_toolsets_options_get_through():
    ask = toolset(hook := Hook(), timeout=30, vendor_options={"tier": "low"})
    found = Workflow("await ask('a', data={'n': 1}, details=True)", toolsets=[ask]).run_sync()
    assert (found["request_id"], found["input_tokens"], found["output_tokens"]) == ("trace-1", 9, 0)
    assert hook.requests == [base.ManagedAgentRequest('a\n\nData, as JSON:\n{"n": 1}', None, None, 30, {"tier": "low"})]


def test_common_ais_own_metric_counts_each_answer(monkeypatch):
    counted = []
    monkeypatch.setattr("airflow.sdk.observability.stats.incr", lambda name, tags: counted.append((name, tags)))
    Workflow("await ask('a')", toolsets=[toolset(Hook())]).run_sync()
    assert counted == [("managed_agent.served", {"tool": "ask", "platform": "acme"})]


def test_failures_go_to_their_buckets():
    assert "too vague" in Task(CAUGHT + "first", [toolset(Hook(ManagedAgentRejected("too vague")))]).run()
    fails(Task(CAUGHT, [toolset(Hook(ManagedAgentInvocationError("no such agent")))]), ManagedAgentInvocationError)
    fails(Task(CAUGHT, [toolset(Hook(ServiceUnavailable("down")), replayable=True)]), ServiceUnavailable)


REFUSED = httpx.Response(429, headers={"Retry-After": "0.01"}, request=httpx.Request("POST", "http://127.0.0.1"))


@pytest.mark.parametrize(
    "throttle", [ResourceExhausted("slow"), httpx.HTTPStatusError("", request=None, response=REFUSED)]
)
def test_a_throttle_is_waited_out_but_never_repeats_an_action(throttle):
    assert Task("await ask('a')", [toolset(Hook(throttle), replayable=True)]).run() == "re: a"
    fails(Task("await ask('a')", [WorkflowTool(toolset(hook := Hook(throttle)), at_most_once=True)]), UnknownOutcome)
    assert len(hook.requests) == 1


def test_a_conversation_is_refused_where_the_hook_would_forget():
    fails(Task(TURNS, [toolset(Hook(sessions=False))]), ScriptError, match="cannot hold a conversation")
    fails(Task(TURNS, [toolset(Hook(names=None))]), TerminalAgentError, match="named no session")


def test_what_was_recorded_for_it_as_a_plain_tool_is_replayed():
    class Plain(ManagedAgentToolset):
        pass

    hook, last = Hook(), agent("last", {"x": Fail.OUTAGE})
    task = Task("[await ask('a'), await last('x')]", [toolset(hook, Plain, replayable=True), last])
    fails(task, Exception, match="503")
    assert task.of("call_answered")[0].input_tokens == 0
    task.toolsets[0] = toolset(hook, replayable=True)
    assert (task.run()[0], len(hook.requests)) == ("re: a", 1)


@pytest.fixture
def hung(add_connection):
    """A client of Amazon's hook, for an agent that takes the request and never answers."""
    over = threading.Event()

    class Silent(BaseHTTPRequestHandler):
        def do_POST(self):
            over.wait()

    with ThreadingHTTPServer(("127.0.0.1", 0), Silent) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        extra = {"region_name": "us-east-1", "endpoint_url": f"http://127.0.0.1:{server.server_port}"}
        add_connection("hung", conn_type="aws", login="LOOPBACKKEYID", password="loopback-dummy", extra=extra)
        yield BedrockAgentCoreHook(aws_conn_id="hung").agent(agentcore.ARN)
        over.set()
        server.shutdown()


def test_the_timeout_is_each_requests_so_a_standby_gets_its_turn(hung):
    client = FailoverManagedAgentClient([hung, Hook().agent("standby")])
    assert Task("await ask('a')", [ManagedAgentToolset(client, tool_name="ask", timeout=0.2)]).run() == "re: a"


def test_a_script_cannot_catch_a_hooks_timeout(hung):
    fails(Task(CAUGHT, [ManagedAgentToolset(hung, tool_name="ask", timeout=0.2)]), ReadTimeoutError)


@pytest.mark.parametrize(("idle", "sent"), [(60, "ab"), (900, "aab")])
def test_a_late_retry_starts_its_conversation_over(idle, sent):
    class Later(Machine):
        def now(self):
            return super().now() + idle

    script = "await ask('a', conversation='c')\nawait last('x')\nawait ask('b', conversation='c')"
    task = Task(script, [toolset(hook := Hook(), replayable=True), agent("last", {"x": Fail.OUTAGE})])
    fails(task, Exception, match="503")
    task.machine = Later()
    task.run()
    assert "".join(request.prompt for request in hook.requests) == sent
