"""The routes of the page and the commands. Each asks for the permission that Airflow's state store does."""

import io
import json
import time
import zlib
from collections.abc import Iterator
from functools import partial
from importlib.resources import files
from typing import Annotated, Any, Literal

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.common.db.common import SessionDep
from airflow.api_fastapi.core_api.security import GetUserDep, get_user, requires_access_dag
from airflow.utils.session import create_session
from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field

from airflow_managed_agents.inspection import export, report, settle, view
from airflow_managed_agents.inspection.ledgers import settle_in_ledgers
from airflow_managed_agents.inspection.texts import whole
from airflow_managed_agents.inspection.tries import Try
from airflow_managed_agents.journal.bodies import Bodies
from airflow_managed_agents.journal.damage import Unreadable
from airflow_managed_agents.journal.store import TaskInstanceKey
from airflow_managed_agents.plugin import payload
from airflow_managed_agents.plugin.database import StoredTask, stored_task
from airflow_managed_agents.plugin.search import search
from airflow_managed_agents.plugin.shelves import Unavailable, has_objects, shelf_for
from airflow_managed_agents.plugin.views import Views
from airflow_managed_agents.sharing.by_hand import Holder

_TASK = "/api/dags/{dag_id}/runs/{run_id}/tasks/{task_id}"
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_ASSETS = {asset.name: asset for asset in files(__package__).joinpath("static").iterdir()}
#: MySQL holds 64 KB in a row of the audit log. The journal names every call.
_MOST_AUDITED = 1000
#: Characters of a stream that are sent together, since each piece costs a change of threads.
_PIECE = 2**20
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
_views = Views()


class _Change(BaseModel):
    model_config = ConfigDict(extra="forbid")
    #: The version that the person saw when they decided.
    version: str


class _Search(BaseModel):
    text: str = Field(max_length=1000)
    start: int = Field(default=0, ge=0)
    since: int = 0


class _Settlement(_Change):
    #: One call, or several.
    call: str | list[str]
    action: settle.Action
    answer: str = ""
    answer_is: Literal["text", "json"] = "text"


class _Cancellation(_Change):
    calls: list[str]


def _stored_task(
    dag_id: str, run_id: str, task_id: str, session: SessionDep, map_index: Annotated[int, Query(ge=-1, lt=2**31)] = -1
) -> StoredTask:
    return stored_task(session, TaskInstanceKey(dag_id, run_id, task_id, map_index))


_Task = Annotated[StoredTask, Depends(_stored_task)]
_Every = Annotated[bool, Query(alias="all")]


def _from_this_site(request: Request) -> None:
    """The browser adds the login cookie to any site's request, but lets no other site add a header of its own."""
    site = request.headers.get("Sec-Fetch-Site", "same-origin")
    if request.headers.get("X-Requested-With") != "managed-agents" or site != "same-origin":
        raise HTTPException(403, "Only the run page itself may ask for this. Elsewhere, use `managed-agents`.")


@app.exception_handler(settle.Refused)
@app.exception_handler(Unavailable)
def _refused(request: Request, refusal: Exception) -> Response:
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
    if unless_version and task.version(state) == unless_version:
        return Response(status_code=204, headers=_HEADERS)
    may = {}
    for verb, check in ("settle", _may_settle), ("reset", _may_reset):
        try:
            check(request, user)
            may[verb] = True
        except HTTPException:
            may[verb] = False
    with _views.open(task, state, recheck=not unless_version) as (found, version, bodies):
        data = payload.overview(found, try_number, since, bodies, task.key.command("cancel"))
    return _json({"version": version, "now": time.time(), "may": may, **data})


@app.get(_TASK + "/tries/{try_number}/calls/{index}", dependencies=[Depends(_may_read)])
def call_details(task: _Task, try_number: int, index: int) -> Response:
    with _views.open(task, _state(task), recheck=False) as (found, _, bodies):
        one = _try(found, try_number)
        if not 0 <= index < len(one.calls):
            raise HTTPException(404, "The record has no such call. It may have been reset.")
        (row,) = whole([one.calls[index]], bodies)
        return _json({**payload.details(found, row), "script": one.script_of(row)})


# Not a GET, whose query would put a part of a prompt into access logs.
@app.post(_TASK + "/tries/{try_number}/search", dependencies=[Depends(_may_read)])
def search_calls(task: _Task, try_number: int, body: _Search) -> Response:
    with _views.open(task, _state(task), recheck=False) as (found, _, bodies):
        return _json(search(_try(found, try_number), body.text, bodies, body.start, body.since))


@app.get(_TASK + "/version", dependencies=[Depends(_may_read)])
def journal_version(task: _Task) -> Response:
    """By this the commands also learn that the server has their routes."""
    return _json({"journal_version": task.version(_state(task))})


@app.get(_TASK + "/report", dependencies=[Depends(_may_read)])
def report_in_lines(task: _Task, every: _Every = False) -> Response:
    with _views.open(task, _state(task)) as (found, _, bodies):
        settle.check_readable(found)
        return _json({"lines": list(report.report(found, task.key, bodies, every=every))})


@app.get(_TASK + "/waiting", dependencies=[Depends(_may_read)])
def what_waits(task: _Task, every: _Every = False) -> Response:
    with _views.open(task, _state(task)) as (found, _, bodies):
        settle.check_readable(found)
        return _json(report.waiting(found, task.key, bodies, every=every))


