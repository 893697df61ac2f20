"""A call as the ``input`` of Foundry's Responses protocol. Nothing here does I/O."""

from airflow_managed_agents.exceptions import TerminalAgentError
from airflow_managed_agents.toolsets._replies.shapes import Json
from airflow_managed_agents.toolsets.call import AgentCall

_IMAGES = (".gif", ".jpeg", ".jpg", ".png", ".webp")


def write_input(call: AgentCall) -> str | list[Json]:
    if not call.files:
        return call.prompt
    content = [{"type": "input_text", "text": call.prompt}, *map(_file, call.files)]
    return [{"type": "message", "role": "user", "content": content}]


def _file(uri: str) -> Json:
    scheme = uri.partition(":")[0].lower()
    if scheme not in ("http", "https"):  # The rest of a URI may hold a signature, so it is not shown.
        raise TerminalAgentError(
            f"Foundry fetches files over HTTP, and files= has a URI that begins with {scheme}:. Give an https:// "
            "address that needs no sign-in, such as a blob's SAS URL."
        )
    if uri.partition("#")[0].partition("?")[0].lower().endswith(_IMAGES):
        return {"type": "input_image", "image_url": uri, "detail": "auto"}
    return {"type": "input_file", "file_url": uri}
