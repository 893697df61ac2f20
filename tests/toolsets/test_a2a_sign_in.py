"""A2A credentials from the hooks of the Amazon, Azure and Google providers, against token services on loopback."""

import asyncio
import sys
import time
from datetime import timedelta
from types import SimpleNamespace
from urllib.parse import parse_qs

import httpx
import jwt
import pytest
import trustme
from airflow.providers.microsoft.azure.hooks import base_azure
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from google.auth import compute_engine, impersonated_credentials
from google.auth.credentials import AnonymousCredentials
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from airflow_managed_agents import Workflow
from airflow_managed_agents._rig.loopback import serve
from airflow_managed_agents.exceptions import Reached, TerminalAgentError
from airflow_managed_agents.toolsets.a2a._sign_in import amazon, azure, google
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.calling import Caller
from tests.support.a2a_agent import A2AServer, error_reply
from tests.support.a2a_fixtures import ask, gateway, make, outcome, port
from tests.support.a2a_runtime import ENDPOINT, A2ARuntime
from tests.support.scripted import ScriptedServer

__all__ = ["gateway", "make", "port"]

NO_PASSWORD = {"password": None}
# For this tenant alone, MSAL does not ask Microsoft's own host whether it knows the authority.
TENANT = "adfs"


def sts_error(status, code):
    return Response(f"<ErrorResponse><Error><Code>{code}</Code><Message>No.</Message></Error></ErrorResponse>", status)


class TestAws:
    @pytest.fixture
    def server(self, gateway):
        gateway[0]["server"] = A2ARuntime()
        return gateway[0]["server"]

    @pytest.fixture
    def signed(self, make, port, add_connection, monkeypatch):
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")

        def signed(role=False, secret="dummy-secret-key", query="", **options):
            extra = {"service_config": {"sts": {"endpoint_url": f"http://127.0.0.1:{port}"}}}
            extra |= {"role_arn": "arn:aws:iam::123456789012:role/caller"} if role else {}
            add_connection("cloud", conn_type="aws", login="DUMMYKEY", password=secret, extra=extra)
            return make(NO_PASSWORD, endpoint=ENDPOINT + query, auth_conn_id="cloud", **options)

        return signed

    def test_every_request_is_signed(self, server, signed):
        toolset = signed(query="?qualifier=prod&note=a b/c", background=True, replayable=True)
        assert Workflow('await ask("Größe?")', toolsets=[toolset]).run_sync({}) == "echo: Größe?"
        assert ({seen.kind for seen in server.requests}, server.sessions) == ({"card", "run", "poll", "stop"}, {})
        assert outcome(signed(secret="dummy-wrong-key"))[1:] == ("terminal", Reached.NO)

    @pytest.mark.parametrize(("minutes", "renewed"), [(60, False), (5, True)])
    def test_a_role_is_assumed_again_only_when_it_is_due(self, server, signed, minutes, renewed):
        server.role_lifetime, toolset = timedelta(minutes=minutes), signed(role=True)
        assert [ask(toolset), ask(toolset)] == ["echo: hi"] * 2
        assert (server.count("sts") > 1, server.count()) == (renewed, 2)

    def test_a_roles_token_is_masked(self, server, signed):
        server.script(error_reply(403, "x-amz-security-token:dummy-session-token-DUMMYROLE1"))
        assert "x-amz-security-token:***" in str(outcome(signed(role=True))[0])

    @pytest.mark.parametrize(
        ("status", "code", "meaning"),
        [(403, "AccessDenied", "terminal"), (400, "Throttling", "transient"), (503, "Unavailable", "transient")],
    )
    def test_a_role_that_cannot_be_assumed(self, server, signed, status, code, meaning):
        server.script(sts_error(status, code), kind="sts")
        error, *found = outcome(signed(role=True))
        assert (found, len(server.requests)) == ([meaning, Reached.NO], 1)
        assert "auth_conn_id 'cloud'" in str(error)


class TokenService(ScriptedServer):
    """Plays Entra and Google. The agent takes only the newest token."""

    def __init__(self, agent):
        self.agent, self.lifetime = agent, 3600
        self.reset()

    async def _gateway(self, scope, receive, send):
        await (await self._reply_to(Request(scope, receive)))(scope, receive, send)

    async def _reply_to(self, request):
        if request.method == "GET":
            base = f"https://{request.url.netloc}/{TENANT}"
            return JSONResponse({"authorization_endpoint": f"{base}/authorize", "token_endpoint": f"{base}/token"})
        form = {name: value for name, [value] in parse_qs((await request.body()).decode()).items()}
        if "assertion" in form:
            form = jwt.decode(form["assertion"], options={"verify_signature": False})
        self.requests.append(form)
        if self._scripted["token"]:
            return self._scripted["token"].popleft()
        claims = {"exp": int(time.time()) + self.lifetime, "n": len(self.requests)}
        self.agent.token = jwt.encode(claims, "dummy" * 8)
        field = "id_token" if "target_audience" in form else "access_token"
        return JSONResponse({field: self.agent.token, "token_type": "Bearer", "expires_in": self.lifetime})


