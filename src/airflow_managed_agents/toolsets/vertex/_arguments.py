"""A call as the arguments of an agent's method. Nothing here does I/O."""

import mimetypes
import re
from collections.abc import Callable
from functools import cache
from typing import Any

from airflow_managed_agents.exceptions import TerminalAgentError
from airflow_managed_agents.toolsets._replies.callables import payload_of
from airflow_managed_agents.toolsets._replies.shapes import Json
from airflow_managed_agents.toolsets.call import AgentCall

BuildPayload = Callable[[AgentCall], Any] | None

# An @ before the host is a login or an Airflow connection, neither of which Google could use.
_FETCHABLE = re.compile(r"gs://[^/@]+/(?P<object>.+)|https?://[^/@?#]+(?P<path>/[^?#]*)?([?#].*)?")
#: What Gemini reads, and some versions of Python do not know.
_MORE_TYPES = {".flac": "audio/flac", ".md": "text/markdown", ".ogg": "audio/ogg", ".webp": "image/webp"}


def query_arguments(call: AgentCall, build_payload: BuildPayload, input_key: str) -> Json:
    arguments = payload_of(call, build_payload, input_key)
    if not isinstance(arguments, dict):
        raise TerminalAgentError(
            f"build_payload must return the method's arguments as a dict, such as {{{input_key!r}: call.prompt}}, "
            f"not a {type(arguments).__name__}."
        )
    return arguments


def adk_arguments(call: AgentCall, build_payload: BuildPayload, input_key: str, user_id: str) -> Json:
    """All but the session, which may not be open yet."""
    arguments = query_arguments(call, build_payload, input_key)
    if "session_id" in arguments:
        raise TerminalAgentError("build_payload cannot set session_id. Use conversation= or shared=True.")
    if call.files and build_payload is None:
        arguments[input_key] = {"role": "user", "parts": [{"text": call.prompt}, *map(_file_part, call.files)]}
    return {**arguments, "user_id": arguments.get("user_id", user_id)}


def _file_part(uri: str) -> Json:
    # A URI may hold a password or a signature, so no error shows it whole.
    if not (found := _FETCHABLE.fullmatch(uri)):
        raise TerminalAgentError(
            f"Google cannot fetch the {uri.partition(':')[0]}: URI in files=. Give gs://bucket/name or an https:// "
            "address, with no connection id or login in it."
        )
    name = (found["object"] or found["path"] or "").rpartition("/")[2]
    if not (media_type := _media_types().get(name[name.rfind(".") :].lower())):
        raise TerminalAgentError(
            f"Google needs each file's media type, which the name {name!r} in files= does not tell. Use a name with "
            "an ending such as .pdf, or write the message with build_payload."
        )
    return {"file_data": {"file_uri": uri, "mime_type": media_type}}


@cache
def _media_types() -> dict[str, str]:
    """Python's own table. The module's functions add the machine's, which differs from worker to worker."""
    return mimetypes.MimeTypes().types_map[True] | _MORE_TYPES
