"""Fixtures for tests of AgentEngineToolset, and one call through it."""

import asyncio

import google.auth
import pytest
from google.auth.exceptions import DefaultCredentialsError

from airflow_managed_agents._rig.loopback import serve
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.calling import Caller
from airflow_managed_agents.toolsets.vertex import AgentEngineToolset
from tests.support.scripted import echo
from tests.support.verdicts import verdict
from tests.support.vertex import VertexServer


@pytest.fixture(scope="module")
def served():
    server = VertexServer()
    with serve(server.app) as port:
        yield server, port


@pytest.fixture
def server(served):
    server, _ = served
    server.reset()
    server.respond, server.token_lifetime = echo, 3600
    return server


@pytest.fixture(autouse=True)
def no_default_credentials(monkeypatch):
    def refuse(**kwargs):
        raise DefaultCredentialsError("None were found.")

    monkeypatch.setattr(google.auth, "default", refuse)


@pytest.fixture
def make(served, server, add_connection):
    add_connection("gcp", **server.connection(served[1]))
    named = {"tool_name": "ask", "description": "Answers.", "gcp_conn_id": "gcp"}
    return lambda **options: AgentEngineToolset(**{**named, **server.arguments(served[1]), **options})


def ask(toolset, prompt="hi", call=None):
    return asyncio.run(Caller(toolset).send(prompt, call or AgentCall()))


def outcome(toolset, call=None, prompt="hi"):
    return verdict(toolset, lambda: ask(toolset, prompt, call))
