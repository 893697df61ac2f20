"""Which calls a script cancelled, and which timeouts led to that. Nothing here does I/O."""

from collections import defaultdict

from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.identity import timed_out_call
from airflow_managed_agents.replay.maps import Map, NewMap
from airflow_managed_agents.replay.sleeps import Sleeps


class Cancellations:
    """
    A timeout that expires is a failure, and follows the rule for failures: it is replayed, until the script raises or
    the task is cleared. It is replayed for good if an at-most-once call came after it, or the script got the answer
    that it was waiting for all the same. One that expired too late for the script to see is not replayed.
    """

    def __init__(self, sleeps: Sleeps, new_map: NewMap) -> None:
        self._sleeps = sleeps
        self._calls: Map[str, set[str]] = new_map()
        #: By scope, and by the call that they expired over: the timeouts that can be reopened.
        self._open: defaultdict[str, dict[str, set[str]]] = defaultdict(dict)
        self._pinned: set[str] = set()
        self._unseen: set[str] = set()

    def add(self, event: ev.CallsCancelled) -> None:
        self._calls.setdefault(event.scope, set()).update(event.calls)

    def expired(self, event: ev.Slept) -> None:
        if timed_out_call(event.sleep) is not None and event.sleep not in self._sleeps.ended:
            self._unseen.add(event.sleep)

    def begin_pass(self) -> None:
        while self._unseen:
            self._sleeps.ended.pop(self._unseen.pop(), None)

    def delivered(self, event: ev.Delivered) -> None:
        if cancelled := self._calls.get(event.scope):  # A later pass has waited for them after all.
            cancelled.difference_update(event.calls)
        for name in event.calls:
            if (call := timed_out_call(name)) is not None:
                self._open[event.scope].setdefault(call, set()).add(name)
                self._unseen.discard(name)
                self._sleeps.ended[name] = None  # Another script may have begun a pass since it expired.
            elif event.scope in self._open:
                self._open[event.scope].pop(name, None)

    def calls(self, scope: str) -> set[str]:
        """Their names. Such a call is kept back for as long as the script follows its recorded path."""
        return self._calls.get(scope, set())

    def pin(self, scope: str) -> None:
        self._pinned.update(*self._open.pop(scope, {}).values())

    def reopen(self, scope: str | None = None) -> None:
        for each in list(self._open) if scope is None else [scope]:
            for names in self._open.pop(each, {}).values():
                for name in names - self._pinned:
                    self._sleeps.ended.pop(name, None)
