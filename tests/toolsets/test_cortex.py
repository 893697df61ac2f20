import asyncio
import copy
import socket
import sys
from contextlib import contextmanager

import pytest
import requests
from pydantic_ai import Agent
from pydantic_ai.models.test import TestModel
from starlette.responses import HTMLResponse, JSONResponse

from airflow_managed_agents._rig.cortex_server import NeedsInput
from airflow_managed_agents.exceptions import (
    AgentFailed,
    AgentRejected,
    Reached,
    TerminalAgentError,
    TransientAgentError,
)
from airflow_managed_agents.testing.conformance import Scenario, ToolsetConformance
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.calling import Caller
from airflow_managed_agents.toolsets.failures import Bucket
from tests.support.cortex import Cortex, consult, event, response, served, stream, text

DELTA = event("response.text.delta", {"content_index": 0, "text": "The total is"})
ANSWER = event("response", response(text("42")))


@pytest.fixture
def cortex(monkeypatch):
    with served(monkeypatch) as server:
        yield server


class TestConformance(ToolsetConformance):
    @contextmanager
    def stage(self, play):
        async def respond(prompt):
            if play.scenario is Scenario.REJECTED:
                raise NeedsInput("Which year?")
            if play.scenario is Scenario.ERROR_IN_200:
                raise RuntimeError(play.text)
            while play.scenario is Scenario.TIMEOUT and not play.over.is_set():
                await asyncio.sleep(0.01)
            return play.text

        with pytest.MonkeyPatch.context() as monkeypatch, served(monkeypatch, token=play.secret) as cortex:
            cortex.respond = respond
            match play.scenario:
                case Scenario.SPLIT_TEXT:
                    cortex.script["run"].append(stream(*play.split(event("response", response(text(play.text))))))
                case Scenario.BAD_CREDENTIALS:
                    cortex.refuse("run", 401, body=f"Bearer {play.secret} is not valid")
                case Scenario.OUTAGE:
                    cortex.fail_next(503)
                case Scenario.THROTTLED:
                    cortex.fail_next(429)
                case Scenario.CUT_STREAM:
                    cortex.script["run"].append(stream(DELTA, broken=True))
            yield cortex.toolset(**play.options), lambda: cortex.count("run")


def test_plain_call_is_one_request_with_usage_and_request_id(cortex):
    call = AgentCall()
    assert consult(cortex.toolset(), "two words", call) == "re: two words"
    assert {kind: len(seen) for kind, seen in cortex.seen.items()} == {"run": 1}
    assert (call.input_tokens, call.output_tokens, call.run_id, call.handle) == (2, 3, None, None)
    assert len(call.request_id) == 36


def test_reply_that_is_not_a_stream(cortex):
    cortex.script["run"].append(JSONResponse(response(text("Zoë"), warnings=[{"message": "no search"}])))
    call = AgentCall()
    assert consult(cortex.toolset(), call=call) == "Zoë"
    assert call.warnings == ["no search"]


def test_works_in_a_pydantic_ai_agent(cortex):
    result = Agent(TestModel(), toolsets=[cortex.toolset()]).run_sync("go")
    assert f"re: {cortex.prompts[0]}" in result.output


@pytest.mark.parametrize(
    ("status", "raised", "bucket", "reached"),
    [
        *[(s, TerminalAgentError, Bucket.TERMINAL, Reached.NO) for s in (400, 401, 403, 404, 405, 422)],
        *[(s, requests.HTTPError, Bucket.TRANSIENT, Reached.MAYBE) for s in (408, 409, 500, 502, 503, 504)],
        (429, requests.HTTPError, Bucket.TRANSIENT, Reached.NO),
        (413, AgentRejected, Bucket.REPHRASE, Reached.NO),
        (307, TerminalAgentError, Bucket.TERMINAL, Reached.MAYBE),
    ],
)
def test_error_table(cortex, status, raised, bucket, reached):
    cortex.fail_next(status, headers={"Retry-After": "7", "Location": "/api/v2/x:run"})
    toolset, call = cortex.toolset(), AgentCall()
    with pytest.raises(raised, match=f"{status}: scripted") as caught:
        consult(toolset, call=call)
    failure = toolset.classify(caught.value)
    assert (failure.bucket, failure.reached, failure.throttled) == (bucket, reached, status == 429)
    assert failure.retry_after == (7 if bucket is Bucket.TRANSIENT else None)
    assert not failure.agent_failed
    assert call.request_id in str(caught.value)
    assert (cortex.count("run"), cortex.prompts) == (1, [])


