"""What a Vertex call carries besides its prompt, and what is read from the reply."""

# ruff: noqa: F811  The fixtures are imported.

import json
import re
from pathlib import Path

import pytest
from google.adk.agents import LlmAgent, ParallelAgent, SequentialAgent
from google.adk.apps import App, ResumabilityConfig
from pydantic import BaseModel
from starlette.responses import JSONResponse

from airflow_managed_agents import Workflow
from airflow_managed_agents.exceptions import Reached
from airflow_managed_agents.toolsets.call import AgentCall
from tests.support.scripted import replies
from tests.support.vertex import lines, raw_reply, says
from tests.support.vertex_fixtures import ask, make, no_default_credentials, outcome, served, server  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated in favor of Workflow|EXPERIMENTAL)")

NO, YES = Reached.NO, Reached.YES
TEMPLATES = Path(__file__).parent.parent / "frameworks" / "recordings" / "vertex_templates"
SUM = "What is 2 + 3?"
TEXT = {"author": "a", "content": {"parts": [{"text": "half"}]}}


class Total(BaseModel):
    total: int


def run(script, toolset):
    return Workflow(script, toolsets=[toolset]).run_sync({})


def sent(server):
    return [seen.body["input"] for seen in server.requests if seen.kind == "run"]


def recorded(name):
    return raw_reply((TEMPLATES / f"{name}.json").read_bytes())


def team(kind, server, *names):
    return kind(name="team", sub_agents=[LlmAgent(name=name, model=server.model) for name in names])


def test_data_is_further_arguments_of_the_method(server, make):
    assert run('await ask("hi", data={"year": 2026})', make()) == "echo: hi"
    assert sent(server) == [{"input": "hi", "year": 2026}]


def test_data_that_the_method_does_not_take_is_named(server, make):
    error, *found = outcome(make(), AgentCall(data={"month": 5}))
    assert found == ["terminal", YES]
    assert "'month'" in str(error)
    assert "data=" in str(error)


@pytest.mark.parametrize("read_answer", [None, str])
@pytest.mark.parametrize("name", ["langchain_tool", "langgraph_tool"])
def test_an_answer_from_a_template_that_ignores_data_is_not_used(server, make, name, read_answer):
    server.script(recorded(name))
    error, *found = outcome(make(read_answer=read_answer), AgentCall(data={"year": 2026}), SUM)
    assert found == ["terminal", YES]
    assert "'year'" in str(error)


def test_a_template_takes_its_config_as_data_and_anything_from_build_payload(server, make):
    server.script(recorded("langgraph_tool"), recorded("langgraph_tool"))
    assert ask(make(), SUM, AgentCall(data={"config": {"recursion_limit": 9}})) == "The sum is 5"
    toolset = make(build_payload=lambda call: {"input": {"messages": [["user", call.prompt]], **call.data}})
    assert ask(toolset, SUM, AgentCall(data={"year": 2026})) == "The sum is 5"


def test_an_adk_model_gets_data_in_the_prompt_and_files_by_their_uris(server, make):
    files = {
        "gs://claims/17/photo #1.JPG": "image/jpeg",
        "https://example.com/a.pdf?sig=x.y#page=2": "application/pdf",
        "gs://claims/notes.md": "text/markdown",
    }
    answer = run(f'await ask("hi", data={{"year": 2026}}, files={list(files)})', make(adk=True))
    assert answer == 'echo: hi\n\nData, as JSON:\n{"year": 2026}'
    assert server.files == list(files.items())


@pytest.mark.parametrize(
    ("uri", "words"),
    [
        ("s3://claims/hidden.pdf", "cannot fetch the s3:"),
        ("gs://hidden@claims/a.pdf", "no connection id"),
        ("https://ann:hidden@example.com/a.pdf", "no connection id or login"),
        ("gs://claims/scan", "media type"),
        ("https://example.com?hidden.pdf", "media type"),
        ("https://example.com/a.pdf/download?sig=hidden", "media type"),
    ],
)
def test_a_file_that_google_cannot_use_is_refused_before_any_request(server, make, uri, words):
    error, *found = outcome(make(adk=True), AgentCall(files=(uri,), in_conversation=True))
    assert found == ["terminal", NO]
    assert words in str(error)
    assert "hidden" not in str(error)
    assert server.requests == []


