"""The cloud that a token is for, and the end user that a request speaks for."""

import pytest

from airflow_managed_agents.exceptions import Reached, TerminalAgentError
from airflow_managed_agents.toolsets.foundry._identity import token_scope
from tests.support.foundry import error_reply
from tests.support.foundry_fixtures import *  # noqa: F403
from tests.support.foundry_fixtures import agent, ask, both_protocols, failure_of

PUBLIC, GOVERNMENT = "https://ai.azure.com/.default", "https://ai.azure.us/.default"


@pytest.mark.parametrize(
    ("host", "cloud", "scope"),
    [
        ("one.services.ai.azure.com", None, PUBLIC),
        ("one.services.ai.azure.com", "AzureUSGovernment", PUBLIC),
        ("ONE.services.ai.Azure.US:443", None, GOVERNMENT),
        ("one.services.ai.azure.us", "AzurePublicCloud", GOVERNMENT),
        ("azure.us.example.com", None, PUBLIC),
    ],
)
def test_an_azure_host_names_its_cloud(host, cloud, scope):
    assert token_scope(f"https://{host}/api/projects/p.azure.us", cloud) == scope


@pytest.mark.parametrize(("extra", "scope"), [({}, PUBLIC), ({"cloud_environment": "AzureUSGovernment"}, GOVERNMENT)])
def test_behind_a_proxy_the_connection_names_it(server, add_connection, extra, scope):
    add_connection("azure_ai_agents_default", conn_type="azure_ai_agents", host=server.endpoint, extra=extra)
    assert ask(agent()) == "echo: hi"
    assert server.scopes == [scope]


def test_the_user_is_named_in_the_request_and_in_each_poll(server):
    assert ask(agent(user_identity="tenant:ann@example.com", background=True)) == "echo: hi"
    assert server.count("poll")
    for seen in server.requests:
        assert seen.headers["x-ms-user-identity"] == "tenant:ann@example.com"
        assert "x-ms-user-isolation-key" not in seen.headers


@both_protocols
def test_an_isolation_key_is_warned_of_once_and_is_not_sent_as_an_identity(server, protocol, caplog):
    toolset = agent(protocol=protocol, user_isolation_key="team 7")
    assert [ask(toolset), ask(toolset)] == ["echo: hi"] * 2
    assert not [seen for seen in server.requests if "x-ms-user-identity" in seen.headers]
    assert sum("set user_identity" in message for message in caplog.messages) == 1


@pytest.mark.parametrize("user", ["", "a b", "ann\n", "a\r\nx-other: b", "jörg", "a" * 257], ids=lambda u: repr(u[:5]))
def test_a_user_that_foundry_would_refuse_is_found_before_any_request(server, user):
    with pytest.raises(TerminalAgentError, match="user_identity must be") as raised:
        agent(user_identity=user).prepare()
    assert (raised.value.reached, server.requests, server.token_requests) == (Reached.NO, [], 0)


def test_a_403_names_the_permission_to_speak_for_a_user(server):
    server.script(error_reply(403))
    assert "UserIdentityImpersonation" in str(failure_of(agent(user_identity="ann"))[0])
