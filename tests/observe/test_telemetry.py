"""Metrics as they reach the backend of Airflow's Stats, and spans as OpenTelemetry's SDK exports them."""

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from airflow_managed_agents import AgentRejected, AgentWorkflowOperator
from airflow_managed_agents.observe.metrics import Metrics
from airflow_managed_agents.observe.spans import Spans
from airflow_managed_agents.testing.fake_agent import FakeAgent
from tests.support.metrics import collect_metrics
from tests.support.tries import Task

SCRIPT = "await ask('private')\ntry:\n    await ask('bad')\nexcept AgentRejected:\n    pass\nawait ask('down')"


@pytest.fixture
def task():
    def answer(prompt):
        if prompt == "private":
            call = agent.current_call
            call.input_tokens, call.output_tokens, call.request_id = 3, 5, "req-1"
            return "private answer"
        return AgentRejected("private words") if prompt == "bad" else ConnectionError("private words")

    return Task(SCRIPT, [agent := FakeAgent("ask", answer, replayable=True)])


def run_twice(task, make_observer):
    for _ in range(2):
        task.options["on_event"] = make_observer()
        with pytest.raises(ConnectionError):
            task.run()


@pytest.fixture
def emitted(monkeypatch):
    return collect_metrics(monkeypatch)


def test_metrics(task, emitted):
    run_twice(task, Metrics)
    calls = [tags["outcome"] for name, _, tags in emitted if name == "managed_agents.calls"]
    assert calls == ["answered", "rejected", "transient", "replayed", "replayed", "transient"]
    agent = {"tool": "ask", "platform": "fake"}
    assert emitted[1] == ("managed_agents.call_duration", "timedelta", {**agent, "outcome": "answered"})
    assert [entry[1:] for entry in emitted if entry[0] == "managed_agents.tokens"] == [
        (3, {**agent, "type": "input"}),
        (5, {**agent, "type": "output"}),
    ]


def test_the_operator_emits_them(emitted):
    AgentWorkflowOperator(task_id="t", script="1", toolsets=[]).execute({})
    assert emitted == [("managed_agents.runs", 1, {"outcome": "succeeded"})]


def test_spans(task):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    run_twice(task, lambda: Spans("claims.review", provider.get_tracer("test")))
    answered, rejected, _, run, replayed, *_ = spans = exporter.get_finished_spans()
    assert [span.name for span in spans] == (["invoke_agent ask"] * 3 + ["invoke_workflow claims.review"]) * 2
    assert answered.parent.span_id == run.context.span_id
    assert (answered.kind, answered.status.status_code) == (SpanKind.CLIENT, StatusCode.UNSET)
    assert answered.attributes["gen_ai.usage.output_tokens"] == 5
    assert answered.attributes["gen_ai.response.id"] == "req-1"
    assert (rejected.attributes["error.type"], run.status.status_code) == ("rejected", StatusCode.ERROR)
    assert replayed.attributes["managed_agents.replayed"]
    assert "gen_ai.usage.output_tokens" not in replayed.attributes
    assert "private" not in "".join(span.to_json() for span in spans)
