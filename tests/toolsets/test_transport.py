import socket
import ssl
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import httpx
import httpx2
import pytest
import requests
import trustme
from starlette.applications import Starlette
from starlette.responses import JSONResponse, RedirectResponse
from starlette.routing import Route

from airflow_managed_agents._rig.loopback import serve
from airflow_managed_agents.exceptions import TerminalAgentError
from airflow_managed_agents.toolsets._http.session import pooled_session
from airflow_managed_agents.toolsets._http.transport import classify_transport
from airflow_managed_agents.toolsets.failures import Bucket, Reached

OK = b"HTTP/1.1 200 OK\r\n"
RESET, SILENCE = object(), object()


@pytest.fixture(params=[pooled_session, requests.Session, httpx.Client, httpx2.Client])
def client(request):
    with request.param() as client:
        yield client


@contextmanager
def raw_server(*replies):
    """Answer the requests of one connection with these bytes, then close it."""
    done = threading.Event()

    def run():
        with suppress(OSError), listener.accept()[0] as connection:
            for reply in replies:
                connection.recv(65536)
                if reply is RESET:
                    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                elif reply is SILENCE:
                    done.wait()
                else:
                    connection.sendall(reply)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=run, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        done.set()


@pytest.fixture
def refusing():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


def error_of(client, url, timeout=5, **options):
    try:
        client.post(url, timeout=timeout, **options)
    except Exception as error:
        return error
    pytest.fail("The request succeeded.")


def verdict(error):
    failure = classify_transport(error)
    return failure.bucket, failure.reached


def test_refused_connection_was_not_sent(client, refusing):
    assert verdict(error_of(client, refusing)) == (Bucket.TRANSIENT, Reached.NO)


def test_dns_failure_was_not_sent(client, refusing, monkeypatch):
    def unknown(*args, **kwargs):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    assert verdict(error_of(client, refusing)) == (Bucket.TRANSIENT, Reached.NO)


def test_connect_timeout_was_not_sent(client, refusing, monkeypatch):
    def time_out(self, address):
        raise TimeoutError("timed out")

    monkeypatch.setattr(socket.socket, "connect", time_out)
    assert verdict(error_of(client, refusing)) == (Bucket.TRANSIENT, Reached.NO)


@pytest.mark.parametrize(
    ("reply", "bucket", "reached"),
    [
        (RESET, Bucket.TRANSIENT, Reached.MAYBE),
        (b"", Bucket.TRANSIENT, Reached.MAYBE),
        (SILENCE, Bucket.TRANSIENT, Reached.MAYBE),
        (OK + b"Content-Length: 9\r\n\r\nhalf", Bucket.TRANSIENT, Reached.YES),
        (OK + b"Transfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n", Bucket.TRANSIENT, Reached.YES),
        (OK + b"Content-Encoding: gzip\r\nContent-Length: 4\r\n\r\ntext", Bucket.TERMINAL, Reached.YES),
    ],
    ids=["reset", "closed", "silent", "short body", "no last chunk", "not gzip"],
)
def test_failure_after_sending(client, reply, bucket, reached):
    with raw_server(reply) as url:
        assert verdict(error_of(client, url, timeout=0.1 if reply is SILENCE else 5)) == (bucket, reached)


def test_bad_header_in_the_reply_is_not_taken_for_one_in_the_request(client):
    with raw_server(OK + b"Content-Length: 1, 2\r\n\r\nxx") as url:
        assert verdict(error_of(client, url))[1] is not Reached.NO


@pytest.mark.parametrize("ending", [RESET, b""], ids=["reset", "closed"])
def test_reused_connection_that_dies_may_have_reached_the_agent(client, ending):
    with raw_server(OK + b"Content-Length: 0\r\n\r\n", ending) as url:
        assert client.post(url, timeout=5).status_code == 200
        assert verdict(error_of(client, url)) == (Bucket.TRANSIENT, Reached.MAYBE)


@pytest.mark.parametrize("url", ["127.0.0.1/run", "gopher://127.0.0.1", "http://127.0.0.1:port"])
def test_bad_url_is_terminal(client, url):
    assert verdict(error_of(client, url)) == (Bucket.TERMINAL, Reached.NO)


