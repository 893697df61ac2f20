"""The ADK reader, on the events of ADK's own runner with a scripted model."""

import asyncio
import base64
import json
from contextlib import suppress

import pytest
from google.adk import Workflow
from google.adk.agents import LlmAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.apps import App, ResumabilityConfig
from google.adk.events import RequestInput
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import InMemoryRunner
from google.adk.tools import AgentTool, exit_loop
from google.adk.workflow import START, JoinNode, RetryConfig, node
from google.genai import types
from pydantic import BaseModel

from airflow_managed_agents.exceptions import AgentFailed, AgentRejected, TerminalAgentError, TransientAgentError
from airflow_managed_agents.toolsets._replies.frameworks.adk import AdkReader, is_adk_event
from airflow_managed_agents.toolsets.call import AgentCall
from tests.support.vertex import calls_tool, says

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated in favor of Workflow|EXPERIMENTAL|`plugins` argument)")

#: Agent Engine's spelling, that of ADK's own server, and a plain ``model_dump``.
DUMPS = {"snake": {"exclude_none": True}, "camel": {"exclude_none": True, "by_alias": True}, "nulls": {}}


class Model(BaseLlm):
    replies: list

    async def generate_content_async(self, llm_request, stream=False):
        if isinstance(reply := self.replies.pop(0), Exception):
            raise reply
        yield reply if isinstance(reply, LlmResponse) else says(reply)


def agent(name, *replies, **options):
    return LlmAgent(name=name, model=Model(model="scripted", replies=list(replies)), **options)


def look_up():
    """Look the claim up."""
    return "paid twice"


def sequence(*steps, name="steps"):
    return SequentialAgent(name=name, sub_agents=list(steps))


def fork(*branches, name="fork"):
    return ParallelAgent(name=name, sub_agents=list(branches))


def risk_and_cost():
    return fork(agent("risk", "Risk: low"), agent("cost", says(calls_tool("look_up")), "Cost: 42", tools=[look_up]))


@pytest.fixture(params=DUMPS.values(), ids=DUMPS)
def events_of(request):
    async def run(root, resumable):
        app = App(name="app", root_agent=root, resumability_config=ResumabilityConfig(is_resumable=resumable))
        runner, events = InMemoryRunner(app=app), []
        session = await runner.session_service.create_session(app_name="app", user_id="u")
        # A host may end the stream cleanly after a crash. An older ADK's ParallelAgent raises that in a group.
        with suppress(ValueError, ExceptionGroup):
            async for event in runner.run_async(user_id="u", session_id=session.id, new_message=types.UserContent("q")):
                events.append(json.loads(event.model_dump_json(**request.param)))
        return events

    return lambda root, resumable=False: asyncio.run(run(root, resumable))


def read(events, call=None):
    reader = AdkReader(call or AgentCall())
    for event in events:
        assert is_adk_event(event)
        reader.add(event)
    return reader.answer()


@pytest.mark.parametrize("other", ["text", {"author": "Ann", "text": "A review."}, {"author": 1, "actions": {}}])
def test_other_data_with_an_author_is_no_event(other):
    assert not is_adk_event(other)


