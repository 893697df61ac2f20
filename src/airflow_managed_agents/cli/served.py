"""A journal through the plugin's routes. The API server has the keys and the objects, so this machine needs neither."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any, Self

from airflow_managed_agents.cli.direct import DirectJournal
from airflow_managed_agents.cli.rest import RemoteTask, segment
from airflow_managed_agents.inspection.export import END
from airflow_managed_agents.inspection.runs import OpenRun
from airflow_managed_agents.inspection.settle import Action, Refused
from airflow_managed_agents.toolsets._replies.shapes import as_object, load_json

_ROUTES = "/managed-agents/api"


class ServedJournal:
    def __init__(self, task: RemoteTask) -> None:
        self._api, self.key = task.api, task.key
        dag, run, name = map(segment, (self.key.dag_id, self.key.run_id, self.key.task_id))
        self._path, self._query = f"{_ROUTES}/dags/{dag}/runs/{run}/tasks/{name}", {"map_index": self.key.map_index}
        #: The server refuses a change once the task or its journal is no longer as it was at this version.
        self._version = ""

    @classmethod
    def find(cls, task: RemoteTask) -> Self | None:
        """``None`` if the server lacks the routes. Also if it refuses, since Airflow's own API says better why."""
        journal = cls(task)
        response = task.api.send("GET", f"{journal._path}/version", journal._query)
        if response.is_server_error:
            raise task.api.refusal(response, task.key)
        found = as_object(load_json(response.content)) if response.is_success else {}
        journal._version = found.get("journal_version", "")
        return journal if journal._version else None

    def report(self, every: bool) -> list[str]:
        return list(self._get("/report", "lines", all=every)["lines"])

    def export(self) -> Iterator[str]:
        end = ""
        for text in self._api.stream(f"{self._path}/export", self._query, self.key):
            end = (end + text)[-len(END) :]
            yield text
        if end != END:
            raise Refused("The JSON is cut short: the API server could not read all of the journal. Run it again.")

    def waiting(self, every: bool = False) -> dict[str, Any]:
        return self._get("/waiting", "lines", all=every)

    def settle(self, calls: Sequence[str], action: Action, answer: Any) -> bool:
        # As JSON even if it is text, since the route's own parser takes no lone surrogate.
        self._post("/settle", "edit", call=list(calls), action=action, answer=json.dumps(answer), answer_is="json")
        return True

    def runs_to_cancel(self) -> list[OpenRun]:
        response = self._api.send("GET", f"{self._path}/cancel", self._query)
        if response.status_code == 404:  # The task instance was there for `find`.
            raise Refused("Airflow's API server has a release of the provider that cannot cancel. Upgrade it there.")
        found = self._api.body_of(response, self.key, "runs")
        return [OpenRun(**{each.name: run[each.name] for each in fields(OpenRun)}) for run in found["runs"]]

    def record_cancellation(self, calls: Sequence[str]) -> None:
        self._post("/cancel", "edit", calls=list(calls))

    def what_reset_forgets(self) -> str | None:
        found = self._get("/reset", "forgets")
        return str(found["forgets"]) if found["forgets"] else None

    def reset(self, *, asked: bool) -> None:
        self._post("/reset", "delete")

    def _get(self, path: str, field: str, **query: bool) -> dict[str, Any]:
        return self._api.get(self._path + path, self._query | query, self.key, field)

    def _post(self, path: str, verb: str, **body: Any) -> None:
        response = self._api.send("POST", self._path + path, self._query, {**body, "version": self._version})
        if not response.is_success:
            raise self._api.refusal(response, self.key, verb)


def journal_of(task: RemoteTask) -> ServedJournal | DirectJournal:
    return ServedJournal.find(task) or DirectJournal(task)
