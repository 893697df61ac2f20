"""What a script gets of a Cortex answer: typed values, details, and endings that are no answer."""

import base64

import pytest

from airflow_managed_agents import Workflow
from airflow_managed_agents.exceptions import AgentFailed, AgentRejected, ScriptError
from airflow_managed_agents.toolsets.call import AgentCall
from tests.support.cortex import consult, event, response, served, stream, table, text

TOOL = [
    {"type": "tool_use", "tool_use": {"tool_use_id": "t1", "name": "sql"}},
    {"type": "tool_result", "tool_result": {"tool_use_id": "t1"}},
]
NO_ROWS = {"type": "table", "table": {"tool_use_id": "t1", "query_id": "q1", "title": "Paid"}}
WEB = {"type": "web_search_citation", "start_index": 0, "end_index": 2, "source_url": "https://a.test", "text": "Up."}
TIME_LIMIT = "I've reached the time limit for this request. The analysis may be incomplete."
GO_ON = "\n\nWould you like me to continue working on this?"


@pytest.fixture
def cortex(monkeypatch):
    with served(monkeypatch) as server:
        yield server


def says(cortex, *content):
    async def respond(prompt):
        return list(content)

    cortex.respond = respond


def run(cortex, arguments="", **options):
    return Workflow(f"await ask('hi', {arguments})", toolsets=[cortex.toolset(**options)]).run_sync()


def test_output_type_reads_the_last_message_and_the_text_has_them_all(cortex):
    says(cortex, text('So far {"total": 0}.'), *TOOL, text('{"total"'), text(": 7}"))
    assert run(cortex, output_type=dict[str, int]) == {"total": 7}
    assert run(cortex) == 'So far {"total": 0}.\n\n{"total": 7}'


@pytest.mark.parametrize("after", [[table([["n", "9"]])], [*TOOL, text("\n")]], ids=["a table", "a tool"])
def test_what_follows_the_last_words_is_not_read(cortex, after):
    says(cortex, text("Step 1."), *TOOL, text("7", annotations=[WEB]), *after)
    assert run(cortex, output_type=int) == 7


def test_an_earlier_message_is_not_the_answer(cortex):
    says(cortex, text('{"total": 0}'), *TOOL, text("The query failed."))
    with pytest.raises(AgentRejected, match="bad_output"):
        run(cortex, output_type=dict[str, int])


def test_a_table_does_not_end_a_message(cortex):
    says(cortex, *TOOL, text('```json\n{"total": 7}\n```'), table([["n", "9"]]), text("That is all."))
    assert run(cortex, output_type=dict[str, int]) == {"total": 7}


def test_a_plain_answer_stores_no_parts(cortex):
    consult(cortex.toolset(), call=(call := AgentCall()))
    assert call.parts.stored() is None


def test_details(cortex):
    document = {"doc_id": "d1", "doc_title": "Policy", "text": "Pay\nonce."}
    staged = {"doc_id": "d2", "stage_path": "@db.s.docs/", "relative_path": "2025/a.pdf"}
    says(
        cortex,
        text("North leads.", annotations=[document, document, staged, WEB, {"type": "from_the_future"}]),
        table([["a|b", None]]),
        {"type": "asset", "asset": {"path": "@~/reports/summary.csv"}},
        {"type": "chart", "chart": {"chart_spec": '{"mark": "bar"}'}},
        {"type": "image", "image": {"type": "base64", "media_type": "image/png", "data": "aGk="}},
        {"type": "image", "image": {"type": "url", "data": "@~/a.png"}},
    )
    found = run(cortex, "details=True")
    chart = base64.b64encode(b'{"mark": "bar"}').decode()
    assert len(found.pop("request_id")) == 36
    assert found == {
        "output": "North leads.\n\nTable: Paid (query q1)\n| REGION | PAID |\n| --- | --- |\n| a\\|b | NULL |\n\n"
        "Sources:\n- Policy (d1): Pay once.\n- d2\n- Up.",
        "citations": [
            {"title": "Policy", "url": None, "text": "Pay\nonce."},
            {"title": "d2", "url": "@db.s.docs/2025/a.pdf", "text": None},
            {"title": None, "url": "https://a.test", "text": "Up."},
        ],
        "tables": [{"title": "Paid", "columns": ["REGION", "PAID"], "rows": [["a|b", None]]}],
        "files": [
            {"name": "summary.csv", "media_type": "text/csv", "url": "@~/reports/summary.csv", "base64": None},
            {"name": "chart.vl.json", "media_type": "application/json", "url": None, "base64": chart},
            {"name": None, "media_type": "image/png", "url": None, "base64": "aGk="},
            {"name": None, "media_type": None, "url": "@~/a.png", "base64": None},
        ],
        "agent": "sf/DB.S.A",
        "input_tokens": 1,
        "output_tokens": 2,
    }


