"""``managed-agents settle``."""

import time

import click

from airflow_managed_agents.cli.rest import RemoteTask
from airflow_managed_agents.cli.task_options import task_options
from airflow_managed_agents.inspection import view
from airflow_managed_agents.inspection.settle import Action, parse_json, settlement
from airflow_managed_agents.text import counted

_DONE = {
    "answer": "is settled: the script will get your answer, and nothing is sent",
    "resend": "is settled: the next try may send it once more",
    "release": "is released: it stays on record, and no longer holds back new at-most-once calls",
}


@click.command()
@task_options
@click.option("--call", required=True, metavar="ID", help="The call's id, from the task's error or from `show`.")
@click.option("--answer", metavar="TEXT", help="It happened: give the script this answer.")
@click.option("--answer-json", metavar="JSON", help="The same, for a tool that is not a managed agent.")
@click.option("--resend", is_flag=True, help="It did not happen: allow one more send.")
@click.option("--release", is_flag=True, help="The script no longer makes this call: let new ones go.")
def settle(
    task: RemoteTask, call: str, answer: str | None, answer_json: str | None, resend: bool, release: bool
) -> None:
    """
    Say what became of an at-most-once call whose outcome is unknown.

    Look in the system that the agent changes first. The answer is stored as you give it, with no secret masking.
    """
    if (answer is not None) + (answer_json is not None) + resend + release != 1:
        raise click.UsageError("Give exactly one of --answer, --answer-json, --resend and --release.")
    action: Action = "resend" if resend else "release" if release else "answer"
    value = answer if answer_json is None else parse_json(answer_json)

    state = task.state()
    parts = settlement(view.read(task.values(), state), call, action, value, by=task.user, at=time.time())
    for key, part in parts.items():
        task.keep(key, part)

    # The REST API has no transactions, so look for whoever else may have acted meanwhile.
    values = task.values()
    if any(values.get(key) != part for key, part in parts.items()):
        raise click.ClickException("Somebody changed the journal at the same moment, so this was lost. Run it again.")
    click.echo(f"Call {call} {_DONE[action]}.")
    if task.state() != state:
        click.echo("The task was cleared meanwhile. If that try stops on this call again, clear it once more.")
    elif left := view.read(values, state).unknown:
        click.echo(f"The outcome of {counted(len(left), 'more call')} is unknown. See: {task.key.command('show')}")
    else:
        click.echo("Clear the task in Airflow to go on.")
