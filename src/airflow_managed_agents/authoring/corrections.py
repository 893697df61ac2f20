"""
Decides which failed script a new one corrects. Nothing here does I/O.

The engine matches calls within a scope. A correction runs in the failed script's scope, and so is answered from the
calls that finished there. Any other script gets a scope of its own, in which the same question is a new call.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import SequenceMatcher

from airflow_managed_agents.authoring.report import CallSummary, Report
from airflow_managed_agents.replay.identity import digest
from airflow_managed_agents.tools.base import CallArguments


@dataclass(eq=False)
class Lineage:
    """A script and its corrections. ``failed_at`` is the model's turn in which it learned of the last failure."""

    scope: str
    source: str = ""
    failed_at: int = 0
    taken: bool = True
    #: The reusable calls that finished in it, by identity.
    finished: dict[str, CallSummary] = field(default_factory=dict)
    #: How many of its scripts succeeded with each question, and yet left an action out.
    _answered: Counter[str] = field(default_factory=Counter)

    def note_success(self, calls: list[CallSummary]) -> None:
        questions = (call for call in calls if not (call.at_most_once or call.key or call.conversation))
        self._answered.update({digest(call.tool, call.arguments) for call in questions})

    def times_answered(self, tool: str, given: CallArguments) -> int:
        """After a success the same question is a new call, so this count is part of its identity."""
        return self._answered[digest(tool, given.values)] if self._answered and given.key is None else 0

    @property
    def actions(self) -> list[CallSummary]:
        return [call for call in self.finished.values() if call.at_most_once]


class Corrections:
    """Changes only when a script is accepted or the model is told how one ended, so a retry repeats its choices."""

    def __init__(self) -> None:
        self._open: list[Lineage] = []

    def choose(self, number: int, source: str, turn: int) -> Lineage:
        """The most alike of the failed scripts that the model knew of when it wrote this one, or a new lineage."""
        known = [lineage for lineage in self._open if not lineage.taken and lineage.failed_at < turn]
        return max(known, key=lambda other: _likeness(other.source, source), default=Lineage(f"script-{number}"))

    def ended(self, lineage: Lineage, source: str, report: Report, turn: int) -> None:
        if lineage in self._open:
            self._open.remove(lineage)
        lineage.taken = False
        if report.status == "succeeded":
            # A script that only looked something up, or left out an action, was not the correction yet.
            left_out = {call.identity for call in lineage.actions} - {call.identity for call in report.calls}
            if report.calls and not left_out:
                return
            lineage.note_success(report.calls)
        else:
            lineage.source, lineage.failed_at = source, turn
        for call in report.calls:
            if call.reusable:
                lineage.finished[call.identity] = call
        if lineage.finished or (report.status != "succeeded" and report.calls):
            self._open.append(lineage)

    def repeated_action(self, tool: str, given: CallArguments, scope: str) -> CallSummary | None:
        """An action of a failed script that this call would do again, since the engine would not match the two."""
        alike = list(self._actions_like(tool, given))
        if any(call.key == given.key and (call.key or where == scope) for where, call in alike):
            return None
        # Within a scope, the engine holds a call with another key until the script has asked for the first one too.
        return next((call for where, call in alike if where != scope or None in (call.key, given.key)), None)

    def rival_action(self, tool: str, given: CallArguments, own: Lineage, turn: int) -> CallSummary | None:
        """An action of another failed script, known in ``turn``, that this call with no key could be in other words."""
        if given.key is not None:
            return None
        others = (lineage for lineage in self._open if lineage is not own and lineage.failed_at < turn)
        rival = next((call for lineage in others for call in lineage.actions if call.tool == tool), None)
        if rival is None or any(where == own.scope for where, _ in self._actions_like(tool, given)):
            return None
        return rival

    def _actions_like(self, tool: str, given: CallArguments) -> Iterator[tuple[str, CallSummary]]:
        for lineage in self._open:
            for call in lineage.actions:
                if (call.tool, call.arguments) == (tool, given.values):
                    yield lineage.scope, call


def _likeness(one: str, other: str) -> float:
    return SequenceMatcher(None, one.split(), other.split()).quick_ratio()
