"""A2AAgentToolset through the HTTP hook and a2a-sdk's client, against a2a-sdk's server."""

import asyncio
import base64
import json
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import replace

import pytest
import trustme
from a2a.helpers import new_data_part
from a2a.types import Part
from a2a.utils.errors import A2AError
from starlette.responses import HTMLResponse, JSONResponse

from airflow_managed_agents import Workflow
from airflow_managed_agents._rig.loopback import serve
from airflow_managed_agents.exceptions import Reached, RunLost, TerminalAgentError
from airflow_managed_agents.testing.conformance import Scenario, ToolsetConformance
from airflow_managed_agents.toolsets.a2a import _client
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.calling import Caller
from tests.support.a2a_agent import A2AServer, error_reply, event, rpc_error, stream_reply
from tests.support.a2a_fixtures import (
    ask,
    ends,
    gate,
    gateway,
    held,
    make,
    modes,
    outcome,
    port,
    reattach,
    server,
    stop_once_started,
    version,
    versions,
)
from tests.support.scripted import replies

__all__ = ["gate", "gateway", "make", "port", "server", "version"]

NO, MAYBE, YES = Reached.NO, Reached.MAYBE, Reached.YES
WORKING = event(task={"id": "t1", "contextId": "c1", "status": {"state": "TASK_STATE_WORKING"}})
HALF = event(artifactUpdate={"taskId": "t1", "artifact": {"artifactId": "a", "parts": [{"text": "half"}]}})


@versions
@modes
@pytest.mark.parametrize("binding", ["JSONRPC", "HTTP+JSON"])
@pytest.mark.parametrize("uses_tasks", [True, False])
def test_an_answer_in_every_dialect(server, make, version, background, binding, uses_tasks):
    server.binding, server.uses_tasks = binding, uses_tasks
    assert ask(make(background=background), "Größe?") == "echo: Größe?"
    assert server.prompts == ["Größe?"]
    assert [seen.headers["a2a-version"] for seen in server.requests if seen.kind == "run"] == [version]


@pytest.mark.parametrize(
    ("durable", "streaming", "background", "method", "polls"),
    [
        (False, True, None, "SendStreamingMessage", False),
        (True, True, None, "SendMessage", True),
        (False, False, None, "SendMessage", True),
        (False, True, True, "SendMessage", True),
        (True, True, False, "SendStreamingMessage", False),
        (True, False, False, "SendMessage", False),
    ],
)
def test_when_a_task_is_polled(server, make, durable, streaming, background, method, polls):
    server.streaming = streaming
    assert ask(make(background=background), call=AgentCall(durable=durable)) == "echo: hi"
    assert (server.requests[1].body["method"], server.count("poll") > 0) == (method, polls)


@versions
@modes
def test_artifacts_are_put_together(server, make, background):
    async def work(task):
        await task.add_artifact([Part(text="draft")], "a")
        await task.add_artifact([Part(text="Stock ")], "a")
        await task.add_artifact([new_data_part({"n": 7}), Part(url="https://example.com/r")], "b")
        await task.add_artifact([Part(text="is 42")], "a", append=True)
        await ends("complete", "All done.")(task)

    server.respond = replies(work)
    assert ask(make(background=background)) == 'Stock is 42\n\n{"n": 7}\nhttps://example.com/r'


@versions
@modes
def test_with_no_artifact_the_closing_status_answers_but_never_a_progress_note(server, make, background):
    server.respond = replies(ends("complete", "42"), lambda task: task.complete())
    assert ask(make(background=background)) == "42"
    assert outcome(make(background=background))[1:] == ("other", YES)