@pytest.mark.parametrize("options", [{}, {"adk": True, "class_method": "ask"}, {"adk": True, "input_key": "question"}])
def test_files_are_refused_where_the_method_has_no_place_for_them(server, make, options):
    with pytest.raises(Exception, match="files"):
        run('await ask("hi", files=["gs://claims/a.pdf"])', make(**options))
    assert server.requests == []


def test_build_payload_makes_the_arguments(server, make):
    toolset = make(build_payload=lambda call: {"input": f"{call.prompt} {call.files[0]}", "year": call.data["y"]})
    run('await ask("hi", data={"y": 2026}, files=["s3://claims/a"])', toolset)
    assert sent(server) == [{"input": "hi s3://claims/a", "year": 2026}]


@pytest.mark.parametrize(("more", "user"), [({}, "airflow"), ({"user_id": "ann"}, "ann")])
def test_build_payload_for_adk_keeps_its_users_conversation(server, make, more, user):
    def build(call):
        return {"message": call.prompt, "state_delta": call.data, **more}

    run('await ask("one")\nawait ask("two", data={"year": 2026})', make(adk=True, shared=True, build_payload=build))
    assert server.histories == [[], ["one", "echo: one"]]
    assert sent(server)[1]["state_delta"] == {"year": 2026}
    assert {seen.body["input"]["user_id"] for seen in server.requests if seen.kind != "token"} == {user}


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda call: str(call.data), "as a dict"),
        (lambda call: {"message": str(call.data), "session_id": "s"}, "cannot set session_id"),
        (lambda call: {"message": call.prompt}, "does not read call.data"),
        (lambda call: call.data["missing"], "KeyError"),
    ],
)
def test_a_bad_payload_opens_no_session(server, make, build, words):
    error, *found = outcome(make(adk=True, build_payload=build), AgentCall(data={"a": 1}, in_conversation=True))
    assert found == ["terminal", NO]
    assert words in str(error)
    assert server.requests == []


