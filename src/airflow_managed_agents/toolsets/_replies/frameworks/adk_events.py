"""What one event of ADK holds. ADK dumps it in snake case or in camel case, with or without its nulls."""

from typing import Any

from pydantic.alias_generators import to_snake

from airflow_managed_agents.toolsets._replies.shapes import Json, as_count, as_list, as_object, as_objects, first_text
from airflow_managed_agents.toolsets.parts import Citation, File


def fields_of(value: object) -> Json:
    """Return what is set, by its name in snake case. Only one level is renamed: deeper ones may be a user's data."""
    return {key if key.islower() else to_snake(key): item for key, item in as_object(value).items() if item is not None}


class Event:
    def __init__(self, dump: object) -> None:
        self.fields = fields = fields_of(dump)
        self.author = str(fields.get("author", ""))
        self.branch = str(fields.get("branch", ""))
        self.actions = fields_of(fields.get("actions"))
        self.parts = _each(fields_of(fields.get("content")).get("parts"))
        self.calls = as_objects([part.get("function_call") for part in self.parts])
        self.results = as_objects([part.get("function_response") for part in self.parts])
        self._said = [] if self.author == "user" else [part for part in self.parts if not part.get("thought")]
        self.text = "".join(part["text"] for part in self._said if isinstance(part.get("text"), str))
        node = fields_of(fields.get("node_info"))
        #: Such as ``workflow@1/step@1``.
        self.node = str(node.get("path", ""))
        #: The nodes whose output this is.
        self.output_for = as_list(node.get("output_for"))

    @property
    def is_the_runs_output(self) -> bool:
        return self.node.partition("/")[0] in self.output_for

    @property
    def is_about_a_step(self) -> bool:
        """Whether a workflow says this of one of its nodes, as it does when the node has raised."""
        return "/" in self.node and self.node.rpartition("/")[2].partition("@")[0] != self.author

    @property
    def runs_code(self) -> bool:
        return bool(self.parts and self.parts[-1].keys() & {"executable_code", "code_execution_result"})

    @property
    def long_running_tools(self) -> list[str]:
        ids = as_list(self.fields.get("long_running_tool_ids"))
        return [str(call.get("name")) for call in self.calls if call.get("id") in ids]

    def tokens(self, *names: str) -> int:
        usage = fields_of(self.fields.get("usage_metadata"))
        return sum(as_count(usage.get(f"{name}_token_count")) for name in names)

    def citations(self) -> list[Citation]:
        chunks = _each(fields_of(self.fields.get("grounding_metadata")).get("grounding_chunks"))
        sources = as_objects([source for chunk in chunks for source in chunk.values()])
        sources += as_objects(fields_of(self.fields.get("citation_metadata")).get("citations"))
        cited = [
            Citation(
                title=first_text(source, "title"),
                url=first_text(source, "uri", "source_uri"),
                text=first_text(source, "text"),
            )
            for source in _each(sources)
        ]
        return [citation for citation in cited if any(citation.values())]

    def files(self) -> list[File]:
        return [
            File(
                name=first_text(file, "display_name"),
                media_type=first_text(file, "mime_type"),
                url=first_text(file, "file_uri"),
                # pydantic writes bytes in the alphabet for URLs, which a plain decoder silently garbles.
                base64=(first_text(file, "data") or "").replace("-", "+").replace("_", "/") or None,
            )
            for file in _each([part.get("inline_data") or part.get("file_data") for part in self._said])
        ]

    def artifacts(self) -> list[File]:
        """What the agent saved in its own store. An event gives only the names."""
        names = as_object(self.actions.get("artifact_delta"))
        return [File(name=name, media_type=None, url=None, base64=None) for name in names]


def side_by_side(branch: str, other: str) -> bool:
    """Whether two branches part at one fork. If not, one lies within the other, or their forks ran in turn."""
    for (fork, way), (other_fork, other_way) in zip(_forks(branch), _forks(other), strict=False):
        if (fork, way) != (other_fork, other_way):
            return fork == other_fork
    return False


def _forks(branch: str) -> list[tuple[str, str]]:
    """A ``ParallelAgent`` adds ``own_name.sub_agent`` to a branch, and a workflow adds ``node@run``."""
    forks, names = [], iter(branch.split(".") if branch else ())
    for name in names:
        way = None if "@" in name else next(names, None)
        forks.append(("", name) if way is None else (name, way))
    return forks


def _each(values: Any) -> list[Json]:
    return [fields_of(value) for value in as_objects(values)]