@pytest.fixture
def server(gateway):
    gateway[0]["server"] = A2AServer()
    return gateway[0]["server"]


@pytest.fixture
def tokens(server, tmp_path, monkeypatch):
    (authority := trustme.CA()).cert_pem.write_to_path(bundle := str(tmp_path / "ca.pem"))
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", bundle)
    with serve((service := TokenService(server)).app, authority=authority) as token_port:
        service.url = f"https://127.0.0.1:{token_port}"
        yield service


@pytest.fixture(scope="module")
def private_key():
    key = rsa.generate_private_key(public_exponent=65537, key_size=2048)
    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return pem.decode()


#: What each way of signing in must ask its token service for.
WAYS = {
    "azure secret": ("scope", "api://claims/.default"),
    "azure worker": ("scope", "api://claims/.default"),
    "google access": ("scope", "https://www.googleapis.com/auth/cloud-platform"),
    "google id": ("target_audience", "api://claims"),
}


@pytest.fixture(params=WAYS)
def way(request):
    return request.param


@pytest.fixture
def signed(way, tokens, make, add_connection, monkeypatch, private_key):
    if way == "azure secret":
        monkeypatch.setitem(base_azure._AZURE_CLOUD_ENVIRONMENTS["AzurePublicCloud"], "authority", tokens.url)
        add_connection("cloud", conn_type="azure", login="dummy", password="dummy-secret", extra={"tenantId": TENANT})
    elif way == "azure worker":
        settings = {"AUTHORITY_HOST": tokens.url, "TENANT_ID": TENANT, "CLIENT_ID": "dummy", "CLIENT_SECRET": "dummy"}
        for name, value in settings.items():
            monkeypatch.setenv(f"AZURE_{name}", value)
        add_connection("cloud", conn_type="azure_ai_agents")
    else:
        key = {"type": "service_account", "client_email": "airflow@p.invalid", "private_key": private_key}
        extra = {"keyfile_dict": {**key, "token_uri": f"{tokens.url}/token"}}
        add_connection("cloud", conn_type="google_cloud_platform", extra=extra)
    audience = None if way == "google access" else "api://claims"
    return lambda **options: make(NO_PASSWORD, auth_conn_id="cloud", audience=audience, **options)


def test_calls_share_one_token(server, tokens, signed, way):
    async def fan_out(toolset):
        return await asyncio.gather(*[Caller(toolset).send("hi", AgentCall()) for _ in range(5)])

    assert asyncio.run(fan_out(signed(background=True))) == ["echo: hi"] * 5
    field, value = WAYS[way]
    assert [form[field] for form in tokens.requests] == [value]
    assert {seen.headers["authorization"] for seen in server.requests} == {f"Bearer {server.token}"}


def test_a_token_that_has_expired_is_renewed(server, tokens, signed):
    tokens.lifetime, toolset = 0, signed()
    assert [ask(toolset), ask(toolset)] == ["echo: hi"] * 2
    assert len({seen.headers["authorization"] for seen in server.requests if seen.kind == "run"}) == 2


def test_a_refused_token_is_masked_and_the_message_is_not_resent(server, signed):
    ask(toolset := signed())
    server.script(error_reply(401, f"{server.token} is not welcome"))
    error, *found = outcome(toolset)
    assert (found, server.count()) == (["terminal", Reached.NO], 2)
    assert "*** is not welcome" in str(error)


@pytest.mark.parametrize(
    ("status", "code", "meaning"), [(400, "invalid_client", "terminal"), (400, "temporarily_unavailable", "transient")]
)
def test_with_no_token_nothing_is_sent(server, tokens, signed, status, code, meaning):
    tokens.script(*[JSONResponse({"error": code, "error_description": code}, status)] * 5, kind="token")
    assert (outcome(signed())[1:], server.requests) == ((meaning, Reached.NO), [])


