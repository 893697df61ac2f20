"""Runs that a task leaves when it defers: polling, cancelling and collecting them, for each vendor that has them."""

import asyncio
import json
import threading
import time
from dataclasses import replace
from functools import partial

import pytest
from starlette.responses import JSONResponse

from airflow_managed_agents.exceptions import AgentFailed, RunLost
from airflow_managed_agents.testing._left_run import leave
from airflow_managed_agents.toolsets import vendor as vendor_module
from airflow_managed_agents.toolsets.a2a import _client as a2a_client
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.calling import Caller
from airflow_managed_agents.toolsets.cortex import _runs
from airflow_managed_agents.toolsets.foundry import _responses
from airflow_managed_agents.toolsets.remote import rebuilt, recipe_of
from tests.support import cortex, foundry_fixtures
from tests.support.a2a_agent import A2AServer, error_reply
from tests.support.a2a_fixtures import gateway, make, port
from tests.support.a2a_runtime import ENDPOINT, A2ARuntime
from tests.support.foundry_fixtures import serving

__all__ = ["gateway", "make", "port", "serving"]


class Vendor:
    """One vendor's server, whose agent works until ``gate`` is set, and crashes on the prompt ``boom``."""

    def __init__(self, server, toolset, count, script, gone):
        self.server, self.toolset, self.count, self.script, self.gone = server, toolset, count, script, gone
        self.gate = threading.Event()
        server.respond = self.respond

    async def respond(self, prompt):
        while not self.gate.is_set():
            await asyncio.sleep(0.01)
        if prompt == "boom":
            raise RuntimeError("boom")
        return f"re: {prompt}"

    def leave(self, prompt="hi", **options):
        """Return the id of a run that has been left, and the toolset that the triggerer would have."""
        toolset = self.toolset(**options)
        self.call = AgentCall(deferrable=True)
        run_id = asyncio.run(leave(toolset, prompt, self.call))
        return run_id, rebuilt(json.loads(json.dumps(recipe_of(toolset))))

    def collect(self, run_id, **fields):
        return asyncio.run(Caller(self.toolset()).send("hi", AgentCall(run_id=run_id, durable=True, **fields)))


def ending_of(watcher, run_id):
    deadline = time.monotonic() + 60
    while (status := asyncio.run(watcher.poll(run_id))) == "running" and time.monotonic() < deadline:
        time.sleep(0.01)
    return status


@pytest.fixture
def server(gateway, request):
    """For the A2A fixture ``make``."""
    gateway[0]["server"] = A2ARuntime() if "agentcore" in request.node.name else A2AServer()
    return gateway[0]["server"]


@pytest.fixture(params=["cortex", "foundry", "a2a", "agentcore"])
def vendor(request, monkeypatch, add_connection):
    if request.param == "cortex":
        with cortex.served(monkeypatch) as account:
            count = lambda kind: account.count({"poll": "thread"}.get(kind, kind))  # noqa: E731

            def script(*replies):
                for kind in ("thread", "attach"):
                    account.script[kind].extend(replies)

            yield (made := Vendor(account, account.toolset, count, script, "998-999"))
            made.gate.set()
        return
    if request.param == "foundry":
        agent, connection, environment = request.getfixturevalue("serving")
        agent.reset()
        add_connection("azure_ai_agents_default", **connection)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        toolset, gone = foundry_fixtures.agent, "caresp_" + "0" * 50
    else:
        agent, gone = request.getfixturevalue("server"), "t0"
        toolset = partial(request.getfixturevalue("make"), endpoint=ENDPOINT if request.param == "agentcore" else "")
    yield (made := Vendor(agent, toolset, agent.count, partial(agent.script, kind="poll"), gone))
    made.gate.set()


def only(*names):
    return pytest.mark.parametrize("vendor", names, indirect=True)


three = only("cortex", "foundry", "a2a")


def test_a_left_run_goes_on_and_is_polled_with_one_request_and_collected(vendor):
    run_id, watcher = vendor.leave(replayable=True)
    assert (vendor.call.detachable, vendor.call.cancelled, vendor.call.used) == (True, False, ())
    polls = vendor.count("poll")
    assert asyncio.run(watcher.poll(run_id)) == "running"
    assert vendor.count("poll") == polls + 1
    vendor.gate.set()
    assert ending_of(watcher, run_id) == "completed"
    assert vendor.count("cancel") == 0
    assert asyncio.run(watcher.cancel(run_id)) is False
    assert vendor.collect(run_id, waited=1e6) == vendor.collect(run_id, may_be_cancelled=True) == "re: hi"
    assert vendor.count("run") == 1


