"""A pydantic-ai agent with a scripted model, served by fasta2a."""

import json
from contextlib import ExitStack

import httpx
import pytest
from fasta2a.pydantic_ai import agent_to_a2a
from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, UserPromptPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel as ScriptedModel

from airflow_managed_agents import Workflow
from airflow_managed_agents._rig.loopback import serve
from airflow_managed_agents.exceptions import Reached
from airflow_managed_agents.toolsets.a2a import A2AAgentToolset
from airflow_managed_agents.toolsets.a2a._lenient import LenientClient
from airflow_managed_agents.toolsets.call import AgentCall
from tests.support.a2a_fixtures import ask, modes, outcome


class Event(BaseModel):
    timestamp: str
    status: dict[str, str]


def repeat_prompts(messages, info):
    prompts = [part.content for message in messages for part in message.parts if isinstance(part, UserPromptPart)]
    return ModelResponse([TextPart(" | ".join(p if isinstance(p, str) else p[0].url for p in prompts))])


@pytest.fixture
def deploy(add_connection):
    with ExitStack() as stack:

        def deploy(agent, **options):
            app = agent_to_a2a(agent)
            app.url = f"http://127.0.0.1:{stack.enter_context(serve(app))}"
            add_connection("agent", conn_type="http", host=app.url)
            toolset = A2AAgentToolset(tool_name="ask", description="Answers.", http_conn_id="agent", **options)
            return toolset, app

        yield deploy


@modes
def test_text_that_the_model_streams(deploy, background):
    toolset, app = deploy(Agent(ScriptedModel(custom_output_text="The sum is 5")), background=background)
    assert ask(toolset, call=(call := AgentCall())) == "The sum is 5"
    assert list(app.task_manager.storage.tasks) == [call.request_id]


@modes
def test_structured_output_is_unwrapped_and_its_own_timestamps_are_left_alone(deploy, background):
    output = {"timestamp": "2026-03-01T10:00:00", "status": {"timestamp": "2026-03-01T10:00:00"}}
    agent = Agent(ScriptedModel(custom_output_args=output), output_type=Event)
    toolset, _ = deploy(agent, background=background, output_type=Event)
    assert Workflow('await ask("When?")', toolsets=[toolset]).run_sync({}) == output


@modes
def test_a_conversation_with_a_file(deploy, background):
    toolset, _ = deploy(Agent(FunctionModel(repeat_prompts)), background=background)
    script = 'await ask("one", conversation="c")\nawait ask("two", files=["gs://claims/a.pdf"], conversation="c")'
    assert Workflow(script, toolsets=[toolset]).run_sync({}) == "one | two | gs://claims/a.pdf"


@modes
def test_a_crash_is_no_answer(deploy, background):
    toolset, _ = deploy(Agent(FunctionModel(lambda messages, info: 1 / 0)), background=background)
    assert outcome(toolset)[1:] == ("crashed", Reached.YES)


def test_data_reaches_it_only_as_text(deploy):
    agent = Agent(FunctionModel(repeat_prompts))
    assert outcome(deploy(agent)[0], AgentCall(data={"claim": 17}))[1] == "crashed"
    toolset, _ = deploy(agent, build_payload=lambda call: f"{call.prompt} {json.dumps(call.data)}")
    assert ask(toolset, call=AgentCall(data={"claim": 17})) == 'hi {"claim": 17}'


def test_under_its_older_method_names_it_needs_the_list_of_output_modes(deploy):
    _, app = deploy(Agent(FunctionModel(repeat_prompts)))
    message = {"messageId": "m", "role": "user", "parts": [{"text": "hi"}]}
    body = {"jsonrpc": "2.0", "id": 1, "method": "message/send", "params": {"message": message, "configuration": {}}}
    # The server closes a connection after a 500 without saying so, so none is used twice.
    with httpx.Client(trust_env=False, headers={"Connection": "close"}) as http:
        assert http.post(app.url, json=body).status_code == 500
        assert http.post(app.url, content=LenientClient().build_request("POST", app.url, json=body).content).is_success
