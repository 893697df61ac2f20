"""
How often each call has failed through its own fault, as far as that can be told from an outage.

A failure is in doubt until the agent itself has answered a call that was sent after it. A send that leaves while the
call's last failure is in doubt may meet the same outage, so its failure adds nothing. One outage therefore counts
once, whenever it starts and however long it lasts. A fallback's failure adds nothing, nor does one to collect a run.
"""

from collections import Counter, defaultdict
from itertools import takewhile

from airflow_managed_agents.replay import events as ev


class Strikes:
    """A fold over the sends of all tries. Calls are named by identity."""

    def __init__(self) -> None:
        self._strikes: Counter[str] = Counter()
        #: The words of each call's latest failure that is counted or in doubt.
        self.last_error: dict[str, str] = {}
        #: How many failures there have been. It serves as the clock.
        self._failures = 0
        #: By tool: the time of each failure that is in doubt, oldest first.
        self._doubts: defaultdict[str, dict[str, int]] = defaultdict(dict)
        #: The sends in flight that can lift a doubt, with their time, and those that cannot add a strike.
        self._witnesses: dict[str, int] = {}
        self._repeats: set[str] = set()
        self._collecting: set[str] = set()

    def in_doubt(self, tool: str, call: str) -> bool:
        return call in self._doubts[tool]

    def count(self, tool: str, call: str) -> int:
        return self._strikes[call] - self.in_doubt(tool, call)

    def at_most(self, call: str) -> int:
        """Its count once no failure is in doubt."""
        return self._strikes[call]

    def started(self, event: ev.CallStarted) -> None:
        doubts = self._doubts[event.tool]
        (self._repeats.add if event.call in doubts else self._repeats.discard)(event.call)
        (self._collecting.add if event.reattached else self._collecting.discard)(event.call)
        if doubts and not event.reattached:
            self._witnesses[event.call] = self._failures
        else:
            self._witnesses.pop(event.call, None)

    def ended(self, event: ev.CallAnswered | ev.CallFailed) -> None:
        doubts, sent = self._doubts[event.tool], self._witnesses.pop(event.call, 0)
        if isinstance(event, ev.CallAnswered):
            self._strikes.pop(event.call, None)
            self.last_error.pop(event.call, None)
            doubts.pop(event.call, None)
            if sent and event.agent is None:
                for call, _ in list(takewhile(lambda doubt: doubt[1] <= sent, doubts.items())):
                    del doubts[call]
        elif event.outcome == "transient" and not (event.throttle or event.agent or event.call in self._collecting):
            self.last_error[event.call] = event.error
            self._failures += 1
            self._strikes[event.call] += event.call not in self._repeats
            doubts.pop(event.call, None)
            doubts[event.call] = self._failures
