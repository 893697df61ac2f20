"""Strands itself on a scripted model, behind AWS's server library and the AgentCore toolset."""

import asyncio
import datetime
import json

import pytest
from pydantic import BaseModel
from strands import Agent, tool
from strands.models import Model
from strands.multiagent import GraphBuilder

from airflow_managed_agents.exceptions import AgentFailed, TerminalAgentError, TransientAgentError
from airflow_managed_agents.toolsets._replies import events, reader
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.calling import Caller
from tests.support.agentcore import container, served, toolset

USAGE = {"inputTokens": 12, "outputTokens": 4, "totalTokens": 16}


class Sum(BaseModel):
    total: int


class Due(BaseModel):
    day: datetime.date


class Why(BaseModel):
    reason: str


class Scripted(Model):
    """Each turn is a list of deltas, a tool's name with its input, or an exception."""

    def __init__(self, *turns, usage=USAGE):
        self.turns, self.usage = list(turns), usage

    def update_config(self, **config):
        pass

    def get_config(self):
        return {}

    def structured_output(self, *arguments, **options):
        raise NotImplementedError

    async def stream(self, *arguments, **options):
        if isinstance(turn := self.turns.pop(0), Exception):
            raise turn
        yield {"messageStart": {"role": "assistant"}}
        if calls := isinstance(turn, tuple):
            yield {"contentBlockStart": {"start": {"toolUse": {"name": turn[0], "toolUseId": f"t{len(self.turns)}"}}}}
            turn = [{"toolUse": {"input": json.dumps(turn[1])}}]
        for delta in turn:
            yield {"contentBlockDelta": {"delta": {"text": delta} if isinstance(delta, str) else delta}}
        yield {"contentBlockStop": {}}
        yield {"messageStop": {"stopReason": "tool_use" if calls else "end_turn"}}
        yield {"metadata": {"usage": self.usage, "metrics": {"latencyMs": 1}}}


@tool
def fetch() -> str:
    """Fetch a long document."""
    return "word " * 40_000


def agent(*turns, usage=USAGE, **options):
    return Agent(model=Scripted(*turns, usage=usage), tools=[fetch], callback_handler=None, **options)


def raw_stream(runner, keep=lambda event: True):
    async def entrypoint(payload):
        async for event in runner.stream_async(payload["prompt"]):
            if keep(event):
                yield event

    return entrypoint


def model_events(runner):
    """What AWS's own template passes on."""
    return raw_stream(runner, lambda event: "event" in event)


def as_dict(runner):
    return lambda payload: runner(payload["prompt"]).to_dict()


def in_an_envelope(runner):
    return lambda payload: {"result": runner(payload["prompt"]).to_dict()}


@pytest.fixture
def ask(add_connection):
    with served(add_connection) as server:

        def ask(entrypoint, call=None, **options):
            server.container = container(entrypoint)
            return asyncio.run(Caller(toolset(**options)).send("hi", call or AgentCall()))

        yield ask


@pytest.mark.parametrize("shape", [raw_stream, as_dict, in_an_envelope])
@pytest.mark.parametrize(("model", "data"), [(Sum, {"total": 5}), (Due, {"day": "2026-01-02"})])
def test_structured_output_is_the_object(ask, shape, model, data):
    runner = agent((model.__name__, {"wrong": 1}), (model.__name__, data), structured_output_model=model)
    assert json.loads(ask(shape(runner), output_type=model)) == data


@pytest.mark.parametrize(("model", "data"), [(Sum, {"total": 5}), (Due, {"day": "2026-01-02"})])
def test_only_the_whole_stream_shows_structured_output_without_an_output_type(ask, model, data):
    assert json.loads(ask(raw_stream(agent((model.__name__, data), structured_output_model=model)))) == data
    with pytest.raises(TerminalAgentError, match="set output_type"):
        ask(as_dict(agent((model.__name__, data), structured_output_model=model)))


