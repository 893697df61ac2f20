"""Requests to Airflow's API server, and one task instance's state and stored keys through its REST API."""

import base64
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote

import click
import httpx

from airflow_managed_agents.inspection.settle import Refused
from airflow_managed_agents.inspection.view import TaskState
from airflow_managed_agents.journal.store import TaskInstanceKey
from airflow_managed_agents.sharing.by_hand import Holder
from airflow_managed_agents.text import one_line
from airflow_managed_agents.toolsets._replies.shapes import as_object, load_json

_PAGE = 100
#: The server's first answer about a large journal comes once it has read every object.
_TIMEOUT = httpx.Timeout(60, connect=10, read=600)
_Query = Mapping[str, int]


class _NoSuchTask(click.ClickException):
    pass


class Api:
    """Every failure is a ``ClickException`` or a ``Refused`` that names its cause and the fix."""

    def __init__(self, url: str, token: str) -> None:
        self._token = token
        parsed = httpx.URL(url)
        self._url = str(parsed.copy_with(userinfo=b"", query=None, fragment=None)).rstrip("/").removesuffix("/api/v2")
        headers = {"Authorization": f"Bearer {token}", "X-Requested-With": "managed-agents"}
        self._http = httpx.Client(headers=headers, timeout=_TIMEOUT)

    def close(self) -> None:
        self._http.close()

    @property
    def user(self) -> str | None:
        """Whom the token names. Under FAB it holds only a number, so the UI's own route is asked first."""
        with suppress(httpx.HTTPError):
            if name := as_object(load_json(self._http.get(f"{self._url}/ui/auth/me").content)).get("username"):
                return str(name)
        try:
            claims = json.loads(base64.urlsafe_b64decode(self._token.split(".")[1] + "=="))
            return str(claims.get("preferred_username") or claims["sub"])
        except (ValueError, LookupError, AttributeError):
            return None

    def send(self, method: str, path: str, query: _Query, body: Any = None) -> httpx.Response:
        # In ASCII, unlike httpx's own JSON, so that text with a lone surrogate can be sent.
        content, headers = (None, {}) if body is None else (json.dumps(body), {"Content-Type": "application/json"})
        with self._reaching():
            return self._http.request(method, self._url + path, params=query, content=content, headers=headers)

    def get(self, path: str, query: _Query, key: TaskInstanceKey, *fields: str) -> dict[str, Any]:
        return self.body_of(self.send("GET", path, query), key, *fields)

    def body_of(self, response: httpx.Response, key: TaskInstanceKey, *fields: str) -> dict[str, Any]:
        if not response.is_success:
            raise self.refusal(response, key)
        body = as_object(load_json(response.content))
        if not all(name in body for name in fields):
            raise self._not_airflow()
        return body

    def stream(self, path: str, query: _Query, key: TaskInstanceKey) -> Iterator[str]:
        with self._reaching(), self._http.stream("GET", self._url + path, params=query) as response:
            if not response.is_success:
                response.read()
                raise self.refusal(response, key)
            yield from response.iter_text()

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except httpx.HTTPError as error:
            cause = one_line(str(error)) or type(error).__name__
            raise click.ClickException(
                f"Cannot reach Airflow at {self._url} ({cause}). Check --url, and that the API server is running."
            ) from None

    def refusal(self, response: httpx.Response, key: TaskInstanceKey, verb: str = "read") -> Exception:
        """:param verb: What the request does to a task instance, in the words of Airflow's permissions."""
        status = response.status_code
        said = str(as_object(load_json(response.content)).get("detail", response.reason_phrase))
        if status == 409:  # The plugin's refusals, which are whole sentences.
            return Refused("\n".join(one_line(line, len(line)) for line in said.split("\n")))
        detail = one_line(said).removesuffix(".")
        if response.is_redirect:
            target = one_line(response.headers.get("location", "")).partition("/api/v2/")[0]
            text = f"{self._url} redirects to {target}, and the token is not sent on. Give the final address in --url."
        elif status == 401 or (status == 403 and "token" in detail.lower()):
            text = f"Airflow did not accept the token ({status}: {detail}). Get a new one from {self._url}/auth/token."
        elif status == 403:
            text = f"Your user may not {verb} task instances of the Dag {key.dag_id!r} (403). Ask Airflow's admin."
        elif status == 404 and not key.task_id and "dag" in detail.lower():
            text = f"Airflow has no run {key.run_id!r} of the Dag {key.dag_id!r} (404). Check --dag and --run."
        elif status == 404 and "is mapped" in detail:
            text = f"The task {key.task_id!r} is mapped. Say which instance with --map-index."
        elif status == 404 and "task instance" in detail.lower():
            index = f" with map index {key.map_index}" if key.map_index >= 0 else ""
            text = (
                f"Airflow has no task {key.task_id!r}{index} in run {key.run_id!r} of the Dag {key.dag_id!r} (404). "
                "Check --dag, --run, --task and, for a mapped task, --map-index."
            )
            return _NoSuchTask(text)
        elif status == 404:
            return self._not_airflow()
        else:
            text = f"Airflow at {self._url} answered {status}: {detail}."
        return click.ClickException(text)

    def _not_airflow(self) -> click.ClickException:
        return click.ClickException(
            f"{self._url} does not answer as Airflow 3.3's API does. Give the address of Airflow's UI in --url, with "
            "its path prefix if it has one."
        )


