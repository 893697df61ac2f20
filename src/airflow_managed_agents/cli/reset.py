"""``managed-agents reset``."""

import click

from airflow_managed_agents.cli.rest import RemoteTask
from airflow_managed_agents.cli.task_options import task_options
from airflow_managed_agents.inspection import view
from airflow_managed_agents.inspection.settle import Refused, check_at_rest, keys_to_reset, what_reset_forgets


@click.command()
@task_options
@click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")
def reset(task: RemoteTask, yes: bool) -> None:
    """
    Forget a task instance's journal, so that its next try sends every call again.

    That includes at-most-once calls. The task's other keys in the state store are left alone.
    """
    state = task.state()
    check_at_rest(state)
    values = task.values()
    if not (keys := keys_to_reset(values)):
        click.echo("This task instance has no journal, so there is nothing to reset.")
        return
    click.echo(what_reset_forgets(view.read(values, state)))
    if not yes:
        click.confirm("Reset the journal?", abort=True)
        if task.state() != state or task.values() != values:
            raise Refused("The task or its journal changed while you were asked, so nothing is reset. Run it again.")
    for done, key in enumerate(keys):
        try:
            task.delete(key)
        except click.ClickException as error:
            unfinished = " The reset is unfinished: run it again before you clear the task." if done else ""
            raise Refused(error.message + unfinished) from None
    click.echo("The journal is reset. Clear the task in Airflow to run it afresh.")
