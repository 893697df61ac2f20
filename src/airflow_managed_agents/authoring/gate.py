"""Lets exactly one script run, once a person has approved it. Nothing here does I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from airflow_managed_agents.authoring.helpers import Helper
from airflow_managed_agents.journal.codec import Codec

NO_OTHER = "Only one script may run in this task, and a person has been shown another. Conclude with what you have."


@dataclass(frozen=True, kw_only=True)
class Proposal:
    """
    A script that waits for a person, as JSON data.

    :param turns: The model's turns up to the one that holds the script. The dialogue goes on from them.
    """

    code: str
    helpers: list[Helper]
    prompt: str = ""
    tools: list[str] = field(default_factory=list)
    turns: list[Any] = field(default_factory=list)


PROPOSAL = Codec(Proposal, "code", "helpers", "prompt", "tools", "turns")


class Gate:
    """With no ``approved`` script, the first one that is offered becomes ``waiting``."""

    def __init__(self, approved: Proposal | None) -> None:
        self.approved = approved
        self.waiting: Proposal | None = None
        self.used = False

    def is_approved(self, code: str, helpers: Sequence[Helper]) -> bool:
        approved = self.approved
        return approved is not None and not self.used and (code, list(helpers)) == (approved.code, approved.helpers)

    @property
    def closed(self) -> bool:
        return self.used or self.waiting is not None

    def admit(self, code: str, helpers: Sequence[Helper]) -> bool:
        """Whether a script that has passed the check may run now."""
        if self.approved is None:
            self.waiting = Proposal(code=code, helpers=list(helpers))
        elif self.is_approved(code, helpers):
            self.used = True
            return True
        return False


def hidden_character(code: str, helpers: Sequence[Helper]) -> str | None:
    """Say so if a script would not look to a person like what it is."""
    text = code + "".join(helper["instructions"] for helper in helpers)
    if hidden := next((c for c in text if not c.isprintable() and c not in "\n\t"), None):
        return f"A person must read this script, and cannot see the character {hidden!a}. Write it as an escape."
    return None
