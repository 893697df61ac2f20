"""
Bounds what a reader keeps of a table's journal. Past a limit, a row's events are replaced by their counts. No I/O.

A row is judged when it ends, and its events are held back until then. It is kept if

- a call of it has no ending, or has no usable answer and either is at-most-once or left the row for another try;
- it has a call that the kept events leave without an answer, since the history must learn what became of that;
- it has a ``wanted`` call, or its try's first at-most-once call, since that decides what a clear does;
- or it is among the first rows that failed in its try.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Set
from dataclasses import dataclass, field

from airflow_managed_agents.inspection.tries import Unlisted
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.identity import timed_out_call

#: So many rows or calls are kept whatever became of them, over all tries.
_MOST_LISTED = 100_000
#: Each try has room for at least so many, and then for as many failed rows.
_EACH_TRY = 10_000
#: A row that does not fit ``row_type`` fails without having started.
_COUNTED = ("started rows", "failed rows", "calls")


@dataclass
class _Stream:
    try_number: int = 0
    failed: int = 0
    has_acted: bool = False
    #: By scope: the events of the rows that are yet to be judged.
    held: dict[str, list[ev.Event]] = field(default_factory=dict)
    #: The scope of each call that they have sent.
    senders: dict[str, str] = field(default_factory=dict)
    #: The rows that are known to be kept before they end.
    spared: set[str] = field(default_factory=set)
    unlisted: Unlisted | None = None

    def release(self, scope: str) -> list[ev.Event]:
        events = self.held.pop(scope, [])
        for event in events:
            if isinstance(event, ev.CallStarted):
                self.senders.pop(event.call, None)
        return events


class Sieve:
    """It takes each write once, and in order."""

    def __init__(self, wanted: Set[str] = frozenset()) -> None:
        self.wanted = wanted
        #: The calls at which a try has stopped. It may have left out the earlier row that sent one.
        self.needed: set[str] = set()
        self.is_cutting = False
        self._room = Counter(dict.fromkeys(_COUNTED, _MOST_LISTED))
        self._streams: defaultdict[str, _Stream] = defaultdict(_Stream)
        #: By identity: the stream and the scope that sent it.
        self._unanswered: dict[str, tuple[str, str]] = {}

    def take(self, name: str, events: Iterable[ev.Event]) -> list[ev.Event]:
        """Return what is to be kept, given the next write of the stream ``name``."""
        stream, kept, left_out = self._streams[name], list[ev.Event](), list[ev.Event]()
        for event in events:
            for scope in self._to_spare(name, event):
                stream.spared.add(scope)
                kept += stream.release(scope)
            scope, is_full = _row_of(event, stream), min(self._room.values()) <= 0
            self.is_cutting |= is_full and isinstance(event, ev.RowStarted | ev.RowEnded)
            if isinstance(event, ev.RowStarted) and is_full and scope not in stream.spared:
                stream.held.setdefault(scope, [])
            if isinstance(event, ev.RowEnded) and (scope in stream.held or (is_full and event.outcome == "failed")):
                row = [*stream.release(scope), event]
                (kept if self._keeps(name, row, event) else left_out).extend(row)
            elif scope in stream.held:
                stream.held[scope].append(event)
                if isinstance(event, ev.CallStarted):
                    stream.senders[event.call] = scope
            elif not (stream.held and isinstance(event, ev.SleepBegan | ev.Slept) and not timed_out_call(event.sleep)):
                kept.append(event)
                self._count(stream, event)
        if left_out:
            if stream.unlisted is None:
                stream.unlisted = Unlisted(at=left_out[0].at)
                kept.append(stream.unlisted)
            stream.unlisted.add(left_out)
        return kept

    def unjudged(self, name: str, *, running_try: int | None) -> list[ev.Event]:
        """The events of the rows that were open when a stream's worker was killed."""
        stream = self._streams[name]
        return [] if stream.try_number == running_try else [event for row in stream.held.values() for event in row]

    def _to_spare(self, name: str, event: ev.Event) -> list[str]:
        """Note the event, and return the scopes that it shows to be worth keeping, in the order of their sends."""
        match event:
            case ev.CallStarted():
                own = name, event.scope
                earlier, self._unanswered[event.call] = self._unanswered.get(event.call, own), own
                stream = self._streams[name]
                is_first, stream.has_acted = (
                    event.at_most_once > stream.has_acted,
                    stream.has_acted | event.at_most_once,
                )
                return [earlier[1], event.scope] if earlier != own or is_first or event.call in self.wanted else []
            case ev.CallAnswered() if _is_usable(event) and event.call not in self.wanted:
                self._unanswered.pop(event.call, None)
            case ev.CallReplayed() if event.call in self._unanswered:
                return [event.scope]
            case ev.OutcomeUnknown():
                self.needed.add(event.call)
                return [self._unanswered[event.call][1]] if event.call in self._unanswered else []
            case ev.Unasked():
                self.needed.update(event.calls)
            case ev.ScriptEnded() | ev.RunEnded():
                return list(self._streams[name].held)
        return []

    def _count(self, stream: _Stream, event: ev.Event) -> None:
        if isinstance(event, ev.RunStarted):
            stream.try_number = event.try_number
            self._room |= Counter(dict.fromkeys(_COUNTED, _EACH_TRY))
        elif isinstance(event, ev.RowStarted):
            self._room["started rows"] -= 1
        elif isinstance(event, ev.RowEnded):
            self._room["failed rows"] -= event.outcome == "failed"
        elif isinstance(event, ev.CallStarted | ev.CallReplayed):
            self._room["calls"] -= 1

    def _keeps(self, name: str, row: list[ev.Event], end: ev.RowEnded) -> bool:
        starts = {event.call: event for event in row if isinstance(event, ev.CallStarted)}
        for last in {event.call: event for event in row if isinstance(event, ev.CallStarted | ev.CallEnded)}.values():
            may_have_acted = starts[last.call].at_most_once and getattr(last, "reached", "yes") != "no"
            if not _is_usable(last) and (end.outcome == "waiting" or may_have_acted or last is starts[last.call]):
                return True
        stream = self._streams[name]
        stream.failed += end.outcome == "failed"
        if end.outcome == "failed" and stream.failed <= _EACH_TRY:
            return True
        for call in starts:
            self._unanswered.pop(call, None)
        return False


def _is_usable(event: ev.Event) -> bool:
    return isinstance(event, ev.CallAnswered) and not (event.misfit or event.masked or event.masked_parts)


def _row_of(event: ev.Event, stream: _Stream) -> str:
    if isinstance(event, ev.Slept):
        return stream.senders.get(timed_out_call(event.sleep) or "", "")
    return getattr(event, "scope", None) or stream.senders.get(getattr(event, "call", ""), "")