def test_bad_header_is_terminal_and_not_quoted(client):
    with raw_server(b"") as url:
        failure = classify_transport(error_of(client, url, headers={"Authorization": "Bearer hush\n"}))
    assert (failure.bucket, failure.reached) == (Bucket.TERMINAL, Reached.NO)
    assert "hush" not in failure.message


def test_proxy_that_refuses_the_tunnel_was_not_sent(refusing):
    with raw_server(b"HTTP/1.1 502 Bad Gateway\r\n\r\n") as proxy:
        error = error_of(pooled_session(), refusing.replace("http", "https"), proxies={"https": proxy})
    assert "502" in str(error)
    assert verdict(error) == (Bucket.TRANSIENT, Reached.NO)


def test_errors_are_found_inside_sdk_wrappers(refusing):
    from azure.core.exceptions import ServiceRequestError
    from botocore.exceptions import EndpointConnectionError

    inner = error_of(requests, refusing)
    chained = RuntimeError("Connection error.")
    chained.__cause__ = inner
    for wrapper in (
        chained,
        RuntimeError(inner),
        ServiceRequestError("down", error=inner),
        EndpointConnectionError(endpoint_url=refusing, error=inner),
    ):
        assert verdict(wrapper) == (Bucket.TRANSIENT, Reached.NO)


def test_an_earlier_refusal_does_not_speak_for_a_later_request(client, refusing):
    with raw_server(RESET) as url:
        try:
            raise error_of(client, refusing)
        except Exception:
            error = error_of(client, url)
    assert verdict(error) == (Bucket.TRANSIENT, Reached.MAYBE)


def test_other_errors_are_left_to_the_vendor():
    loop = RuntimeError()
    loop.__cause__ = loop
    for error in (KeyError("x"), FileNotFoundError(), requests.HTTPError("503"), loop):
        assert classify_transport(error) is None


@pytest.fixture(scope="module")
def tls():
    async def echo(request):
        response = JSONResponse({"port": request.client.port, **request.headers})
        response.set_cookie("session", "1")
        return response

    routes = [Route("/", echo, methods=["POST"]), Route("/moved", RedirectResponse("/"), methods=["POST"])]
    authority = trustme.CA()
    with ExitStack() as stack:
        port = stack.enter_context(serve(Starlette(routes=routes), authority=authority))
        yield f"https://127.0.0.1:{port}", stack.enter_context(authority.cert_pem.tempfile())


def test_untrusted_certificate_is_terminal(client, tls):
    assert verdict(error_of(client, tls[0])) == (Bucket.TERMINAL, Reached.NO)


def test_session_checks_the_host_name(tls):
    error = error_of(pooled_session(), tls[0].replace("127.0.0.1", "localhost"), verify=tls[1])
    assert verdict(error) == (Bucket.TERMINAL, Reached.NO)


def test_session_names_a_missing_ca_bundle(tls, tmp_path):
    with pytest.raises(TerminalAgentError, match="REQUESTS_CA_BUNDLE"):
        pooled_session().post(tls[0], verify=str(tmp_path / "none.pem"))


def test_session_loads_authorities_once(tls, monkeypatch):
    loads = []
    load = ssl.SSLContext.load_verify_locations
    monkeypatch.setattr(ssl.SSLContext, "load_verify_locations", lambda *a, **k: (loads.append(a), load(*a, **k)))
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", tls[1])
    session = pooled_session()
    with ThreadPoolExecutor(20) as pool:
        held = list(pool.map(lambda _: session.post(tls[0], stream=True), range(20)))
    ports = {response.json()["port"] for response in held}
    assert (len(ports), len(loads)) == (20, 1)
    assert session.post(tls[0]).json()["port"] in ports


def test_session_follows_no_redirect(tls):
    assert pooled_session().post(tls[0] + "/moved", verify=tls[1]).status_code == 307


def test_session_sends_only_the_credentials_it_was_given(tls, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login someone password other\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    session = pooled_session()
    session.post(tls[0], verify=tls[1])
    seen = session.post(tls[0], verify=tls[1], headers={"Authorization": "Bearer x"}).json()
    assert seen["authorization"] == "Bearer x"
    assert "cookie" not in seen
