"""The parts of A2A messages and artifacts, as text and as files. Nothing here does I/O."""

import base64
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from a2a.types import Part
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from airflow_managed_agents.exceptions import AgentFailed
from airflow_managed_agents.toolsets._answers.cues import REFUSES, RETRACTS
from airflow_managed_agents.toolsets._replies.shapes import load_json
from airflow_managed_agents.toolsets.answers import OutputType
from airflow_managed_agents.toolsets.parts import File


def with_integers(data: Any) -> Any:
    """The SDK holds every number as a float, which would turn claim 17 into claim 17.0."""
    return json.loads(json.dumps(data), parse_float=lambda n: int(n[:-2]) if n.endswith(".0") else float(n))


def plain(value: Message) -> Any:
    """Return it as JSON data."""
    try:
        return with_integers(MessageToDict(value))
    except ValueError as error:
        raise AgentFailed(f"other: the agent sent data that is not JSON: {error}") from error


def without_thoughts(parts: Iterable[Part]) -> list[Part]:
    return [part for part in parts if not dict(part.metadata.items()).get("adk_thought")]


def text_of(parts: Iterable[Part], separator: str) -> str:
    """``separator`` goes between text parts. Any other part has a line of its own."""
    pieces: list[str] = []
    after_text = False
    for part in without_thoughts(parts):
        if piece := _part_text(part):
            is_text = part.HasField("text")
            pieces += [separator if is_text and after_text else "\n", piece]
            after_text = is_text
    return "".join(pieces[1:])


def joined(groups: Iterable[Sequence[Part]], separator: str) -> str:
    return "\n\n".join(filter(None, (text_of(parts, separator) for parts in groups)))


def typed_text(groups: Sequence[Sequence[Part]], separator: str, output: OutputType | None) -> str:
    """What ``output`` should read: never a file's name, and if it wants data, the one data part beside mere prose."""
    readable = [[part for part in without_thoughts(parts) if not _is_binary(part)] for parts in groups]
    data = [part for parts in readable for part in parts if part.HasField("data")]
    prose = joined([[part for part in parts if not part.HasField("data")] for parts in readable], separator)
    # Where the text is JSON too, either may be the answer, and it is for the type to choose or refuse.
    if len(data) == 1 and output and output.brackets:
        holds_json = any(mark in prose for mark in ("{", "```", *output.brackets)) or load_json(prose) is not None
        if not (holds_json or REFUSES.search(prose) or RETRACTS.search(prose)):  # It may disown the data.
            return _part_text(data[0])
    return joined(readable, separator)


def files_in(parts: Iterable[Part]) -> list[File]:
    return [
        File(
            name=part.filename or None,
            media_type=part.media_type or None,
            url=part.url or None,
            base64=base64.b64encode(part.raw).decode() or None,
        )
        for part in without_thoughts(parts)
        if part.url or part.raw
    ]


def _part_text(part: Part) -> str:
    if part.HasField("data"):
        data = plain(part.data)
        # fasta2a wraps an agent's structured output, and gives the schema of what is inside.
        if "json_schema" in part.metadata and isinstance(data, dict) and data.keys() == {"result"}:
            data = data["result"]
        return json.dumps(data, ensure_ascii=False, sort_keys=True)
    if part.raw:
        return _file_text(part) or f"[File: {part.filename or part.media_type or 'unnamed'}]"
    return part.text or part.url


def _is_binary(part: Part) -> bool:
    return bool(part.raw) and _file_text(part) is None


def _file_text(part: Part) -> str | None:
    if part.media_type.startswith(("text/", "application/json")):
        with suppress(UnicodeDecodeError):
            return part.raw.decode()
    return None