def test_a_rebuilt_toolset_cancels_a_run_which_is_then_lost(vendor):
    run_id, watcher = vendor.leave()
    assert asyncio.run(watcher.cancel(run_id)) is True
    assert ending_of(watcher, run_id) == "ended"
    asyncio.run(watcher.cancel(run_id))
    with pytest.raises(RunLost):
        vendor.collect(run_id, may_be_cancelled=True, waited=5)


@three
def test_a_run_that_is_gone_has_ended_and_needs_no_cancelling(vendor):
    watcher = vendor.toolset()
    assert asyncio.run(watcher.poll(vendor.gone)) == "ended"
    assert asyncio.run(watcher.cancel(vendor.gone)) is False


@three
def test_a_crash_while_the_task_was_deferred_is_the_calls_own_and_a_later_try_finds_the_run_lost(vendor):
    run_id, watcher = vendor.leave("boom")
    vendor.gate.set()
    assert ending_of(watcher, run_id) == "ended"
    with pytest.raises(AgentFailed, match=r"^crashed:"):
        vendor.collect(run_id, waited=5)
    with pytest.raises(RunLost):
        vendor.collect(run_id)


@three
def test_an_outage_is_raised_by_a_poll_and_is_no_timeout_at_a_late_waking(vendor, monkeypatch):
    run_id, watcher = vendor.leave()
    vendor.script(*[error_reply(503)] * 3)
    polls = vendor.count("poll")
    with pytest.raises(Exception, match="503|went wrong") as raised:  # noqa: RUF043
        asyncio.run(watcher.poll(run_id))
    assert watcher.classify(raised.value).is_outage
    assert vendor.count("poll") == polls + 1

    # The next pause would outlast the 30 s that a late waking has, though not the toolset's timeout.
    for module in (_runs, _responses, a2a_client):
        slow = replace(module._PACE, shortest_pause=40, longest_pause=40, jitter=0, pause_first=False)
        monkeypatch.setattr(module, "_PACE", slow)
    with pytest.raises(Exception, match="503|went wrong") as raised:  # noqa: RUF043
        vendor.collect(run_id, waited=1e6, may_be_cancelled=True)
    assert watcher.classify(raised.value).is_outage
    assert (type(raised.value) is RunLost, vendor.count("cancel")) == (False, 0)


@three
def test_a_poll_looks_up_its_connection_off_the_loop(vendor, monkeypatch):
    watcher, threads, get = vendor.toolset(), set(), vendor_module.Connection.get
    monkeypatch.setattr(vendor_module.Connection, "get", lambda name: threads.add(threading.get_ident()) or get(name))
    asyncio.run(watcher.poll(vendor.gone))
    assert threads
    assert threading.get_ident() not in threads


@only("cortex")
def test_a_threads_answer_with_no_status_may_be_what_a_cancel_left(vendor):
    reply = {"role": "assistant", "parent_id": 2, "message_id": 3, "message_payload": "The total is"}
    for _ in range(3):
        vendor.server.refuse("attach", 409)
        vendor.server.script["thread"].append(JSONResponse({"messages": [reply]}))
    assert asyncio.run(vendor.toolset().poll("1-2")) == "ended"
    assert vendor.collect("1-2", waited=5) == "The total is"
    with pytest.raises(RunLost, match="does not say that it completed"):
        vendor.collect("1-2", may_be_cancelled=True)


@only("cortex")
def test_a_silent_stream_that_is_left_holds_no_thread(vendor):
    async def main():
        sending = asyncio.create_task(Caller(vendor.toolset()).send("hi", call := AgentCall(durable=True)))
        await foundry_fixtures.until(lambda: call.run_id)
        await asyncio.sleep(0.1)  # For the thread to get back to its read.
        sending.cancel()
        await asyncio.wait([sending])

    before = set(threading.enumerate())
    asyncio.run(main())
    for thread in (threads := {t for t in threading.enumerate() if t.name == "managed-agents"} - before):
        thread.join(30)
    assert not any(thread.is_alive() for thread in threads)
    assert (vendor.count("run"), vendor.count("cancel")) == (1, 0)


@only("foundry")
def test_the_end_user_goes_with_each_poll_and_cancel(vendor):
    run_id, watcher = vendor.leave(user_identity="u-7")
    asyncio.run(watcher.poll(run_id))
    asyncio.run(watcher.cancel(run_id))
    seen = {(request.kind, request.headers.get("x-ms-user-identity")) for request in vendor.server.requests}
    assert seen == {("run", "u-7"), ("poll", "u-7"), ("cancel", "u-7")}


@only("a2a")
def test_a_streamed_task_is_not_left(vendor):
    vendor.leave(background=False)
    assert not vendor.call.detachable
