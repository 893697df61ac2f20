"""An at-most-once call leaves on a new connection: each vendor's real client, through a relay that drops idle ones."""

import asyncio
import ssl
import threading
from collections import defaultdict
from contextlib import ExitStack
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
import trustme

from airflow_managed_agents._rig.loopback import serve
from airflow_managed_agents.exceptions import Reached
from airflow_managed_agents.testing import FakeAgent
from airflow_managed_agents.toolsets.a2a import A2AAgentToolset
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.calling import Caller
from airflow_managed_agents.toolsets.cortex import CortexAgentToolset
from airflow_managed_agents.toolsets.foundry import FoundryAgentToolset
from airflow_managed_agents.toolsets.vertex import AgentEngineToolset
from tests.support import agentcore
from tests.support.a2a_agent import A2AServer
from tests.support.foundry import AGENT_NAME, FoundryServer
from tests.support.foundry_fixtures import until
from tests.support.relay import relay_to
from tests.support.scripted import echo
from tests.support.stand_ins import AgentCoreServer, CortexServer
from tests.support.tries import Task
from tests.support.vertex import VertexServer

AUTHORITY = trustme.CA()
NAMED = {"tool_name": "ask", "description": "Answers.", "timeout": 30}
POOLED = {
    "agentcore": {},
    "cortex": {"background": False},
    "cortex background": {"background": True},
    "foundry responses": {"background": False},
    "foundry background": {"background": True},
    "foundry invocations": {"protocol": "invocations"},
    "vertex": {},
    "vertex adk": {"adk": True},
}
A2A = {
    f"a2a {version} {binding} {mode}": {"version": version, "binding": binding, "background": mode == "polled"}
    for version in ("1.0", "0.3")
    for binding in ("JSONRPC", "HTTP+JSON")
    for mode in ("streamed", "polled")
}
ONE_OF_EACH = ["agentcore", "cortex", "foundry invocations", "vertex", "a2a 1.0 JSONRPC streamed"]

both_routes = pytest.mark.parametrize("proxied", [False, True], ids=["direct", "proxied"])


def recorded(app, seen, headers):
    """Note for each request that holds a prompt how many requests its connection had carried before."""
    carried = defaultdict(int)

    async def front(scope, receive, send):
        if scope["type"] != "http":
            return
        earlier = carried[scope["client"]]
        carried[scope["client"]] += 1
        if scope["raw_path"].startswith(b"http://"):  # As it is written for a proxy.
            path = urlsplit(scope["raw_path"]).path
            scope = {**scope, "raw_path": path, "path": unquote(path)}

        async def read():
            message = await receive()
            if b"prompt-" in message.get("body", b""):
                seen.append(earlier)
            return message

        async def write(message):
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), *headers]}
            await send(message)

        await app(scope, read, write)

    return front


@pytest.fixture
def rig(add_connection, monkeypatch):
    """Serve one kind of agent, and return a toolset whose every connection passes a relay."""

    def start(kind, *, proxied=False, tls=True, headers=(), **common):
        vendor, options, seen = kind.split()[0], dict((POOLED | A2A)[kind]), []
        servers = {"agentcore": AgentCoreServer, "cortex": CortexServer, "foundry": FoundryServer}
        if vendor == "a2a":
            server = A2AServer(version=options.pop("version"), binding=options.pop("binding"))
        else:
            server = servers.get(vendor, VertexServer)(echo)
        port = stack.enter_context(serve(recorded(server.app, seen, headers), authority=AUTHORITY if tls else None))
        relay = stack.enter_context(relay_to(port, tunnels=proxied and tls))
        bundle = stack.enter_context(AUTHORITY.cert_pem.tempfile())
        scheme, port = "https" if tls else "http", port if proxied else relay.port
        for name in ("no_proxy", "http_proxy", "https_proxy", "all_proxy"):
            monkeypatch.delenv(name, raising=False)
            monkeypatch.delenv(name.upper(), raising=False)
        if proxied:
            monkeypatch.setenv(f"{scheme}_proxy", f"http://127.0.0.1:{relay.port}")
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", bundle)
        fields, options, url = server.connection(port), NAMED | options | common, f"{scheme}://127.0.0.1:{port}"
        match vendor:
            case "agentcore":
                fields["extra"]["endpoint_url"] = url
                toolset = agentcore.toolset(aws_conn_id="agent", **options)
            case "cortex":
                names = {"database": "DB", "schema": "S", "agent_name": "A"}
                toolset = CortexAgentToolset(snowflake_conn_id="agent", **names, **options)
            case "foundry":
                for name, value in server.environment(port, bundle).items():
                    monkeypatch.setenv(name, value)
                toolset = FoundryAgentToolset(azure_ai_agents_conn_id="agent", agent_name=AGENT_NAME, **options)
            case "vertex":
                key = fields["extra"]["keyfile_dict"]
                fields["extra"]["keyfile_dict"] = key.replace(f"http://127.0.0.1:{port}", url)
                arguments = server.arguments(port) | {"api_endpoint": url}
                toolset = AgentEngineToolset(gcp_conn_id="agent", **arguments, **options)
            case _:
                fields["schema"] = scheme
                toolset = A2AAgentToolset(http_conn_id="agent", **options)
        add_connection("agent", **fields)
        return SimpleNamespace(toolset=toolset, server=server, relay=relay, seen=seen)

    with ExitStack() as stack:
        yield start


