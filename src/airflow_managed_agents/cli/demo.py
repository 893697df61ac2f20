"""``managed-agents demo``: tells what happens on the stage."""

import textwrap
import time
from importlib import metadata
from typing import TYPE_CHECKING

import click
from tabulate import tabulate

from airflow_managed_agents.text import counted

if TYPE_CHECKING:
    from airflow_managed_agents.demo.stage import Stage
    from airflow_managed_agents.demo.tally import Tally

_EXTRA = ("apache-airflow-providers-amazon", "apache-airflow-providers-snowflake", "bedrock-agentcore", "trustme")

_INTRODUCTION = """\
One Airflow task reviews a CSV file of {claims} insurance claims. It asks a Snowflake Cortex agent about each,
and has an Amazon Bedrock AgentCore agent open a ticket for each unusual one. Three things go wrong:

  - The Cortex agent takes only {quota} claims at once and refuses the rest. The Dag is not told of that quota.
  - One claim has no amount, so the agent cannot review it.
  - Part-way, the task's worker is killed.

Airflow, the sandbox and the vendors' hooks are real. The agents are local stand-ins: plain Python behind
the vendors' APIs on 127.0.0.1, with no model and no cloud account.

The Dag: {dag_file}
"""


@click.command()
@click.option("--ui", is_flag=True, help="Leave Airflow running afterwards, to look at the run in a browser.")
def demo(ui: bool) -> None:
    """
    Run a table job that survives losing its worker, with no cloud account.

    Airflow runs on 127.0.0.1, in a temporary folder, and your own Airflow is left alone. The exit status is 1 if
    a call was paid for twice, a ticket was not opened exactly once or a row was lost.
    """
    _require_extra()
    from airflow_managed_agents._rig.airflow_client import LocalAirflowError
    from airflow_managed_agents.demo.claims import CLAIMS
    from airflow_managed_agents.demo.stage import DAG_FILE, QUOTA, staged

    click.echo(_INTRODUCTION.format(claims=len(CLAIMS), quota=QUOTA, dag_file=DAG_FILE))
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
    _section("Try 1, from the task's log", "\n".join(_with_one_refusal(stage.report(1))))
    lost = stage.tally().analyst
    in_flight = counted(len(lost.before) - len(lost.finished_before), "call")
    click.secho(f"\nKilled the worker (SIGKILL, pid {pid}) with {in_flight} in flight.", fg="red", bold=True)
    click.echo("Airflow retries the task...")

    stage.task.wait("success", try_number=2)
    _section("Try 2, from the task's log", "\n".join(stage.report(2)))
    results, failures = stage.rows("reviewed.jsonl"), stage.rows("failed.jsonl")
    _section("The results, from reviewed.jsonl", tabulate(results, "keys", missingval="-"))
    briefly = [row | {"_error": row["_error"].partition("\n")[0]} for row in failures]
    _section("The failed rows, from failed.jsonl", tabulate(briefly, "keys"))

    tally = stage.tally()
    _section("What the agents' servers counted", _counts(tally))
    if faults := tally.faults(results, failures):
        raise click.ClickException("\n".join(["The counts are wrong.", *faults]))
    verdict = "Each claim is in one of the two files, no call was paid for twice, and each ticket was opened once."
    click.secho(f"\n{verdict}", fg="green", bold=True)


def _with_one_refusal(lines: list[str]) -> list[str]:
    """The log has a line for each request that the quota refused, and they would bury the rest."""
    refusals = [number for number, line in enumerate(lines) if ", throttled after " in line]
    kept = [line for number, line in enumerate(lines) if number not in refusals[1:]]
    if refusals[1:]:
        kept.insert(refusals[0] + 1, f"(The log has {counted(len(refusals) - 1, 'more line')} like that one.)")
    return kept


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
        f"Requests that the quota refused: {tally.refused}. The task slowed down and sent them again within try 1.\n"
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
