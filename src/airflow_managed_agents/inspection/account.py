"""The one count of a run's calls. The log, the page, ``show``, the metrics and the usage XCom read it. No I/O."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, fields
from typing import Any

from tabulate import tabulate

from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.text import counted, one_line

#: The row of the model that writes the scripts, whose calls are its turns. No tool can have this name.
MODEL = "(model)"
_MOST_PAYERS, _MOST_PAYERS_TOLD = 100, 10
_COLUMNS = (
    "sent",
    "reattached",
    "replayed",
    "from_cache",
    "from_ledger",
    "rejected",
    "failed",
    "throttled",
    "resent",
    "gave_up",
    "tokens",
    "seconds",
)
#: These are left out of a table while they are 0.
_RARE = ("reattached", "from_cache", "from_ledger", "throttled", "resent", "gave_up")


@dataclass(slots=True)
class Counts:
    """
    ``sent`` is the requests that reached an agent, or may have. One counts when the vendor names its run or when it
    ends, so a request that was in flight when its worker was killed is missing. ``answered``, ``rejected`` and
    ``failed`` say how sends ended, and ``throttled`` counts the refusals that were waited out. ``resent`` is the sends
    that ``call_retries`` allowed, and ``gave_up`` the calls that ``give_up_after`` ended.
    """

    sent: int = 0
    reattached: int = 0
    replayed: int = 0
    from_cache: int = 0
    from_ledger: int = 0
    answered: int = 0
    rejected: int = 0
    failed: int = 0
    throttled: int = 0
    resent: int = 0
    gave_up: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    seconds: float = 0.0
    saved_tokens: int = 0
    saved_seconds: float = 0.0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def as_data(self) -> dict[str, float]:
        return {name: round(amount, 3) for name, amount in asdict(self).items()} | {"tokens": self.tokens}


@dataclass(slots=True)
class RowCounts:
    """Of those that ended well, ``replayed`` were stored as a count alone, and ``caught`` had a call that failed."""

    total: int
    succeeded: int = 0
    skipped: int = 0
    failed: int = 0
    caught: int = 0
    replayed: int = 0

    def apply(self, event: ev.RowEnded | ev.RowsReplayed) -> None:
        if isinstance(event, ev.RowsReplayed):
            self.succeeded, self.skipped = self.succeeded + event.succeeded, self.skipped + event.skipped
            self.replayed += event.succeeded + event.skipped
        elif event.outcome != "waiting":
            setattr(self, event.outcome, getattr(self, event.outcome) + 1)
            self.caught += event.met_failure

    @property
    def left(self) -> int:
        return self.total - self.succeeded - self.skipped - self.failed

    def in_words(self) -> str:
        text = f"{counted(self.total, 'row')}: {self.succeeded:,} succeeded, {self.skipped:,} skipped, "
        text += f"{self.failed:,} failed" + (f", {self.left:,} not finished." if self.left else ".")
        return text + f" {counted(self.caught, 'row')} caught a rejected or failed call." * bool(self.caught)


class Account:
    """A fold over the events of one try."""

    def __init__(self) -> None:
        self.by_tool: dict[str, Counts] = {}
        #: The calls in flight, by identity, and those of them that are counted as sent already.
        self.in_flight: dict[str, ev.CallStarted] = {}
        self._counted: set[str] = set()
        self.rows: RowCounts | None = None
        #: The answers from caches and ledgers, by their source and the Dag and run that paid for them.
        self.paid_by: Counter[tuple[ev.Source, str | None, str | None]] = Counter()

    def apply(self, event: ev.Event) -> tuple[str, dict[str, float]] | None:
        """Return the row that the event adds to, and what it adds."""
        if (entry := self._entry(event)) is None:
            return None
        if (counts := self.by_tool.get(entry[0])) is None:
            counts = self.by_tool[entry[0]] = Counts()
        for name, amount in entry[1].items():
            setattr(counts, name, getattr(counts, name) + amount)
        return entry

    def add(self, other: "Account") -> None:
        """Take in the counts of other events of the same try."""
        for tool, counts in other.by_tool.items():
            add_up(self.by_tool.setdefault(tool, Counts()), counts)
        self.paid_by += other.paid_by
        if other.rows:
            self.rows = self.rows or RowCounts(0)
            add_up(self.rows, other.rows)

    def _entry(self, event: ev.Event) -> tuple[str, dict[str, float]] | None:
        match event:
            case ev.CallAnswered(source=source, paid_by=by) if source:
                self.paid_by[source, by and by["dag"], by and by["run"]] += 1
                return event.tool, {f"from_{source}": 1}
            case ev.CallStarted(source=None):
                self.in_flight[event.call] = event
                (self._counted.add if event.reattached else self._counted.discard)(event.call)
                return (event.tool, {"resent": 1}) if event.resend else None
            case ev.GaveUp():
                return event.tool, {"gave_up": 1}
            case ev.CallAnswered() | ev.CallFailed() if start := self.in_flight.pop(event.call, None):
                return event.tool, self._ending(start, event)
            case ev.CallReplayed():
                return event.tool, _saving(event)
            case ev.CallsReplayed():
                return event.tool, _saving(event) | {"replayed": event.count}
            case ev.TableRead():
                self.rows = RowCounts(event.rows)
            case ev.RowEnded() | ev.RowsReplayed() if self.rows:
                self.rows.apply(event)
            case ev.RemoteRunStarted() if event.call in self.in_flight and event.call not in self._counted:
                self._counted.add(event.call)
                return self.in_flight[event.call].tool, {"sent": 1}
            case ev.TurnRepeated():
                return event.tool, {"sent": 1, "answered": 1, **_cost(event)}
            case ev.ModelTurn():
                return MODEL, _saving(event) if event.replayed else {"sent": 1, "answered": 1, **_cost(event)}
        return None

    def _ending(self, start: ev.CallStarted, event: ev.CallAnswered | ev.CallFailed) -> dict[str, float]:
        added = _cost(event)
        if event.call in self._counted:
            self._counted.remove(event.call)
        elif isinstance(event, ev.CallAnswered) or event.reached != "no":
            added["sent"] = 1
        if start.reattached and event.outcome != "lost":
            added["reattached"] = 1
        if event.outcome in ("answered", "rejected", "throttled"):
            added[event.outcome] = 1
        elif event.outcome in ("failed", "transient", "terminal"):
            added["failed"] = 1
        return added

    def payers(self) -> list[dict[str, Any]]:
        """The runs that paid for most of what came from caches and ledgers."""
        most = self.paid_by.most_common(_MOST_PAYERS)
        return [{"source": source, "dag": dag, "run": run, "calls": calls} for (source, dag, run), calls in most]

    def payers_in_words(self) -> list[str]:
        return [
            f"The {source} had {counted(count, 'answer')} that {run_in_words(dag, run)} paid for."
            for (source, dag, run), count in self.paid_by.most_common(_MOST_PAYERS_TOLD)
        ]

    def table(self) -> Iterator[str]:
        """The lines of a table with a row for each tool that was used."""
        rows = self.by_tool
        names = [name for name in _COLUMNS if name not in _RARE or any(getattr(row, name) for row in rows.values())]
        cells = [(one_line(tool, 300), *(getattr(row, name) for name in names)) for tool, row in rows.items()]
        headers = ["tool", *(name.replace("reattached", "re-attached").replace("_", " ") for name in names)]
        yield from tabulate(cells, headers, floatfmt=",.1f", intfmt=",").split("\n") if rows else ()


class Usage:
    """An observer that counts a try's events, on top of those of the task instance's earlier tries."""

    def __init__(self) -> None:
        self._account = Account()
        self._model: str | None = None
        self.knows_earlier = False
        self._whole = True

    def __call__(self, event: ev.Event) -> None:
        if isinstance(event, ev.RunStarted):
            self._account.in_flight.clear()
        self._account.apply(event)
        if isinstance(event, ev.ModelTurn) and not (event.replayed and self._model):
            self._model = event.model

    def add_earlier(self, tries: Iterable[Iterable[ev.Event]] | None) -> None:
        """Take what each try has stored, or ``None`` if that cannot be read. Only the last may have stored nothing."""
        self.knows_earlier, self._whole = True, tries is not None
        last: ev.Event | None = ev.RunEnded(outcome="stopped")
        for events in tries or ():
            self._whole &= last is not None
            last = None
            for event in events:
                self(event)
                self._whole &= not isinstance(event, ev.Damaged)
                last = event if isinstance(event, ev.RunStarted | ev.RunEnded | ev.Deferred | ev.Woke) else last
            self._whole &= not isinstance(last, ev.RunStarted | ev.Woke)

    def as_data(self) -> dict[str, Any]:
        rows = {tool: counts.as_data() for tool, counts in self._account.by_tool.items()}
        model = rows.pop(MODEL, None)
        return {
            "total": total([self._account]).as_data(),
            "tools": rows,
            "model": model and {"name": self._model, **model},
            "paid_by": self._account.payers(),
            "complete": self.knows_earlier and self._whole,
        }


def total(accounts: Iterable[Account]) -> Counts:
    """A model's turns are no calls of an agent, so only their tokens are in it."""
    counts = Counts()
    for tool, row in (item for account in accounts for item in account.by_tool.items()):
        for name, amount in asdict(row).items():
            if tool != MODEL or name.endswith("tokens"):
                setattr(counts, name, getattr(counts, name) + amount)
    return counts


def add_up(into: Any, other: Any) -> None:
    """Both are of one dataclass, whose fields are numbers."""
    for each in fields(into):
        setattr(into, each.name, getattr(into, each.name) + getattr(other, each.name))


def row_name(number: int, where: str | None) -> str:
    return f"row {number:,}" + f" ({where})" * bool(where)


def run_in_words(dag: str | None, run: str | None) -> str:
    return one_line(f"run {run} of {dag}") if dag else "a workflow outside Airflow"


def cost_in_words(seconds: float, tokens: int) -> str:
    return f"{seconds:,.1f} s of the agents' time and {counted(tokens, 'reported token')}"


def _cost(event: ev.CallEnded | ev.TurnRepeated | ev.ModelTurn) -> dict[str, float]:
    return {"input_tokens": event.input_tokens, "output_tokens": event.output_tokens, "seconds": event.seconds}


def _saving(event: ev.CallReplayed | ev.CallsReplayed | ev.ModelTurn) -> dict[str, float]:
    return {"replayed": 1, "saved_tokens": event.input_tokens + event.output_tokens, "saved_seconds": event.seconds}
