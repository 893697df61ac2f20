"""The remote runs that may still be going. Nothing here does I/O."""

from typing import Any, NamedTuple

from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.maps import Map
from airflow_managed_agents.replay.record import CallRecord


class RemoteRun(NamedTuple):
    record: CallRecord
    run_id: str
    #: How to build the toolset that started it, if that can be done outside its Dag.
    recipe: dict[str, Any] | None


class RemoteRuns:
    """``records`` is the history's own. A table's has too many to look through."""

    def __init__(self, records: Map[str, CallRecord]) -> None:
        self._records = records
        self._recipes: dict[str, dict[str, Any] | None] = {}
        self._told_to_stop: dict[str, RemoteRun] = {}

    def add(self, event: ev.RemoteRunStarted, in_try: ev.RunStarted | None) -> None:
        info = in_try.tools.get(self._records[event.call].start.tool) if in_try else None
        recipes = info.get("recipes", []) if info else []
        self._told_to_stop.pop(event.call, None)
        self._recipes[event.call] = recipes[event.served_by] if event.served_by < len(recipes) else None

    def forget(self, call: str) -> None:
        """Its run has answered, or was cancelled."""
        self._recipes.pop(call, None)
        self._told_to_stop.pop(call, None)

    def cancel(self, call: str) -> None:
        """A person is about to cancel its run. Call it before the record hears of that, and lets go of the run."""
        record, recipe = self._records[call], self._recipes.pop(call, None)
        if record.remote and call not in self._told_to_stop:
            self._told_to_stop[call] = RemoteRun(record, record.remote.run_id, recipe)

    def told_to_stop(self) -> list[RemoteRun]:
        """Those that a person has set out to cancel. The journal does not know whether the vendor heard of it."""
        found = ((self._records.get(call), run) for call, run in self._told_to_stop.items())
        return [run._replace(record=r) for r, run in found if r and r.may_be_cancelled and not r.run_is_over]

    def going(self) -> list[RemoteRun]:
        """Those that no try has seen end, and that nobody is known to have cancelled."""
        found = ((self._records.get(call), recipe) for call, recipe in self._recipes.items())
        return [RemoteRun(r, r.remote.run_id, recipe) for r, recipe in found if r and r.remote and not r.finished]