@versions
@modes
@pytest.mark.parametrize(
    ("how", "state", "meaning"),
    [
        ("failed", "failed", "crashed"),
        ("cancel", "canceled", "transient"),
        ("reject", "rejected", "other"),
        ("requires_input", "input-required", "needs_input"),
        ("requires_auth", "auth-required", "terminal"),
    ],
)
def test_a_task_that_ends_badly(server, make, background, how, state, meaning):
    async def work(task):
        await task.add_artifact([Part(text="half")])
        await ends(how, "Which claim?")(task)

    server.respond = replies(work)
    error, *found = outcome(make(background=background), call := AgentCall())
    assert found == [meaning, YES]
    assert f"task {server.tasks[0]} is {state}: Which claim?" in str(error)
    assert (server.count(), call.request_id) == (1, server.tasks[0])


@versions
@modes
@pytest.mark.parametrize(("uses_tasks", "expected"), [(True, ("crashed", YES)), (False, ("transient", MAYBE))])
def test_an_executor_that_raises(server, make, background, uses_tasks, expected):
    server.respond, server.uses_tasks = replies(KeyError("amount")), uses_tasks
    assert outcome(make(background=background))[1:] == expected
    assert server.count() == 1


@versions
@modes
def test_http_and_protocol_errors_are_sorted_and_never_resent(server, make, background):
    table = [
        *[(error_reply(status), "terminal", NO) for status in (400, 401, 403, 404)],
        (error_reply(307, headers={"location": "/elsewhere"}), "terminal", MAYBE),
        (error_reply(413), "too_long", NO),
        (error_reply(429), "throttle", NO),
        (rpc_error(-32603, status=429), "throttle", NO),
        *[(error_reply(status), "transient", MAYBE) for status in (500, 502, 503, 504)],
        *[(rpc_error(code), "terminal", NO) for code in (-32700, -32600, -32601, -32007, -32008, -32009)],
        *[(rpc_error(code), "terminal", NO) for code in (-32001, -32002, -32003, -32004)],
        *[(rpc_error(code), "terminal", MAYBE) for code in (-32602, -32005)],
        *[(rpc_error(code), "transient", MAYBE) for code in (-32603, -32006, -32099)],
        (HTMLResponse("<p>Sign in</p>"), "terminal", MAYBE),
        (JSONResponse({"result": {"kind": "task", "task": {"id": 7}}}), "terminal", MAYBE),
    ]
    toolset = make(background=background)
    for sent, (reply, meaning, reached) in enumerate(table, 1):
        server.script(reply)
        error, *found = outcome(toolset)
        assert (found, server.count()) == ([meaning, reached], sent), reply.body
        assert isinstance(error, A2AError) == (meaning in ("transient", "throttle"))
    assert server.count("card") == 1


@modes
def test_retry_after_is_read(server, make, background):
    server.script(error_reply(429, headers={"Retry-After": "7"}))
    toolset = make(background=background)
    assert toolset.classify(outcome(toolset)[0]).retry_after == 7


@pytest.mark.parametrize("cut", [False, True])
def test_a_stream_that_stops_early_is_followed_by_polling(server, make, cut):
    done = {"id": "t1", "status": {"state": "TASK_STATE_COMPLETED"}, "artifacts": [{"parts": [{"text": "all"}]}]}
    server.script(stream_reply(WORKING, HALF, cut=cut))
    server.script(JSONResponse({"result": done}), kind="poll")
    assert ask(make()) == "all"
    assert server.count() == 1


def test_an_empty_stream_is_transient(server, make):
    server.script(stream_reply())
    assert outcome(make())[1:] == ("transient", YES)


def test_passing_poll_errors_are_ridden_out(server, make):
    server.script(error_reply(503), error_reply(429), rpc_error(-32603), kind="poll")
    assert ask(make(background=True)) == "echo: hi"
    assert (server.count(), server.count("poll")) == (1, 4)


@pytest.mark.parametrize(
    ("reply", "meaning"),
    [
        (error_reply(429), "throttle"),
        (error_reply(503), "transient"),
        (error_reply(401), "terminal"),
        (rpc_error(-32001), "transient"),
    ],
)
def test_a_failed_poll_never_says_that_the_agent_was_not_reached(server, make, monkeypatch, reply, meaning):
    monkeypatch.setattr(_client, "_PACE", replace(_client._PACE, patience=0))
    server.script(reply, kind="poll")
    assert outcome(make(background=True))[1:] == (meaning, YES)
    assert server.count() == 1


