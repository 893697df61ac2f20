"""What the message to an agent carries, as A2A 1.0 JSON. Nothing here does I/O."""

import mimetypes
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from airflow_managed_agents.exceptions import TerminalAgentError
from airflow_managed_agents.toolsets._replies.callables import as_bytes, payload_of
from airflow_managed_agents.toolsets._replies.shapes import Json, load_json
from airflow_managed_agents.toolsets.call import AgentCall

if TYPE_CHECKING:
    from a2a.types import Message

#: The other fields name the message and its conversation, which is the toolset's job.
_FIELDS = ("parts", "metadata", "extensions", "referenceTaskIds")
_EXAMPLE = '{"parts": [{"text": call.prompt}, {"data": {...}}]}'


def message_of(call: AgentCall, build_payload: Callable[[AgentCall], Any] | None) -> Json:
    """Without ``build_payload`` this needs no SDK, so a Dag's tests with fakes need no extra."""
    if build_payload is None:
        data = [{"data": call.data}] if call.data else []
        message = {"parts": [_text_part(call.prompt), *data, *map(_file_part, call.files)]}
    else:
        message = _checked(payload_of(call, build_payload, "text"))
    _refuse_rounding(message)
    return message


def parse_message(message: Json) -> "Message":
    from a2a.types import Message
    from google.protobuf.json_format import ParseDict, ParseError

    try:
        return ParseDict(message, Message())
    except (ParseError, ValueError, TypeError, SystemError) as error:
        raise TerminalAgentError(
            f"The call does not make an A2A message ({str(error).splitlines()[0]:.300}). Check data= and build_payload."
        ) from error


def _text_part(text: str) -> Json:
    return {"text": text.encode(errors="replace").decode()}


def _file_part(uri: str) -> Json:
    # In a bucket's key, "?" and "#" are only characters.
    path = unquote(uri.partition("#")[0].partition("?")[0]) if uri.lower().startswith("http") else uri
    name = path.rpartition("/")[2]
    media_type, compression = mimetypes.guess_type(f"/{name}")
    return {"url": uri, "filename": name, **({"mediaType": media_type} if media_type and not compression else {})}


def _checked(payload: Any) -> Json:
    if isinstance(payload, str):
        return {"parts": [_text_part(payload)]}
    if not (isinstance(payload, dict) and payload.get("parts") and payload.keys() <= set(_FIELDS)):
        raise TerminalAgentError(
            f"build_payload must return text, or a message such as {_EXAMPLE} with no fields but {', '.join(_FIELDS)}."
        )
    message: Json = load_json(as_bytes(payload))
    if not all(part.WhichOneof("content") for part in parse_message(message).parts):
        raise TerminalAgentError(f"Each part from build_payload needs text, data, url or raw, as in {_EXAMPLE}.")
    return message


def _refuse_rounding(message: Json) -> None:
    values: list[Any] = [message]
    while values:
        value = values.pop()
        if isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int) and abs(value) > 2**53:
            raise TerminalAgentError(
                "The call holds an integer above 2^53. A2A would round it, since its numbers are doubles. "
                "Send it as a string."
            )