@pytest.mark.parametrize("shape", [raw_stream, as_dict])
def test_read_answer_gets_a_run_with_structured_output(ask, shape):
    runner = agent(("Sum", {"total": 5}), structured_output_model=Sum)
    assert ask(shape(runner), read_answer=lambda reply: "seen") == "seen"


def test_the_models_events_alone_cannot_show_that_a_tool_call_was_structured_output(ask):
    with pytest.raises(TerminalAgentError, match="tool_use"):
        ask(model_events(agent(("Sum", {"total": 5}), structured_output_model=Sum)))


@pytest.mark.filterwarnings("ignore:request_state")
@pytest.mark.parametrize("shape", [raw_stream, as_dict])
@pytest.mark.parametrize(
    ("name", "output_type"), [("stop", None), ("HandOff", None), ("HandOff", Sum), ("Desk___hand_off", Why)]
)
def test_a_tool_that_stops_the_loop_is_not_structured_output(ask, shape, name, output_type):
    @tool(name=name, context=True)
    def stop(reason: str, tool_context) -> str:
        """Stop."""
        tool_context.invocation_state["request_state"]["stop_event_loop"] = True
        return reason

    runner = Agent(model=Scripted((name, {"reason": "stuck"})), tools=[stop], callback_handler=None)
    with pytest.raises(TerminalAgentError, match="tool_use"):
        ask(shape(runner), output_type=output_type)


@pytest.mark.slow
def test_a_raw_stream_that_repeats_a_large_tool_result_with_every_token(ask):
    assert ask(raw_stream(agent(("fetch", {}), ["five "] * 1400))) == "five " * 1400


@pytest.mark.parametrize(("limit", "reprs"), [(2**24, True), (2**20, False)])
def test_read_answer_gets_the_reprs_unless_they_are_too_many_to_hold(ask, monkeypatch, limit, reprs):
    for module in (events, reader):
        monkeypatch.setattr(module, "HELD_BYTES", limit)
    entrypoint = raw_stream(agent(("fetch", {}), ["five "] * 10))
    assert ask(entrypoint, read_answer=lambda reply: str(any(isinstance(each, str) for each in reply))) == str(reprs)


@pytest.mark.parametrize("shape", [raw_stream, model_events, as_dict])
@pytest.mark.parametrize(
    ("usage", "counted"),
    [
        ({"inputTokens": 12, "cacheReadInputTokens": 30_000, "totalTokens": 30_016}, 30_012),
        ({"inputTokens": 12, "cacheWriteInputTokens": 500, "totalTokens": 516}, 512),
        ({"inputTokens": 30_012, "cacheReadInputTokens": 30_000, "totalTokens": 30_016}, 30_012),
    ],
    ids=["read", "written", "already inside"],
)
def test_cached_tokens_count_once(ask, shape, usage, counted):
    ask(shape(agent(["5"], usage=USAGE | usage)), call := AgentCall())
    assert (call.input_tokens, call.output_tokens) == (counted, 4)


@pytest.mark.parametrize("shape", [raw_stream, model_events, as_dict])
def test_citations(ask, shape):
    source = {"title": "Sums", "location": {"web": {"url": "https://example.com"}}, "sourceContent": [{"text": "2+3"}]}
    assert ask(shape(agent(["It is 5", {"citation": source}])), call := AgentCall()) == "It is 5"
    assert call.parts.citations == [{"title": "Sums", "url": "https://example.com", "text": "2+3"}]


def test_another_vendors_throttle(ask):
    class RateLimitError(Exception):
        pass

    with pytest.raises(TransientAgentError) as caught:
        ask(raw_stream(agent(RateLimitError("Error code: 429"))))
    assert caught.value.throttled


@pytest.mark.parametrize("shape", [as_dict, in_an_envelope, raw_stream])
def test_a_graph_that_did_not_complete_is_no_answer(ask, shape):
    graph = GraphBuilder()
    for name in ("draft", "check"):
        graph.add_node(agent(["5"]), name)
    graph.add_edge("draft", "check")
    graph.set_max_node_executions(1)
    with pytest.raises(AgentFailed, match="status failed"):
        ask(shape(graph.build()), read_answer=lambda reply: "seen")