def test_terminal_error_names_tool_agent_connection_and_fix(cortex):
    cortex.fail_next(403)
    with pytest.raises(TerminalAgentError, match=r"ask .*DB\.S\.A.*'sf'.*CORTEX_AGENT_USER"):
        consult(cortex.toolset())


@pytest.mark.parametrize("before", [b"", DELTA, ANSWER], ids=["alone", "after a delta", "after the response"])
def test_error_event_is_never_an_answer(cortex, before):
    error = event("error", {"code": "1001", "message": "model m1 is off here", "request_id": "q7"})
    cortex.script["run"].append(stream(before, error))
    call = AgentCall()
    with pytest.raises(AgentFailed) as caught:
        consult(cortex.toolset(), call=call)
    assert str(caught.value) == "crashed: model m1 is off here (code 1001, request id q7)"
    assert call.request_id == "q7"


@pytest.mark.parametrize(
    "reply",
    [
        stream(),
        stream(DELTA, b"event: done\ndata: [DONE]\n\n"),
        stream(ANSWER[:-9]),
        stream(DELTA, broken=True),
    ],
    ids=["empty", "no closing event", "cut inside an event", "dropped"],
)
def test_unfinished_stream_is_an_outage_that_reached_the_agent(cortex, reply):
    cortex.script["run"].append(reply)
    toolset = cortex.toolset()
    with pytest.raises((TransientAgentError, requests.exceptions.ChunkedEncodingError)) as caught:
        consult(toolset)
    failure = toolset.classify(caught.value)
    assert (failure.is_outage, failure.reached, cortex.count("run")) == (True, Reached.YES, 1)


def test_stream_that_drops_after_its_closing_event_has_answered(cortex):
    cortex.script["run"].append(stream(ANSWER, broken=True))
    assert consult(cortex.toolset()) == "42"


def test_page_in_place_of_a_reply_is_terminal(cortex):
    cortex.script["run"].append(HTMLResponse("<p>Sign in</p>"))
    with pytest.raises(TerminalAgentError, match="cannot be read") as caught:
        consult(cortex.toolset())
    assert caught.value.reached is Reached.YES


def test_failed_run_still_reports_usage_and_warnings(cortex):
    usage = {"tokens_consumed": [{"input_tokens": {"total": 5}, "output_tokens": {"total": 2}}]}
    closing = event("response", response(text("half"), status="timed_out", metadata={"usage": usage}))
    cortex.script["run"].append(stream(event("response.warning", {"code": "399569", "message": "no"}), closing))
    call = AgentCall()
    with pytest.raises(AgentFailed, match=r"^timeout:"):
        consult(cortex.toolset(), call=call)
    assert (call.input_tokens, call.output_tokens, call.warnings) == (5, 2, ["no (code 399569)"])


def test_refused_connection_was_not_sent(cortex, add_connection):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        add_connection("sf", **cortex.connection(bound.getsockname()[1]))
        with pytest.raises(requests.ConnectionError) as caught:
            consult(toolset := cortex.toolset())
    assert toolset.classify(caught.value).reached is Reached.NO


def test_certificate_is_checked(cortex, monkeypatch):
    monkeypatch.delenv("REQUESTS_CA_BUNDLE")
    with pytest.raises(TerminalAgentError, match="certificate"):
        consult(cortex.toolset())
    assert cortex.count("run") == 0


def test_identifiers_are_quoted(cortex):
    cortex.script["run"].append(stream(ANSWER))
    consult(cortex.toolset(database='"my db"', schema="../x?y#z", agent_name="é%2F"))
    path = b"/api/v2/databases/%22my%20db%22/schemas/..%2Fx%3Fy%23z/agents/%C3%A9%252F:run"
    assert cortex.seen["run"][0]["raw_path"] == path


@pytest.mark.parametrize("rendered", ["", "..", None])
def test_name_that_rendered_to_nothing_is_terminal(cortex, rendered):
    toolset = cortex.toolset()
    toolset.schema = rendered
    with pytest.raises(TerminalAgentError, match="schema is"):
        consult(toolset)
    assert not cortex.seen


