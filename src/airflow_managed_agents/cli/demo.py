"""``managed-agents demo``: tells what happens on the stage."""

import textwrap
import time
from importlib import metadata
from typing import TYPE_CHECKING, Any

import click
from tabulate import tabulate

if TYPE_CHECKING:
    from airflow_managed_agents.demo.stage import Stage
    from airflow_managed_agents.demo.tally import Tally

_EXTRA = ("apache-airflow-providers-amazon", "apache-airflow-providers-snowflake", "bedrock-agentcore", "trustme")

_INTRODUCTION = """\
One Airflow task reviews {claims} insurance claims at once. It asks a Snowflake Cortex agent about each,
and has an Amazon Bedrock AgentCore agent open a ticket for each unusual one. Part-way, its worker is killed.

Airflow, the sandbox and the vendors' hooks are real. The agents are local stand-ins: plain Python behind
the vendors' APIs on 127.0.0.1, with no model and no cloud account.

The Dag: {dag_file}
"""


@click.command()
@click.option("--ui", is_flag=True, help="Leave Airflow running afterwards, to look at the run in a browser.")
def demo(ui: bool) -> None:
    """
    Run a workflow that survives losing its worker, with no cloud account.

    Airflow runs on 127.0.0.1, in a temporary folder, and your own Airflow is left alone. The exit status is 1 if
    a call was paid for twice or a ticket was not opened exactly once.
    """
    _require_extra()
    from airflow_managed_agents._rig.airflow_client import LocalAirflowError
    from airflow_managed_agents.demo.claims import CLAIMS
    from airflow_managed_agents.demo.stage import DAG_FILE, staged

    click.echo(_INTRODUCTION.format(claims=len(CLAIMS), dag_file=DAG_FILE))
    click.echo("Starting Airflow in a temporary folder. This takes about half a minute...")
    try:
        with staged() as stage:
            _tell(stage)
            if ui:
                _stay(stage)
            else:
                click.echo("\nTo see the run in Airflow's UI: managed-agents demo --ui")
    except LocalAirflowError as error:
        raise click.ClickException(str(error)) from error


def _require_extra() -> None:
    for name in _EXTRA:
        try:
            metadata.distribution(name)
        except metadata.PackageNotFoundError:
            raise click.ClickException(
                f"The demo needs {name}. Install it with: pip install 'airflow-provider-managed-agents[demo]'"
            ) from None


def _tell(stage: "Stage") -> None:
    click.echo("Airflow is up, and the Dag is running...")
    pid = stage.lose_worker()
    _section("Try 1, from the task's log", "\n".join(stage.report(1)))
    lost = stage.tally().analyst
    in_flight = len(lost.before) - len(lost.finished_before)
    click.secho(f"\nKilled the worker (SIGKILL, pid {pid}) with {in_flight} calls in flight.", fg="red", bold=True)
    click.echo("Airflow retries the task...")

    stage.task.wait("success", try_number=2)
    _section("Try 2, from the task's log", "\n".join(stage.report(2)))
    result: list[dict[str, Any]] = stage.task.xcom()
    rows = [(row["claim"], row["ticket"], row["note"]) for row in result]
    _section("The result, from the task's XCom", tabulate(rows, ("claim", "ticket", "note"), missingval="-"))

    tally = stage.tally()
    _section("What the agents' servers counted", _counts(tally))
    if faults := tally.faults(result):
        raise click.ClickException("\n".join(["The counts are wrong.", *faults]))
    click.secho("\nThe retry paid for no call twice, and each ticket was opened once.", fg="green", bold=True)


def _counts(tally: "Tally") -> str:
    headers = ("agent", "calls in try 1", "replayed", "re-attached", "new in try 2", "paid again")
    rows = [
        (name, len(count.before), count.replayed, count.reattached, count.new, count.paid_again)
        for name, count in (("analyst (Cortex)", tally.analyst), ("ticket desk (AgentCore)", tally.desk))
    ]
    tickets = ", ".join(f"{number} for {claim}" for number, claim in tally.tickets.items())
    return (
        f"{tabulate(rows, headers)}\n\n"
        "Replayed: finished before the kill, and never asked again. Re-attached: in flight, and not started again.\n"
        f"Tickets at the desk: {tickets}."
    )


def _stay(stage: "Stage") -> None:
    user, password = next(iter(stage.airflow.passwords.items()))
    page = f"{stage.task.page}/plugin/managed-agents"
    _section("Airflow is still running", f"The run page: {page}\nLog in as {user}, with the password {password}")
    click.echo("\nPress Ctrl-C to stop Airflow and delete its folder.")
    try:
        while True:
            stage.airflow.check()
            time.sleep(1)
    except KeyboardInterrupt:
        click.echo("\nStopping Airflow.")


def _section(title: str, body: str) -> None:
    click.secho(f"\n{title}", bold=True)
    click.echo(textwrap.indent(body, "  "))
