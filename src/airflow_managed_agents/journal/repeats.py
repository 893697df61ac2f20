"""
A replay repeats what the journal already holds, so it is stored as ranges of that. Nothing here does I/O.

An event is named by its stream's number and its position among that stream's endings, or among its deliveries. Streams
only grow, so neither ever changes.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from airflow_managed_agents.replay import events as ev

_Ending = ev.CallAnswered | ev.CallFailed | ev.CallReplayed


class Repeats:
    def __init__(self) -> None:
        self._endings: defaultdict[int, list[tuple[_Ending, int | None]]] = defaultdict(list)
        self._deliveries: defaultdict[int, list[ev.Delivered]] = defaultdict(list)
        #: By a call's name: its latest ending, and the latest delivery that begins with it.
        self._ended: dict[str, tuple[int, int]] = {}
        self._delivered: dict[str, tuple[int, int]] = {}

    def note(self, stream: int, events: Iterable[ev.Event]) -> None:
        """Take a stream's events, as they are stored."""
        endings, deliveries, lines = self._endings[stream], self._deliveries[stream], dict[str, int | None]()
        for event in events:
            if isinstance(event, ev.CallStarted):
                lines[event.call] = event.line
            elif isinstance(event, _Ending):
                self._ended[event.call] = stream, len(endings)
                endings.append((event, getattr(event, "line", lines.pop(event.call, None))))
            elif isinstance(event, ev.Delivered) and event.calls:
                self._delivered[event.calls[0]] = stream, len(deliveries)
                deliveries.append(event)
            elif isinstance(event, ev.Damaged | ev.TableRead):  # Positions past damage are unknown. Rows have `echoes`.
                return

    def shortened(self, events: Iterable[ev.Event]) -> Iterator[ev.Event]:
        """Put one ``Repeated`` in place of each run of events that are repeats."""
        placed = ((event, self._place_of(event)) for event in events)
        for is_repeat, group in itertools.groupby(placed, lambda pair: pair[1] is not None):
            if not is_repeat:
                yield from (event for event, _ in group)
                continue
            run = [(event, place) for event, place in group if place]
            calls = [(event, place) for event, place in run if isinstance(event, ev.CallReplayed)]
            yield ev.Repeated(
                at=calls[0][0].at if calls else run[0][0].at,
                calls=_ranges(sorted(place for _, place in calls)),
                deliveries=_ranges(place for event, place in run if isinstance(event, ev.Delivered)),
            )

    def expanded(self, event: ev.Repeated) -> Iterator[ev.Event]:
        """What is lost to damage in an earlier stream is left out."""
        replayed = [
            _replay_of(*ending, shift, event.at)
            for stream, shift, first, count in event.calls
            for ending in self._endings[stream][first : first + count]
        ]
        yield from sorted(replayed, key=lambda each: each.number)
        for stream, _, first, count in event.deliveries:
            yield from self._deliveries[stream][first : first + count]

    def _place_of(self, event: ev.Event) -> tuple[int, int, int] | None:
        """The stream, how far the call's number has shifted, and the position of what this event repeats."""
        if isinstance(event, ev.CallReplayed) and (place := self._ended.get(event.call)):
            ending, line = self._endings[place[0]][place[1]]
            if _replay_of(ending, line, shift := event.number - ending.number, event.at) == event:
                return place[0], shift, place[1]
        if isinstance(event, ev.Delivered) and event.calls and (place := self._delivered.get(event.calls[0])):
            return (place[0], 0, place[1]) if self._deliveries[place[0]][place[1]] == event else None
        return None


def _replay_of(ending: _Ending, line: int | None, shift: int, at: float) -> ev.CallReplayed:
    return ev.CallReplayed(
        at=at,
        call=ending.call,
        number=ending.number + shift,
        tool=ending.tool,
        outcome=ending.outcome if ending.outcome in ("answered", "rejected") else "failed",
        line=line,
        seconds=ending.seconds,
        input_tokens=ending.input_tokens,
        output_tokens=ending.output_tokens,
    )


def _ranges(places: Iterable[tuple[int, int, int]]) -> list[list[int]]:
    ranges: list[list[int]] = []
    for stream, shift, position in places:
        if ranges and ranges[-1][:2] == [stream, shift] and sum(ranges[-1][2:]) == position:
            ranges[-1][3] += 1
        else:
            ranges.append([stream, shift, position, 1])
    return ranges
