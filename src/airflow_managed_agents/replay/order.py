"""The order in which a script is given its results: as it was recorded, and as it is repeated."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Set
from dataclasses import dataclass, field, replace

from airflow_managed_agents.replay import events as ev

#: All answers of a delivery are in memory together.
_MOST_AT_ONCE = 4096


@dataclass
class RecordedOrder:
    """One scope's deliveries, over all passes of all tries."""

    #: What the pass that is under way should repeat, and what it has been given so far.
    to_repeat: list[ev.Delivered] = field(default_factory=list)
    given: list[ev.Delivered] = field(default_factory=list)
    #: How many of ``given`` the script had seen when it last asked for an at-most-once call.
    pinned: int = 0
    #: For a row: when its clock starts.
    began: float | None = None
    edition: str | None = None
    _first_edition: str | None = None
    _earlier_editions: dict[str, list[ev.Delivered]] = field(default_factory=dict)

    def begin_pass(self) -> None:
        """The order to repeat is the last pass's, then whatever of the older order that pass did not get to."""
        self.to_repeat, self.given, self.pinned = _followed_by(self.given, self.to_repeat), [], 0

    def name_edition(self, edition: str) -> None:
        """
        Keep an order for each edition of the script, so that undoing an edit brings back the order from before it.

        An at-most-once call's prompt can depend on that order. Under the edited script's, it would be held for good.
        """
        if self.edition is not None and self.edition != edition:
            self._earlier_editions[self.edition] = self.to_repeat
            self.to_repeat = _followed_by(self._earlier_editions.pop(edition, []), self.to_repeat)
        self._first_edition, self.edition = self._first_edition or edition, edition

    @property
    def edited(self) -> bool:
        return self.edition != self._first_edition


def _followed_by(order: list[ev.Delivered], other: list[ev.Delivered]) -> list[ev.Delivered]:
    return order + _without({call for delivery in order for call in delivery.calls}, other)


def _without(calls: Set[str], order: Iterable[ev.Delivered]) -> list[ev.Delivered]:
    rest = (replace(delivery, calls=[call for call in delivery.calls if call not in calls]) for delivery in order)
    return [delivery for delivery in rest if delivery.calls]


class DeliveryOrder:
    """Chooses which of the results that are ready the script gets next."""

    def __init__(self, recorded: Iterable[ev.Delivered], worth_keeping: Callable[[str], bool]) -> None:
        self._recorded = deque(recorded)
        # Past the last result that will be replayed, the old order would only make fresh answers wait.
        while self._recorded and not any(map(worth_keeping, self._recorded[-1].calls)):
            self._recorded.pop()
        self._expected = {call for delivery in self._recorded for call in delivery.calls}
        self._ready: set[str] = set()
        self._unordered: list[str] = []
        self._checked = 0  # How many calls of the first recorded delivery are known to be ready.

    def offer(self, call: str) -> None:
        if call in self._expected:
            self._ready.add(call)
        else:
            self._unordered.append(call)

    def expects(self, call: str) -> bool:
        return call in self._expected

    def release(self, calls: Set[str]) -> None:
        """Take calls that have no result yet out of the recorded order, so that nothing waits for them."""
        self._expected -= calls
        self._recorded, self._checked = deque(_without(calls, self._recorded)), 0

    def follows_the_record(self, coming: Collection[str]) -> bool:
        """Whether the next recorded delivery can still be made."""
        return bool(self._recorded) and any(call in self._ready or call in coming for call in self._recorded[0].calls)

    def take(self, coming: Collection[str]) -> tuple[list[str], ev.Delivered | None] | None:
        """
        Return the next delivery, and the recorded one that it repeats, if any. ``None`` means that there is none yet.

        :param coming: The calls that are under way, and so may still get a result in this try.
        """
        while self._recorded:
            head = self._recorded[0]
            while self._checked < len(head.calls) and head.calls[self._checked] in self._ready:
                self._checked += 1
            if coming and any(head.calls[i] in coming for i in range(self._checked, len(head.calls))):
                return None
            here = [call for call in head.calls if call in self._ready]
            # A recorded delivery that the script has not asked for is passed over only when nothing else can move.
            if not here and (self._unordered or coming or not self._ready):
                break
            self._recorded.popleft()
            self._checked = 0
            if not here:
                self._expected.difference_update(head.calls)
                continue
            if len(here) < len(head.calls):
                self._recorded.appendleft(replace(head, calls=[c for c in head.calls if c not in self._ready]))
            self._ready.difference_update(here)
            return here, head
        calls, self._unordered = self._unordered[:_MOST_AT_ONCE], self._unordered[_MOST_AT_ONCE:]
        return (calls, None) if calls else None