@pytest.mark.parametrize(
    "options", [{"read_answer": "output"}, {"build_payload": {}}, {"build_payload": dict, "input_key": "q"}]
)
def test_callables_are_checked(make, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        make(**options)


def test_read_answer_gets_what_the_method_returned(server, make):
    server.script(JSONResponse({"output": {"output": "7", "unit": "kg"}}), recorded("langgraph_tool"))
    assert ask(make(read_answer=lambda value: value["output"] + value["unit"])) == "7kg"
    assert ask(make(read_answer=lambda state: len(state["messages"])), call=(call := AgentCall())) == "4"
    assert (call.input_tokens, call.output_tokens) == (24, 8)


def test_read_answer_gets_an_adk_runs_events(server, make):
    server.deploy(team(SequentialAgent, server, "draft", "edit"))
    server.respond = replies('{"total": 7}', says("Done.", citation_metadata={"citations": [{"title": "Sums"}]}))
    toolset = make(adk=True, output_type=Total, read_answer=lambda events: events[0]["content"]["parts"][0]["text"])
    result = run('await ask("hi", details=True)', toolset)
    assert (result["output"], result["input_tokens"], len(result["citations"])) == ({"total": 7}, 6, 1)


@pytest.mark.parametrize(
    ("adk", "reply", "meaning"),
    [
        (False, JSONResponse({"output": {"error": "no", "output": "x"}}), "crashed"),
        (False, raw_reply(b'{"output": "ha'), "transient"),
        (False, recorded("langgraph_interrupt"), "terminal"),
        (False, recorded("langgraph_length"), "too_long"),
        (True, lines(TEXT, {"author": "a", "error_code": "ValueError"}), "crashed"),
        (True, lines(TEXT, {"code": 498, "errorMessage": "boom"}), "crashed"),
        (True, lines(TEXT, cut=True), "transient"),
        (True, lines({**TEXT, "partial": True}), "transient"),
        (True, lines(), "transient"),
    ],
)
def test_read_answer_never_sees_a_failed_or_unfinished_run(server, make, adk, reply, meaning):
    server.script(reply)
    seen = []
    assert outcome(make(adk=adk, read_answer=seen.append))[1:] == (meaning, YES)
    assert seen == []


@pytest.mark.parametrize("name", ["langchain_tool", "langgraph_tool", "ag2_tool", "llama_index_cited"])
def test_a_templates_state_gives_its_last_answer(server, make, name):
    server.script(recorded(name))
    assert ask(make(), SUM).startswith("The sum is 5")


@pytest.mark.parametrize("read_answer", [None, str])
@pytest.mark.parametrize("name", ["langchain_out_of_steps", "langgraph_interrupt", "ag2_out_of_turns"])
def test_a_templates_unfinished_run_is_no_answer(server, make, name, read_answer):
    server.script(recorded(name))
    assert outcome(make(read_answer=read_answer), prompt=SUM)[2] is YES


def test_a_state_with_its_own_output_or_the_output_types_fields_is_read_as_that(server, make):
    state = json.loads((TEMPLATES / "langgraph_tool.json").read_text())["output"]
    server.script(
        JSONResponse({"output": {**state, "output": "five"}}), JSONResponse({"output": {**state, "total": 5}})
    )
    assert ask(make()) == "five"
    assert run('await ask("hi")', make(output_type=Total)) == {"total": 5}


def test_a_parallel_agent_gives_every_branch(server, make):
    server.deploy(team(ParallelAgent, server, "risk", "cost"))
    server.respond = replies("Risk: low", "Cost: 42")
    assert json.loads(ask(make(adk=True))) == {"cost": "Cost: 42", "risk": "Risk: low"}


@pytest.mark.parametrize("kind", [SequentialAgent, ParallelAgent])
@pytest.mark.parametrize("ends_cleanly", [False, True])
def test_a_crash_in_a_team_is_noticed_by_the_broken_stream_or_in_a_resumable_app(server, make, kind, ends_cleanly):
    resumable = ResumabilityConfig(is_resumable=ends_cleanly)
    server.deploy(App(name="engine", root_agent=team(kind, server, "draft", "edit"), resumability_config=resumable))
    server.respond, server.hides_crashes = replies("draft", ValueError("boom")), ends_cleanly
    assert outcome(make(adk=True))[1:] == ("transient", YES)


def test_the_callables_in_the_docs(server, make):
    page = (Path(__file__).parents[2] / "docs" / "vendors" / "vertex.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[1], sample := {})
    toolset = make(adk=True, build_payload=sample["with_state"], read_answer=sample["editors_text"])
    draft = LlmAgent(name="writer", model=server.model, instruction="It is {year}.")
    server.deploy(SequentialAgent(name="team", sub_agents=[draft, LlmAgent(name="editor", model=server.model)]))
    server.respond, server.hides_crashes = replies("draft", "final", "draft", ValueError("boom")), True
    assert ask(toolset, call=AgentCall(data={"year": 2026})) == "final"
    assert outcome(toolset, AgentCall(data={"year": 2026}))[1:] == ("crashed", YES)


def test_details_of_a_grounded_typed_answer(server, make):
    source = {"web": {"title": "Policy", "uri": "https://example.com/p"}}
    server.respond = replies(says('{"total": 7}', grounding_metadata={"grounding_chunks": [source]}))
    result = run('await ask("hi", details=True)', make(adk=True, output_type=Total))
    assert result["output"] == {"total": 7}
    assert result["citations"] == [{"title": "Policy", "url": "https://example.com/p", "text": None}]
    assert (result["request_id"][:2], result["input_tokens"], result["output_tokens"]) == ("e-", 3, 7)
