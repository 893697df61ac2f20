"""What the A2A test files share. Each imports the fixtures by name. Any ``server`` of its own uses ``gateway``."""

import asyncio
import threading

import pytest
from a2a.types import Part

from airflow_managed_agents._rig.loopback import serve
from airflow_managed_agents.toolsets.a2a import A2AAgentToolset
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.calling import Caller
from tests.support.a2a_agent import A2AServer
from tests.support.verdicts import verdict

__all__ = ["gate", "gateway", "make", "port", "server", "version"]

versions = pytest.mark.parametrize("version", ["1.0", "0.3"])
modes = pytest.mark.parametrize("background", [False, True])


@pytest.fixture
def version():
    return "1.0"


@pytest.fixture
def server(gateway, version):
    gateway[0]["server"] = A2AServer(version=version)
    return gateway[0]["server"]


@pytest.fixture(scope="module")
def gateway():
    """One port for the module, behind which each test puts its own server."""
    current = {}

    async def app(scope, receive, send):
        if scope["type"] == "http":
            await current["server"].app(scope, receive, send)

    with serve(app) as port:
        yield current, port


@pytest.fixture
def port(gateway):
    return gateway[1]


@pytest.fixture
def make(server, port, add_connection):
    def make(connection=None, **options):
        add_connection("agent", **{**server.connection(port), **(connection or {})})
        named = {"tool_name": "ask", "description": "Answers.", "http_conn_id": "agent", "timeout": 30}
        return A2AAgentToolset(**{**named, **options})

    return make


def ask(toolset, prompt="hi", call=None):
    return asyncio.run(Caller(toolset).send(prompt, call or AgentCall()))


def reattach(toolset, call):
    return asyncio.run(Caller(toolset).send(call.prompt, call))


def outcome(toolset, call=None):
    return verdict(toolset, lambda: reattach(toolset, call) if call and call.run_id else ask(toolset, call=call))


def ends(how, words):
    return lambda task: getattr(task, how)(task.new_agent_message([Part(text=words)]))


def held(gate, answer="done"):
    async def respond(prompt):
        while not gate.is_set():
            await asyncio.sleep(0.01)
        return answer

    return respond


@pytest.fixture
def gate(server):
    """Holds the agent's runs until it is set."""
    server.respond = held(gate := threading.Event())
    yield gate
    gate.set()


def stop_once_started(toolset, call, prompt="hi"):
    async def run():
        consulting = asyncio.create_task(Caller(toolset).send(prompt, call))
        call.on_started = lambda: asyncio.get_running_loop().call_soon(consulting.cancel)
        with pytest.raises(asyncio.CancelledError):
            await consulting

    asyncio.run(run())
    return AgentCall(run_id=call.run_id, handle=call.handle, in_conversation=call.in_conversation)
