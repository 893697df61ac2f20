"""What one try made of a table's rows. Nothing here does I/O."""

from dataclasses import dataclass, field

from airflow_managed_agents.inspection.account import Account, RowCounts
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.text import counted


@dataclass
class Table:
    counts: RowCounts
    #: By scope. A row that is only counted has none.
    numbers: dict[str, int] = field(default_factory=dict)
    failed: list[ev.RowEnded] = field(default_factory=list)
    #: The scopes of the rows that it left for another try.
    waiting: set[str] = field(default_factory=set)
    #: The calls of the rows that were replayed whole.
    echoed_calls: int = 0
    #: What the rows that a ``Sieve`` left out add up to, and how many calls they have.
    unlisted: Account | None = None
    unlisted_calls: int = 0

    def apply(self, event: ev.RowStarted | ev.RowEnded | ev.CallsReplayed) -> None:
        if isinstance(event, ev.CallsReplayed):
            self.echoed_calls += event.count
        elif isinstance(event, ev.RowStarted):
            self.numbers[event.scope] = event.row
        else:
            (self.waiting.add if event.outcome == "waiting" else self.waiting.discard)(event.scope)
            self.failed += [event] * (event.outcome == "failed")

    @property
    def reached_every_row(self) -> bool:
        return self.counts.left == len(self.waiting)

    def first_failed(self, most: int | None) -> list[ev.RowEnded]:
        return sorted(self.failed, key=lambda row: row.row)[:most]

    @property
    def notes(self) -> list[str]:
        """Why the counts hold more than the list of calls does."""
        notes = []
        if rows := self.counts.replayed:
            notes.append(
                f"Replayed whole: {counted(rows, 'row')} with {counted(self.echoed_calls, 'call')}. The journal stores "
                "only their counts, so look for such a call in the try that sent it."
            )
        if self.unlisted:
            notes.append(
                f"Not every call is listed, since the table is large: the counts include {self.unlisted_calls:,} more. "
                "All that needs settling is listed."
            )
        return notes
