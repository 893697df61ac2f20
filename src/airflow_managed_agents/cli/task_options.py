"""The options that name a task instance and the Airflow that has it."""

import functools
import re
from collections.abc import Callable
from contextlib import closing
from typing import Any

import click
import httpx

from airflow_managed_agents.cli.rest import RemoteTask
from airflow_managed_agents.inspection.settle import Refused
from airflow_managed_agents.journal.store import TaskInstanceKey

_URL, _TOKEN = "MANAGED_AGENTS_URL", "MANAGED_AGENTS_TOKEN"


def task_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options, and call ``command`` with the ``RemoteTask`` that they name."""

    @click.option("--dag", required=True, metavar="DAG_ID", help="The Dag's id.")
    @click.option("--run", required=True, metavar="RUN_ID", help="The Dag run's id.")
    @click.option("--task", required=True, metavar="TASK_ID", help="The task's id.")
    @click.option("--map-index", type=click.IntRange(min=-1), default=-1, metavar="N", help="For a mapped task.")
    @click.option("--url", envvar=_URL, show_envvar=True, help="Airflow's address. By default, its [api] base_url.")
    @click.option("--token", envvar=[_TOKEN, "AIRFLOW_CLI_TOKEN"], show_envvar=True, help="Your Airflow API token.")
    @functools.wraps(command)
    def connected(
        dag: str, run: str, task: str, map_index: int, url: str | None, token: str | None, **rest: Any
    ) -> None:
        if not (dag and run and task):
            raise click.UsageError("--dag, --run and --task cannot be empty.")
        url = _checked_url(url or _configured_url())
        key = TaskInstanceKey(dag, run, task, map_index)
        with closing(RemoteTask(url, _checked_token(token), key)) as remote:
            try:
                command(remote, **rest)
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
