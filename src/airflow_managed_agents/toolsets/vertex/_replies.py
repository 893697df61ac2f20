"""What Agent Engine's replies mean. Nothing here does I/O of its own."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from airflow_managed_agents.exceptions import AgentFailed, TerminalAgentError, TransientAgentError
from airflow_managed_agents.toolsets._replies.frameworks.adk import AdkReader
from airflow_managed_agents.toolsets._replies.frameworks.adk_errors import error_for, error_in_event
from airflow_managed_agents.toolsets._replies.frameworks.adk_events import fields_of
from airflow_managed_agents.toolsets._replies.frameworks.langgraph import is_final_state
from airflow_managed_agents.toolsets._replies.frameworks.states import answer_in_state, check_state
from airflow_managed_agents.toolsets._replies.reader import require_answer
from airflow_managed_agents.toolsets._replies.shapes import Json, as_object, at, load_json
from airflow_managed_agents.toolsets._replies.signals import unusable
from airflow_managed_agents.toolsets.call import AgentCall

_NO_ANSWER = "the agent finished with no final answer."
_SSE_FIELDS = (b":", b"event:", b"id:", b"retry:")


def decode_output(chunks: Iterable[bytes]) -> Any:
    """Return what the method returned, from a ``:query`` reply that reports no failure."""
    reply = _parse(b"".join(chunks), may_be_cut=True)
    output = reply.get("output")
    if error := _reported_error(reply) or _reported_error({"error": at(output, "error")}):
        raise error
    return output


def read_output(output: Any, call: AgentCall, fields: Collection[str] = ()) -> Any:
    """Return the answer in what the method returned. ``fields`` are the ``output_type``'s."""
    if isinstance(output, dict) and isinstance(output.get("output", 0), str | None):
        check_state(output, call, fields)
        return require_answer(output["output"], _NO_ANSWER)  # LangChain's envelope, which also repeats the input.
    return require_answer(answer_in_state(output, call, fields), _NO_ANSWER)


def refuse_unseen_data(output: Any, call: AgentCall) -> None:
    """Google's LangChain and LangGraph templates accept any argument and drop it. Only their reply shows them."""
    state = as_object(output)
    unseen = sorted((call.data or {}).keys() - {"config", "context"})
    if unseen and (is_final_state(state) or ("output" in state and state.get("input") == call.prompt)):
        raise unusable(
            f"The reply is that of a LangChain or LangGraph agent, which ignores the argument {unseen[0]!r} from "
            "data=. Set build_payload to put the data where the agent reads it."
        )


def read_session(chunks: Iterable[bytes]) -> str:
    """Return the id in the reply to ``async_create_session``."""
    session_id = at(_parse(b"".join(chunks), may_be_cut=True), "output", "id")
    if not (isinstance(session_id, str) and session_id):
        raise TerminalAgentError("async_create_session returned no session id. Is this an ADK agent?")
    return session_id


def session_exists(chunks: Iterable[bytes]) -> bool:
    """Read the reply to ``async_get_session``."""
    try:
        return bool(decode_output(chunks))
    except AgentFailed as error:  # The agent has not seen the prompt, so this is not for a script to catch.
        raise TransientAgentError(str(error)) from error


def read_events(chunks: Iterable[bytes], call: AgentCall) -> Any:
    """Return the answer in a stream of ADK events, and add their usage and parts to ``call``."""
    run = AdkReader(call)
    for _ in _followed(chunks, run):
        pass
    return run.answer()


def decode_events(chunks: Iterable[bytes], call: AgentCall) -> list[Json]:
    """Return the events of a run that has finished and reports no failure."""
    run = AdkReader(call)
    events = list(_followed(chunks, run))
    run.check_end()
    return events


def _followed(chunks: Iterable[bytes], run: AdkReader) -> Iterator[Json]:
    try:
        for event in _events(chunks):
            if ("author" not in event or "error" in event) and (reported := _reported_error(event)):
                raise reported
            run.add(event)
            yield event
    except Exception as error:
        if run.error:  # A crash is reported in an event, and then the stream breaks.
            raise run.error from error
        raise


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


def _reported_error(line: Json) -> Exception | None:
    if error := line.get("error"):
        fields = as_object(error)
        code = fields.get("status") or fields.get("code")
        return error_for(code, fields.get("message") or error, fields.get("details"))
    fields = fields_of(line)
    if line.get("code") not in (None, 0, 200):
        return error_for(fields.get("error_code") or line["code"], fields.get("error_message") or line.get("message"))
    return error_in_event(fields)
