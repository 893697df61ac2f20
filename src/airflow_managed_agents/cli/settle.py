"""``managed-agents settle``."""

import click

from airflow_managed_agents.cli.rest import RemoteTask
from airflow_managed_agents.cli.served import journal_of
from airflow_managed_agents.cli.task_options import task_options
from airflow_managed_agents.inspection.settle import ONE_ANSWER, Action, parse_json
from airflow_managed_agents.text import counted, one_line

_DONE = {
    "answer": "settled: the script will get your answer, and nothing is sent",
    "resend": "settled: the next try may send {it} once more",
    "release": "released: the journal keeps {them}, and lets new at-most-once calls go",
    "fail": (
        "given up: no try will send {them}. The script gets AgentFailed (gave_up) for {it}, which it must catch, and "
        "which max_failures counts. --resend undoes this"
    ),
}


@click.command()
@task_options()
@click.option(
    "--call",
    "calls",
    required=True,
    multiple=True,
    metavar="ID",
    help="A call's id, from the task's error or from `show`. Repeat it for several.",
)
@click.option("--answer", metavar="TEXT", help="It happened: give the script this answer. For one call only.")
@click.option("--answer-json", metavar="JSON", help="The same, for a tool that is not a managed agent.")
@click.option("--resend", is_flag=True, help="It did not happen: allow one more send. This also undoes --fail.")
@click.option("--fail", is_flag=True, help="It failed or did not happen: never send it, and raise AgentFailed.")
@click.option("--release", is_flag=True, help="The script no longer makes this call: let new ones go.")
def settle(
    task: RemoteTask,
    calls: tuple[str, ...],
    answer: str | None,
    answer_json: str | None,
    resend: bool,
    fail: bool,
    release: bool,
) -> None:
    """
    Say what became of an at-most-once call whose outcome is unknown, or give up on a call that keeps failing.

    For an unknown outcome, look in the system that the agent changes first. An answer is stored as you give it, with
    no secret masking. Of several calls, either all are settled or none is.
    """
    if (answer is not None) + (answer_json is not None) + resend + fail + release != 1:
        raise click.UsageError("Give exactly one of --answer, --answer-json, --resend, --fail and --release.")
    action: Action = "resend" if resend else "fail" if fail else "release" if release else "answer"
    number = len(set(calls))
    if action == "answer" and number > 1:
        raise click.UsageError(ONE_ANSWER)
    value = answer if answer_json is None else parse_json(answer_json)

    journal = journal_of(task)
    left_alone = journal.settle(calls, action, value)
    subject = f"Call {calls[0]} is" if number == 1 else f"{number:,} calls are"
    it, them = ("it", "it") if number == 1 else ("each", "them")
    click.echo(f"{subject} {_DONE[action].format(it=it, them=them)}.")
    if not left_alone:
        click.echo(f"The task was cleared meanwhile. If that try stops on {them} again, clear the task once more.")
        return
    after = journal.waiting()
    if left := after["unknown"]:
        click.echo(f"The outcome of {counted(len(left), 'more call')} is unknown. See: {task.key.command('show')}")
    else:
        summary = after["next_try"]["summary"] if after["next_try"] else ""
        click.echo(f"Clear the task in Airflow to go on. {one_line(summary, len(summary))}".strip())
