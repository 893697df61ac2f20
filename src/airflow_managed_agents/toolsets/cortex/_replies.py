"""Reading a Cortex agent's reply, from a stream, a plain body or a thread. Nothing here does I/O."""

import re
from dataclasses import dataclass, field
from typing import Any

from airflow_managed_agents.exceptions import AgentFailed, AgentRejected, TerminalAgentError, TransientAgentError
from airflow_managed_agents.toolsets._replies.shapes import as_count, as_list, as_object, as_objects, at, load_json
from airflow_managed_agents.toolsets._replies.signals import unusable
from airflow_managed_agents.toolsets._replies.throttles import is_throttle, throttled
from airflow_managed_agents.toolsets.cortex._content import words
from airflow_managed_agents.toolsets.cortex._errors import TOKEN_CODES
from airflow_managed_agents.toolsets.cortex._parts import read_parts
from airflow_managed_agents.toolsets.cortex._text import table_warnings, write_answer
from airflow_managed_agents.toolsets.parts import Parts

#: An ``error`` event with this code is not the run's: the attach came too early or too late.
_NOT_ATTACHABLE = "399528"
_LONGEST_REFUSAL = 2**16
_NO_STATUS = "The answer was read from its thread, with no status: a cancelled run would leave a partial one."
#: A run that uses up the agent's budget of seconds counts as completed. Only these last words say otherwise.
_OUT_OF_TIME = re.compile(
    r"I['\u2019]ve reached the time limit for this request\.(\s+The analysis may be incomplete\.)?"
    r"(\s+Would you like[^\n?]{0,200}\?)?\s*\Z"
)
_ID = re.compile(r"[0-9]{1,30}")
#: A run's id is ``<thread id>-<the user's message id>``. A conversation's handle ends in the agent's message id.
ID_PAIR = re.compile(rf"({_ID.pattern})-({_ID.pattern})")


@dataclass
class Reply:
    """What one run has said so far."""

    run_id: str | None = None
    #: The agent's message, which the conversation's next turn follows.
    message_id: str | None = None
    request_id: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    warnings: list[str] = field(default_factory=list)
    #: Set by :meth:`answer`.
    parts: Parts = field(default_factory=Parts)
    response: dict[str, Any] | None = None
    error: dict[str, Any] | None = None

    @property
    def ended(self) -> bool:
        return self.response is not None or self.error is not None

    @property
    def completed(self) -> bool:
        """Whether Snowflake says so. A message in a thread may have no status."""
        return self.error is None and at(self.response, "status") == "completed"

    def add_event(self, name: str, data: str) -> None:
        """Take one event of a stream. Deltas are skipped, since the closing event repeats them."""
        if name == "response":
            self._add_response(_load_object(data))
        elif name == "metadata":
            event = _load_object(data)
            self._add_metadata(as_object(event.get("metadata")) or event)
        elif name == "response.warning":
            self._add_warning(_complaint(data))
        elif name == "response.io_guardrails":
            risk = (flag := _complaint(data)).get("risk") or "a risk"
            self._add_warning({"message": f"Snowflake's guardrails flagged {risk!s:.100}: {flag['message']}"})
        elif name == "error" and str((error := _complaint(data)).get("code")) != _NOT_ATTACHABLE:
            self._add_error(error)

    def add_body(self, body: bytes) -> None:
        """Take a reply that is not a stream."""
        if body.strip():
            self._add_response(_load_object(body))

    def add_thread(self, body: bytes, user_message_id: str) -> None:
        """Take the agent's reply to one message from a thread's description, if it is there."""
        for message in as_objects(_load_object(body).get("messages")):
            is_reply = message.get("role") == "assistant" and message.get("message_type") != "compaction"
            if is_reply and _read_id(message.get("parent_id")) == user_message_id:
                outcome = {name: message[name] for name in ("status", "error") if message.get(name)}
                self._add_response(_stored_response(message.get("message_payload")) | outcome)
                if self.response and not self.response.get("status"):
                    self.warnings.append(_NO_STATUS)
                self.message_id = _read_id(message.get("message_id"))
                return

    def answer(self) -> str:
        """Return the agent's text with its tables and sources, or raise why there is no answer."""
        if self.error is not None:
            said = describe(self.error)
            if _code(self.error) in TOKEN_CODES:  # The prompt is not at fault, and the run may have acted.
                raise TransientAgentError(f"Snowflake refused the token during the run: {said}")
            raise throttled(said) if is_throttle(said) else AgentFailed(f"crashed: {said}")
        if self.response is None:
            raise TransientAgentError("Snowflake's reply ended before the agent's answer was complete.")
        status = self.response.get("status") or "completed"
        if status == "timed_out":
            raise AgentFailed("timeout: Snowflake ended the run at its time limit.")
        if status != "completed":
            reason = "crashed" if status == "error" else "other"
            raise AgentFailed(f"{reason}: the run ended with the status {status!r:.100}.")
        if not isinstance(self.response.get("content"), list):
            raise _unreadable("it has no list of content")
        content = [as_object(item) for item in self.response["content"]]
        _refuse_waiting_tools(content)
        if _OUT_OF_TIME.search(words(content)):
            raise AgentFailed(
                "timeout: the agent reached its time limit, so its answer may be incomplete. Raise the seconds of its "
                "orchestration budget, or ask for less."
            )
        answer = write_answer(content)
        if any(item.get("is_elicitation") for item in content):
            raise AgentRejected(f"needs_input: {answer}")
        if not answer.strip():
            raise AgentFailed("other: the run ended with no text and no table.")
        self.parts = read_parts(content, answer)
        for warning in table_warnings(content):
            self._add_warning({"message": warning})
        return answer

    def _add_response(self, response: dict[str, Any]) -> None:
        self._add_metadata(as_object(response.get("metadata")) or {"run_id": response.get("run_id")})
        for warning in as_list(response.get("warnings")):
            self._add_warning(as_object(warning) or {"message": warning})
        if error := response.get("error"):
            self._add_error(as_object(error) or {"message": error})
        elif "message" in response and not response.get("content"):
            self._add_error(response)
        elif response.get("status") != "in_progress":
            self.response = response

    def _add_metadata(self, metadata: dict[str, Any]) -> None:
        if ID_PAIR.fullmatch(run_id := str(metadata.get("run_id"))):
            self.run_id = run_id
        name = "message_id" if metadata.get("role") == "assistant" else "assistant_message_id"
        self.message_id = _read_id(metadata.get(name)) or self.message_id
        if models := as_list(at(metadata, "usage", "tokens_consumed")):
            self.input_tokens = sum(as_count(at(model, "input_tokens", "total")) for model in models)
            self.output_tokens = sum(as_count(at(model, "output_tokens", "total")) for model in models)

    def _add_warning(self, warning: dict[str, Any]) -> None:
        if (text := describe(warning)) not in self.warnings:
            self.warnings.append(text)

    def _add_error(self, error: dict[str, Any]) -> None:
        if self.error is None:
            self.error = error
            self.request_id = str(error.get("request_id") or "") or None