def test_the_sdks_five_second_timeout_does_not_apply(server, make):
    server.uses_tasks, server.respond = False, lambda prompt: asyncio.sleep(7, "late")
    assert ask(make(timeout=None, background=True)) == "late"


def test_pings_do_not_extend_the_timeout(server, make, timeout_counts_from):
    timeout_counts_from(lambda call: call.run_id)
    server.script(stream_reply(WORKING, ping=True))
    assert outcome(make(timeout=0.5))[1] == "timeout"
    assert [seen.body["params"] for seen in server.requests if seen.kind == "cancel"] == [{"id": "t1"}]


@versions
@pytest.mark.parametrize("durable", [False, True])
def test_a_timeout_cancels_the_task(server, make, gate, durable, timeout_counts_from):
    timeout_counts_from(lambda call: call.run_id)
    assert "Its run was cancelled" in str(outcome(make(timeout=0.2), AgentCall(durable=durable))[0])
    assert server.cancelled == server.tasks != []


def test_a_stop_cancels_the_task_when_not_durable(server, make, gate):
    call = stop_once_started(make(), AgentCall())
    assert server.cancelled == [call.run_id]
    with pytest.raises(RunLost, match="canceled"):
        reattach(make(), call)


@versions
@pytest.mark.parametrize("binding", ["JSONRPC", "HTTP+JSON"])
def test_a_durable_task_outlives_its_caller_and_is_collected(server, make, gate, binding):
    server.binding = binding
    run_id = stop_once_started(make(), AgentCall(durable=True, in_conversation=True), "one").run_id
    threading.Timer(0.2, gate.set).start()
    call = AgentCall(run_id=run_id, in_conversation=True)
    assert reattach(make(), call) == "done"
    ask(make(), "two", AgentCall(in_conversation=True, handle=call.handle))
    assert (server.histories, server.cancelled) == ([[], ["one"]], [])


@versions
def test_a_task_that_failed_or_is_gone_is_lost(server, make):
    server.respond = replies(ends("failed", "boom"))
    outcome(make())
    call = AgentCall(run_id=server.tasks[0], in_conversation=True)
    with pytest.raises(RunLost, match="failed: boom"):
        reattach(make(), call)
    assert call.handle is None
    server.forget_tasks()
    with pytest.raises(RunLost, match="no longer knows"):
        reattach(make(), call)


def test_an_outage_while_re_attaching_does_not_lose_the_task(server, make):
    server.script(error_reply(503), kind="card")
    assert outcome(make(), AgentCall(run_id="t1"))[1:] == ("transient", YES)


@versions
@modes
@pytest.mark.parametrize("uses_tasks", [True, False])
def test_a_conversation_keeps_its_context_and_other_calls_get_none(server, make, background, uses_tasks):
    server.uses_tasks, toolset = uses_tasks, make(background=background)
    ask(toolset, "one", first := AgentCall(in_conversation=True))
    ask(toolset, "alone")
    ask(toolset, "two", AgentCall(in_conversation=True, handle=first.handle))
    ask(toolset, "again", AgentCall(in_conversation=True, call_id=first.call_id))
    assert server.histories == [[], [], ["one"], []]


@versions
@modes
def test_the_next_turn_answers_the_agents_question_in_its_task(server, make, background):
    questions = [ends("requires_input", words) for words in ("Which claim?", "Which year?")]
    server.respond, toolset = replies(*questions, "Unusual.", "Bye."), make(background=background)
    call = AgentCall(in_conversation=True)
    assert "Which claim?" in str(outcome(toolset, call)[0])
    call = AgentCall(in_conversation=True, handle=call.handle)
    assert "Which year?" in str(outcome(toolset, call)[0])
    call = AgentCall(in_conversation=True, handle=call.handle)
    assert ask(toolset, "2026", call) == "Unusual."
    assert ask(toolset, "thanks", AgentCall(in_conversation=True, handle=call.handle)) == "Bye."
    assert [task == server.tasks[0] for task in server.tasks] == [True, True, True, False]


