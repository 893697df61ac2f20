"""What an A2A call carries besides its prompt, and what comes back besides text."""

import json

import pytest
from a2a.helpers import new_data_part
from a2a.types import Part
from pydantic import BaseModel

from airflow_managed_agents import Workflow
from airflow_managed_agents.exceptions import Reached
from airflow_managed_agents.toolsets.call import AgentCall
from tests.support.a2a_agent import event, stream_reply
from tests.support.a2a_fixtures import (
    ask,
    ends,
    gate,
    gateway,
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


class Total(BaseModel):
    total: int


def artifact_of(*parts):
    async def work(task):
        await task.add_artifact(list(parts))
        await task.complete()

    return replies(work)


@versions
@pytest.mark.parametrize("binding", ["JSONRPC", "HTTP+JSON"])
def test_data_and_files_are_parts(server, make, binding):
    server.binding = binding
    files = ["gs://claims/a#1.pdf", "https://example.com/my%20scan.png?v=2", "s3://claims/rows.csv.gz"]
    script = f'await ask("Check it.", data={{"claim": 17, "tags": ["é", None]}}, files={files})'
    assert Workflow(script, toolsets=[make()]).run_sync({}) == "echo: Check it."
    assert server.messages[0]["parts"] == [
        {"text": "Check it."},
        {"data": {"claim": 17, "tags": ["é", None]}},
        {"url": files[0], "filename": "a#1.pdf", "mediaType": "application/pdf"},
        {"url": files[1], "filename": "my scan.png", "mediaType": "image/png"},
        {"url": files[2], "filename": "rows.csv.gz"},
    ]


@versions
def test_an_integer_is_sent_as_one(server, make):
    ask(make(), call=AgentCall(data={"claim": 17}))
    assert '{"claim": 17}' in json.dumps(server.requests[-1].body)


@versions
def test_build_payload_makes_the_message(server, make):
    def build(call):
        return {"parts": [{"data": {"question": call.prompt, **call.data}}], "metadata": {"key": call.call_id}}

    ask(make(build_payload=build), call=(call := AgentCall(data={"claim": 17})))
    ask(make(build_payload=lambda call: call.prompt.upper()))
    assert server.messages[0]["parts"] == [{"data": {"question": "hi", "claim": 17}}]
    assert server.messages[0]["metadata"] == {"key": call.call_id}
    assert server.messages[1]["parts"] == [{"text": "HI"}]


@pytest.mark.parametrize(
    ("build", "fields", "words"),
    [
        (None, {"data": {"ids": [2**53 + 1]}}, "Send it as a string"),
        (None, {"data": {"name": "\ud800"}}, "does not make an A2A message"),
        (lambda call: call.prompt, {"data": {"claim": 17}}, "does not read call.data"),
        (lambda call: call.prompt, {"files": ("gs://claims/a.pdf",)}, "does not read call.files"),
        (lambda call: 1 / 0, {}, "build_payload failed"),
        (lambda call: b"hi", {}, "must return text, or a message"),
        (lambda call: {"prompt": "hi"}, {}, "must return text, or a message"),
        (lambda call: {"parts": [{"text": "hi"}], "contextId": "c"}, {}, "no fields but"),
        (lambda call: {"parts": [{"kind": "text", "text": "hi"}]}, {}, "does not make an A2A message"),
        (lambda call: {"parts": [7]}, {}, "does not make an A2A message"),
        (lambda call: {"parts": [{"filename": "a.pdf"}]}, {}, "needs text, data, url or raw"),
    ],
)
def test_what_cannot_be_sent_is_refused_before_any_request(server, make, build, fields, words):
    error, *found = outcome(make(build_payload=build), AgentCall(**fields))
    assert (found, server.requests) == (["terminal", Reached.NO], [])
    assert words in str(error)


@versions
@modes
def test_data_beside_a_sentence_and_a_binary_file(server, make, background):
    chart = Part(raw=b"\x89PNG\xff", filename="chart.png", media_type="image/png")
    sentence = Part(text="The total over 3 claims is below.")
    server.respond = artifact_of(sentence, new_data_part({"total": 7}), chart, Part(url="https://example.com/r"))
    toolset = make(background=background, output_type=Total)
    details = Workflow('await ask("Sum up.", details=True)', toolsets=[toolset]).run_sync({})
    assert (details["output"], details["request_id"]) == ({"total": 7}, server.tasks[0])
    assert details["files"] == [
        {"name": "chart.png", "media_type": "image/png", "url": None, "base64": "iVBOR/8="},
        {"name": None, "media_type": None, "url": "https://example.com/r", "base64": None},
    ]


def test_without_a_type_the_text_has_the_sentence_and_the_data(server, make):
    server.respond = artifact_of(Part(text="Here it is."), new_data_part({"total": 7}))
    assert ask(make()) == 'Here it is.\n{"total": 7}'


@versions
@modes
def test_read_answer_gets_the_completed_task(server, make, background):
    server.respond = artifact_of(new_data_part({"total": 7}), new_data_part({"total": 8}))
    toolset = make(
        background=background, output_type=Total, read_answer=lambda task: task["artifacts"][0]["parts"][1]["data"]
    )
    assert Workflow('await ask("Sum up.")', toolsets=[toolset]).run_sync({}) == {"total": 8}


@modes
def test_read_answer_gets_a_tasks_metadata_and_a_bare_message(server, make, background):
    server.respond = replies(lambda task: task.update_status("TASK_STATE_COMPLETED", metadata={"score": 7}), "42")
    assert ask(make(background=background, read_answer=lambda task: task["metadata"]["score"])) == "7"
    server.uses_tasks = False
    assert ask(make(background=background, read_answer=lambda message: message["parts"][0]["text"])) == "42"


def test_read_answer_reads_a_task_that_was_collected(server, make, gate):
    call = stop_once_started(make(), AgentCall(durable=True))
    gate.set()
    assert reattach(make(read_answer=lambda task: task["status"]["state"]), call) == "TASK_STATE_COMPLETED"


@modes
@pytest.mark.parametrize("how", ["failed", "cancel", "reject", "requires_input", "requires_auth"])
def test_read_answer_never_sees_a_task_that_did_not_complete(server, make, background, how):
    server.respond, seen = replies(ends(how, "42"), ends(how, "42")), []
    plain = outcome(make(background=background))[1:]
    assert (outcome(make(background=background, read_answer=seen.append))[1:], seen) == (plain, [])


def test_read_answer_never_sees_a_task_whose_stream_stopped(server, make):
    half = {"id": "t1", "status": {"state": "TASK_STATE_WORKING"}, "artifacts": [{"parts": [{"text": "half"}]}]}
    server.script(stream_reply(event(task=half)))
    assert outcome(make(read_answer=(seen := []).append))[1:] == ("transient", Reached.YES)
    assert seen == []


@pytest.mark.parametrize(("read", "meaning"), [(lambda task: task["nope"], "terminal"), (lambda task: None, "other")])
def test_a_fault_in_read_answer_is_no_answer(make, read, meaning):
    assert outcome(make(read_answer=read))[1:] == (meaning, Reached.YES)


@pytest.mark.parametrize("name", ["build_payload", "read_answer", "end_sessions", "audience"])
def test_a_bad_argument_is_named(make, name):
    with pytest.raises(ValueError, match=name):
        make(**{name: "yes"})
