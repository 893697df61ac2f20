"""``managed-agents cancel``."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import click

from airflow_managed_agents.cli.rest import RemoteTask
from airflow_managed_agents.cli.served import journal_of
from airflow_managed_agents.cli.task_options import task_options
from airflow_managed_agents.cli.vendor_runs import Failed, VendorRuns
from airflow_managed_agents.inspection.runs import OpenRun
from airflow_managed_agents.inspection.settle import Refused
from airflow_managed_agents.stores import look_for_connections_everywhere
from airflow_managed_agents.text import counted, one_line
from airflow_managed_agents.threads import BlockingRunner, in_thread

_FATES = {
    "cancelled": "cancelled.",
    "too late": "it ended just before it could be cancelled, and may have completed.",
    "completed": "left alone, since it has completed.",
    "ended": "left alone, since it has ended with no answer.",
}


@click.command()
@task_options()
@click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")
def cancel(task: RemoteTask, yes: bool) -> None:
    """
    Cancel the remote runs that a task instance has left going. The task must be at rest.

    A run that has ended is left alone, for the next try to collect. Cancelling an at-most-once call leaves its outcome
    unknown. This command asks the vendors itself, so run it where the agents' connections and extras are.
    """
    journal = journal_of(task)
    if not (runs := journal.runs_to_cancel()):
        click.echo("The journal knows of no remote run that may be going, so there is nothing to cancel.")
        return
    # The journal chooses which class is built and where a connection's credentials go, so a person sees that first.
    _print(*_plan(runs))
    if not yes and any(run.recipe for run in runs):
        click.confirm("Cancel those that are still running?", abort=True)
    look_for_connections_everywhere()
    fates = BlockingRunner[dict[str, str]]().run(_cancelled(runs, journal.record_cancellation))
    _print(*(f"{run.in_words()}: {_in_words(run, fates[run.call])}" for run in runs))
    if unknown := len(journal.waiting()["unknown"]):
        _print(f"The outcome of {counted(unknown, 'call')} is unknown. See: {task.key.command('show')}")
    if failed := [run for run in runs if isinstance(fates[run.call], Failed)]:
        again = " Mend the cause, and run this again." * any(run.recipe for run in failed)
        acting = " Settle no at-most-once call while its run can still act." * any(run.at_most_once for run in failed)
        raise Refused(f"{counted(len(failed), 'run')} could not be cancelled, and may still be going.{again}{acting}")


async def _cancelled(runs: Sequence[OpenRun], record: Callable[[list[str]], None]) -> dict[str, str]:
    """Return each call's fate: one of ``_FATES``, or a ``Failed``."""
    vendors = VendorRuns()
    fates: dict[str, str] = {run.call: found for run, found in zip(runs, await vendors.poll(runs), strict=True)}
    if running := [run for run in runs if fates[run.call] == "running"]:
        await in_thread(record, [run.call for run in running])
        for run, said in zip(running, await vendors.cancel(running), strict=True):
            fates[run.call] = said if isinstance(said, Failed) else "too late" if said is False else "cancelled"
    return fates


def _plan(runs: Sequence[OpenRun]) -> Iterator[str]:
    by_agent: defaultdict[str, list[OpenRun]] = defaultdict(list)
    for run in runs:
        by_agent[_reached_through(run)].append(run)
    for how, its_runs in by_agent.items():
        yield how
        yield from (f"  {run.in_words()}" for run in its_runs)
    if once := sum(run.at_most_once and bool(run.recipe) and not run.told_to_stop for run in runs):
        yield (
            f"Cancelling an at-most-once call leaves its outcome unknown, and you must then settle it. That goes for "
            f"{counted(once, 'call')} here. A clear would collect the answer instead."
        )


def _reached_through(run: OpenRun) -> str:
    if run.recipe is None:
        return f"{run.tool} cannot be reached from outside its Dag:"
    arguments = ", ".join(f"{name}={value!r}" for name, value in run.recipe["arguments"].items() if value is not None)
    return f"{run.tool} is reached through {run.recipe['class']}({arguments}):"


def _in_words(run: OpenRun, fate: str) -> str:
    if isinstance(fate, Failed):
        return f"NOT cancelled. {fate}"
    if fate == "completed" and run.at_most_once and run.told_to_stop:
        return "it has completed all the same, so its action did happen."
    return _FATES[fate]


def _print(*lines: str) -> None:
    for line in lines:
        click.echo(one_line(line, len(line)))