def test_the_turn_after_a_cancelled_one_starts_a_new_task(server, make, timeout_counts_from):
    timeout_counts_from(lambda call: call.run_id)
    server.respond = replies(ends("requires_input", "Which claim?"), lambda task: asyncio.sleep(30), "Bye.")
    outcome(make(), call := AgentCall(in_conversation=True))
    call = AgentCall(in_conversation=True, handle=call.handle)
    assert outcome(make(timeout=0.2), call)[1] == "timeout"
    assert ask(make(), call=AgentCall(in_conversation=True, handle=call.handle)) == "Bye."
    assert server.histories[-1] == ["hi", "hi"]


def test_a_conversation_never_goes_on_without_a_context(server, make):
    server.script(stream_reply(event(message={"messageId": "m", "parts": [{"text": "42"}]})))
    first = AgentCall(in_conversation=True)
    assert ask(make(), call=first) == "42"
    error, *found = outcome(make(), AgentCall(in_conversation=True, handle=first.handle))
    assert (found, server.count()) == (["terminal", NO], 1)
    assert "no contextId" in str(error)


@modes
def test_100_calls_are_in_flight(server, make, background):
    barrier = asyncio.Barrier(100)

    async def respond(prompt):
        await barrier.wait()
        return prompt

    async def fan_out(toolset):
        async with toolset:
            return await asyncio.gather(*[Caller(toolset).send(str(n), AgentCall()) for n in range(100)])

    server.respond = respond
    assert asyncio.run(fan_out(make(background=background, timeout=60))) == [str(n) for n in range(100)]
    assert (server.max_in_flight, server.count()) == (100, 100)


ACROSS_LOOPS = """
import asyncio, gc, logging, psutil, sys, warnings
from airflow_managed_agents.threads import BlockingRunner
from airflow_managed_agents.toolsets.a2a import A2AAgentToolset

toolset = A2AAgentToolset(tool_name="ask", description="Answers.", http_conn_id="agent")
assert not {"a2a", "airflow.providers.http.hooks.http"} & set(sys.modules)
toolset.prepare()
gc.collect()
gc.freeze()
problems = []
warnings.simplefilter("always")
warnings.showwarning = sys.unraisablehook = lambda *details: problems.append(details)
logging.getLogger("asyncio").error = lambda *details, **more: problems.append(details)

async def call(entered):
    try:
        if not entered:
            return await toolset.invoke("hi")
        async with toolset:
            return await toolset.invoke("hi")
    except Exception as error:
        return type(error).__name__

results = []
for run in (asyncio.run, lambda main: BlockingRunner().run(main)):
    for entered in (True, False):
        for _ in range(4):
            results.append(run(call(entered)))
            gc.collect()
assert not problems, problems
assert not psutil.Process().net_connections()
print(results)
"""


