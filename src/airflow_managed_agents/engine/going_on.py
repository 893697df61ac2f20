"""How a segment that is not its try's first begins."""

import itertools

from airflow_managed_agents.engine.scope import Scope
from airflow_managed_agents.exceptions import JournalUnavailable, TransientAgentError
from airflow_managed_agents.inspection.progress import Gauge
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.history import History
from airflow_managed_agents.text import composed

_WHICH_AGENT = ("agent", "mode", "cache", "ledger")


def can_go_on(history: History, try_number: int) -> bool:
    """Not if the journal is lost, which is then dealt with as at the start of a try."""
    if history.last_try is None and not history.damage:
        history.apply(ev.Damaged(problem="it was deleted or has expired while the task was deferred"))
    if history.damage:
        return False
    if not (history.segments.deferred and history.last_try and history.last_try.try_number == try_number):
        # Airflow lets every worker of a try write. It refuses them all once this one has failed.
        raise JournalUnavailable("Another worker has taken up this try since it deferred.")
    return True


def wake(scope: Scope, why: ev.WhyWoken, gauge: Gauge) -> None:
    history, deferred = scope.bus.history, scope.waking.deferred
    scope.bus.next_number = itertools.count(history.segments.last_call + 1).__next__
    scope.budget.tokens = deferred.tokens
    scope.bus.emit(ev.Woke(why=why))
    for call in deferred.runs:
        gauge.take_over(history.records[call].start)
    scope.dispatcher.take_over(deferred, scope.catalog.tools.values())


def check_agents(scope: Scope) -> None:
    """What is rendered is as the try began, but the Dag file may have been edited since."""
    assert scope.bus.history.last_try
    began_with, now = scope.bus.history.last_try.tools, scope.catalog.describe()
    for name in sorted(began_with.keys() | now.keys()):
        before, after = began_with.get(name), now.get(name)
        if not (before and after) or any(before.get(fact) != after.get(fact) for fact in _WHICH_AGENT):
            raise TransientAgentError(
                composed(f"The tool {name} was changed while the task was deferred. The next try uses it as it is.")
            )
