"""An A2A agent on AgentCore Runtime, on loopback: AWS's own ``build_a2a_app``, once for each session."""

import json
import uuid
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

from bedrock_agentcore.runtime.a2a import build_a2a_app
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from tests.support.a2a_agent import HANDLERS, KINDS, A2AServer, Executor, Seen, error_reply, reread

SESSION = "x-amzn-bedrock-agentcore-runtime-session-id"
RUNTIME = "runtimes/" + quote("arn:aws:bedrock-agentcore:eu-west-1:123456789012:runtime/analyst-abc", safe="")
ENDPOINT = f"{RUNTIME}/invocations"


def aws_error(status, kind):
    return error_reply(status, kind, {"x-amzn-ErrorType": kind, "x-amzn-RequestId": "request-7"})


class _Machine:
    """What the executor sees of the server, but with a memory of its own."""

    def __init__(self, server):
        self._server, self.contexts = server, defaultdict(list)

    def __getattr__(self, name):
        return getattr(self._server, name)


class A2ARuntime(A2AServer):
    """Takes the bearer token or a signature. It also plays STS, at ``/``, and a proxy for itself, at ``/proxy``."""

    def reset(self):
        super().reset()
        #: The app of each live session, by qualifier and id.
        self.sessions = {}
        self.quota = None
        self.card_has_url = True
        self.keys = {"DUMMYKEY": Credentials("DUMMYKEY", "dummy-secret-key")}
        self.role_lifetime = timedelta(hours=1)

    async def _gateway(self, scope, receive, send):
        request = Request(scope, receive)
        raw, path = await request.body(), scope["raw_path"].decode()
        base = next((base for base in (f"/{ENDPOINT}", "/proxy") if path.startswith(base)), None)
        body = json.loads(raw or "{}") if base else raw
        if base:
            kind = "card" if request.method == "GET" else KINDS.get(body.get("method"), "run")
        else:
            kind = {"/": "sts", f"/{RUNTIME}/stopruntimesession": "stop"}[path]
        self.requests.append(Seen(kind, f"{path}?{request.url.query}", dict(request.headers), body))
        session = request.headers.get(SESSION) or str(uuid.uuid4())
        key = (request.query_params.get("qualifier", "DEFAULT"), session)
        if self._scripted[kind]:
            app = self._scripted[kind].popleft()
        elif kind == "sts":
            app = self._assume_role()
        elif not self._admits(request, path, raw):
            app = aws_error(403, "AccessDeniedException")
        elif len(session) < 33:
            app = aws_error(400, "ValidationException")
        elif kind == "stop":
            app = JSONResponse({}) if self.sessions.pop(key, None) else aws_error(404, "ResourceNotFoundException")
        elif key not in self.sessions and len(self.sessions) == self.quota:
            app = aws_error(402, "ServiceQuotaExceededException")
        else:
            if key not in self.sessions:
                url = f"http://{request.url.netloc}{base}/" if self.card_has_url else None
                self.sessions[key] = build_a2a_app(Executor(_Machine(self)), runtime_url=url)
                HANDLERS.append(self.sessions[key])
            app, scope = self.sessions[key], {**scope, "path": path.removeprefix(base) or "/"}

        async def send_with_session(message):
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (SESSION.encode(), session.encode())]
            await send(message)

        await app(scope, reread(raw, receive), send_with_session)

    def _admits(self, request, path, raw):
        """A signature is worked out again from what arrived."""
        scheme, _, rest = request.headers.get("authorization", "").partition(" ")
        if scheme != "AWS4-HMAC-SHA256":
            return rest == self.token
        fields = dict(field.split("=") for field in rest.split(", "))
        key, _, region, service, _ = fields["Credential"].split("/")
        credentials = self.keys.get(key)
        if not credentials or request.headers.get("x-amz-security-token") != credentials.token:
            return False
        headers = {name: request.headers[name] for name in fields["SignedHeaders"].split(";")}
        url = f"http://{request.url.netloc}{path}"
        arrived = AWSRequest(request.method, url, headers, raw, dict(request.query_params))
        arrived.context["timestamp"] = request.headers["x-amz-date"]
        auth = SigV4Auth(credentials, "bedrock-agentcore", "eu-west-1")
        signature = auth.signature(auth.string_to_sign(arrived, auth.canonical_request(arrived)), arrived)
        return (fields["Signature"], region, service) == (signature, "eu-west-1", "bedrock-agentcore")

    def _assume_role(self):
        """Only the newest key is valid."""
        key = f"DUMMYROLE{self.count('sts')}"
        self.keys = {key: (new := Credentials(key, f"dummy-secret-{key}", f"dummy-session-token-{key}"))}
        expiry = (datetime.now(UTC) + self.role_lifetime).isoformat()
        return Response(
            f"<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>{key}</AccessKeyId>"
            f"<SecretAccessKey>{new.secret_key}</SecretAccessKey><SessionToken>{new.token}</SessionToken>"
            f"<Expiration>{expiry}</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>"
        )
