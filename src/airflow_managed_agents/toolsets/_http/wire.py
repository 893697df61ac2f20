"""Reading an HTTP reply's bytes, the same way for every vendor."""

from collections.abc import Iterable, Iterator

from sseclient import SSEClient

from airflow_managed_agents.exceptions import TransientAgentError
from airflow_managed_agents.toolsets.answers import MAX_ANSWER_BYTES, answer_too_large
from airflow_managed_agents.toolsets.call import AgentCall

#: A client's connection pool holds only the connections that were used, so a high cap costs nothing, and
#: the workflow's ``max_concurrency`` stays the only limit.
POOL_SIZE = 1024
CONNECT_SECONDS = 30.0


def silence_limit(timeout: float | None) -> float | None:
    """The socket's read timeout: just past the call's own, so that it only ends an abandoned thread."""
    return None if timeout is None else timeout + 5


def end_if_abandoned(call: AgentCall) -> None:
    if call.abandoned:
        raise TransientAgentError("The call was abandoned.")


def watched(chunks: Iterable[bytes], call: AgentCall, limit: int = MAX_ANSWER_BYTES) -> Iterator[bytes]:
    """Pass a reply's chunks on until they exceed ``limit`` bytes or the call is abandoned."""
    size = 0
    for chunk in chunks:
        size += len(chunk)
        if size > limit:
            raise answer_too_large()
        end_if_abandoned(call)
        yield chunk


def server_events(chunks: Iterable[bytes]) -> Iterator[tuple[str, str]]:
    """Yield each server-sent event's name and data, as UTF-8. A stream that ends in mid-line is a failure."""

    def whole_lines() -> Iterator[bytes]:
        last = b"\n"
        for chunk in filter(None, chunks):
            yield (last := chunk)
        if not last.endswith((b"\n", b"\r")):
            raise TransientAgentError("The reply's stream ended in the middle of an event.")

    for event in SSEClient(whole_lines()).events():
        yield event.event, event.data
