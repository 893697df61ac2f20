"""What Agent Engine's replies mean. Nothing here does I/O of its own."""

from collections.abc import Iterable, Iterator
from typing import Any

from airflow_managed_agents.exceptions import TerminalAgentError, TransientAgentError
from airflow_managed_agents.toolsets._replies.reader import require_answer
from airflow_managed_agents.toolsets._replies.shapes import Json, as_count, as_object, as_objects, at, load_json
from airflow_managed_agents.toolsets._replies.signals import unusable
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.vertex._errors import error_in_reply

_ASKS_A_PERSON = ("adk_request_credential", "adk_request_confirmation", "adk_request_input")
_NO_ANSWER = "the agent finished with no final answer."
_SSE_FIELDS = (b":", b"event:", b"id:", b"retry:")


def read_output(chunks: Iterable[bytes]) -> Any:
    """Return the answer in a ``:query`` reply."""
    reply = _parse(b"".join(chunks), may_be_cut=True)
    output = reply.get("output")
    if error := _reported_error(reply) or _reported_error({"error": at(output, "error")}):
        raise error
    if isinstance(output, dict) and isinstance(output.get("output", 0), str | None):
        output = output["output"]  # LangChain's envelope, which also repeats the input.
    return require_answer(output, _NO_ANSWER)


def read_session(chunks: Iterable[bytes]) -> str:
    """Return the id in the reply to ``async_create_session``."""
    session_id = at(_parse(b"".join(chunks), may_be_cut=True), "output", "id")
    if not (isinstance(session_id, str) and session_id):
        raise TerminalAgentError("async_create_session returned no session id. Is this an ADK agent?")
    return session_id


def read_events(chunks: Iterable[bytes], call: AgentCall) -> Any:
    """Return the answer in a stream of ADK events, and add their usage to ``call``."""
    run = _Run(call)
    try:
        for event in _events(chunks):
            run.take(event)
    except Exception as error:
        if run.error:  # A crash is reported in an event, and then the stream breaks.
            raise run.error from error
        raise
    return run.result()


class _Run:
    """
    The state of an ADK run.

    The stream has no closing event. So text counts as the answer only while nothing after it shows that the
    agent went on working.
    """

    def __init__(self, call: AgentCall) -> None:
        self.call = call
        self.error: Exception | None = None
        self.answer: Any = None
        self.finished = False
        self.awaited: list[str] = []

    def take(self, event: dict[str, Any]) -> None:
        self.error = self.error or _reported_error(event)
        if isinstance(invocation := event.get("invocation_id"), str):
            self.call.request_id = invocation or self.call.request_id
        if event.get("partial"):
            self.finished = False
            return
        usage = as_object(event.get("usage_metadata"))
        self.call.input_tokens += _count(usage, "prompt_token_count", "tool_use_prompt_token_count")
        self.call.output_tokens += _count(usage, "candidates_token_count", "thoughts_token_count")

        parts = as_objects(at(event, "content", "parts"))
        calls = as_objects([part.get("function_call") for part in parts])
        results = as_objects([part.get("function_response") for part in parts])
        text = "".join(p["text"] for p in parts if isinstance(p.get("text"), str) and not p.get("thought"))
        actions = as_object(event.get("actions"))
        if calls or (parts and parts[-1].keys() & {"executable_code", "code_execution_result"}):
            self.finished = False
            if isinstance(ids := event.get("long_running_tool_ids"), list):
                self.awaited += [str(call.get("name")) for call in calls if call.get("id") in ids]
        elif results:
            self.finished = bool(actions.get("skip_summarization"))
            # A tool's result stands as the answer, unless the tool only ended a loop of agents.
            if self.finished and not actions.get("escalate"):
                result = results[-1].get("response")
                self.answer = as_object(result)["result"] if as_object(result).keys() == {"result"} else result
        elif event.get("output") is not None:
            self.answer, self.finished = event["output"], True
        elif text.strip() and event.get("author") != "user":
            self.answer, self.finished = text + _sources(event), True
        elif event.get("finish_reason"):
            self.answer, self.finished = None, True
        elif parts:
            self.finished = False

    def result(self) -> Any:
        if self.error:
            raise self.error
        if self.awaited and (not self.finished or any(name in _ASKS_A_PERSON for name in self.awaited)):
            raise unusable(
                f"The agent waits for its caller to answer {', '.join(self.awaited)}, which a task cannot do. "
                "Deploy it without tools that need a confirmation, a sign-in or a later result."
            )
        if not self.finished:
            raise TransientAgentError(
                "The agent's stream ended with no final answer. Its logs in Cloud Logging may say why."
            )
        self.call.warnings += [f"The long-running tool {name} may not have finished." for name in self.awaited]
        return require_answer(self.answer, _NO_ANSWER)


def _events(chunks: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """Despite ``alt=sse`` the stream is one JSON object a line, which some runtimes prefix with ``data:``."""
    for line, is_last in _lines(chunks):
        if (text := line.strip().removeprefix(b"data:")) and not line.startswith(_SSE_FIELDS):
            yield _parse(text, may_be_cut=is_last)


def _lines(chunks: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
    pieces: list[bytes] = []
    for chunk in chunks:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            yield b"".join([*pieces, end]), False
            pieces = []
        pieces.append(rest)
    yield b"".join(pieces), True


def _parse(text: bytes, *, may_be_cut: bool) -> dict[str, Any]:
    if isinstance(value := load_json(text), dict):
        return value
    if may_be_cut and text.lstrip()[:1] in (b"{", b""):
        raise TransientAgentError("The reply was cut off, with no final answer.")
    raise unusable("The reply is not made of JSON objects. Check adk, class_method and api_endpoint.")


def _reported_error(event: dict[str, Any]) -> Exception | None:
    if error := event.get("error"):
        fields = as_object(error)
        code = fields.get("status") or fields.get("code")
        return error_in_reply(code, fields.get("message") or error, fields.get("details"))
    code = event.get("error_code") or event.get("errorCode")
    if code in ("OK", "0", "STOP"):
        code = None
    message = event.get("error_message") or event.get("errorMessage")
    if "author" not in event and event.get("code") not in (None, 0, 200):  # From the runtime, not from ADK.
        code, message = code or event["code"], message or event.get("message")
    if event.get("finish_reason") not in (None, "STOP", "FINISH_REASON_UNSPECIFIED"):
        code = code or event["finish_reason"]
    return error_in_reply(code, message or event.get("message")) if code or message else None


def _sources(event: dict[str, Any]) -> str:
    chunks = as_objects(at(event, "grounding_metadata", "grounding_chunks"))
    cited = as_objects([source for chunk in chunks for source in chunk.values()])
    cited += as_objects(at(event, "citation_metadata", "citations"))
    names = (" ".join(str(source[key]) for key in ("title", "uri") if source.get(key)) for source in cited)
    lines = [f"- {name}" for name in dict.fromkeys(names) if name]
    return "\n".join(["\n\nSources:", *lines]) if lines else ""


def _count(usage: Json, *keys: str) -> int:
    return sum(as_count(usage.get(key)) for key in keys)
