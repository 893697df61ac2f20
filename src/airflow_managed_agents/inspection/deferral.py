"""When a try was without a worker, and what it waited for. Nothing here does I/O."""

from dataclasses import dataclass

from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.text import counted, duration, moment

DUE = {"sleep": "a sleep ends", "quota": "a quota allows the next call", "timeout": "a timeout is up"}
_NEVER_WOKE = "never woke: the task was marked or cleared meanwhile, or its next worker could not start"


@dataclass(frozen=True)
class Wait:
    """A deferral that no waking has followed. See ``Deferred``."""

    since: float
    runs: list[str]
    until: float | None
    due: str | None

    def in_words(self) -> str:
        deadline = self.until and f"{moment(self.until)}, when {DUE.get(self.due or '', 'it has work')}"
        text = f"It has held no worker since {moment(self.since)}."
        if not self.runs:
            return f"{text} It waits until {deadline}." if deadline else text
        text += f" It waits for {counted(len(self.runs), 'remote run')}, and wakes when "
        return text + ("one ends" if self.runs[1:] else "that ends") + (f", or at {deadline}." if deadline else ".")


@dataclass
class Deferrals:
    """A fold over the events of one try. ``seconds`` leaves out a wait that is still ``open``."""

    count: int = 0
    seconds: float = 0.0
    open: Wait | None = None

    def apply(self, event: ev.Deferred | ev.Woke) -> None:
        if isinstance(event, ev.Deferred):
            self.count, self.open = self.count + 1, Wait(event.at, event.runs, event.until, event.due)
        elif self.open:  # Two workers' clocks may differ.
            self.seconds, self.open = round(self.seconds + max(event.at - self.open.since, 0), 3), None

    def so_far(self) -> str | None:
        """Of those that ended in a waking."""
        if not (woken := self.count - bool(self.open)):
            return None
        before = " before that" * bool(self.open)
        return f"It was deferred {counted(woken, 'time')}{before}, for {duration(self.seconds)} in all."

    def now(self, state: str | None, *, goes_on: bool) -> str | None:
        """:param state: Airflow's, of the task instance."""
        if self.open is None:
            return None
        if not goes_on:
            return f"It was deferred at {moment(self.open.since)} and {_NEVER_WOKE}."
        if state in ("scheduled", "queued"):
            return f"It has held no worker since {moment(self.open.since)}. It has been woken, and waits for one."
        return self.open.in_words()
