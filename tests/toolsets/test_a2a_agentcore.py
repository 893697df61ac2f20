"""An A2A agent on AgentCore Runtime, against AWS's ``build_a2a_app``."""

from functools import partial

import pytest

from airflow_managed_agents import Workflow
from airflow_managed_agents.exceptions import Reached, RunLost, TerminalAgentError
from airflow_managed_agents.masking import masked
from airflow_managed_agents.replay.events import RemoteRunStarted
from airflow_managed_agents.toolsets.call import AgentCall
from tests.support.a2a_agent import error_reply
from tests.support.a2a_fixtures import ask, gate, gateway, make, modes, outcome, port, reattach, stop_once_started
from tests.support.a2a_runtime import ENDPOINT, SESSION, A2ARuntime, aws_error
from tests.support.tries import Killed, Task

__all__ = ["gate", "gateway", "make", "port"]

addresses = pytest.mark.parametrize("endpoint", [ENDPOINT, "proxy"], ids=["runtime", "proxy"])


@pytest.fixture
def server(gateway):
    gateway[0]["server"] = A2ARuntime()
    return gateway[0]["server"]


@pytest.fixture
def agent(make):
    return partial(make, endpoint=ENDPOINT)


@addresses
@modes
def test_a_conversation_stays_in_its_session_and_other_calls_get_their_own(server, make, endpoint, background):
    script = 'await ask("one", conversation="c")\nawait ask("alone")\nawait ask("two", conversation="c")'
    assert Workflow(script, toolsets=[make(endpoint=endpoint, background=background)]).run_sync({}) == "echo: two"
    assert (server.histories, len(server.sessions)) == ([[], [], ["one"]], 2)


@addresses
def test_a_retry_collects_the_task_and_goes_on_in_its_session(server, make, gate, endpoint):
    script = 'await ask("one", conversation="c")\nawait ask("two", conversation="c")'
    task = Task(script, [make(endpoint=endpoint, replayable=True)])

    def the_run_is_stored():
        return server.count("poll") and any(isinstance(e, RemoteRunStarted) for e in task.stored().tries[1].events)

    with pytest.raises(Killed):
        task.run(kill_when=the_run_is_stored)
    gate.set()
    task.toolsets = [make(endpoint=endpoint, replayable=True)]
    task.run()
    assert (server.prompts, server.histories) == (["one", "two"], [[], ["one"]])


@addresses
def test_a_task_is_cancelled_in_its_session(server, make, gate, endpoint):
    stop_once_started(make(endpoint=endpoint), AgentCall())
    assert server.cancelled == server.tasks != []


def test_a_task_whose_session_has_expired_is_lost(server, agent, gate):
    call = stop_once_started(agent(), AgentCall(durable=True))
    server.sessions.clear()
    with pytest.raises(RunLost, match=f"task {server.tasks[0]}\\.$"):
        reattach(agent(), call)


@pytest.mark.parametrize("in_host", [False, True])
def test_the_qualifier_is_on_every_request(server, make, port, in_host):
    address = f"{ENDPOINT}?qualifier=prod"
    connection = {"host": f"http://127.0.0.1:{port}/{address}", "port": None} if in_host else {}
    toolset = make(connection, endpoint="" if in_host else address, background=True, replayable=True)
    assert Workflow('await ask("hi")', toolsets=[toolset]).run_sync({}) == "echo: hi"
    assert {seen.kind for seen in server.requests} == {"card", "run", "poll", "stop"}
    assert {seen.path.partition("?")[2] for seen in server.requests} == {"qualifier=prod"}
    assert server.sessions == {}


def test_each_qualifier_is_another_agent(make):
    assert make(endpoint=f"{ENDPOINT}?qualifier=prod").agent_ref != make(endpoint=ENDPOINT).agent_ref


def test_a_query_is_refused_where_the_port_would_follow_it(make):
    with pytest.raises(TerminalAgentError, match="query belongs in endpoint"):
        make({"host": "127.0.0.1?qualifier=prod"}).prepare()


def test_a_key_in_the_query_is_masked(make):
    make(endpoint="api?code=dummy-key-4c1e%3D&qualifier=production").prepare()
    assert masked("dummy-key-4c1e%3D dummy-key-4c1e= production") == "*** *** production"


def test_a_card_with_the_containers_own_address_is_not_followed(server, agent):
    server.card_has_url = False
    assert ask(agent()) == "echo: hi"


def test_a_session_that_the_connection_names_is_used_and_never_stopped(server, agent):
    toolset = agent({"extra": {SESSION: "s" * 40}}, replayable=True)
    Workflow('await ask("one")\nawait ask("two")', toolsets=[toolset]).run_sync({})
    assert list(server.sessions) == [("DEFAULT", "s" * 40)]


@pytest.mark.parametrize(
    ("options", "left"),
    [({}, 2), ({"end_sessions": True}, 0), ({"replayable": True}, 0), ({"replayable": True, "end_sessions": False}, 2)],
)
def test_which_sessions_are_stopped(server, agent, options, left):
    script = 'await ask("one", conversation="c")\nawait ask("alone")\nawait ask("two", conversation="c")'
    Workflow(script, toolsets=[agent(**options)]).run_sync({})
    assert (server.histories[-1], len(server.sessions)) == (["one"], left)


def test_more_calls_than_the_quota_of_sessions(server, agent):
    server.quota = 10
    script = "import asyncio\nawait asyncio.gather(*[ask(str(n)) for n in range(30)])"
    answers = Workflow(script, toolsets=[agent(replayable=True, max_concurrency=4)]).run_sync({})
    assert (answers, len(server.prompts), server.sessions) == ([f"echo: {n}" for n in range(30)], 30, {})


@pytest.mark.parametrize(
    ("reply", "warns"),
    [
        (aws_error(403, "AccessDeniedException"), True),
        (error_reply(404), True),
        (aws_error(404, "ResourceNotFoundException"), False),
    ],
)
def test_a_refused_stop_warns_and_fails_nothing(server, agent, caplog, reply, warns):
    server.script(reply, kind="stop")
    assert Workflow('await ask("hi")', toolsets=[agent(replayable=True)]).run_sync({}) == "echo: hi"
    assert ("could not be stopped" in caplog.text, server.count("stop")) == (warns, 1)


@pytest.mark.parametrize(
    "reply", [aws_error(402, "ServiceQuotaExceededException"), aws_error(409, "RetryableConflictException")]
)
def test_no_room_for_a_session_is_a_throttle(server, agent, reply):
    server.script(reply)
    assert outcome(agent(), call := AgentCall())[1:] == ("throttle", Reached.NO)
    assert call.request_id == "request-7"


def test_a_conversation_lasts_as_long_as_an_idle_session(make, agent, port):
    assert [agent().conversation_lifetime, agent(conversation_lifetime=60).conversation_lifetime] == [900, 60]
    assert make().conversation_lifetime is None
    (toolset := make({"host": f"http://127.0.0.1:{port}/{ENDPOINT}", "port": None})).prepare()
    assert toolset.conversation_lifetime == 900
