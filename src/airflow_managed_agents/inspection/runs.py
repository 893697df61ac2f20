"""The remote runs that a journal has seen no end of, as people see them. Nothing here does I/O."""

from dataclasses import dataclass
from typing import Any

from airflow_managed_agents.inspection.forecast import mode_of
from airflow_managed_agents.replay.history import History
from airflow_managed_agents.replay.runs import RemoteRun
from airflow_managed_agents.text import counted, moment, one_line


@dataclass(frozen=True, kw_only=True)
class OpenRun:
    """``number`` is its call's, in the last try that waited for it, and ``since`` when that call was sent."""

    call: str
    number: int
    tool: str
    run_id: str
    since: float
    at_most_once: bool
    #: A person has run ``cancel`` for it, which may have failed.
    told_to_stop: bool
    #: See ``toolsets/remote.py``.
    recipe: dict[str, Any] | None

    def in_words(self) -> str:
        once = ", at most once" * self.at_most_once
        return one_line(f"Run {self.run_id} of {self.tool} (call {self.number}{once}, sent {moment(self.since)})")


def open_runs(history: History) -> list[OpenRun]:
    def described(run: RemoteRun, *, told_to_stop: bool) -> OpenRun:
        start = run.record.start
        return OpenRun(
            call=start.call,
            number=start.number,
            tool=start.tool,
            run_id=run.run_id,
            since=run.record.sent_at,
            at_most_once=start.at_most_once or mode_of(history, run.record) == "at_most_once",
            told_to_stop=told_to_stop,
            recipe=run.recipe,
        )

    runs = [described(run, told_to_stop=False) for run in history.runs.going()]
    runs += [described(run, told_to_stop=True) for run in history.runs.told_to_stop()]
    return sorted(runs, key=lambda run: run.number)


def left_going(runs: list[OpenRun], command: str) -> str | None:
    """For a task at rest. ``command`` is its ``managed-agents cancel``."""
    if going := [run for run in runs if not run.told_to_stop]:
        text, them = f"{counted(len(going), 'remote run')} may still be going.", "them" if going[1:] else "it"
        if any(run.recipe for run in going):
            return f"{text} To stop {them}: {command}"
        return f"{text} Only the vendor's own tools can stop {them}."
    return f"{counted(len(runs), 'remote run')} may have been cancelled. To make sure: {command}" if runs else None