@app.get(_TASK + "/export", dependencies=[Depends(_may_read)])
def export_as_json(task: _Task) -> Response:
    key = task.key

    def get(name: str) -> Any:
        # A slow client must not hold a connection to the database.
        with create_session(scoped=False) as session:
            return stored_task(session, key).get(name)

    with _views.open(task, _state(task)) as (found, _, bodies):
        settle.check_readable(found)
        pieces = export.export(found, key, Bodies(get, bodies.shelf))
    task.commit()
    return StreamingResponse(_joined(pieces, key), headers=_HEADERS, media_type="application/json")


@app.get(_TASK + "/reset", dependencies=[Depends(_may_read)])
def what_reset_forgets(task: _Task) -> Response:
    settle.check_at_rest(state := _state(task))
    with _views.open(task, state) as (found, _, bodies):
        if task.listing()[0]:
            return _json({"forgets": settle.what_reset_forgets(found, task.key.command("cancel"))})
        # The keys may have expired, or an earlier reset was cut short.
        left = has_objects(bodies.shelf)
        return _json({"forgets": "The journal's keys are gone. A reset deletes its objects." if left else None})


@app.get(_TASK + "/cancel", dependencies=[Depends(_may_read)])
def runs_to_cancel(task: _Task) -> Response:
    settle.check_at_rest(state := _state(task))
    with _views.open(task, state) as (found, *_):
        return _json({"runs": list(map(vars, settle.runs_to_cancel(found)))})


@app.post(_TASK + "/cancel", status_code=204, dependencies=[Depends(_may_settle), Depends(_from_this_site)])
def record_cancellation(task: _Task, body: _Cancellation, user: GetUserDep) -> None:
    """The command itself asks the vendors, so the server never builds a toolset that a journal names."""
    settle.check_at_rest(state := _state(task))
    with _views.open(task, state) as (found, version, _):
        _check_unchanged(version, body)
        parts = settle.cancellation(found, body.calls, by=user.get_name(), at=time.time())
    _lock_for_change(task, body)
    task.keep(parts)
    task.audit("managed_agents_cancel", user.get_name(), _audited(body.calls))
    task.commit()


@app.post(_TASK + "/settle", status_code=204, dependencies=[Depends(_may_settle), Depends(_from_this_site)])
def settle_call(task: _Task, body: _Settlement, user: GetUserDep) -> None:
    answer = settle.parse_json(body.answer) if body.answer_is == "json" else body.answer
    calls = [body.call] if isinstance(body.call, str) else list(dict.fromkeys(body.call))
    settle.check_at_rest(state := _state(task))
    with _views.open(task, state) as (found, version, _):
        _check_unchanged(version, body)
        parts = settle.settlement(found, calls, body.action, answer, by=user.get_name(), at=(now := time.time()))
    _lock_for_change(task, body)  # Only now, since reading a large journal takes long.
    settle_in_ledgers(found, calls, body.action, answer, partial(_holder, task), by=user.get_name(), at=now)
    task.keep(parts)
    task.audit("managed_agents_settle", user.get_name(), {**_audited(calls), "action": body.action})
    task.commit()


@app.post(_TASK + "/reset", status_code=204, dependencies=[Depends(_may_reset), Depends(_from_this_site)])
def reset_journal(task: _Task, body: _Change, user: GetUserDep) -> None:
    objects = shelf_for(task.key).objects
    _lock_for_change(task, body)
    task.forget()
    task.audit("managed_agents_reset", user.get_name(), {})
    # The keys go first and for good, so that no pointer outlives its object.
    task.commit()
    _views.forget(task.key)
    if objects is None:
        return
    # A try that began since then would lose its own objects.
    if not _state(task, lock=True).at_rest or task.listing()[0]:
        raise settle.Refused("The journal is reset, but the task was cleared at once, so its old objects are left.")
    try:
        objects.delete_all()
    except Unavailable as error:
        raise settle.Refused(f"The journal is reset, but its objects are left. {error} Then reset it again.") from None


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


def _audited(calls: list[str]) -> dict[str, Any]:
    return {"call": calls[0]} if len(calls) == 1 else {"calls": calls[:_MOST_AUDITED], "count": len(calls)}


def _holder(asking: StoredTask, key: TaskInstanceKey) -> Holder:
    state = (task := asking.other(key)).state()
    if state is None or not state.at_rest:
        return Holder(at_rest=state is None)
    with _views.open(task, state) as (found, *_):
        return Holder(True, set(found.owed_to_ledgers))


def _try(found: view.View, number: int) -> Try:
    settle.check_readable(found)
    if one := next((one for one in found.tries if one.number == number), None):
        return one
    raise HTTPException(404, "The record has no such try. It may have been reset.")


def _lock_for_change(task: StoredTask, change: _Change) -> None:
    settle.check_at_rest(state := _state(task, lock=True))
    _check_unchanged(task.version(state), change)


def _check_unchanged(version: str, change: _Change) -> None:
    if version != change.version:
        raise settle.Refused("The task or its journal has changed since you looked, so nothing is done. Look again.")


def _joined(pieces: Iterator[str], key: TaskInstanceKey) -> Iterator[str]:
    text = io.StringIO()
    try:
        for piece in pieces:
            text.write(piece)
            if text.tell() >= _PIECE:
                yield text.getvalue()
                text = io.StringIO()
    except (Unreadable, Unavailable):
        # The status has been sent. The client sees that the end is missing, and its next request is told why.
        _views.forget(key)
    yield text.getvalue()


def _json(data: Any, status_code: int = 200) -> Response:
    # ASCII, unlike FastAPI's own JSON, so that an answer with a lone surrogate can be sent.
    return Response(json.dumps(data, separators=(",", ":")), status_code, _HEADERS, "application/json")