@pytest.mark.parametrize("stream_lifetime", [300, 0], ids=["from its stream", "from its thread"])
def test_a_collected_run_has_its_parts(cortex, stream_lifetime):
    says(cortex, text("Hm."), *TOOL, text("7", annotations=[WEB]))
    cortex.stream_lifetime = stream_lifetime
    consult(cortex.toolset(), call=(first := AgentCall(durable=True)))
    consult(cortex.toolset(), call=(second := AgentCall(durable=True, run_id=first.run_id)))
    assert (second.parts, second.parts.last_message, cortex.run_requests) == (first.parts, "7", 1)


def test_data_is_appended_and_files_are_refused(cortex):
    assert run(cortex, "data={'id': 7}") == 're: hi\n\nData, as JSON:\n{"id": 7}'
    with pytest.raises(ScriptError, match="no place for files"):
        run(cortex, "files=['s3://b/a.pdf']")
    assert cortex.run_requests == 1


def test_a_table_without_rows_is_named_and_warned_of(cortex):
    says(cortex, text("North leads."), NO_ROWS)
    answer = consult(cortex.toolset(), call=(call := AgentCall()))
    assert answer == "North leads.\n\nTable: Paid (query q1)\n(its rows were not sent)"
    assert call.parts.tables == [{"title": "Paid", "columns": [], "rows": []}]
    assert call.warnings == ["Table: Paid (query q1) is incomplete: its rows were not sent."]


def test_a_table_without_rows_is_no_answer_alone(cortex):
    says(cortex, NO_ROWS)
    with pytest.raises(AgentFailed, match=r"^other:"):
        consult(cortex.toolset())


def test_a_table_that_was_cut_is_warned_of(cortex):
    says(cortex, table([["n", "1"]], numRows=5))
    consult(cortex.toolset(), call=(call := AgentCall()))
    assert call.warnings == ["Table: Paid (query q1) is incomplete: only 1 of 5 rows."]


def test_a_guardrails_event_is_a_warning(cortex):
    flagged = event("response.io_guardrails", {"risk": "prompt_injection", "message": "Seen in a document."})
    cortex.script["run"].append(stream(flagged, event("response", response(text("42")))))
    assert consult(cortex.toolset(), call=(call := AgentCall())) == "42"
    assert call.warnings == ["Snowflake's guardrails flagged prompt_injection: Seen in a document."]


@pytest.mark.parametrize(
    "content",
    [
        [text(TIME_LIMIT)],
        [text(f'{{"total": 7}}{TIME_LIMIT}{GO_ON}')],
        [text("Half."), text(TIME_LIMIT + GO_ON, is_elicitation=True)],
        [text("Half.", annotations=[WEB]), *TOOL, text(f"{TIME_LIMIT}\n"), table([["n", "1"]])],
    ],
)
def test_the_time_limit_is_a_timeout(cortex, content):
    says(cortex, *content)
    with pytest.raises(AgentFailed, match=r"^timeout:.*budget"):
        consult(cortex.toolset())


@pytest.mark.parametrize("words", [f'The log says "{TIME_LIMIT}"', f"{TIME_LIMIT} That line means a timeout."])
def test_an_answer_may_quote_the_time_limit(cortex, words):
    says(cortex, text(words, annotations=[{"text": TIME_LIMIT}]))
    assert consult(cortex.toolset()).startswith(words)


def test_a_question_leaves_no_parts(cortex):
    says(cortex, text("Which year?", is_elicitation=True, annotations=[WEB]))
    with pytest.raises(AgentRejected):
        consult(cortex.toolset(), call=(call := AgentCall()))
    assert call.parts.stored() is None