def test_one_toolset_serves_loop_after_loop_and_leaves_nothing_behind(server, make):
    message = event(message={"messageId": "m", "parts": [{"text": "message"}]})
    done = event(task={"id": "t", "status": {"state": 3}, "artifacts": [{"parts": [{"text": "task"}]}]})
    crash = b'data: {"error": {"code": -32603, "message": "boom"}}\n\n'
    left_open = [stream_reply(*events, ping=True) for events in ([message], [done], [WORKING, crash])]
    server.script(*[*left_open, stream_reply(done)] * 4)
    make()
    child = subprocess.run([sys.executable, "-c", ACROSS_LOOPS], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    assert str(["message", "task", "AgentFailed", "task"] * 4) in child.stdout


@pytest.mark.parametrize(
    ("reply", "meaning"),
    [
        (error_reply(401), "terminal"),
        (error_reply(404), "terminal"),
        (error_reply(302, headers={"location": "/elsewhere"}), "terminal"),
        (HTMLResponse("<p>Welcome</p>"), "terminal"),
        (JSONResponse({"skills": 3}), "terminal"),
        (JSONResponse({"url": "/", "preferredTransport": "GRPC"}), "terminal"),
        (JSONResponse({"url": "/", "protocolVersion": "0.2.5"}), "terminal"),
        (error_reply(429), "throttle"),
        (error_reply(503), "transient"),
    ],
)
def test_without_a_usable_card_nothing_is_sent_and_the_next_call_asks_again(server, make, reply, meaning):
    server.script(reply, kind="card")
    assert outcome(toolset := make())[1:] == (meaning, NO)
    assert len(server.requests) == 1
    assert ask(toolset) == "echo: hi"


@versions
def test_credentials_go_to_the_connections_origin_only(server, make, port):
    other = A2AServer()
    with serve(other.app) as other_port:
        elsewhere = f"http://127.0.0.1:{other_port}/"
        for server.advertised_url in (f"https://127.0.0.1:{port}", f"http://localhost:{port}", elsewhere):
            error, *found = outcome(make())
            assert (found, server.count()) == (["terminal", NO], 0)
            assert "use_card_url=False" in str(error)
        assert ask(toolset := make(use_card_url=False)) == "echo: hi"
        server.script(error_reply(307, headers={"location": elsewhere}))
        assert outcome(toolset)[1] == "terminal"
    assert other.requests == []


def test_endpoint_and_card_path_find_the_card_and_name_the_agent(server, make):
    ask(toolset := make(endpoint="/agents/analyst/", card_path="v1/card"))
    assert server.requests[0].path == "/agents/analyst/v1/card"
    assert toolset.agent_ref.name == "agent/agents/analyst/v1/card"


def test_a_login_and_extra_headers_are_sent_and_masked(server, make):
    server.token, basic = None, base64.b64encode(b"dummy:dummy-password").decode()
    extra = {"X-Api-Key": "dummy-key-71b0", "X-Team": "claims", "timeout": 1}
    toolset = make({"login": "dummy", "password": "dummy-password", "extra": extra})
    server.script(error_reply(403, f"{basic} and dummy-key-71b0 are not of claims"))
    assert "*** and *** are not of claims" in str(outcome(toolset)[0])
    for seen in server.requests:
        sent = [seen.headers.get(name) for name in ("authorization", "x-api-key", "x-team", "timeout")]
        assert sent == [f"Basic {basic}", "dummy-key-71b0", "claims", None]


@pytest.mark.parametrize(
    ("connection", "options", "words"),
    [
        ({}, {"http_conn_id": "missing"}, "connection does not exist"),
        ({"host": ""}, {"endpoint": "localhost"}, "host must look like"),
        ({"host": "http://[::1"}, {}, "host must look like"),
        ({"extra": {"proxy": "ftp://user:dummy-pw@127.0.0.1"}}, {}, "proxy must look like"),
        ({"schema": "ftp"}, {}, "host must look like"),
        ({"host": "http://user:dummy-pw@127.0.0.1"}, {}, "host must look like"),
        ({}, {"endpoint": "http://127.0.0.1/a"}, "endpoint must be a path"),
        ({"password": "dummy-pw\nmore"}, {}, "'Authorization' cannot be sent"),
        ({"extra": {"headers": {"key": "dummy-pw"}}}, {}, "'headers' cannot be sent"),
        ({"extra": {"verify": "/no/such.pem"}}, {}, "cannot be loaded"),
    ],
)
def test_a_bad_connection_is_named_before_any_request(make, connection, options, words):
    with pytest.raises(TerminalAgentError, match=words) as raised:
        make(connection, **options).prepare()
    assert "dummy-pw" not in str(raised.value)


def test_tls_is_checked_against_the_connections_authority(server, make, tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ours := str(tmp_path / "ours.pem"))
    trustme.CA().cert_pem.write_to_path(other := str(tmp_path / "other.pem"))
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", other)
    with serve(server.app, authority=authority) as port:
        secure = {"schema": "https", "port": port}
        assert outcome(make(secure))[1:] == ("terminal", NO)
        assert ask(make({**secure, "extra": {"verify": ours}})) == "echo: hi"


@pytest.mark.parametrize("as_mapping", [False, True])
def test_the_connections_proxy_is_used(server, make, port, as_mapping):
    proxy = A2AServer()
    proxy.script(error_reply(502), kind="card")
    with serve(proxy.app) as proxy_port:
        url = f"http://127.0.0.1:{proxy_port}"
        assert outcome(make({"extra": {"proxies": {"http": url} if as_mapping else url}}))[1] == "transient"
    assert [seen.headers["host"] for seen in proxy.requests] == [f"127.0.0.1:{port}"]
    assert server.requests == []


def test_an_agent_that_is_down_hands_over_to_its_fallback(server, make, add_connection):
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        add_connection("down", **server.connection(unserved.getsockname()[1]))
        assert outcome(make(http_conn_id="down"))[1:] == ("transient", NO)
        (toolset := make(http_conn_id="down", fallback=[make()])).prepare()
        assert ask(toolset) == "echo: hi"


def test_a_missing_extra_names_the_install_line(make, monkeypatch):
    monkeypatch.delitem(sys.modules, "airflow_managed_agents.toolsets.a2a._client")
    for module in ("a2a.client", "a2a.utils.errors"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(TerminalAgentError, match=r"pip install .*\[a2a\]"):
        make().prepare()


@pytest.mark.parametrize(("name", "value"), [("http_conn_id", None), ("conversation_lifetime", "1h")])
def test_a_bad_argument_is_named(make, name, value):
    with pytest.raises(ValueError, match=name):
        make(**{name: value})


class TestStreamingConformance(ToolsetConformance):
    background = False

    @pytest.fixture(autouse=True)
    def _fixtures(self, server, make):
        self.server, self.make = server, make

    @contextmanager
    def stage(self, play):
        server = self.server
        server.token, server.respond = play.secret, replies(play.text)
        message = {"message": {"messageId": "m", "parts": [{"text": play.text}]}}
        body = json.dumps({"result": message}, ensure_ascii=False).encode() if self.background else event(**message)
        match play.scenario:
            case Scenario.SPLIT_TEXT:
                server.script(stream_reply(*play.split(body)))
            case Scenario.REJECTED:
                server.respond = replies(ends("reject", "Not my field."))
            case Scenario.BAD_CREDENTIALS:
                server.script(error_reply(401, f"{play.secret} has expired"))
            case Scenario.OUTAGE:
                server.script(error_reply(503))
            case Scenario.THROTTLED:
                server.script(error_reply(429))
            case Scenario.ERROR_IN_200:
                server.respond = replies(ends("failed", play.text))
            case Scenario.CUT_STREAM:
                server.script(stream_reply(body[:-8] if self.background else WORKING + HALF, cut=True))
            case Scenario.OVERSIZE:
                server.script(stream_reply(body))
            case Scenario.TIMEOUT:
                server.respond = held(play.over)
        yield self.make(background=self.background, **play.options), server.count


class TestBackgroundConformance(TestStreamingConformance):
    background = True


def test_a_script_can_answer_the_agents_question(server, make):
    server.respond = replies(ends("requires_input", "Which claim?"), "Unusual.")
    script = """
        try:
            await ask("Is it unusual?", conversation="c")
        except AgentRejected as question:
            assert str(question).startswith("needs_input:")
        await ask("Claim 17.", conversation="c")
    """
    assert Workflow(script, toolsets=[make()]).run_sync({}) == "Unusual."
    assert server.tasks[0] == server.tasks[1]


def test_reading_stops_at_the_size_limit(server, make):
    server.script(stream_reply(b"data: " + b"x" * 33 * 2**20, ping=True))
    error, *found = outcome(make())
    assert found == ["terminal", YES]
    assert "32 MB" in str(error)
