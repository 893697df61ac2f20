"""An ADK agent with a scripted model, behind ADK's own A2A executors."""

import json
from typing import Any

import pytest
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore
from google.adk.a2a.executor.a2a_agent_executor import A2aAgentExecutor
from google.adk.agents import LlmAgent, ParallelAgent, SequentialAgent
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import InMemoryRunner
from google.genai import types
from pydantic import BaseModel
from starlette.applications import Starlette

from airflow_managed_agents import Workflow
from airflow_managed_agents.exceptions import Reached
from airflow_managed_agents.toolsets.call import AgentCall
from tests.support.a2a_agent import HANDLERS, A2AServer
from tests.support.a2a_fixtures import ask, gateway, make, modes, outcome, port

__all__ = ["gateway", "make", "port"]

pytestmark = modes
executors = pytest.mark.parametrize("new", [True, False], ids=["new", "legacy"])


class Total(BaseModel):
    total: int


class Model(BaseLlm):
    turns: Any

    async def generate_content_async(self, llm_request, stream=False):
        yield self.turns.pop(0)


class AdkServer(A2AServer):
    def deploy(self, agent, new=True):
        executor = A2aAgentExecutor(runner=InMemoryRunner(agent), force_new_version=new)
        HANDLERS.append(handler := DefaultRequestHandler(executor, InMemoryTaskStore(), self._card("http://unused")))
        self._agent = Starlette(routes=create_jsonrpc_routes(handler, "/"))


@pytest.fixture
def server(gateway):
    gateway[0]["server"] = AdkServer()
    return gateway[0]["server"]


def look_up() -> dict:
    return {"total": 99}


def compute(tool_context) -> dict:
    tool_context.actions.skip_summarization = True
    return {"total": 7}


def calls(tool):
    return types.Part.from_function_call(name=tool.__name__, args={})


def says(*parts, **fields):
    content = types.Content(role="model", parts=[types.Part(text=p) if isinstance(p, str) else p for p in parts])
    usage = types.GenerateContentResponseUsageMetadata(prompt_token_count=3, candidates_token_count=5)
    return LlmResponse(content=content, usage_metadata=usage, **fields)


def agent(*turns, name="analyst"):
    return LlmAgent(name=name, model=Model(model="scripted", turns=list(turns)), tools=[look_up, compute])


def details_of(toolset):
    return Workflow('await ask("Sum up.", details=True)', toolsets=[toolset]).run_sync({})


@executors
def test_tool_traffic_is_not_in_the_answer(server, make, background, new):
    server.deploy(agent(says("Let me look.", calls(look_up)), says("It is 7.")), new)
    assert ask(make(background=background)) == "It is 7."


def test_a_typed_answer_with_its_usage_sources_and_files(server, make, background):
    web = types.GroundingChunk(web=types.GroundingChunkWeb(title="Ledger", uri="https://example.com/l"))
    chart = types.Part.from_bytes(data=b"\xff", mime_type="image/png")
    last = says('{"total": 7}', chart, grounding_metadata=types.GroundingMetadata(grounding_chunks=[web]))
    server.deploy(agent(says(types.Part(text="Hmm.", thought=True), calls(look_up)), last))
    details = details_of(make(background=background, output_type=Total))
    assert (details["output"], details["input_tokens"], details["output_tokens"]) == ({"total": 7}, 6, 10)
    assert details["citations"] == [{"title": "Ledger", "url": "https://example.com/l", "text": None}]
    assert [file["base64"] for file in details["files"]] == ["/w=="]


def test_the_text_has_every_step_and_a_type_reads_the_last(server, make, background):
    steps = [agent(says('{"total": 6}'), name="draft"), agent(says(calls(look_up)), says('{"total": 7}'))]
    server.deploy(SequentialAgent(name="steps", sub_agents=steps))
    assert ask(make(background=background), call=(call := AgentCall())) == '{"total": 6}\n\n{"total": 7}'
    assert call.parts.last_message == '{"total": 7}'


def test_no_branch_is_dropped(server, make, background):
    branches = [agent(says("Risk: low"), name="risk"), agent(says(calls(look_up)), says("Cost: 42"), name="cost")]
    server.deploy(ParallelAgent(name="both", sub_agents=branches))
    text = ask(make(background=background), call=(call := AgentCall()))
    assert sorted(text.split("\n\n")) == ["Cost: 42", "Risk: low"]
    assert json.loads(call.parts.last_message) == {"cost": "Cost: 42", "risk": "Risk: low"}


@executors
def test_a_result_that_is_not_to_be_summarised_is_the_answer(server, make, background, new):
    server.deploy(agent(says("Let me compute.", calls(compute))), new)
    answer = json.loads(ask(make(background=background)))
    assert (answer if new else answer["response"]) == {"total": 7}


@executors
@pytest.mark.parametrize("read_answer", [None, str])
def test_a_run_that_ends_on_a_tools_result_has_no_answer(server, make, background, read_answer, new):
    server.deploy(agent(says("Let me look.", calls(look_up)), LlmResponse()), new)
    assert outcome(make(background=background, read_answer=read_answer))[1:] == ("other", Reached.YES)


@executors
@pytest.mark.parametrize(
    ("code", "meaning"), [("SAFETY", "content_filter"), ("MAX_TOKENS", "too_long"), ("RESOURCE_EXHAUSTED", "throttle")]
)
def test_the_models_error_keeps_its_meaning(server, make, background, code, meaning, new):
    server.deploy(agent(says("It is", error_code=code, error_message="It went wrong.")), new)
    assert outcome(make(background=background))[1:] == (meaning, Reached.YES)