class RemoteTask:
    def __init__(self, api: Api, key: TaskInstanceKey) -> None:
        self.api, self.key = api, key
        self._run = f"/api/v2/dags/{segment(key.dag_id)}/dagRuns/{segment(key.run_id)}/taskInstances"
        self._path, self._query = f"{self._run}/{segment(key.task_id)}", {"map_index": key.map_index}

    def state(self) -> TaskState:
        index = f"/{self.key.map_index}" if self.key.map_index >= 0 else ""
        found = self.api.get(self._path + index, {}, self.key, "state", "try_number", "max_tries")
        return TaskState(found["state"], found["try_number"], found["max_tries"])

    def values(self) -> dict[str, Any]:
        entries = self._pages(f"{self._path}/state-store", self._query, "task_state_store")
        return {entry["key"]: entry["value"] for entry in entries}

    def started_in_run(self) -> list[tuple["RemoteTask", str | None]]:
        """Each task instance of this one's Dag run that has had a try, and its state."""
        states = {
            (each["dag_id"], each["dag_run_id"], each["task_id"], each["map_index"]): each["state"]
            for each in self._pages(self._run, {}, "task_instances")
            if each["try_number"]
        }
        return [(RemoteTask(self.api, TaskInstanceKey(*key)), states[key]) for key in sorted(states)]

    def keep(self, key: str, value: Any) -> None:
        self._change("PUT", "edit", key, {"value": value, "expires_at": None})

    def delete(self, key: str) -> None:
        self._change("DELETE", "delete", key)

    def _change(self, method: str, verb: str, key: str, body: Any = None) -> None:
        response = self.api.send(method, f"{self._path}/state-store/{segment(key)}", self._query, body)
        if not response.is_success:
            raise self.api.refusal(response, self.key, verb)

    def _pages(self, path: str, query: _Query, field: str) -> Iterator[dict[str, Any]]:
        # Pages go by offset, and an entry that is added meanwhile shifts them. That repeats one, but skips none.
        offset = 0
        while True:
            page = self.api.get(path, {**query, "limit": _PAGE, "offset": offset}, self.key, field, "total_entries")
            yield from page[field]
            offset += len(page[field])
            if offset >= page["total_entries"] or not page[field]:
                return


def holder(api: Api, journal_of: Callable[[RemoteTask], Any], key: TaskInstanceKey) -> Holder:
    task = RemoteTask(api, key)
    try:
        at_rest = task.state().at_rest
    except _NoSuchTask:
        return Holder(at_rest=True)
    return Holder(at_rest, journal_of(task).waiting()["owed_to_ledgers"] if at_rest else ())


def segment(text: str) -> str:
    # Dots too, or a client would resolve a name such as "..".
    return quote(text, safe="", errors="replace").replace(".", "%2E")