@pytest.mark.parametrize("way", ["google access"])
def test_a_poll_rides_out_an_outage_of_the_token_service(server, tokens, signed):
    async def respond(prompt):
        # Google's library itself tries three times.
        tokens.script(*[JSONResponse({"error": "temporarily_unavailable"}, 503)] * 3, kind="token")
        return "done"

    server.respond, tokens.lifetime = respond, 0
    assert (ask(signed(background=True)), server.count(), list(tokens._scripted["token"])) == ("done", 1, [])


def test_tokens_go_to_the_agents_origin_only(server, signed):
    other = A2AServer()
    with serve(other.app) as other_port:
        server.advertised_url = f"http://127.0.0.1:{other_port}/"
        assert outcome(signed())[1:] == ("terminal", Reached.NO)
        server.script(error_reply(307, headers={"location": server.advertised_url}))
        assert outcome(signed(use_card_url=False))[1] == "terminal"
    assert other.requests == []


@pytest.mark.parametrize(
    ("agent", "cloud", "audience", "words"),
    [
        (NO_PASSWORD, None, None, "auth_conn_id 'cloud' does not exist"),
        (NO_PASSWORD, {"conn_type": "postgres"}, None, "has the type 'postgres'"),
        ({}, {"conn_type": "aws"}, None, "must have no login, password"),
        ({**NO_PASSWORD, "host": "127.0.0.2"}, {"conn_type": "aws"}, None, "must use https"),
        (NO_PASSWORD, {"conn_type": "aws", "login": "DUMMYKEY", "password": "dummy-key"}, None, "Set region_name"),
        (NO_PASSWORD, {"conn_type": "azure"}, None, "needs an audience"),
        (NO_PASSWORD, {"conn_type": "azure", "login": "dummy", "password": "dummy-key"}, "api://a", "and tenantId"),
        (NO_PASSWORD, {"conn_type": "google_cloud_platform", "extra": {"keyfile_dict": "{"}}, None, "Invalid key"),
    ],
)
def test_a_bad_setting_is_named_before_any_request(server, make, add_connection, agent, cloud, audience, words):
    if cloud:
        add_connection("cloud", **cloud)
    with pytest.raises(TerminalAgentError, match=words):
        make(agent, auth_conn_id="cloud", audience=audience).prepare()
    assert server.requests == []


def test_a_missing_provider_names_its_extra(make, add_connection, monkeypatch):
    monkeypatch.delitem(sys.modules, amazon.__name__)
    monkeypatch.setitem(sys.modules, "airflow.providers.amazon.aws.hooks.base_aws", None)
    with pytest.raises(TerminalAgentError, match=r"pip install .*\[amazon\]"):
        make(NO_PASSWORD, auth_conn_id=add_connection("cloud", conn_type="aws")).prepare()


@pytest.mark.parametrize(
    ("read", "host", "expected"),
    [
        (amazon.scope_of, "bedrock-agentcore.us-gov-west-1.amazonaws.com", ("bedrock-agentcore", "us-gov-west-1")),
        (amazon.scope_of, "a1.execute-api.eu-west-1.amazonaws.com", ("execute-api", "eu-west-1")),
        (amazon.scope_of, "a1.lambda-url.us-east-2.on.aws", ("lambda", "us-east-2")),
        (lambda url: azure.scope_of(url, None), "a.services.ai.azure.com", "https://ai.azure.com/.default"),
        (lambda url: azure.scope_of(url, None), "a.services.ai.azure.us", "https://ai.azure.us/.default"),
        (lambda url: azure.scope_of(url, "api://a/.default"), "a.services.ai.azure.com", "api://a/.default"),
        (lambda url: google.audience_of(url, None), "a-1.europe-west1.run.app", "https://a-1.europe-west1.run.app"),
        (lambda url: google.audience_of(url, None), "us-central1-aiplatform.googleapis.com", None),
    ],
)
def test_the_host_says_whom_the_credentials_are_for(read, host, expected):
    assert read(httpx.URL(f"https://{host}/a2a")) == expected


def test_which_google_identities_have_id_tokens(monkeypatch):
    asked = []
    monkeypatch.setattr(compute_engine, "IDTokenCredentials", lambda *args, **options: asked.append((args, options)))
    google.id_credentials(compute_engine.Credentials(), "api://a", "send")
    assert asked == [(("send", "api://a"), {"use_metadata_identity_endpoint": True})]
    borrowed = impersonated_credentials.Credentials(AnonymousCredentials(), "caller@p.invalid", [])
    assert isinstance(google.id_credentials(borrowed, "api://a", None), impersonated_credentials.IDTokenCredentials)
    with pytest.raises(TerminalAgentError, match="impersonation_chain"):
        google.id_credentials(SimpleNamespace(), "api://a", None)