def ask(agent, *at_most_once):
    """Make these calls at the same time, each at-most-once or not."""
    prompts = [f"prompt-{len(agent.seen) + n}" for n in range(len(at_most_once))]

    async def main():
        calls = [AgentCall(at_most_once=flag) for flag in at_most_once]
        return await asyncio.gather(*map(Caller(agent.toolset).send, prompts, calls))

    assert asyncio.run(main()) == [f"echo: {prompt}" for prompt in prompts]


def fill_the_pool(agent, size):
    ask(agent, False)  # Without this, botocore's first burst through a proxy makes several pools, and keeps one.
    everyone = threading.Event()
    wanted = len(agent.server.prompts) + size

    async def respond(prompt):
        await until(lambda: everyone.is_set() or len(agent.server.prompts) >= wanted)
        everyone.set()
        return await echo(prompt)

    agent.server.respond = respond
    ask(agent, *[False] * size)


@both_routes
@pytest.mark.parametrize("kind", POOLED | A2A)
def test_the_call_is_sent_once_on_a_new_connection_after_a_silent_drop(rig, kind, proxied):
    agent = rig(kind, proxied=proxied)
    ask(agent, True)  # This one follows the request for a card or a token.
    ask(agent, False)
    for _ in range(2):
        agent.relay.forget()
        ask(agent, True)
    assert [agent.seen[n] for n in (0, 2, 3)] == [0, 0, 0]
    assert (len(agent.seen), len(agent.server.prompts)) == (4, 4)


@both_routes
@pytest.mark.parametrize("kind", ["agentcore", "vertex", "a2a 1.0 JSONRPC streamed"])
def test_the_same_holds_without_tls(rig, kind, proxied):
    agent = rig(kind, proxied=proxied, tls=False)
    for _ in range(3):
        ask(agent, True)
        agent.relay.forget()
    assert (agent.seen, agent.relay.resets) == ([0, 0, 0], 0)


@pytest.mark.parametrize("kind", ONE_OF_EACH[:-1])
def test_any_other_call_meets_the_dropped_connection(rig, kind):
    agent = rig(kind)
    ask(agent, False)
    agent.relay.forget()
    with pytest.raises(Exception) as raised:  # noqa: PT011
        ask(agent, False)
    assert (agent.toolset.classify(raised.value).reached, len(agent.seen)) == (Reached.MAYBE, 1)


@both_routes
@pytest.mark.parametrize("kind", ONE_OF_EACH)
def test_calls_at_the_same_time_each_get_their_own_and_leave_no_more_open(rig, kind, proxied):
    agent = rig(kind, proxied=proxied)
    fill_the_pool(agent, 8)
    before = agent.relay.still_open()
    for _ in range(3):
        agent.relay.forget()
        ask(agent, *[True] * 8)
    assert agent.seen[9:] == [0] * 24
    asyncio.run(until(lambda: agent.relay.still_open() <= before))


@pytest.mark.parametrize("kind", ONE_OF_EACH)
@pytest.mark.parametrize("says", [b"close", b"keep-alive"])
def test_what_the_server_says_of_the_connection_does_not_matter(rig, kind, says):
    agent = rig(kind, headers=[(b"connection", says)])
    for _ in range(3):
        ask(agent, True)
    assert agent.seen == [0, 0, 0]


@both_routes
@pytest.mark.parametrize("kind", ONE_OF_EACH[:-1])
def test_other_calls_keep_reusing_connections(rig, kind, proxied):
    agent = rig(kind, proxied=proxied)
    for at_most_once in (False, False, False, True, False, False):
        ask(agent, at_most_once)
    assert agent.seen == [0, 1, 2, 0, 1, 2]


@both_routes
@pytest.mark.parametrize("kind", ONE_OF_EACH)
def test_the_authorities_are_not_loaded_again(rig, monkeypatch, kind, proxied):
    loads, load = [], ssl.SSLContext.load_verify_locations
    monkeypatch.setattr(ssl.SSLContext, "load_verify_locations", lambda *a, **k: loads.append(a) or load(*a, **k))
    agent = rig(kind, proxied=proxied)
    ask(agent, True)
    first, connections = len(loads), len(agent.relay.links)
    ask(agent, *[True] * 4)
    assert (len(loads), len(agent.relay.links)) == (first, connections + 4)


def test_agentcore_still_checks_the_certificate(rig):
    with trustme.CA().cert_pem.tempfile() as other:
        agent = rig("agentcore", verify=other)
        for _ in range(2):
            with pytest.raises(Exception, match="certificate is not trusted"):
                ask(agent, True)
    assert agent.seen == []


def test_vertex_renews_its_token_on_a_new_connection_too(rig):
    agent = rig("vertex")
    agent.server.token_lifetime = 1
    for _ in range(2):
        ask(agent, True)
        agent.relay.forget()
    assert (agent.server.count("token"), agent.seen) == (2, [0, 0])


def test_a_workflow_makes_its_second_call_after_a_drop(rig):
    agent = rig("agentcore", at_most_once=True)
    idle = FakeAgent("idle", lambda prompt: agent.relay.forget(), replayable=True)
    source = "first = await ask('prompt-1', key='1')\nawait idle('')\n[first, await ask('prompt-2', key='2')]"
    assert Task(source, [agent.toolset, idle]).run() == ["echo: prompt-1", "echo: prompt-2"]
    assert agent.seen == [0, 0]
