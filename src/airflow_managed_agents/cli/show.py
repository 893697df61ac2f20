"""``managed-agents show``."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import click

from airflow_managed_agents.cli.rest import RemoteTask
from airflow_managed_agents.cli.served import journal_of
from airflow_managed_agents.cli.task_options import task_options
from airflow_managed_agents.inspection.report import heading
from airflow_managed_agents.inspection.settle import Refused
from airflow_managed_agents.text import counted, one_line


@click.command()
@task_options(needs_task=False)
@click.option("--all", "every", is_flag=True, help="List every call of every try.")
@click.option("--json", "as_json", is_flag=True, help="Print everything as JSON, with prompts and answers.")
def show(task: RemoteTask, every: bool, as_json: bool) -> None:
    """
    Show a task instance's calls, what they cost, and what the next try will do.

    Without --task, list what waits to be settled in the Dag run.
    """
    if not task.key.task_id:
        _show_run(task, every, as_json)
    elif as_json:
        for text in journal_of(task).export():
            click.echo(text, nl=False)
    else:
        _print(journal_of(task).report(every))


def _show_run(run: RemoteTask, every: bool, as_json: bool) -> None:
    waiting: list[dict[str, Any]] = []
    unread: list[dict[str, Any]] = []
    instances = [(task, state) for task, state in run.started_in_run() if state != "success"]
    for task, state in instances:
        which = {**asdict(task.key), "state": state}
        try:
            found = journal_of(task).waiting(every)
        except Refused as refusal:  # One journal that cannot be read must not hide the others.
            unread.append({**which, "why": str(refusal)})
            lines = [str(refusal)]
        else:
            lines = found.pop("lines")
            waiting += [which | found] if lines else []
        if lines and not as_json:
            _print([heading(task.key, state), *lines, ""])
    if as_json:
        click.echo(json.dumps({"waiting": waiting, "unreadable": unread}, indent=2))
    elif waiting:
        click.echo(f"Something waits to be settled in {counted(len(waiting), 'task instance')}.")
    elif not unread:
        click.echo("Nothing waits to be settled in this Dag run.")
    if unread:
        raise Refused(f"The list may lack something: {counted(len(unread), 'journal')} could not be read.")


def _print(lines: Iterable[str]) -> None:
    # Whatever a line holds, no agent gets to move the cursor or start a line of its own.
    click.echo("\n".join(one_line(line, len(line)) for line in lines))
