"""Spans, read from a run's events. None holds a prompt, an answer or an agent's words."""

from dataclasses import replace

from opentelemetry import trace

from airflow_managed_agents.replay import events as ev


class Spans:
    """An observer that makes a span for the run and one for each call, named by OpenTelemetry's GenAI conventions."""

    def __init__(self, name: str, tracer: trace.Tracer | None = None) -> None:
        self._name = name
        self._tracer = tracer or trace.get_tracer("airflow_managed_agents")
        self._run: trace.Span = trace.INVALID_SPAN
        self._tools: dict[str, ev.ToolInfo] = {}
        self._calls: dict[str, trace.Span] = {}
        #: From before a waking. A span cannot outlive its process, so each segment has its own.
        self._try: ev.RunStarted | None = None
        self._in_flight: dict[str, ev.CallStarted] = {}

    def __call__(self, event: ev.Event) -> None:
        if isinstance(event, ev.RunStarted):
            self._begin(event, event)
        elif isinstance(event, ev.Woke) and self._try:
            self._begin(self._try, event)
            for call, start in self._in_flight.items():
                self._calls[call] = self._call_span(replace(start, at=event.at), replayed=False)
        elif not self._run.is_recording():
            return
        elif isinstance(event, ev.CallStarted):
            self._calls[event.call] = self._call_span(event, replayed=event.source is not None)
        elif isinstance(event, ev.CallReplayed):
            _end(self._call_span(event, replayed=True), event, event.outcome, failed=False)
        elif isinstance(event, ev.CallAnswered | ev.CallFailed) and (span := self._calls.pop(event.call, None)):
            reported = {
                "gen_ai.usage.input_tokens": event.input_tokens,
                "gen_ai.usage.output_tokens": event.output_tokens,
                "gen_ai.response.id": event.request_id,
                "managed_agents.fallback": event.agent,
                "managed_agents.source": event.source,
            }
            span.set_attributes({name: value for name, value in reported.items() if value})
            _end(span, event, event.outcome, failed=event.outcome != "answered")
        elif isinstance(event, ev.RunEnded):
            for unfinished in self._calls.values():
                _end(unfinished, event, "abandoned", failed=True)
            _end(self._run, event, event.outcome, failed=event.outcome in ("failed", "stopped"))
        elif isinstance(event, ev.Deferred):
            for span in (*self._calls.values(), self._run):
                _end(span, event, "deferred", failed=False)

    def recall(self, event: ev.Event) -> None:
        if isinstance(event, ev.RunStarted):
            self._try = event
        elif isinstance(event, ev.CallStarted):
            self._in_flight[event.call] = event
        elif isinstance(event, ev.CallEnded):
            self._in_flight.pop(event.call, None)

    def _begin(self, event: ev.RunStarted, segment: ev.Event) -> None:
        self._tools = event.tools
        attributes: dict[str, str | bool] = {
            "gen_ai.operation.name": "invoke_workflow",
            "gen_ai.workflow.name": self._name,
            "managed_agents.durable": event.durable,
            "managed_agents.resumed": event.resumed,
        }
        self._run = self._tracer.start_span(
            f"invoke_workflow {self._name}", attributes=attributes, start_time=_nanoseconds(segment)
        )

    def _call_span(self, event: ev.CallEvent, *, replayed: bool) -> trace.Span:
        info = self._tools.get(event.tool)
        platform = info["platform"] if info else "pydantic-ai"
        attributes: dict[str, str | int | bool] = {
            "managed_agents.call": event.call,
            "managed_agents.call_number": event.number,
            "managed_agents.replayed": replayed,
        }
        if platform == "toolset":
            operation = "execute_tool"
            attributes["gen_ai.tool.name"] = event.tool
        else:
            operation = "invoke_agent"
            attributes["gen_ai.agent.name"] = event.tool
            attributes["gen_ai.agent.id"] = info["agent"] if info else event.tool
            attributes["gen_ai.provider.name"] = platform
        remote = not replayed and platform not in ("toolset", "pydantic-ai")
        return self._tracer.start_span(
            f"{operation} {event.tool}",
            trace.set_span_in_context(self._run),
            trace.SpanKind.CLIENT if remote else trace.SpanKind.INTERNAL,
            {"gen_ai.operation.name": operation, **attributes},
            start_time=_nanoseconds(event),
        )


def _end(span: trace.Span, event: ev.Event, outcome: str, *, failed: bool) -> None:
    span.set_attribute("managed_agents.outcome", outcome)
    if failed:
        span.set_attribute("error.type", outcome)
        span.set_status(trace.StatusCode.ERROR)
    span.end(_nanoseconds(event))


def _nanoseconds(event: ev.Event) -> int:
    return int(event.at * 1e9)
