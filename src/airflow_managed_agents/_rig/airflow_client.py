"""As much of Airflow's REST API as it takes to run a Dag and see how it went."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import quote

import httpx

from airflow_managed_agents.journal import streams
from airflow_managed_agents.replay.events import Event

Json = dict[str, Any]
T = TypeVar("T")

_ENDED = ("success", "failed", "skipped", "upstream_failed")


class LocalAirflowError(RuntimeError):
    """Airflow did not start, refused a request, or did not get where it was expected to."""


def wait_until(
    probe: Callable[[], T | None], what: str, *, timeout: float = 180, check: Callable[[], None] = lambda: None
) -> T:
    """Return the first true value of ``probe``. ``check`` may raise to give up early."""
    began = time.monotonic()
    while not (value := probe()):
        check()
        if (waited := time.monotonic() - began) > timeout:
            raise LocalAirflowError(f"Waited {timeout:g} s for {what}.")
        time.sleep(min(0.15 + waited / 5, 0.5))  # A probe takes processor time from what it waits for.
    return value


class AirflowClient:
    """One user's view of an API server. ``check`` is called while waiting, and raises if Airflow is down."""

    def __init__(self, url: str, user: str, password: str, *, check: Callable[[], None] = lambda: None) -> None:
        self.url = url
        self.check = check
        self._login = {"username": user, "password": password}
        self._http = httpx.Client(base_url=url, timeout=60, trust_env=False)

    def close(self) -> None:
        self._http.close()

    @cached_property
    def token(self) -> str:
        return str(_body(self._http.post("/auth/token", json=self._login))["access_token"])

    def send(self, method: str, path: str, **options: Any) -> httpx.Response:
        """Send a request with the user's token to a path under the base URL, whatever comes back."""
        headers = {"Authorization": f"Bearer {self.token}", **options.pop("headers", {})}
        return self._http.request(method, path, headers=headers, **options)

    def call(self, method: str, path: str, **options: Any) -> Any:
        """The JSON reply from a path under ``/api/v2``. An error status is raised."""
        return _body(self.send(method, f"/api/v2{path}", **options))

    def trigger(self, dag_id: str, conf: Mapping[str, Any] | None = None, *, run_id: str | None = None) -> "DagRun":
        """Start a run, as soon as the Dag has been parsed."""
        try:
            wait_until(lambda: self._parsed(dag_id), f"the Dag {dag_id} to be parsed", timeout=120, check=self.check)
        except LocalAirflowError as error:
            broken = self.call("GET", "/importErrors")["import_errors"]
            details = "".join(f"\n{file['filename']}: {file['stack_trace']}" for file in broken)
            raise LocalAirflowError(f"{error}{details}") from None
        body = {"logical_date": None, "conf": conf or {}, "dag_run_id": run_id}
        return DagRun(self, dag_id, self.call("POST", f"/dags/{dag_id}/dagRuns", json=body)["dag_run_id"])

    def _parsed(self, dag_id: str) -> bool:
        return self.send("GET", f"/api/v2/dags/{dag_id}").status_code != 404


@dataclass(frozen=True)
class DagRun:
    api: AirflowClient
    dag_id: str
    run_id: str

    @property
    def path(self) -> str:
        return f"/dags/{self.dag_id}/dagRuns/{quote(self.run_id, safe='')}"

    def task(self, task_id: str, map_index: int = -1) -> "TaskInstance":
        return TaskInstance(self, task_id, map_index)

    def wait(self, timeout: float = 180) -> str:
        """Wait for the run to end, and return its state."""

        def ended() -> str | None:
            state: str = self.api.call("GET", self.path)["state"]
            return state if state in _ENDED else None

        return wait_until(ended, f"the run of {self.dag_id} to end", timeout=timeout, check=self.api.check)


@dataclass(frozen=True)
class TaskInstance:
    run: DagRun
    task_id: str
    map_index: int = -1

    @property
    def path(self) -> str:
        """Where it is under ``/api/v2``, without the map index."""
        return f"{self.run.path}/taskInstances/{self.task_id}"

    @property
    def page(self) -> str:
        """Its address in Airflow's UI."""
        run = f"{self.run.api.url}/dags/{self.run.dag_id}/runs/{quote(self.run.run_id, safe='')}"
        return f"{run}/tasks/{self.task_id}" + (f"/mapped/{self.map_index}" if self.map_index >= 0 else "")

    def get(self) -> Json:
        """Its ``state``, ``try_number``, ``pid`` and so on. Empty for a map index that does not exist yet."""
        response = self.run.api.send("GET", f"/api/v2{self._indexed_path}")
        return {} if response.status_code == 404 and self.map_index >= 0 else dict(_body(response))

    def wait(self, *states: str, try_number: int = 0, timeout: float = 180) -> Json:
        """Wait for one of ``states``, by default any final one, on that try or a later one. Returns :meth:`get`."""

        def reached() -> Json | None:
            now = self.get()
            if not now or now["try_number"] < try_number:
                return None
            if now["state"] in (states or _ENDED):
                return now
            if now["state"] in _ENDED:
                tail = "\n".join(self.log(now["try_number"])[-40:]) if now["try_number"] else ""
                raise LocalAirflowError(f"{self.task_id} ended as {now['state']}, not {' or '.join(states)}.\n{tail}")
            return None

        what = f"{self.task_id} to reach {' or '.join(states) or 'its end'}"
        return wait_until(reached, what, timeout=timeout, check=self.run.api.check)

    def xcom(self, key: str = "return_value") -> Any:
        path = f"{self.path}/xcomEntries/{quote(key, safe='')}"
        return self.run.api.call("GET", path, params={"map_index": self.map_index})["value"]

    def journal(self, try_number: int) -> list[Event]:
        """What a workflow's try has stored so far."""

        def get(key: str) -> Any:
            path = f"/api/v2{self.path}/state-store/{key}"
            response = self.run.api.send("GET", path, params={"map_index": self.map_index})
            return None if response.status_code == 404 else _body(response)["value"]

        return streams.read_stream(get, streams.try_stream(try_number)).events

    def records(self, try_number: int) -> list[Json]:
        """A try's log, with each record's ``event``, ``level`` and ``logger``."""
        params = {"map_index": self.map_index, "full_content": True}
        return list(self.run.api.call("GET", f"{self.path}/logs/{try_number}", params=params)["content"])

    def log(self, try_number: int) -> list[str]:
        """A try's log as plain lines. An exception is given as its type and message."""
        texts = []
        for record in self.records(try_number):
            texts.append(record["event"])
            texts += [f"{error['exc_type']}: {error['exc_value']}" for error in record.get("error_detail") or ()]
        return "\n".join(texts).splitlines()

    @property
    def _indexed_path(self) -> str:
        return f"{self.path}/{self.map_index}" if self.map_index >= 0 else self.path


def _body(response: httpx.Response) -> Any:
    if response.is_error:
        request = response.request
        raise LocalAirflowError(f"{request.method} {request.url.path} got {response.status_code}: {response.text}")
    return response.json() if response.content else None