@pytest.mark.parametrize(
    "options", [{"database": ""}, {"snowflake_conn_id": None}, {"background": "yes"}, {"role": ""}]
)
def test_bad_argument(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Cortex().toolset(**options)


def test_identity_tells_accounts_apart():
    assert Cortex().toolset().agent_ref != Cortex().toolset(snowflake_conn_id="other").agent_ref


def test_identity_has_the_version_and_the_role_but_not_the_warehouse():
    options = [{}, {"agent_version": "VERSION$2"}, {"role": "A"}, {"role": "B"}]
    assert len({repr(Cortex().toolset(**chosen).agent_ref) for chosen in options}) == 4
    ref = Cortex().toolset(warehouse="W").agent_ref
    assert (ref.name, ref.version) == ("sf/DB.S.A", None)


@pytest.mark.parametrize(("version", "sent"), [("VERSION$2", b"VERSION%242"), (2, b"2"), ("a b?", b"a%20b%3F")])
def test_version_is_in_the_path(cortex, version, sent):
    assert consult(cortex.toolset(agent_version=version)) == "re: hi"
    assert cortex.seen["run"][0]["raw_path"].endswith(b"/agents/A/versions/" + sent + b":run")


def context_sent(cortex):
    headers = [dict(scope["headers"]) for seen in cortex.seen.values() for scope in seen]
    return [(sent.get(b"x-snowflake-role"), sent.get(b"x-snowflake-warehouse")) for sent in headers]


@pytest.fixture
def with_a_role(cortex, add_connection):
    fields = cortex.connection(cortex.port)
    add_connection("sf", **fields | {"extra": fields["extra"] | {"role": "LOADER", "warehouse": "BIG"}})


def test_role_and_warehouse_go_with_every_request(cortex, with_a_role, caplog):
    toolset, call = cortex.toolset(role='"Claims reader"', warehouse="SMALL"), AgentCall(durable=True)
    cortex.stream_lifetime = 0
    consult(toolset, call=call)
    consult(toolset, call=call)
    asyncio.run(toolset.cancel(call.run_id))
    assert set(cortex.seen) == {"new thread", "run", "attach", "thread", "cancel"}
    assert set(context_sent(cortex)) == {(b'"Claims reader"', b"SMALL")}
    assert "LOADER" not in caplog.text


def test_the_connections_role_and_warehouse_are_not_used_and_the_log_says_so_once(cortex, with_a_role, caplog):
    consult(toolset := cortex.toolset())
    consult(toolset)
    assert context_sent(cortex) == [(None, None)] * 2
    assert (caplog.text.count("role='LOADER'"), caplog.text.count("warehouse='BIG'")) == (1, 1)


@pytest.mark.parametrize("rendered", ["", " ", "a\nb", "Ω"])
@pytest.mark.parametrize("name", ["role", "warehouse"])
def test_context_that_no_header_can_hold_is_terminal(cortex, name, rendered):
    setattr(toolset := cortex.toolset(), name, rendered)
    with pytest.raises(TerminalAgentError, match=f"{name} is"):
        toolset.prepare()
    assert not cortex.seen


def test_rendered_copy_talks_to_its_own_agent(cortex):
    consult(toolset := cortex.toolset())
    rendered = copy.copy(toolset)
    rendered.agent_name = "B"
    consult(rendered)
    assert [scope["path"].rpartition("/")[2] for scope in cortex.seen["run"]] == ["A:run", "B:run"]


@pytest.mark.parametrize("durable", [False, True])
def test_100_in_flight_on_connections_that_are_kept(cortex, durable):
    barrier = asyncio.Barrier(100)

    async def respond(prompt):
        await barrier.wait()
        return prompt

    async def wave():
        return await asyncio.gather(*(Caller(toolset).send(str(n), AgentCall(durable=durable)) for n in range(100)))

    cortex.respond, toolset = respond, cortex.toolset(timeout=60)
    for _ in range(2):
        assert asyncio.run(wave()) == [str(n) for n in range(100)]
    assert (cortex.max_in_flight, cortex.run_requests) == (100, 200)
    assert len({scope["client"] for scope in cortex.seen["run"]}) == 100


def test_missing_connection():
    with pytest.raises(TerminalAgentError, match=r"'absent'.*does not exist"):
        Cortex().toolset(snowflake_conn_id="absent").prepare()


def test_missing_extra(cortex, monkeypatch):
    for name in ("cortex._client", "cortex._account"):
        monkeypatch.delitem(sys.modules, f"airflow_managed_agents.toolsets.{name}", raising=False)
    monkeypatch.setitem(sys.modules, "airflow.providers.snowflake.hooks.snowflake", None)
    with pytest.raises(TerminalAgentError, match=r"pip install .*\[snowflake\]"):
        consult(cortex.toolset())
