"""The address and the tokens that a Snowflake connection gives."""

import asyncio
import logging
import traceback
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import jwt
import pytest
import requests
from airflow.providers.snowflake.hooks import snowflake as hook_module
from airflow.providers.snowflake.utils import sql_api_generate_jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from starlette.responses import JSONResponse

from airflow_managed_agents.exceptions import Reached, TerminalAgentError
from airflow_managed_agents.toolsets._http import tokens
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.calling import Caller
from tests.support.cortex import Cortex, consult, served

PAT = {"authenticator": "programmatic_access_token"}


@pytest.fixture
def cortex(monkeypatch):
    monkeypatch.setattr(hook_module._SnowflakeOAuthManager.request_oauth_token.retry, "sleep", lambda _: None)
    with served(monkeypatch) as server:
        server.tokens = []
        server.accepts = lambda *token: not server.tokens.append(token)
        yield server


@pytest.fixture
def connect(cortex, add_connection):
    def connect(password="client-secret", **extra):
        extra = {"account": "acme", "host": f"127.0.0.1:{cortex.port}", **extra}
        add_connection("sf", conn_type="snowflake", login="ann", password=password, extra=extra)
        return cortex.toolset()

    return connect


@pytest.fixture
def oauth(cortex, connect):
    endpoint = f"https://127.0.0.1:{cortex.port}/oauth/token-request"
    return connect(authenticator="oauth", grant_type="client_credentials", token_endpoint=endpoint)


@pytest.fixture
def clock(monkeypatch):
    """Moves the time that the provider and the toolset see."""
    clock = SimpleNamespace(seconds=0)

    class Moved(datetime):
        @classmethod
        def now(cls, tz=UTC):
            return datetime.now(tz) + timedelta(seconds=clock.seconds)

    monkeypatch.setattr(sql_api_generate_jwt, "datetime", Moved)
    monkeypatch.setattr(hook_module, "timezone", SimpleNamespace(utcnow=Moved.now))
    monkeypatch.setattr(tokens, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    return clock


def ask_at(toolset, clock, *moments):
    for clock.seconds in moments:
        assert consult(toolset) == "re: hi"


def test_oauth_token_is_kept_renewed_masked_and_never_logged(cortex, oauth, clock, caplog, monkeypatch):
    monkeypatch.setattr(tokens, "mask_secret", (masked := []).append)
    caplog.set_level(logging.DEBUG)
    cortex.script["token"] += [JSONResponse({"access_token": f"hush{n}", "expires_in": 60}) for n in (1, 2)]
    ask_at(oauth, clock, 0, 1, 120)
    assert cortex.tokens == [("hush1", "OAUTH"), ("hush1", "OAUTH"), ("hush2", "OAUTH")]
    assert masked == ["hush1", "hush2"]
    assert "hush" not in caplog.text


def test_jwt_is_signed_once_and_renewed(cortex, connect, clock, caplog):
    caplog.set_level(logging.DEBUG)
    key = rsa.generate_private_key(65537, 2048)
    pem = key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"passphrase"),
    )
    ask_at(connect("passphrase", private_key_content=pem.decode()), clock, 0, 120, 3600)
    (first, kind), (second, _), (third, _) = cortex.tokens
    assert (kind, first == second, first == third) == ("KEYPAIR_JWT", True, False)
    assert jwt.decode(third, key.public_key(), ["RS256"], options={"verify_iat": False})["sub"] == "ACME.ANN"
    assert first not in caplog.text


def test_azure_token_is_not_fetched_per_call(cortex, connect, clock, monkeypatch):
    fetch = lambda self, conn_id: f"{conn_id}-{clock.seconds}"  # noqa: E731
    monkeypatch.setattr(hook_module.SnowflakeHook, "get_azure_oauth_token", fetch)
    ask_at(connect(authenticator="oauth", azure_conn_id="entra"), clock, 0, 1, 120)
    assert cortex.tokens == [("entra-0", "OAUTH"), ("entra-0", "OAUTH"), ("entra-120", "OAUTH")]


