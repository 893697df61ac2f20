"""Every row of the error table, through the real hook and botocore, counted at the server."""

import asyncio
import json
import socket
import sys
import traceback

import pytest
import trustme
from botocore.exceptions import ClientError, ConnectionClosedError, EndpointConnectionError
from starlette.responses import Response

from airflow_managed_agents._rig.agentcore_server import GatewayError
from airflow_managed_agents._rig.loopback import serve
from airflow_managed_agents.exceptions import AgentFailed, AgentRejected, Reached, TerminalAgentError
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.calling import Caller
from tests.support.agentcore import JSON, echo, raw, served, toolset
from tests.support.stand_ins import ARN, AgentCoreServer

NO, MAYBE, YES = Reached.NO, Reached.MAYBE, Reached.YES


def fail(agent, error_type, match=None, call=None):
    with pytest.raises(error_type, match=match) as caught:
        asyncio.run(Caller(agent).send("hi", call or AgentCall()))
    return caught.value, agent.classify(caught.value)


@pytest.fixture(scope="module")
def shared():
    """One server and one client for the tables. The connection asks for retries, and must not get them."""
    server, agent = AgentCoreServer(echo), toolset()
    with serve(server.app) as port:
        with pytest.MonkeyPatch.context() as patch:
            fields = server.connection(port)
            fields["extra"]["config_kwargs"] = {"retries": {"max_attempts": 5, "mode": "adaptive"}}
            patch.setenv("AIRFLOW_CONN_AWS", json.dumps(fields))
            patch.setenv("AWS_MAX_ATTEMPTS", "5")
            agent.prepare()
        yield server, agent


@pytest.fixture
def rig(shared):
    shared[0].requests = 0
    return shared


@pytest.mark.parametrize(
    ("status", "code", "words", "error_type", "reached", "text"),
    [
        (400, "ValidationException", "bad", TerminalAgentError, NO, "Check agent_runtime_arn"),
        (401, "UnauthorizedException", "who", TerminalAgentError, NO, "credentials"),
        (403, "AccessDeniedException", "no", TerminalAgentError, NO, "bedrock-agentcore:InvokeAgentRuntime"),
        (404, "ResourceNotFoundException", "gone", TerminalAgentError, NO, "gone.*qualifier"),
        (403, "UnrecognizedClientException", "who", TerminalAgentError, NO, "credentials"),
        (403, "InvalidSignatureException", "sig", TerminalAgentError, NO, "secret key"),
        (400, "ExpiredTokenException", "old", TerminalAgentError, NO, "expired"),
        (302, "", "moved", TerminalAgentError, MAYBE, "proxy"),
        (413, "", "big", AgentRejected, NO, "^too_long:"),
        (408, "", "slow", ClientError, MAYBE, "slow"),
        (500, "InternalServerException", "oops", ClientError, MAYBE, "oops"),
        (503, "ServiceUnavailableException", "down", ClientError, MAYBE, "down"),
        (424, "RuntimeClientError", "Runtime initialization time exceeded", ClientError, NO, "exceeded"),
        (
            424,
            "RuntimeClientError",
            "An error occurred when starting the runtime",
            ClientError,
            MAYBE,
            "start",
        ),
        (424, "RuntimeClientError", "The agent timed out", AgentFailed, MAYBE, "^crashed:.*timed out"),
    ],
)
def test_gateway_errors(rig, status, code, words, error_type, reached, text):
    server, agent = rig
    server.errors.append(GatewayError(status, code, words))
    error, failure = fail(agent, error_type, text, call := AgentCall())
    assert (failure.reached, failure.throttled, server.requests) == (reached, False, 1)
    assert failure.is_outage == (error_type is ClientError)
    assert len(call.request_id) == 36
    if error_type is TerminalAgentError:
        assert str(error).startswith(f"ask (agent {ARN}, connection 'aws')")


@pytest.mark.parametrize(
    ("status", "code", "headers", "wait"),
    [
        (429, "ThrottlingException", {"Retry-After": "7"}, 7),
        (400, "ThrottlingException", {}, None),
        (402, "ServiceQuotaExceededException", {"x-amz-retry-after": "1500"}, 1.5),
        (409, "RetryableConflictException", {}, None),
    ],
)
def test_throttles_did_not_reach_the_agent(rig, status, code, headers, wait):
    server, agent = rig
    server.errors.append(GatewayError(status, code, "later", headers))
    _, failure = fail(agent, ClientError, code)
    assert (failure.throttled, failure.reached, failure.retry_after, server.requests) == (True, NO, wait, 1)


@pytest.mark.parametrize(
    ("status", "error_type", "text"),
    [
        *[(status, TerminalAgentError, "build_payload") for status in (400, 422)],
        *[(status, TerminalAgentError, "refused the caller") for status in (401, 403)],
        *[(status, TerminalAgentError, "POST /invocations") for status in (404, 405)],
        (413, AgentRejected, "^too_long:"),
        (429, ClientError, "429"),
        (500, AgentFailed, "^crashed:"),
        (503, AgentFailed, "^crashed:"),
    ],
)
def test_container_errors_reached_the_agent(rig, monkeypatch, status, error_type, text):
    server, agent = rig
    monkeypatch.setattr(server, "container", raw(JSON, [b"{}"], status=status))
    _, failure = fail(agent, error_type, text)
    assert (failure.reached, server.requests) == (YES, 1)


