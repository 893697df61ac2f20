"""``managed-agents reset``."""

import click

from airflow_managed_agents.cli.rest import RemoteTask
from airflow_managed_agents.cli.served import journal_of
from airflow_managed_agents.cli.task_options import task_options
from airflow_managed_agents.text import one_line


@click.command()
@task_options()
@click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")
def reset(task: RemoteTask, yes: bool) -> None:
    """
    Forget a task instance's journal, so that its next try sends every call again.

    That includes at-most-once calls, unless a ledger has their keys. Its objects are deleted too. Ledgers, and the
    task's other keys in the state store, are left alone. Remote runs go on: `cancel` them first.
    """
    journal = journal_of(task)
    if (forgets := journal.what_reset_forgets()) is None:
        click.echo("This task instance has no journal, so there is nothing to reset.")
        return
    click.echo(one_line(forgets, len(forgets)))
    if not yes:
        click.confirm("Reset the journal?", abort=True)
    journal.reset(asked=not yes)
    click.echo("The journal is reset. Clear the task in Airflow to run it afresh.")
