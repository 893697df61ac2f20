"""AgentEngineToolset on Google's own ``AdkApp`` and client, which are so slow to import that one worker does."""

# ruff: noqa: F811  The fixtures are imported.

import asyncio

import pytest
from google.adk.agents import LlmAgent
from google.oauth2.credentials import Credentials

from airflow_managed_agents.exceptions import Reached
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.vertex._client import engine_url
from tests.support.vertex_fixtures import ask, make, no_default_credentials, outcome, served, server  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("vertex-sdk")]


@pytest.fixture
def app(server, monkeypatch):
    from agentplatform.frameworks.adk import AdkApp

    for name in ("GOOGLE_GENAI_USE_VERTEXAI", "ADK_CAPTURE_MESSAGE_CONTENT_IN_SPANS"):
        monkeypatch.setenv(name, "")  # So that what set_up sets is undone.
    server.adk = AdkApp(agent=LlmAgent(name="analyst", model=server.model))
    server.adk.set_up()
    return server.adk


def test_a_conversation_with_a_file_until_its_session_is_deleted(server, make, app):
    toolset = make(adk=True)
    ask(toolset, "one", first := AgentCall(in_conversation=True))
    second = AgentCall(in_conversation=True, handle=first.handle, files=("gs://claims/a.pdf",))
    assert ask(toolset, "two", second) == "echo: two"
    assert server.histories == [[], ["one", "echo: one"]]
    assert server.files == [("gs://claims/a.pdf", "application/pdf")]

    asyncio.run(app.async_delete_session(user_id="airflow", session_id=first.handle))
    error, *found = outcome(toolset, AgentCall(in_conversation=True, handle=first.handle))
    assert found == ["terminal", Reached.NO]
    assert "session is gone" in str(error)
    assert server.count() == 2


@pytest.mark.parametrize("location", ["us", "eu", "global", "europe-west4"])
def test_the_host_is_the_one_that_googles_client_builds(location):
    from agentplatform import Client

    client = Client(project="p", location=location, credentials=Credentials("dummy"))
    assert engine_url("p", location, "42", None).startswith(f"{client._api_client._http_options.base_url}v1/")
