"""An ``httpx`` client that stands between a2a-sdk, which is strict, and servers that bend the protocol."""

import json
import re
from collections.abc import AsyncIterator
from typing import Any

import httpx

from airflow_managed_agents.toolsets._replies.shapes import as_object, at, load_json
from airflow_managed_agents.toolsets.a2a._parts import with_integers

_NO_ZONE = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?"
_MAY_LACK_A_ZONE = re.compile(rf'"timestamp"\s*:\s*"{_NO_ZONE}"'.encode())
_DATA_LINE = re.compile(rb"(?<![^\r\n])(data: ?)([^\r\n]+)")


class LenientClient(httpx.AsyncClient):
    def build_request(self, *args: Any, **kwargs: Any) -> httpx.Request:
        kwargs["json"] = with_integers(kwargs.get("json"))
        # fasta2a requires this list, and the SDK leaves an empty one out. Empty still means any mode.
        if isinstance(configuration := at(kwargs["json"], "params", "configuration"), dict):
            configuration.setdefault("acceptedOutputModes", [])
        return super().build_request(*args, **kwargs)


async def add_zones(response: httpx.Response) -> None:
    """fasta2a dates a task's status in local time with no zone, for which the SDK refuses the whole reply."""
    if isinstance(response.stream, httpx.AsyncByteStream):
        is_events = response.headers.get("content-type", "").lower().startswith("text/event-stream")
        response.stream = _Zoned(response.stream, is_events)


class _Zoned(httpx.AsyncByteStream):
    """Holds back no more than an event's unfinished line. Any other reply is mended as a whole."""

    def __init__(self, stream: httpx.AsyncByteStream, is_events: bool) -> None:
        self._stream, self._is_events = stream, is_events

    async def __aiter__(self) -> AsyncIterator[bytes]:
        held = bytearray()
        async for chunk in self._stream:
            if end := self._is_events and max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1:
                yield _DATA_LINE.sub(lambda line: line[1] + _zoned(line[2]), bytes(held) + chunk[:end])
                held.clear()
            held += chunk[end:]
        yield _zoned(bytes(held))

    async def aclose(self) -> None:
        await self._stream.aclose()


def _zoned(text: bytes) -> bytes:
    """Only a status is touched, never a part's data. Its time just tells two statuses apart, so any zone will do."""
    if not _MAY_LACK_A_ZONE.search(text):
        return text
    reply = as_object(load_json(text))
    result = reply.get("result", reply)
    for holder in (result, at(result, "task"), at(result, "statusUpdate")):
        if re.fullmatch(_NO_ZONE, str(at(holder, "status", "timestamp"))):
            holder["status"]["timestamp"] += "Z"
            return json.dumps(reply).encode()
    return text