def test_a_crash_names_its_session_and_request_and_points_to_the_logs(rig, monkeypatch):
    async def crash(prompt):
        raise ValueError("boom")

    server, agent = rig
    monkeypatch.setattr(server, "respond", crash)
    error, _ = fail(agent, AgentFailed, r"Received error \(500\) from runtime", call := AgentCall())
    assert all(part in str(error) for part in (server.sessions[-1], call.request_id, "CloudWatch"))


def test_a_refused_connection_did_not_reach_the_agent(add_connection):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        add_connection("aws", **AgentCoreServer.connection(unused.getsockname()[1]))
        _, failure = fail(toolset(), EndpointConnectionError)
    assert (failure.is_outage, failure.reached) == (True, NO)


def test_a_reset_before_the_status_line_may_have_reached_the_agent(add_connection):
    async def main():
        async def hang_up(reader, writer):
            requests.append(await reader.readuntil(b"}"))
            writer.close()

        async with await asyncio.start_server(hang_up, "127.0.0.1", 0) as listener:
            add_connection("aws", **AgentCoreServer.connection(listener.sockets[0].getsockname()[1]))
            await agent.invoke("hi")

    agent, requests = toolset(), []
    with pytest.raises(ConnectionClosedError) as caught:
        asyncio.run(main())
    assert (agent.classify(caught.value).reached, len(requests)) == (MAYBE, 1)


def test_a_certificate_is_checked_against_verify(add_connection, tmp_path):
    server, authority = AgentCoreServer(echo), trustme.CA()
    authority.cert_pem.write_to_path(bundle := str(tmp_path / "ca.pem"))
    with serve(server.app, authority=authority) as port:
        extra = {"endpoint_url": f"https://127.0.0.1:{port}"}
        add_connection("aws", **server.connection(port) | {"extra": extra})
        _, failure = fail(toolset(), TerminalAgentError, "certificate")
        assert (failure.reached, server.requests) == (NO, 0)
        assert asyncio.run(toolset(verify=bundle).invoke("hi")) == "re: hi"


@pytest.mark.parametrize(
    ("options", "extra", "text"),
    [
        ({"aws_conn_id": "nowhere"}, {}, "'nowhere'.*does not exist"),
        ({"agent_runtime_arn": "{{ var.value.agent }}"}, {}, "must look like arn:"),
        ({"agent_runtime_arn": ARN.replace("us-east-1", "example.org/")}, {}, "must look like arn:"),
        ({"region_name": "not a region"}, {}, "cannot be set up"),
        ({"botocore_config": {"colour": 1}}, {}, "colour.*botocore_config"),
        ({"invoke_agent_runtime_kwargs": {"colour": 1}}, {}, "(?s)colour.*invoke_agent_runtime_kwargs"),
        ({}, {"endpoint_url": "no scheme"}, "cannot be set up"),
        ({}, {"profile_name": "no-such-profile"}, "profile_name"),
    ],
)
def test_bad_settings_are_terminal_and_send_nothing(add_connection, options, extra, text):
    with served(add_connection, **extra) as server:
        _, failure = fail(toolset(**options), TerminalAgentError, text)
    assert (failure.reached, server.requests) == (NO, 0)


def test_no_connection_id_takes_the_machines_credentials(rig, monkeypatch, tmp_path):
    server, agent = rig
    monkeypatch.setenv("AWS_ENDPOINT_URL", agent._client.meta.endpoint_url)
    for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    _, failure = fail(toolset(aws_conn_id=None), TerminalAgentError, "Unable to locate credentials")
    assert (failure.reached, server.requests) == (NO, 0)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy-id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-key")
    assert asyncio.run(toolset(aws_conn_id=None).invoke("hi")) == "re: hi"


@pytest.mark.parametrize(
    ("status", "code", "error_type"), [(403, "AccessDenied", TerminalAgentError), (503, "Down", ClientError)]
)
def test_a_role_that_cannot_be_assumed(add_connection, status, code, error_type):
    xml = f"<ErrorResponse><Error><Code>{code}</Code><Message>no</Message></Error></ErrorResponse>"
    with serve(Response(xml, status)) as port:
        extra = {
            "role_arn": "arn:aws:iam::123456789012:role/caller",
            "service_config": {"sts": {"endpoint_url": f"http://127.0.0.1:{port}"}},
            "config_kwargs": {"retries": {"total_max_attempts": 1}},
        }
        with served(add_connection, **extra) as server:
            _, failure = fail(toolset(), error_type, code)
    assert (failure.reached, server.requests) == (NO, 0)


@pytest.mark.parametrize(("ending", "text"), [("", "signature"), ("\n", "line breaks")])
def test_an_error_that_quotes_the_session_token_is_not_shown(add_connection, ending, text):
    token = "dummy-session-token"
    with served(add_connection, aws_session_token=token + ending) as server:
        server.errors.append(GatewayError(403, "InvalidSignatureException", f"x-amz-security-token:{token}"))
        error, _ = fail(toolset(), TerminalAgentError, text)
    assert token not in "".join(traceback.format_exception(error))


def test_a_missing_extra_names_its_install_line(add_connection, monkeypatch):
    add_connection("aws", conn_type="aws")
    for module in ("airflow.providers.amazon.aws.hooks.bedrock", "botocore.exceptions"):
        monkeypatch.setitem(sys.modules, module, None)
    fail(toolset(), TerminalAgentError, r"pip install 'airflow-provider-managed-agents\[amazon\]'")