BOTH = {"cost": "Cost: 42", "risk": "Risk: low"}
TEAMS = {
    "a fork": (risk_and_cost, BOTH),
    "a fork after a step": (lambda: sequence(agent("plan", "Plan"), risk_and_cost()), BOTH),
    "a step after a fork": (lambda: sequence(risk_and_cost(), agent("merge", "Fine")), "Fine"),
    "two forks in turn": (
        lambda: sequence(fork(agent("a", "A"), agent("b", "B"), name="first"), risk_and_cost()),
        BOTH,
    ),
    "a fork in a fork": (lambda: fork(risk_and_cost(), agent("news", "None"), name="outer"), {**BOTH, "news": "None"}),
    "steps in a fork": (
        lambda: fork(sequence(agent("draft", "Draft"), agent("edit", "Final")), agent("news", "None")),
        {"news": "None", "steps": "Final"},
    ),
    "a fork in a loop": (
        lambda: LoopAgent(name="loop", max_iterations=2, sub_agents=[fork(agent("a", "1", "2"), agent("b", "3", "4"))]),
        {"a": "2", "b": "4"},
    ),
    "a loop that exits": (
        lambda: LoopAgent(
            name="loop", sub_agents=[agent("a", "Good", says(calls_tool("exit_loop")), tools=[exit_loop])]
        ),
        "Good",
    ),
    "a transfer": (
        lambda: agent(
            "desk", says("Wait.", calls_tool("transfer_to_agent", agent_name="b")), sub_agents=[agent("b", "B")]
        ),
        "B",
    ),
    "an agent as a tool": (
        lambda: agent("desk", says(calls_tool("b", request="q")), "Done", tools=[AgentTool(agent("b", "B"))]),
        "Done",
    ),
    "a single-turn sub-agent": (
        lambda: agent(
            "desk", says(calls_tool("b", request="q")), "Done", sub_agents=[agent("b", "B", mode="single_turn")]
        ),
        "Done",
    ),
    "a graph": (
        lambda: Workflow(name="graph", edges=[(START, agent("draft", "Draft"), agent("edit", "Final"))]),
        "Final",
    ),
    "a graph that joins": (
        lambda: Workflow(
            name="graph",
            edges=[(START, (agent("risk", "Risk: low"), agent("cost", "Cost: 42")), JoinNode(name="join"))],
        ),
        BOTH,
    ),
}


@pytest.mark.parametrize("resumable", [False, True])
@pytest.mark.parametrize(("team", "answer"), TEAMS.values(), ids=TEAMS)
def test_the_answer_of_a_team(events_of, team, answer, resumable):
    assert read(events_of(team(), resumable), call := AgentCall()) == answer
    assert call.warnings == []


@pytest.mark.parametrize(("team", "answer"), TEAMS.values(), ids=TEAMS)
def test_a_resumable_app_gives_no_other_answer_wherever_its_stream_ends(events_of, team, answer):
    events = events_of(team(), resumable=True)
    for end in range(len(events)):
        with suppress(TransientAgentError):
            assert read(events[:end]) == answer, end


def test_branches_come_in_one_order_whichever_is_faster(events_of):
    events = events_of(fork(agent("risk", "Risk: low"), agent("cost", "Cost: 42")))
    assert list(read(events)) == list(read(events[::-1])) == ["cost", "risk"]


def test_a_branch_that_is_still_at_work_is_named(events_of):
    events = [event for event in events_of(risk_and_cost()) if "Cost: 42" not in json.dumps(event)]
    with pytest.raises(TransientAgentError, match=r"before fork\.cost had finished"):
        read(events)


@pytest.mark.parametrize("team", [sequence, fork])
@pytest.mark.parametrize(
    ("reply", "error", "words"),
    [
        (LlmResponse(error_code="MALFORMED_FUNCTION_CALL"), AgentFailed, "crashed"),
        (LlmResponse(error_code="RESOURCE_EXHAUSTED"), TransientAgentError, "RESOURCE_EXHAUSTED"),
        (says("half", finish_reason="MAX_TOKENS"), AgentRejected, "too_long"),
        (says(), AgentFailed, None),
        (says(" "), AgentFailed, None),
    ],
)
def test_one_agents_answer_does_not_cover_anothers_failure(events_of, team, reply, error, words):
    with pytest.raises(error, match=words):
        read(events_of(team(agent("a", "Draft"), agent("b", reply))))


def test_a_sequence_that_ends_between_steps_can_be_told_only_in_a_resumable_app(events_of):
    def until_the_draft(resumable):
        events = events_of(sequence(agent("draft", "Draft"), agent("edit", "Final")), resumable)
        return events[: 1 + ["Draft" in json.dumps(event) for event in events].index(True)]

    with pytest.raises(TransientAgentError, match="before steps had finished"):
        read(until_the_draft(resumable=True))
    assert read(until_the_draft(resumable=False)) == "Draft"


@pytest.mark.parametrize("team", [sequence, fork])
def test_a_team_reports_no_crash_so_only_a_resumable_app_shows_one(events_of, team):
    def crashes():
        return team(agent("a", "Draft"), agent("b", ValueError("boom")))

    with pytest.raises(TransientAgentError, match="had finished"):
        read(events_of(crashes(), resumable=True))
    assert read(events_of(crashes())) == "Draft"


