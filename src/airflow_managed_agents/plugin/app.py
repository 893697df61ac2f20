"""The page's routes. Each asks for the permission that Airflow's own route to the state store does."""

import json
import time
import zlib
from functools import lru_cache
from importlib.resources import files
from typing import Annotated, Any, Literal

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.common.db.common import SessionDep
from airflow.api_fastapi.core_api.security import GetUserDep, get_user, requires_access_dag
from airflow.utils.session import create_session
from fastapi import Body, Depends, FastAPI, HTTPException, Query, Request, Response
from pydantic import BaseModel, ConfigDict

from airflow_managed_agents.inspection import settle, view
from airflow_managed_agents.inspection.tries import Try
from airflow_managed_agents.journal.store import TaskInstanceKey
from airflow_managed_agents.plugin import payload
from airflow_managed_agents.plugin.database import StoredTask, stored_task

_TASK = "/api/dags/{dag_id}/runs/{run_id}/tasks/{task_id}"
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_ASSETS = {asset.name: asset for asset in files(__package__).joinpath("static").iterdir()}
#: MySQL holds 64 KB in a row of the audit log. The journal names every call.
_MOST_AUDITED = 1000
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'self'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}

_may_read = requires_access_dag("GET", DagAccessEntity.TASK_INSTANCE)
_may_settle = requires_access_dag("PUT", DagAccessEntity.TASK_INSTANCE)
_may_reset = requires_access_dag("DELETE", DagAccessEntity.TASK_INSTANCE)

app = FastAPI(title="Managed agents", openapi_url=None, dependencies=[Depends(get_user)])


class _Change(BaseModel):
    model_config = ConfigDict(extra="forbid")
    #: The version that the person saw when they decided.
    version: str


class _Settlement(_Change):
    #: One call, or several.
    call: str | list[str]
    action: settle.Action
    answer: str = ""
    answer_is: Literal["text", "json"] = "text"


def _stored_task(
    dag_id: str, run_id: str, task_id: str, session: SessionDep, map_index: Annotated[int, Query(ge=-1, lt=2**31)] = -1
) -> StoredTask:
    return stored_task(session, TaskInstanceKey(dag_id, run_id, task_id, map_index))


_Task = Annotated[StoredTask, Depends(_stored_task)]


def _from_this_site(request: Request) -> None:
    """The browser adds the login cookie to any site's request, but lets no other site add a header of its own."""
    site = request.headers.get("Sec-Fetch-Site", "same-origin")
    if request.headers.get("X-Requested-With") != "managed-agents" or site != "same-origin":
        raise HTTPException(403, "Only the run page itself may ask for this. Elsewhere, use `managed-agents`.")


@app.exception_handler(settle.Refused)
def _refused(request: Request, refusal: settle.Refused) -> Response:
    return _json({"detail": str(refusal)}, status_code=409)


@app.get(_TASK, dependencies=[Depends(_may_read)])
def overview(
    task: _Task,
    request: Request,
    user: GetUserDep,
    try_number: Annotated[int | None, Query(alias="try")] = None,
    since: int = 0,
    unless_version: str | None = None,
) -> Response:
    """Answers 204, having read no part of the journal, if the caller's version is still the current one."""
    state = _state(task)
    if (version := task.version(state)) == unless_version:
        return Response(status_code=204, headers=_HEADERS)
    may = {}
    for verb, check in ("settle", _may_settle), ("reset", _may_reset):
        try:
            check(request, user)
            may[verb] = True
        except HTTPException:
            may[verb] = False
    data = payload.overview(_view(task.key, state, version), try_number, since)
    return _json({"version": version, "now": time.time(), "may": may, **data})


@app.get(_TASK + "/tries/{try_number}/calls/{index}", dependencies=[Depends(_may_read)])
def call_details(task: _Task, try_number: int, index: int) -> Response:
    found, one = _try(task, try_number)
    if not 0 <= index < len(one.calls):
        raise HTTPException(404, "The record has no such call. It may have been reset.")
    return _json({**payload.details(found, one.calls[index]), "script": one.script_of(one.calls[index])})


# Not a GET, whose query would put a part of a prompt into access logs.
@app.post(_TASK + "/tries/{try_number}/search", dependencies=[Depends(_may_read)])
def search_calls(task: _Task, try_number: int, text: Annotated[str, Body(embed=True, max_length=1000)]) -> Response:
    return _json(payload.search(_try(task, try_number)[1], text))


@app.post(_TASK + "/settle", status_code=204, dependencies=[Depends(_may_settle), Depends(_from_this_site)])
def settle_call(task: _Task, body: _Settlement, user: GetUserDep) -> None:
    state = _state_for_change(task, body)
    found = view.read(task.values(), state)
    answer = settle.parse_json(body.answer) if body.answer_is == "json" else body.answer
    task.keep(settle.settlement(found, body.call, body.action, answer, by=user.get_name(), at=time.time()))
    calls = [body.call] if isinstance(body.call, str) else list(dict.fromkeys(body.call))
    which = {"call": calls[0]} if len(calls) == 1 else {"calls": calls[:_MOST_AUDITED], "count": len(calls)}
    task.audit("managed_agents_settle", user.get_name(), {**which, "action": body.action})


@app.post(_TASK + "/reset", status_code=204, dependencies=[Depends(_may_reset), Depends(_from_this_site)])
def reset_journal(task: _Task, body: _Change, user: GetUserDep) -> None:
    _state_for_change(task, body)
    task.forget()
    task.audit("managed_agents_reset", user.get_name(), {})


@app.get("/")
def page(request: Request) -> Response:
    return asset("index.html", request)


@app.get("/static/{name}")
def asset(name: str, request: Request) -> Response:
    if name not in _ASSETS:
        raise HTTPException(404)
    content = _ASSETS[name].read_bytes()
    headers = {**_HEADERS, "Cache-Control": "private, no-cache", "ETag": f'"{zlib.crc32(content):08x}"'}
    if request.headers.get("If-None-Match") == headers["ETag"]:
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=_MEDIA_TYPES.get(name.rpartition(".")[2]))


def _state(task: StoredTask, *, lock: bool = False) -> view.TaskState:
    if state := task.state(lock=lock):
        return state
    if task.key.map_index < 0 and task.is_mapped():
        raise HTTPException(404, "This task is mapped, and each map index has a record of its own. Open one of them.")
    raise HTTPException(404, "Airflow has no such task instance.")


def _try(task: StoredTask, number: int) -> tuple[view.View, Try]:
    state = _state(task)
    found = _view(task.key, state, task.version(state))
    if one := next((one for one in found.tries if one.number == number), None):
        return found, one
    raise HTTPException(404, "The record has no such try. It may have been reset.")


def _state_for_change(task: StoredTask, change: _Change) -> view.TaskState:
    state = _state(task, lock=True)
    settle.check_at_rest(state)
    if task.version(state) != change.version:
        raise settle.Refused("The task or its journal has changed since you looked. Close this and look again.")
    return state


@lru_cache(maxsize=4)
def _view(key: TaskInstanceKey, state: view.TaskState, version: str) -> view.View:
    """Kept by version, so that opening one call after another does not decode the journal each time."""
    with create_session(scoped=False) as session:
        return view.read(stored_task(session, key).values(), state)


def _json(data: Any, status_code: int = 200) -> Response:
    # ASCII, unlike FastAPI's own JSON, so that an answer with a lone surrogate can be sent.
    return Response(json.dumps(data, separators=(",", ":")), status_code, _HEADERS, "application/json")
