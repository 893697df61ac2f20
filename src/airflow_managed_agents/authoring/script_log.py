"""Puts each script that a model wrote, and how it ended, in the log and the run record."""

from typing import Literal

from airflow_managed_agents.authoring.job import Job
from airflow_managed_agents.authoring.outcome import Outcome
from airflow_managed_agents.text import one_line
from airflow_managed_agents.workflow import events as ev
from airflow_managed_agents.workflow.report import Logger
from airflow_managed_agents.workflow.run import Run
from airflow_managed_agents.workflow.script import MAX_SCRIPT_BYTES


def log_source(run: Run, logger: Logger, job: Job) -> None:
    run.emit(ev.Notice(text=f"The model wrote {job.name}:"))
    lines = [f"# {helper['name']} is an agent with instructions={helper['instructions']!r}" for helper in job.helpers]
    lines += job.code[:MAX_SCRIPT_BYTES].split("\n")
    # One record, so that it can be copied whole. Indented, so that no line of it can pass for the log's own.
    logger.info("%s", "\n".join(f"    {one_line(line, len(line))}" for line in lines))


def log_outcome(run: Run, job: Job, outcome: Outcome) -> None:
    if outcome.status == "refused":
        _record(run, job, f"refused-{job.number}", "halted")
    if outcome.status == "succeeded":
        run.emit(ev.Notice(text=f"Script {job.number} succeeded."))
    else:
        verdict = {"refused": "was refused", "failed": "failed", "over_budget": "met the budget"}[outcome.status]
        run.emit(ev.Notice(text=f"Script {job.number} {verdict}: {' '.join(outcome.error.split())}", warning=True))


def log_recalled(run: Run, job: Job, outcome: Outcome) -> None:
    """Account for a script that ended in an earlier try as if it had run again, with every call replayed."""
    if outcome.status == "refused":
        return
    run.emit(ev.Notice(text=f"Script {job.number} ended in an earlier try, so its outcome is replayed."))
    replays: list[ev.Event] = []
    for call in (call for call in outcome.calls if not call.inherited):
        number = run.next_number()
        replay = ev.CallReplayed(call=call.call, number=number, tool=call.tool, seconds=call.seconds)
        replay.input_tokens, replay.output_tokens = call.input_tokens, call.output_tokens
        if call.error:
            replay.outcome = "failed" if call.error.startswith(("crashed:", "timeout:")) else "rejected"
        replays += [ev.CallQueued(call=call.call, number=number, tool=call.tool), replay]
    # Never "raised": that would have the failures that its correction has since caught sent again.
    _record(run, job, job.lineage.scope, "returned" if outcome.status == "succeeded" else "halted", *replays)
    log_outcome(run, job, outcome)


def _record(run: Run, job: Job, scope: str, ending: Literal["returned", "halted"], *between: ev.Event) -> None:
    started = ev.ScriptStarted(scope=scope, source=job.code[:MAX_SCRIPT_BYTES], filename=job.name)
    for event in (started, *between, ev.ScriptEnded(scope=scope, outcome=ending)):
        run.emit(event)
