"""What a call to Foundry carries besides its prompt, and what ``details=True`` gets besides its answer."""

import json
from pathlib import Path

import pytest
from starlette.responses import JSONResponse, Response

from airflow_managed_agents import Workflow
from airflow_managed_agents.exceptions import ScriptError, TerminalAgentError
from airflow_managed_agents.toolsets.call import AgentCall
from tests.support.foundry import USAGE
from tests.support.foundry_fixtures import *  # noqa: F403
from tests.support.foundry_fixtures import agent, answering, ask

PDF, PHOTO = "https://files.example/März.pdf?sig=a.png", "https://files.example/dent.JPG?sig=b"
PAGE = {"type": "url_citation", "url": "https://a.test/x", "title": "Rules", "start_index": 0, "end_index": 1}
STORED = {"type": "file_citation", "file_id": "f1", "filename": "claims.pdf", "index": 0}
MADE = {"type": "container_file_citation", "container_id": "c/1", "file_id": "f?2", "filename": "sums.csv"}


def run(arguments, toolset):
    return Workflow(f"await ask('hi', {arguments})", toolsets=[toolset]).run_sync()


def message(text, *notes):
    return {"type": "message", "content": [{"type": "output_text", "text": text, "annotations": list(notes)}]}


def completed(*output):
    response = {"id": "r1", "status": "completed", "output": list(output), "usage": USAGE}
    return JSONResponse(response, headers={"apim-request-id": "req-1"})


def test_responses_finds_the_data_in_its_prompt(server):
    run("data={'city': 'Köln'}", agent())
    assert server.prompts == ['hi\n\nData, as JSON:\n{"city": "Köln"}']
    assert json.loads(server.requests[0].body).keys() == {"input"}


def test_invocations_finds_it_beside_the_message(server):
    run("data={'city': 'Köln'}", agent(protocol="invocations"))
    assert json.loads(server.requests[0].body) == {"message": "hi", "city": "Köln"}


@pytest.mark.parametrize("background", [False, True])
def test_responses_takes_files_and_images_by_their_urls(server, background):
    assert run(f"files={[PDF, PHOTO]}", agent(background=background)) == "echo: hi"
    (item,) = json.loads(server.requests[0].body)["input"]
    assert item["content"] == [
        {"type": "input_text", "text": "hi"},
        {"type": "input_file", "file_url": PDF},
        {"type": "input_image", "image_url": PHOTO, "detail": "auto"},
    ]


def test_build_payload_gets_data_and_files_of_any_scheme(server):
    toolset = agent(protocol="invocations", build_payload=lambda call: {"row": call.data, "blobs": call.files})
    run("data={'n': 1}, files=['abfs://a/b.pdf']", toolset)
    assert json.loads(server.requests[0].body) == {"row": {"n": 1}, "blobs": ["abfs://a/b.pdf"]}


@pytest.mark.parametrize(
    ("arguments", "options", "text"),
    [
        ("files=['abfs://a/b.pdf?sig=hush']", {}, "begins with abfs:"),
        (f"files={[PDF]}", {"protocol": "invocations", "build_payload": lambda call: call.prompt}, "call.files"),
        ("data={'message': 1}", {"protocol": "invocations"}, "where the prompt goes"),
    ],
)
def test_what_has_no_place_in_the_request_is_refused_before_sending(server, arguments, options, text):
    with pytest.raises(TerminalAgentError, match=text) as raised:
        run(arguments, agent(replayable=True, **options))
    assert server.requests == []
    assert "hush" not in str(raised.value)


def test_so_are_files_for_invocations_with_no_build_payload(server):
    with pytest.raises(ScriptError, match="no place for files"):
        run(f"files={[PDF]}", agent(protocol="invocations"))
    assert server.requests == []


def test_details_has_the_parts_and_the_same_text(server):
    picture = {"type": "image_generation_call", "result": "aGk=", "output_format": "png"}
    plot = {
        "type": "code_interpreter_call",
        "outputs": [{"type": "logs"}, {"type": "image", "url": "https://a.test/p"}],
    }
    server.script(*[completed(picture, plot, message("Paid twice.", PAGE, STORED, PAGE | {"end_index": 4}, MADE))] * 2)
    text = "Paid twice.\n\nSources:\n- Rules (https://a.test/x)\n- claims.pdf (f1)\n- sums.csv (f?2)"
    assert run("", agent()) == text
    details = run("details=True", agent())
    assert details["citations"] == [
        {"title": "Rules", "url": "https://a.test/x", "text": None},
        {"title": "claims.pdf", "url": None, "text": None},
    ]
    made = f"{server.endpoint}/openai/v1/containers/c%2F1/files/f%3F2/content"
    assert details["files"] == [
        {"name": "sums.csv", "media_type": "text/csv", "url": made, "base64": None},
        {"name": None, "media_type": "image/png", "url": None, "base64": "aGk="},
        {"name": None, "media_type": None, "url": "https://a.test/p", "base64": None},
    ]
    others = [details[key] for key in ("output", "tables", "request_id", "input_tokens", "output_tokens")]
    assert others == [text, [], "req-1", 3, 5]


def test_a_run_that_a_later_try_collects_has_its_parts(server):
    server.script(completed(message("42", PAGE)), kind="poll")
    ask(agent(), call=(call := AgentCall(run_id="r1")))
    assert (call.parts.citations[0]["url"], call.parts.last_message) == (PAGE["url"], "42")


@pytest.mark.parametrize(
    "output",
    [
        [message('Perhaps {"total": 4}.'), message('{"total": 7}', PAGE), message(" ")],
        [message('{"total": 4}'), {"type": "structured_outputs", "output": {"total": 7}}, message("Done.")],
    ],
)
def test_an_output_type_reads_the_structured_output_or_else_the_last_message(server, output):
    server.script(completed(*output))
    assert run("", agent(output_type=dict[str, int])) == {"total": 7}


def test_an_invocations_details_have_its_request_id_and_tokens(server):
    server.respond = answering(JSONResponse({"result": "42", "usage": {"input_tokens": 3, "output_tokens": 5}}))
    details = run("details=True", agent(protocol="invocations"))
    assert [details[key] for key in ("output", "citations", "input_tokens", "output_tokens")] == ["42", [], 3, 5]
    assert details["request_id"]


def recorded(name):
    body = (Path(__file__).parent.parent / "frameworks" / "recordings" / "agent_framework" / name).read_bytes()
    return answering(Response(body, media_type="text/event-stream" if name.endswith(".sse") else "application/json"))


@pytest.mark.parametrize("name", ["updates_cited.sse", "response_cited.json"])
def test_a_frameworks_citations_and_tokens_come_through_invocations_once(server, name):
    server.respond = recorded(name)
    details = run("details=True", agent(protocol="invocations"))
    assert details["citations"] == [{"title": "Sums", "url": "https://example.com/sums", "text": "2 + 3 = 5"}]
    assert (details["input_tokens"], details["output_tokens"]) == (12, 4)


@pytest.mark.parametrize("name", ["updates_typed.sse", "response_typed.json"])
@pytest.mark.parametrize(("read_answer", "total"), [(None, 5), (lambda reply: {"total": 9}, 9)])
def test_an_output_type_reads_a_frameworks_last_message_unless_read_answer_picks(server, name, read_answer, total):
    server.respond = recorded(name)
    assert run("", agent(protocol="invocations", output_type=dict[str, int], read_answer=read_answer)) == {
        "total": total
    }
