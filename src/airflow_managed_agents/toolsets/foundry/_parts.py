"""The citations and files of a response of Foundry's Responses protocol. Nothing here does I/O."""

import mimetypes
from collections.abc import Iterator
from urllib.parse import quote

from airflow_managed_agents.toolsets._replies.shapes import Json, add_once, as_objects, first_text
from airflow_managed_agents.toolsets.foundry._replies import annotations, last_message
from airflow_managed_agents.toolsets.parts import Citation, File, Parts

#: Annotations that point to a file that the agent made, not to a source.
_MADE = ("container_file_citation", "file_path")


def read_parts(response: Json, project: str) -> Parts:
    """``project`` is the project endpoint, which serves the files that an agent has made."""
    items = as_objects(response.get("output"))
    notes = annotations(items)
    citations = [_citation(note) for note in notes if note.get("type") not in _MADE]
    files = [_made_file(note, project) for note in notes if note.get("type") in _MADE]
    parts = Parts(last_message=last_message(items))
    add_once(parts.citations, *(citation for citation in citations if any(citation.values())))
    add_once(parts.files, *(file for file in (*files, *_images(items)) if any(file.values())))
    return parts


def _citation(note: Json) -> Citation:
    # A note's indexes mark a span of the answer. The passage of the source is not sent.
    return Citation(title=first_text(note, "title", "filename", "file_id"), url=first_text(note, "url"), text=None)


def _made_file(note: Json, project: str) -> File:
    name, file_id, container = (first_text(note, key) for key in ("filename", "file_id", "container_id"))
    folder = f"containers/{quote(container, safe='')}/files" if container else "files"
    url = file_id and f"{project}/openai/v1/{folder}/{quote(file_id, safe='')}/content"
    return File(name=name, media_type=name and mimetypes.guess_type(name)[0], url=url, base64=None)


def _images(items: list[Json]) -> Iterator[File]:
    for item in items:
        if item.get("type") == "image_generation_call" and (content := first_text(item, "result")):
            kind = first_text(item, "output_format")
            yield File(name=None, media_type=kind and f"image/{kind}", url=None, base64=content)
        elif item.get("type") == "code_interpreter_call":
            for output in as_objects(item.get("outputs")):
                yield File(name=None, media_type=None, url=first_text(output, "url"), base64=None)
