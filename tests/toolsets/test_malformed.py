"""A request is malformed only where the agent's own code refused its body. It is terminal either way."""

import asyncio

import pytest
from a2a.utils.errors import ContentTypeNotSupportedError, InvalidParamsError
from starlette.responses import JSONResponse

from airflow_managed_agents._rig.agentcore_server import GatewayError
from airflow_managed_agents._rig.loopback import serve
from airflow_managed_agents.exceptions import Reached, TerminalAgentError
from airflow_managed_agents.toolsets.a2a import A2AAgentToolset
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.calling import Caller
from airflow_managed_agents.toolsets.vertex import AgentEngineToolset
from tests.support import a2a_agent, agentcore, cortex, foundry, vertex
from tests.support.foundry_fixtures import agent as foundry_agent
from tests.support.foundry_fixtures import server, serving  # noqa: F401
from tests.support.scripted import replies

NAMED = {"tool_name": "ask", "description": "Answers.", "timeout": 30}


def is_malformed(toolset, call=None, words=None):
    with pytest.raises(TerminalAgentError, match=words) as raised:
        asyncio.run(Caller(toolset).send("hi", call or AgentCall()))
    failure = toolset.classify(raised.value)
    assert failure.malformed is raised.value.malformed
    assert not (failure.malformed and failure.reached is Reached.NO)
    return failure.malformed


def test_agentcore(add_connection):
    with agentcore.served(add_connection) as runtime:
        toolset, found = agentcore.toolset(), {}
        for status in (400, 401, 403, 404, 405, 422):
            runtime.container = agentcore.raw(agentcore.JSON, [b"{}"], status=status)
            found[status] = is_malformed(toolset)
        assert [status for status in found if found[status]] == [400, 422]
        runtime.errors.append(GatewayError(400, "ValidationException"))
        assert not is_malformed(toolset)


def test_a_cortex_agent_has_no_code_of_its_own(monkeypatch):
    with cortex.served(monkeypatch) as account:
        for status in (400, 422):
            account.fail_next(status)
            assert not is_malformed(account.toolset())


class TestFoundry:
    @pytest.fixture
    def project(self, server):  # noqa: F811
        return server

    @pytest.mark.parametrize(("status", "expected"), [(400, True), (422, True), (401, False), (404, False)])
    def test_an_invocations_handler(self, project, status, expected):
        project.respond = replies(JSONResponse({"detail": "No amount."}, status))
        assert is_malformed(foundry_agent(protocol="invocations"), words="No amount") is expected

    @pytest.mark.parametrize("protocol", ["responses", "invocations"])
    @pytest.mark.parametrize(("source", "expected"), [(None, False), ("platform", False), ("user", True)])
    def test_a_400_by_its_source(self, project, protocol, source, expected):
        project.script(foundry.error_reply(400, headers={"x-platform-error-source": source} if source else {}))
        assert is_malformed(foundry_agent(protocol=protocol)) is expected

    def test_a_poll_is_not_the_request(self, project):
        project.script(foundry.error_reply(400, headers={"x-platform-error-source": "user"}), kind="poll")
        assert not is_malformed(foundry_agent(), AgentCall(run_id="r1"))


def test_vertex(add_connection):
    engine = vertex.VertexServer()
    with serve(engine.app) as port:
        add_connection("gcp", **engine.connection(port))

        def toolset(**options):
            return AgentEngineToolset(**NAMED, **engine.arguments(port) | options, gcp_conn_id="gcp")

        assert is_malformed(toolset(input_key="question"), words="unexpected keyword argument")
        engine.script(missing := vertex.agent_raised("query() missing 1 required keyword-only argument: 'year'", {}))
        assert is_malformed(toolset())
        engine.script(missing, kind="session")
        assert not is_malformed(toolset(adk=True), AgentCall(in_conversation=True))
        assert not is_malformed(toolset(class_method="ask"), words="not found")
        assert not is_malformed(toolset(agent_engine_id="7"))
        engine.script(vertex.error_reply(400, "INVALID_ARGUMENT"))
        assert not is_malformed(toolset())


@pytest.mark.parametrize("version", ["1.0", "0.3"])
class TestA2A:
    @pytest.fixture
    def remote(self, add_connection, version):
        remote = a2a_agent.A2AServer(version=version)
        with serve(remote.app) as port:
            add_connection("agent", **remote.connection(port))
            remote.toolset = lambda **options: A2AAgentToolset(**NAMED, http_conn_id="agent", **options)
            yield remote

    @pytest.mark.parametrize("background", [False, True])
    @pytest.mark.parametrize("binding", ["JSONRPC", "HTTP+JSON"])
    @pytest.mark.parametrize(("error", "expected"), [(InvalidParamsError, True), (ContentTypeNotSupportedError, False)])
    def test_an_executor_that_refuses(self, remote, background, binding, error, expected):
        remote.respond, remote.binding, remote.uses_tasks = replies(error("No amount.")), binding, False
        assert is_malformed(remote.toolset(background=background), words="No amount") is expected

    def test_one_that_refuses_after_it_has_started_a_task(self, remote):
        remote.respond = replies(InvalidParamsError("No amount."))
        assert is_malformed(remote.toolset(background=False), words="No amount")

    def test_a_gateway_or_a_poll_is_not_the_agents_refusal(self, remote):
        remote.script(a2a_agent.error_reply(400), a2a_agent.rpc_error(-32600))
        remote.script(a2a_agent.rpc_error(-32602), kind="poll")
        assert [is_malformed(remote.toolset(background=True)) for _ in range(3)] == [False] * 3
