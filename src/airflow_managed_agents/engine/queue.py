"""The order in which one tool's queued calls leave. Nothing here does I/O."""

import heapq
from collections.abc import Callable

from airflow_managed_agents.engine.call import Call

#: How often in a row the calls that start a branch are passed over. A branch may be polling for one of them.
_MOST_PASSED_OVER = 100

Rank = tuple[int, int, int]


class Queue:
    """
    A conversation's next turn goes first, since its session ages. Next are the other calls that continue a branch,
    then those that start one, and last those that have had setbacks. Within each kind, the oldest is first.
    """

    def __init__(self) -> None:
        self._continuing: list[tuple[Rank, Call]] = []
        self._others: list[tuple[Rank, Call]] = []
        self._passed_over = 0

    def __len__(self) -> int:
        return len(self._continuing) + len(self._others)

    def push(self, call: Call) -> None:
        kind = 0 if call.parent else 1 if call.continues else 2
        heap = self._continuing if kind < 2 and not call.setbacks else self._others
        heapq.heappush(heap, ((call.setbacks, kind, call.number), call))

    def rank(self) -> Rank:
        """How urgent the next call is, against those of other queues. Less is more urgent."""
        return (0, -1, 0) if self._overdue else (self._continuing or self._others)[0][0]

    def pass_over(self) -> None:
        """A call, of this queue or another, is about to leave."""
        self._passed_over = self._passed_over + 1 if self._others else 0

    def pop(self) -> Call:
        if self._continuing and not self._overdue:
            return heapq.heappop(self._continuing)[1]
        self._passed_over = 0
        return heapq.heappop(self._others)[1]

    def remove(self, unwanted: Callable[[Call], bool]) -> list[Call]:
        removed = []
        for heap in (self._continuing, self._others):
            removed += [call for _, call in heap if unwanted(call)]
            heap[:] = sorted(entry for entry in heap if not unwanted(entry[1]))
        return removed

    @property
    def _overdue(self) -> bool:
        return self._passed_over > _MOST_PASSED_OVER and bool(self._others) and not self._others[0][1].setbacks