def test_a_graph_reports_a_crash(events_of):
    graph = Workflow(name="graph", edges=[(START, agent("a", "Draft"), agent("b", ValueError("boom")))])
    with pytest.raises(AgentFailed, match="boom"):
        read(events_of(graph))


def test_a_task_agents_question_to_the_user_is_an_answer(events_of):
    desk = agent("desk", says(calls_tool("b", request="q")), sub_agents=[agent("b", "Which claim?", mode="task")])
    assert read(events_of(desk)) == "Which claim?"


def test_a_graph_that_ends_between_nodes_says_whose_answer_it_gives(events_of):
    events = events_of(TEAMS["a graph"][0]())
    assert read([event for event in events if "Final" not in json.dumps(event)], call := AgentCall()) == "Draft"
    assert "graph@1/draft@1" in call.warnings[0]


def flaky(failures):
    left = [ValueError("boom")] * failures

    @node(retry_config=RetryConfig(max_attempts=2, initial_delay=0, jitter=0))
    def count():
        if left:
            raise left.pop()
        return {"claimCount": 0}

    return Workflow(name="graph", edges=[(START, count)])


def test_a_node_that_succeeds_on_a_retry_answers_with_a_warning(events_of):
    assert read(events_of(flaky(1)), call := AgentCall()) == {"claimCount": 0}
    assert "boom" in call.warnings[0]
    with pytest.raises(AgentFailed, match="boom"):
        read(events_of(flaky(2)))


def test_a_graph_that_asks_a_person_is_terminal(events_of):
    def approve():
        yield RequestInput(message="Pay?")

    with pytest.raises(TerminalAgentError, match="adk_request_input"):
        read(events_of(Workflow(name="graph", edges=[(START, agent("draft", "Draft"), approve)])))


class Total(BaseModel):
    total: int


def test_an_output_schema_beside_tools_gives_its_object(events_of):
    replies = says(calls_tool("look_up")), says(calls_tool("set_model_response", total=7))
    assert json.loads(read(events_of(agent("a", *replies, tools=[look_up], output_schema=Total)))) == {"total": 7}


def test_typed_branches_are_one_object_for_an_output_type(events_of):
    read(events_of(fork(agent("a", '```json\n{"total": 7}\n```'), agent("b", "7"))), call := AgentCall())
    assert json.loads(call.parts.last_message) == {"a": {"total": 7}, "b": "7"}


def test_citations_files_and_usage_of_every_step_are_kept(events_of):
    image = b"\xfb\xff\xfe"  # Its base64 differs between the two alphabets.
    policy = {"retrieved_context": {"title": "Policy", "uri": "gs://docs/p.pdf", "text": "Floods are covered."}}
    search = says("Found.", grounding_metadata={"grounding_chunks": [policy, policy]})
    write = says(
        "Covered.",
        types.Part.from_bytes(data=image, mime_type="image/png"),
        types.Part.from_uri(file_uri="gs://out/r.pdf", mime_type="application/pdf"),
        citation_metadata={"citations": [{"uri": "https://example.com/law"}]},
    )
    answer = read(events_of(sequence(agent("search", search), agent("write", write))), call := AgentCall())
    assert (answer, call.parts.last_message) == ("Covered.\n\nSources:\n- https://example.com/law", "Covered.")
    assert call.parts.citations == [
        {"title": "Policy", "url": "gs://docs/p.pdf", "text": "Floods are covered."},
        {"title": None, "url": "https://example.com/law", "text": None},
    ]
    assert call.parts.files == [
        {"name": None, "media_type": "image/png", "url": None, "base64": base64.b64encode(image).decode()},
        {"name": None, "media_type": "application/pdf", "url": "gs://out/r.pdf", "base64": None},
    ]
    assert (call.input_tokens, call.output_tokens, call.request_id[:2]) == (6, 14, "e-")


def test_a_saved_artifact_is_listed_by_name(events_of):
    async def export(tool_context):
        """Save the report."""
        await tool_context.save_artifact("claimReport.csv", types.Part(text="a,b"))
        return "saved"

    assert (
        read(events_of(agent("a", says(calls_tool("export")), "Done", tools=[export])), call := AgentCall()) == "Done"
    )
    assert [file["name"] for file in call.parts.files] == ["claimReport.csv"]
