"""A plain journal, read and changed key by key through Airflow's REST API, for a server that lacks the plugin."""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import click

from airflow_managed_agents.cli.rest import RemoteTask, holder
from airflow_managed_agents.inspection import export, report, settle, view
from airflow_managed_agents.inspection.ledgers import settle_in_ledgers
from airflow_managed_agents.inspection.runs import OpenRun
from airflow_managed_agents.journal.bodies import Bodies
from airflow_managed_agents.stores import look_for_connections_everywhere
from airflow_managed_agents.text import one_line

_NEEDS_THE_PLUGIN = (
    "Only Airflow's API server reads a journal that is encrypted or in object storage. Install this release of the "
    "provider there, give it the workers' [managed_agents] settings, and restart it."
)


class DirectJournal:
    def __init__(self, task: RemoteTask) -> None:
        self._task, self.key = task, task.key
        self._state, self._values = task.state(), task.values()

    def report(self, every: bool) -> list[str]:
        return list(report.report(self._view(), self.key, self._bodies, every=every))

    def export(self) -> Iterator[str]:
        return export.export(self._view(), self.key, self._bodies)

    def waiting(self, every: bool = False) -> dict[str, Any]:
        return report.waiting(self._view(), self.key, self._bodies, every=every)

    def settle(self, calls: Sequence[str], action: settle.Action, answer: Any) -> bool:
        """Return whether the task was left alone meanwhile."""
        found, api, now = self._view(), self._task.api, time.time()
        parts = settle.settlement(found, calls, action, answer, by=(user := api.user), at=now)
        look_for_connections_everywhere()
        settle_in_ledgers(found, calls, action, answer, partial(holder, api, DirectJournal), by=user, at=now)
        return self._keep(parts)

    def runs_to_cancel(self) -> list[OpenRun]:
        return settle.runs_to_cancel(self._view())

    def record_cancellation(self, calls: Sequence[str]) -> None:
        parts = settle.cancellation(self._view(), calls, by=self._task.api.user, at=time.time())
        # A try that has begun would collect these runs with no doubt about them.
        if self._has_changed() or not self._keep(parts):
            raise settle.Refused("The task or its journal has changed meanwhile, so nothing is cancelled. Look again.")

    def _has_changed(self) -> bool:
        return self._task.state() != self._state or self._task.values() != self._values

    def _keep(self, parts: dict[str, Any]) -> bool:
        for key, part in parts.items():
            self._task.keep(key, part)
        # The REST API has no transactions, so look for whoever else may have acted meanwhile.
        self._values = self._task.values()
        if any(self._values.get(key) != part for key, part in parts.items()):
            raise settle.Refused("Somebody changed the journal at the same moment, so this was lost. Run it again.")
        return self._task.state() == self._state

    def what_reset_forgets(self) -> str | None:
        settle.check_at_rest(self._state)
        if not settle.keys_to_reset(self._values):
            return None
        # Deleting the keys alone would leave objects that nobody can find, and that may never expire.
        if any(isinstance(value, dict) and {"object", "checksum"} <= value.keys() for value in self._values.values()):
            raise settle.Refused(f"The journal has objects, which cannot be deleted from here. {_NEEDS_THE_PLUGIN}")
        return settle.what_reset_forgets(view.read(self._values, self._state), self.key.command("cancel"))

    def reset(self, *, asked: bool) -> None:
        if asked and self._has_changed():
            raise settle.Refused(
                "The task or its journal changed while you were asked, so nothing is reset. Run it again."
            )
        for done, key in enumerate(settle.keys_to_reset(self._values)):
            try:
                self._task.delete(key)
            except click.ClickException as error:
                unfinished = " The reset is unfinished: run it again before you clear the task." if done else ""
                raise settle.Refused(error.message + unfinished) from None

    @property
    def _bodies(self) -> Bodies:
        return Bodies(self._values.get)

    def _view(self) -> view.View:
        found = view.read(self._values, self._state)
        if found.out_of_reach:
            raise settle.Refused(
                f"The journal cannot be read here: {one_line(found.out_of_reach)}. {_NEEDS_THE_PLUGIN}"
            )
        settle.check_readable(found)
        return found
