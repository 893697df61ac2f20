"""What the Foundry test files share. Each imports the fixtures by name."""

import asyncio
import time

import pytest

from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.calling import Caller
from airflow_managed_agents.toolsets.foundry import FoundryAgentToolset
from tests.support.foundry import AGENT_NAME, FoundryServer, echo

__all__ = ["server", "serving"]

both_protocols = pytest.mark.parametrize("protocol", ["responses", "invocations"])


@pytest.fixture(scope="module")
def serving():
    foundry = FoundryServer()
    with foundry.serving() as (connection, environment):
        yield foundry, connection, environment


@pytest.fixture(autouse=True)
def server(serving, add_connection, monkeypatch):
    """Autouse, so that no test builds a credential that could look beyond loopback."""
    foundry, connection, environment = serving
    foundry.reset()
    foundry.respond, foundry.crash_before_first_event, foundry.token_lifetime = echo, False, 3600
    foundry.endpoint = connection["host"]
    add_connection("azure_ai_agents_default", **connection)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    return foundry


def agent(**options):
    return FoundryAgentToolset(**{"tool_name": "ask", "description": "Answers.", "agent_name": AGENT_NAME, **options})


def answering(answer):
    async def respond(prompt):
        return answer

    return respond


def ask(toolset, prompt="hi", call=None):
    return asyncio.run(Caller(toolset).send(prompt, call or AgentCall()))


def failure_of(toolset, call=None):
    """Make a call that must fail, and return its error and what that means."""
    try:
        answer = ask(toolset, call=call)
    except Exception as error:
        return error, toolset.classify(error)
    pytest.fail(f"The call returned {answer!r}.")


async def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.01)
