"""The citations and files of a response of Foundry's Responses protocol. Nothing here does I/O."""

import mimetypes
from collections.abc import Iterator
from typing import TypeVar
from urllib.parse import quote

from airflow_managed_agents.toolsets._replies.shapes import Json, as_objects
from airflow_managed_agents.toolsets.foundry._replies import annotations, last_message
from airflow_managed_agents.toolsets.parts import Citation, File, Parts

Part = TypeVar("Part", Citation, File)

#: Annotations that point to a file that the agent made, not to a source.
_MADE = ("container_file_citation", "file_path")


def read_parts(response: Json, project: str) -> Parts:
    """``project`` is the project endpoint, which serves the files that an agent has made."""
    items = as_objects(response.get("output"))
    notes = annotations(items)
    citations = [_citation(note) for note in notes if note.get("type") not in _MADE]
    files = [_made_file(note, project) for note in notes if note.get("type") in _MADE]
    return Parts(
        citations=_distinct(citations), files=_distinct([*files, *_images(items)]), last_message=last_message(items)
    )


def _citation(note: Json) -> Citation:
    # A note's indexes mark a span of the answer. The passage of the source is not sent.
    return Citation(title=_first(note, "title", "filename", "file_id"), url=_first(note, "url"), text=None)


def _made_file(note: Json, project: str) -> File:
    name, file_id, container = (_first(note, key) for key in ("filename", "file_id", "container_id"))
    folder = f"containers/{quote(container, safe='')}/files" if container else "files"
    url = file_id and f"{project}/openai/v1/{folder}/{quote(file_id, safe='')}/content"
    return File(name=name, media_type=name and mimetypes.guess_type(name)[0], url=url, base64=None)


def _images(items: list[Json]) -> Iterator[File]:
    for item in items:
        if item.get("type") == "image_generation_call" and (content := _first(item, "result")):
            kind = _first(item, "output_format")
            yield File(name=None, media_type=kind and f"image/{kind}", url=None, base64=content)
        elif item.get("type") == "code_interpreter_call":
            for output in as_objects(item.get("outputs")):
                yield File(name=None, media_type=None, url=_first(output, "url"), base64=None)


def _first(fields: Json, *keys: str) -> str | None:
    return next((value for key in keys if isinstance(value := fields.get(key), str) and value), None)


def _distinct(parts: list[Part]) -> list[Part]:
    return list({tuple(part.values()): part for part in parts if any(part.values())}.values())