def read_thread_id(body: bytes) -> str:
    """Return a new thread's id, which comes in an object or bare."""
    value = load_json(body)
    if thread_id := _read_id(as_object(value).get("thread_id", value)):
        return thread_id
    raise TerminalAgentError("Snowflake gave no id for a new thread. Check the connection's host.")


def read_complaint(body: bytes) -> str:
    """Return what the body of an HTTP error says."""
    return describe(_complaint(body.decode(errors="replace")))


def refuses_token(body: bytes) -> bool:
    """Whether a body is Snowflake's refusal of the token, which may come with a 200, and not a run's response."""
    if len(body) > _LONGEST_REFUSAL:
        return False
    value = as_object(load_json(body))
    return _code(value) in TOKEN_CODES and not value.keys() & {"content", "metadata", "run_id"}


def describe(complaint: dict[str, Any]) -> str:
    """Put one of Snowflake's errors or warnings in a line."""
    message = str(complaint.get("message") or "").strip()[:2000] or "no details given"
    labels = {"code": "code", "request_id": "request id"}
    details = [f"{label} {complaint[name]!s:.100}" for name, label in labels.items() if complaint.get(name)]
    return f"{message} ({', '.join(details)})" if details else message


def _refuse_waiting_tools(content: list[dict[str, Any]]) -> None:
    answered = [as_object(item["tool_result"]).get("tool_use_id") for item in content if "tool_result" in item]
    for use in (as_object(item.get("tool_use")) for item in content):
        asks = use.get("client_side_execute") or at(use, "permission", "options")
        if asks and use.get("tool_use_id") not in answered:
            raise unusable(
                f"The agent waits for its caller to run or approve the tool {use.get('name')!r:.100}. "
                "Give the agent only tools that Snowflake runs without approval."
            )


def _stored_response(payload: Any) -> dict[str, Any]:
    if not isinstance(payload, str):
        return as_object(payload)
    if payload.lstrip().startswith("{"):
        return _load_object(payload)
    return {"content": [{"type": "text", "text": payload}]}


def _load_object(text: str | bytes) -> dict[str, Any]:
    if not isinstance(value := load_json(text), dict):
        raise _unreadable("it is not a JSON object")
    return value


def _complaint(text: str) -> dict[str, Any]:
    value = as_object(load_json(text))
    value = as_object(value.get("error")) or value
    return value if value.get("message") else value | {"message": text}


def _code(complaint: dict[str, Any]) -> str:
    return str(complaint.get("error_code") or complaint.get("code"))


def _read_id(value: Any) -> str | None:
    return str(value) if _ID.fullmatch(str(value)) else None


def _unreadable(why: str) -> Exception:
    return unusable(f"Snowflake's reply cannot be read: {why}. Check the connection's host, and any proxy on the way.")
