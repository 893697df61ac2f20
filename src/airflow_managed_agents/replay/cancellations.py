"""Which calls a script cancelled, and which timeouts led to that. Nothing here does I/O."""

from collections import defaultdict

from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.sleeps import Sleeps


class Cancellations:
    """
    A timeout that ended a call is a failure, and follows the rule for failures: it is replayed, until the script raises
    or the task is cleared. One that came before an at-most-once call is replayed for good.
    """

    def __init__(self, sleeps: Sleeps) -> None:
        self._sleeps = sleeps
        #: Each by scope.
        self._calls: defaultdict[str, set[str]] = defaultdict(set)
        self._unpinned: defaultdict[str, set[str]] = defaultdict(set)
        self._pinned: set[str] = set()

    def add(self, event: ev.CallsCancelled) -> None:
        self._calls[event.scope].update(event.calls)
        self._unpinned[event.scope].update(event.timeouts)

    def calls(self, scope: str) -> set[str]:
        """Their names. Such a call is kept back for as long as the script follows its recorded path."""
        return self._calls[scope]

    def pin(self, scope: str) -> None:
        self._pinned.update(self._unpinned.pop(scope, ()))

    def reopen(self, scope: str | None = None) -> None:
        for each in list(self._unpinned) if scope is None else [scope]:
            self._sleeps.ended -= self._unpinned.pop(each, set()) - self._pinned
