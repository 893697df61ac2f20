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

from airflow_managed_agents.exceptions import Reached, TerminalAgentError, TransientAgentError
from airflow_managed_agents.toolsets._http import tokens
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.calling import Caller
from tests.support.cortex import Cortex, consult, event, served, stream

PAT = {"authenticator": "programmatic_access_token"}
EXPIRED = {"code": "390318", "message": "The token has expired."}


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


def issue_tokens(cortex):
    cortex.script["token"] += [JSONResponse({"access_token": f"hush{n}", "expires_in": 600}) for n in (1, 2, 3)]


def test_oauth_token_comes_from_the_private_link_host(cortex, connect):
    issue_tokens(cortex)
    assert consult(connect(refresh_token="r")) == "re: hi"
    assert cortex.tokens == [("hush1", "OAUTH")]


@pytest.mark.parametrize("status", [200, 401, 403])
@pytest.mark.parametrize("kind", ["run", "new thread"])
def test_token_that_expired_early_is_renewed_and_the_request_sent_again(cortex, oauth, kind, status):
    issue_tokens(cortex)
    cortex.script[kind].append(JSONResponse(EXPIRED, status, {"X-Snowflake-Request-ID": "refused"}))
    assert consult(oauth, call=(call := AgentCall(durable=True, at_most_once=True))) == "re: hi"
    assert (cortex.count(kind), cortex.count("token"), cortex.prompts) == (2, 2, ["hi"])
    assert (cortex.tokens[-1], len(call.request_id)) == (("hush2", "OAUTH"), 36)


def test_token_is_renewed_while_a_run_is_collected(cortex, oauth):
    issue_tokens(cortex)
    consult(oauth, call=(call := AgentCall(durable=True)))
    cortex.script["attach"].append(JSONResponse(EXPIRED))
    assert consult(oauth, call=call) == "re: hi"
    assert (cortex.count("attach"), cortex.count("token"), cortex.prompts) == (2, 2, ["hi"])


@pytest.mark.parametrize("status", [200, 401])
def test_token_is_renewed_only_once(cortex, oauth, status):
    issue_tokens(cortex)
    cortex.script["run"] += [JSONResponse({"error_code": 390318, "message": "hush2 has expired"}, status)] * 3
    with pytest.raises(TerminalAgentError, match=r"has expired.*Check the connection's token") as caught:
        consult(oauth)
    assert (caught.value.reached, cortex.count("run"), cortex.count("token")) == (Reached.NO, 2, 2)
    assert "hush2" not in "".join(traceback.format_exception(caught.value))


def test_calls_that_are_refused_together_share_one_new_token(cortex, oauth):
    async def expired(scope, receive, send):
        await barrier.wait()
        await JSONResponse(EXPIRED, 401)(scope, receive, send)

    async def fan_out():
        return await asyncio.gather(*(Caller(oauth).send("hi", AgentCall()) for _ in range(10)))

    barrier = asyncio.Barrier(10)
    issue_tokens(cortex)
    cortex.script["run"] += [expired] * 10
    assert asyncio.run(fan_out()) == ["re: hi"] * 10
    assert (cortex.count("token"), len(cortex.prompts)) == (2, 10)


def test_refused_pat_is_sent_again_only_if_it_has_been_replaced(cortex, connect):
    cortex.script["run"] += [JSONResponse(EXPIRED)] * 2
    with pytest.raises(TerminalAgentError, match="must be replaced"):
        consult(toolset := connect("old-pat", **PAT))
    assert cortex.count("run") == 1
    connect("new-pat", **PAT)
    assert consult(toolset) == "re: hi"
    assert cortex.tokens == [("new-pat", "PROGRAMMATIC_ACCESS_TOKEN")]


def test_renewal_that_meets_an_outage_has_not_reached_the_agent(cortex, oauth):
    cortex.script["token"].append(JSONResponse({"access_token": "hush", "expires_in": 600}))
    cortex.refuse("token", 503, times=3)
    cortex.script["run"].append(JSONResponse(EXPIRED))
    with pytest.raises(requests.HTTPError) as caught:
        consult(oauth)
    failure = oauth.classify(caught.value)
    assert (failure.is_outage, failure.reached, cortex.count("run")) == (True, Reached.NO, 1)


def test_token_that_expires_within_a_run_is_an_outage_and_nothing_is_sent_again(cortex, oauth):
    issue_tokens(cortex)
    cortex.script["run"].append(stream(event("error", EXPIRED)))
    with pytest.raises(TransientAgentError, match="390318") as caught:
        consult(oauth)
    assert (caught.value.reached, cortex.count("run")) == (Reached.YES, 1)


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
        ({"refresh_token": "r", "region": "eu.aws"}, "acme-data-eu.eu.aws.snowflakecomputing.com/oauth/token-request"),
        ({"refresh_token": "r", "host": "a.privatelink.example"}, "a.privatelink.example/oauth/token-request"),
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