def test_missing_azure_connection_is_terminal(connect):
    with pytest.raises(TerminalAgentError, match="absent"):
        consult(connect(authenticator="oauth", azure_conn_id="absent"))


def test_expired_pat_is_one_terminal_error(cortex, connect):
    consult(toolset := connect("the-pat\n", **PAT))
    assert cortex.tokens == [("the-pat", "PROGRAMMATIC_ACCESS_TOKEN")]
    cortex.accepts = lambda *token: False
    with pytest.raises(TerminalAgentError, match="must be replaced"):
        consult(toolset)
    assert cortex.run_requests == 2


@pytest.mark.parametrize(("status", "body"), [(400, b'{"error": "invalid_client"}'), (200, b"{}"), (200, b"<p>")])
def test_refused_token_request_is_terminal(cortex, oauth, status, body):
    cortex.refuse("token", status, body=body)
    with pytest.raises(TerminalAgentError, match="No token") as caught:
        consult(oauth)
    assert (caught.value.reached, cortex.count("token"), cortex.count("run")) == (Reached.NO, 1, 0)
    assert "client-secret" not in "".join(traceback.format_exception(caught.value))


def test_token_endpoint_that_is_down_is_transient_and_not_asked_by_each_call(cortex, oauth):
    async def slowly_down(scope, receive, send):
        await asyncio.sleep(0.2)
        await JSONResponse({}, 503)(scope, receive, send)

    async def fan_out():
        calls = (Caller(oauth).send("hi", AgentCall()) for _ in range(20))
        return await asyncio.gather(*calls, return_exceptions=True)

    cortex.script["token"] += [slowly_down] * 60
    oauth.prepare()
    for error in asyncio.run(fan_out()):
        assert isinstance(error, requests.HTTPError)
        assert (oauth.classify(error).is_outage, oauth.classify(error).reached) == (True, Reached.NO)
    assert cortex.count("token") < 20
    cortex.script["token"].appendleft(JSONResponse({"access_token": "back", "expires_in": 600}))
    assert consult(oauth) == "re: hi"


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({}, "needs a programmatic access token"),
        ({"workload_identity_provider": "AWS"}, "Workload identity"),
        ({"password": "", **PAT}, "password field"),
        ({"password": "hush\nhush", **PAT}, "line break"),
        ({"private_key_content": "bm90IGEga2V5"}, "cannot be used"),
        ({"host": "https://127.0.0.1", **PAT}, "bare host"),
        ({"host": "", "account": "", **PAT}, "'account'"),
        ({"host": "", "account": "127.0.0.1/", **PAT}, "Invalid Snowflake account"),
    ],
)
def test_unusable_connection_is_found_before_any_request(cortex, connect, fields, says):
    with pytest.raises(TerminalAgentError, match=says) as caught:
        connect(**fields).prepare()
    assert "hush" not in "".join(traceback.format_exception(caught.value))
    assert not cortex.seen


@pytest.mark.parametrize(
    ("extra", "url"),
    [
        (PAT, "acme-data-eu.snowflakecomputing.com/api/v2/databases/"),
        ({"region": "us-east-2.aws", **PAT}, "acme-data-eu.us-east-2.aws.snowflakecomputing.com/api/"),
        ({"host": "acme_eu.privatelink.example", **PAT}, "acme_eu.privatelink.example/api/"),
        ({"refresh_token": "r"}, "acme-data-eu.snowflakecomputing.com/oauth/token-request"),
    ],
)
def test_derived_host_has_no_underscore_and_an_explicit_one_stays(add_connection, monkeypatch, extra, url):
    def intercept(self, request, verify, **options):
        sent.append((request.url, verify))
        raise ConnectionRefusedError

    sent = []
    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", intercept)
    add_connection("sf", conn_type="snowflake", login="x", password="x", extra={"account": "acme-data_eu", **extra})
    with pytest.raises(ConnectionRefusedError):
        consult(Cortex().toolset())
    assert sent[0][0].startswith(f"https://{url}")
    assert sent[0][1]
