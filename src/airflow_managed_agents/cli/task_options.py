"""The options that name a task instance and the Airflow that has it."""

import functools
import re
from collections.abc import Callable
from contextlib import closing
from typing import Any

import click
import httpx

from airflow_managed_agents.cli.rest import Api, RemoteTask
from airflow_managed_agents.inspection.settle import Refused
from airflow_managed_agents.journal.store import TaskInstanceKey

_URL, _TOKEN = "MANAGED_AGENTS_URL", "MANAGED_AGENTS_TOKEN"
_Command = Callable[..., None]


def task_options(*, needs_task: bool = True) -> Callable[[_Command], _Command]:
    """Add the options, and call the command with the ``RemoteTask`` that they name. With no task, its id is empty."""
    return functools.partial(_with_options, needs_task=needs_task)


def server_options(command: _Command) -> _Command:
    """Add ``url`` and ``token``, for :func:`api_at`."""
    url = click.option(
        "--url", envvar=_URL, show_envvar=True, help="Airflow's address. By default, its [api] base_url."
    )
    token = click.option(
        "--token", envvar=[_TOKEN, "AIRFLOW_CLI_TOKEN"], show_envvar=True, help="Your Airflow API token."
    )
    return url(token(command))


def api_at(url: str | None, token: str | None) -> Api:
    return Api(_checked_url(url or _configured_url()), _checked_token(token))


def _with_options(command: _Command, needs_task: bool) -> _Command:
    @click.option("--dag", required=True, metavar="DAG_ID", help="The Dag's id.")
    @click.option("--run", required=True, metavar="RUN_ID", help="The Dag run's id.")
    @click.option("--task", required=needs_task, metavar="TASK_ID", help="The task's id.")
    @click.option("--map-index", type=click.IntRange(min=-1), default=-1, metavar="N", help="For a mapped task.")
    @server_options
    @functools.wraps(command)
    def connected(
        dag: str, run: str, task: str | None, map_index: int, url: str | None, token: str | None, **rest: Any
    ) -> None:
        if "" in (dag, run, task):
            raise click.UsageError("--dag, --run and --task cannot be empty.")
        if task is None and map_index >= 0:
            raise click.UsageError("--map-index needs --task.")
        key = TaskInstanceKey(dag, run, task or "", map_index)
        with closing(api_at(url, token)) as api:
            try:
                command(RemoteTask(api, key), **rest)
            except Refused as refusal:
                raise click.ClickException(str(refusal)) from None

    return connected


def _configured_url() -> str:
    from airflow.configuration import conf

    if url := conf.get("api", "base_url", fallback=None):
        return url
    raise click.UsageError(f"Give Airflow's address in --url or {_URL}: [api] base_url is not set on this machine.")


def _checked_url(url: str) -> str:
    try:
        parsed = httpx.URL(url)
        if parsed.scheme in ("http", "https") and parsed.host:
            return url
    except httpx.InvalidURL:
        pass
    raise click.UsageError(f"Airflow's address must be a URL such as https://airflow.example.com, not {url!r}.")


def _checked_token(token: str | None) -> str:
    if not (token := (token or "").strip()):
        raise click.UsageError(
            f"Give your Airflow API token in {_TOKEN} or --token. To get one, POST your username and password as "
            "JSON to /auth/token at Airflow's address."
        )
    if not re.fullmatch(r"[!-~]+", token):
        raise click.UsageError("The token holds a space or another character that no token has. Copy it again.")
    return token
