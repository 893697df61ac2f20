"""One task instance's state and stored keys, through Airflow's REST API."""

import base64
import json
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import click
import httpx

from airflow_managed_agents.inspection.view import TaskState
from airflow_managed_agents.journal.store import TaskInstanceKey
from airflow_managed_agents.text import one_line
from airflow_managed_agents.toolsets._replies.shapes import as_object, load_json

_PAGE = 100
_TIMEOUT = httpx.Timeout(60, connect=10)


class RemoteTask:
    """Every failure is a ``ClickException`` that names its cause and the fix."""

    def __init__(self, url: str, token: str, key: TaskInstanceKey) -> None:
        self.key, self._token = key, token
        parsed = httpx.URL(url)
        self._url = str(parsed.copy_with(userinfo=b"", query=None, fragment=None)).rstrip("/").removesuffix("/api/v2")
        dag, run, task = (_segment(part) for part in (key.dag_id, key.run_id, key.task_id))
        self._path = f"{self._url}/api/v2/dags/{dag}/dagRuns/{run}/taskInstances/{task}"
        self._http = httpx.Client(headers={"Authorization": f"Bearer {token}"}, timeout=_TIMEOUT)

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

    def state(self) -> TaskState:
        index = f"/{self.key.map_index}" if self.key.map_index >= 0 else ""
        found = self._get(index, {}, "state", "try_number", "max_tries")
        return TaskState(found["state"], found["try_number"], found["max_tries"])

    def values(self) -> dict[str, Any]:
        # Pages go by offset, and a key that a running task adds shifts them. That repeats an entry, but skips none.
        values: dict[str, Any] = {}
        offset = 0
        while True:
            query = {"map_index": self.key.map_index, "limit": _PAGE, "offset": offset}
            page = self._get("/state-store", query, "task_state_store", "total_entries")
            values.update((entry["key"], entry["value"]) for entry in page["task_state_store"])
            offset += len(page["task_state_store"])
            if offset >= page["total_entries"] or not page["task_state_store"]:
                return values

    def keep(self, key: str, value: Any) -> None:
        body = {"value": value, "expires_at": None}
        self._request("PUT", f"/state-store/{_segment(key)}", {"map_index": self.key.map_index}, body)

    def delete(self, key: str) -> None:
        self._request("DELETE", f"/state-store/{_segment(key)}", {"map_index": self.key.map_index})

    def _get(self, path: str, query: dict[str, int], *fields: str) -> dict[str, Any]:
        body = as_object(load_json(self._request("GET", path, query).content))
        if not all(name in body for name in fields):
            raise self._not_airflow()
        return body

    def _request(self, method: str, path: str, query: dict[str, int], body: Any = None) -> httpx.Response:
        try:
            response = self._http.request(method, self._path + path, params=query, json=body)
        except httpx.HTTPError as error:
            cause = one_line(str(error)) or type(error).__name__
            raise click.ClickException(
                f"Cannot reach Airflow at {self._url} ({cause}). Check --url, and that the API server is running."
            ) from None
        if not response.is_success:
            raise self._refusal(method, response)
        return response

    def _refusal(self, method: str, response: httpx.Response) -> click.ClickException:
        status, key = response.status_code, self.key
        detail = one_line(str(as_object(load_json(response.content)).get("detail", response.reason_phrase)))
        if response.is_redirect:
            target = one_line(response.headers.get("location", "")).partition("/api/v2/")[0]
            text = f"{self._url} redirects to {target}, and the token is not sent on. Give the final address in --url."
        elif status == 401 or (status == 403 and "token" in detail.lower()):
            text = f"Airflow did not accept the token ({status}: {detail}). Get a new one from {self._url}/auth/token."
        elif status == 403:
            verb = {"GET": "read", "PUT": "edit", "DELETE": "delete"}[method]
            text = f"Your user may not {verb} task instances of the Dag {key.dag_id!r} (403). Ask Airflow's admin."
        elif status == 404 and "is mapped" in detail:
            text = f"The task {key.task_id!r} is mapped. Say which instance with --map-index."
        elif status == 404 and "task instance" in detail.lower():
            index = f" with map index {key.map_index}" if key.map_index >= 0 else ""
            text = (
                f"Airflow has no task {key.task_id!r}{index} in run {key.run_id!r} of the Dag {key.dag_id!r} (404). "
                "Check --dag, --run, --task and, for a mapped task, --map-index."
            )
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


def _segment(text: str) -> str:
    # Dots too, or a client would resolve a name such as "..".
    return quote(text, safe="", errors="replace").replace(".", "%2E")
