"""What an answer holds besides its text."""

from dataclasses import dataclass, field
from typing import Any, TypedDict

__all__ = ["Citation", "File", "Parts", "Table"]


class Citation(TypedDict):
    """A source that the answer rests on. ``text`` is the passage of it that was used."""

    title: str | None
    url: str | None
    text: str | None


class Table(TypedDict):
    title: str | None
    columns: list[str]
    rows: list[list[Any]]


class File(TypedDict):
    """One that the agent made. It has a ``url`` or, if it came inside the reply, its content in ``base64``."""

    name: str | None
    media_type: str | None
    url: str | None
    base64: str | None


@dataclass(slots=True, kw_only=True)
class Parts:
    """
    A script gets the three lists with ``details=True``.

    :param last_message: What an ``output_type`` reads, where the answer's text also holds earlier messages or the
        lists, written out.
    """

    citations: list[Citation] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    files: list[File] = field(default_factory=list)
    last_message: str | None = None

    def stored(self) -> dict[str, Any] | None:
        """As JSON data, without what is empty."""
        lists = {"citations": self.citations, "tables": self.tables, "files": self.files}
        parts: dict[str, Any] = {name: items for name, items in lists.items() if items}
        if self.last_message is not None:
            parts["last_message"] = self.last_message
        return parts or None
