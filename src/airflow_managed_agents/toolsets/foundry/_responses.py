"""One run over Foundry's Responses protocol: starting it, polling it, cancelling it."""

import asyncio
import json
import logging
from typing import TYPE_CHECKING, cast

from airflow_managed_agents.exceptions import Reached, RunLost, TerminalAgentError, TransientAgentError
from airflow_managed_agents.threads import in_thread
from airflow_managed_agents.toolsets._http.polling import Pace, Poll, RunState, deadline_in, poll_until_ended
from airflow_managed_agents.toolsets._http.wire import CONNECT_SECONDS
from airflow_managed_agents.toolsets._replies.shapes import Json
from airflow_managed_agents.toolsets.call import AgentCall, RunStatus
from airflow_managed_agents.toolsets.failures import Bucket, Failure, classify_by_type
from airflow_managed_agents.toolsets.foundry._errors import classify_sdk_error
from airflow_managed_agents.toolsets.foundry._parts import read_parts
from airflow_managed_agents.toolsets.foundry._replies import (
    add_tokens,
    is_lost,
    is_running,
    read_answer,
    read_id,
    read_response,
)

if TYPE_CHECKING:
    from airflow_managed_agents.toolsets.foundry._client import FoundryClient

log = logging.getLogger(__name__)

_PATH = "protocols/openai/responses"
_PACE = Pace(shortest_pause=0.2, longest_pause=5.0, patience=120.0, growth=1.5)
_GONE = (404, 410)


def session_in(handle: str) -> str | None:
    """Return the session of the conversation that a handle stands for. With a prompt agent there is none."""
    return cast("str | None", json.loads(handle).get("agent_session_id"))


async def run_response(
    client: "FoundryClient", call: AgentCall, payload: Json, *, background: bool, silence: float | None
) -> str:
    """Start a response, in ``call.session`` if there is one, and return its answer."""
    deadline = deadline_in(call.seconds_left)
    response = await in_thread(_start, client, call, payload, background, silence)
    if is_running(response):
        run_id = read_id(response)
        await asyncio.sleep(_PACE.shortest_pause)
        response = await _wait(client, call, run_id, deadline, is_new=True)
    add_tokens(response, call)
    return _answer(client, call, response)


async def collect_response(client: "FoundryClient", call: AgentCall, run_id: str) -> str:
    """Return the answer of a response that another worker started."""
    response = await _wait(client, call, run_id, deadline_in(call.seconds_left), is_new=False)
    add_tokens(response, call)
    if (is_lost(response) and not call._resumes) or (call.may_be_cancelled and response["status"] != "completed"):
        raise RunLost(f"Response {run_id} ended as {response['status']!s:.100}.")
    try:
        return _answer(client, call, response)
    except TransientAgentError as failure:  # The response has ended, so waiting cannot mend it.
        if call._resumes:
            raise
        raise RunLost(f"Response {run_id} has no answer: {failure}") from failure


def look_at(client: "FoundryClient", run_id: str) -> RunStatus:
    """Blocking."""
    try:
        response = _fetch(client, AgentCall(), run_id)
    except Exception as error:
        if getattr(error, "status_code", None) not in _GONE:
            raise
        return "ended"
    return "running" if is_running(response) else "completed" if response["status"] == "completed" else "ended"


def cancel_response(client: "FoundryClient", run_id: str) -> bool:
    """Blocking. Return whether there was a response to stop. Foundry refuses to cancel one that has ended."""
    try:
        with client.open("POST", f"{_PATH}/{run_id}/cancel", AgentCall(), silence=CONNECT_SECONDS):
            return True
    except Exception as error:
        status = getattr(error, "status_code", None)
        if status in _GONE or (status == 400 and look_at(client, run_id) != "running"):
            return False
        raise


def _start(client: "FoundryClient", call: AgentCall, payload: Json, background: bool, silence: float | None) -> Json:
    body = dict(payload)
    if call.session:
        body["agent_session_id"] = call.session
    if background:
        body["background"] = True
    if background or call.in_conversation:
        body["store"] = True
    if call.in_conversation and call.handle:
        body |= json.loads(call.handle)
    # The reply must be read even if the call is abandoned meanwhile, or the run could not be cancelled.
    with client.open("POST", _PATH, call, silence=silence, body=json.dumps(body).encode(), outlive=background) as reply:
        response = read_response(reply.content_type, reply.chunks)
    client.note_session(call, response.get("agent_session_id"))
    if is_running(response):
        if call.abandoned:
            _cancel_orphan(client, read_id(response))
        else:
            call.started(read_id(response))
    return response


async def _wait(client: "FoundryClient", call: AgentCall, run_id: str, deadline: float, *, is_new: bool) -> Json:
    """Poll until the response ends. The run exists, so whatever is raised has reached the agent."""
    response: Json = {}
    problem = ""

    async def ask() -> Poll:
        nonlocal response, problem
        try:
            response = await in_thread(_fetch, client, call, run_id)
        except Exception as error:
            failure = classify_sdk_error(error) or classify_by_type(error)
            if getattr(error, "status_code", None) in _GONE:
                if not is_new:
                    raise RunLost(f"Foundry no longer has response {run_id}.") from error
                failure = Failure(Bucket.TRANSIENT)  # A new response may not be readable yet.
            problem = f"Response {run_id} was started but cannot be read: {failure.message or error}"
            if failure.bucket is not Bucket.TRANSIENT:
                raise TerminalAgentError(problem, reached=Reached.YES) from error
            return Poll(RunState.UNKNOWN, error, failure.retry_after)
        return Poll(RunState.RUNNING if is_running(response) else RunState.ENDED)

    if outage := (await poll_until_ended(ask, _PACE, deadline=deadline)).outage:
        raise TransientAgentError(problem) from outage
    return response


def _fetch(client: "FoundryClient", call: AgentCall, run_id: str) -> Json:
    with client.open("GET", f"{_PATH}/{run_id}", call, silence=CONNECT_SECONDS) as reply:
        response = read_response(reply.content_type, reply.chunks)
    client.note_session(call, response.get("agent_session_id"))
    if "status" not in response:  # It says nothing about the run, which may well go on.
        raise TransientAgentError(f"A poll was answered with {response!r:.200}.")
    return response


def _cancel_orphan(client: "FoundryClient", run_id: str) -> None:
    try:
        cancel_response(client, run_id)
    except Exception as error:
        log.warning("Could not cancel response %s: %r", run_id, error)


def _answer(client: "FoundryClient", call: AgentCall, response: Json) -> str:
    answer, call.parts = read_answer(response), read_parts(response, client.endpoint)
    if call.in_conversation:
        # previous_response_id carries the history. Without agent_session_id, each turn would get a new sandbox.
        next_turn = {"previous_response_id": read_id(response)}
        if call.session:
            next_turn["agent_session_id"] = call.session
        call.handle = json.dumps(next_turn)
    return answer
