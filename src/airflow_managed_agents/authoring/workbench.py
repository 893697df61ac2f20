"""All the scripts that a model writes in one run: their order, their budget, and what the model is told of each."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal, cast

from pydantic_ai import ModelRetry, RunContext
from pydantic_ai.models import Model

from airflow_managed_agents.authoring.corrections import Corrections
from airflow_managed_agents.authoring.gate import NO_OTHER, Gate, hidden_character
from airflow_managed_agents.authoring.helpers import Helper
from airflow_managed_agents.authoring.job import Job
from airflow_managed_agents.authoring.memory import Memory
from airflow_managed_agents.authoring.report import Report, listed
from airflow_managed_agents.authoring.settings import Settings
from airflow_managed_agents.authoring.transcripts import Transcripts
from airflow_managed_agents.engine.run import Host, Run, open_run
from airflow_managed_agents.exceptions import ScriptError, TransientAgentError
from airflow_managed_agents.masking import masked
from airflow_managed_agents.options import Options, WorkflowTool
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.identity import digest
from airflow_managed_agents.script.source import MAX_SCRIPT_BYTES
from airflow_managed_agents.text import WITHHELD, Quoting, composed, one_line
from airflow_managed_agents.tools.agent import AgentOptions
from airflow_managed_agents.tools.catalog import Catalog
from airflow_managed_agents.values import well_formed

#: No model reads it: the dialogue ends before its next turn, and a waking comes to the same tool call.
_DEFERRING = {"status": "deferred"}


class Workbench:
    """Made by :func:`open_workbench`. Its methods are called one at a time, in the order of the model's tool calls."""

    def __init__(self, run: Run, host: Host, memory: Memory, gate: Gate | None, helpers: AgentOptions) -> None:
        self.run, self.memory, self._helper_options, self._end_run = run.scope, memory, helpers, run.end
        self.lookups = run.lookups
        self._corrections, self._transcripts = Corrections(), Transcripts(run.scope)
        self._host, self._gate = host, gate
        self._jobs: list[Job] = []
        self._tasks: dict[Job, asyncio.Task[None]] = {}
        self._readings = 0
        #: After a waking, the dialogue is gone over in silence until it comes to what it was waiting for.
        self._is_recap = bool(run.scope.waking.turns)
        #: The scripts in the background whose end the model has not been told of.
        self.unread: set[int] = set()
        #: The model's turn in which it last wrote a script.
        self.last_writing_turn = 0
        self.last_error: str | None = None
        #: How many scripts of earlier tries will be sent back to the model once more.
        self.earlier_failures = sum(stored["status"] in ("refused", "failed") for stored in memory.under("script/"))

    async def submit(self, code: str, helpers: Sequence[Helper], background: bool, turn: int) -> dict[str, Any]:
        """Check and run a script, and return what the model is told. Raises ``ModelRetry`` for a correction."""
        self.raise_failure()
        if self.is_deferring:
            return _DEFERRING
        self._is_recap &= turn <= self.run.waking.turns
        # What is logged and approved is masked, and exactly that runs.
        code = masked(well_formed(code)).replace("\r\n", "\n")
        number, self.last_writing_turn = len(self._jobs) + 1, turn
        lineage = self._corrections.choose(number, code, turn)
        job = Job(self.run, number, code, masked(list(helpers)), lineage, background, turn)
        self._jobs.append(job)
        if not self._is_recap:
            self._show_source(job)
        verdict = await self._admit(job)
        if verdict == "waits":
            return {"status": "waiting for a person's approval"}
        if verdict == "runs":
            lineage.taken = True
            if background:
                if job.report is None:
                    self._tasks[job] = task = asyncio.create_task(self._execute(job))
                    self.run.lull.count_in(task)
                self.unread.add(number)
                return {"id": number, "status": "running"}
            if job.report is None:
                self._is_recap = False
                await self._execute(job)
            if self.is_deferring:
                return _DEFERRING
            self._reported(job, turn)
        assert job.report is not None
        if verdict != "barred" and job.report.status in ("refused", "failed"):
            self.last_error = job.report.error
            raise ModelRetry(job.report.correction())
        return job.report.reply(self.run.budget.calls_left)

    async def status(self, number: int, wait: bool, turn: int) -> dict[str, Any]:
        if self.is_deferring:
            return _DEFERRING
        if not 1 <= number <= len(self._jobs):
            raise ModelRetry(f"No script has the id {number}. The ids so far are 1 to {len(self._jobs)}.")
        job = self._jobs[number - 1]
        self._readings += 1
        name = f"status/{self._readings}/{number}"
        if (reply := self.memory.get(name)) is None:
            self._is_recap = False
            while wait and job in self._tasks and not self._tasks[job].done():
                self.raise_failure()
                running = [task for task in self._tasks.values() if not task.done()]
                with self.run.lull.waiting():
                    await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            self.raise_failure()
            if self.is_deferring:
                return _DEFERRING
            reply = {"id": number, "status": "running", "finished_calls": listed(job.finished_calls())}
            if report := job.report:
                reply |= {"status": report.status, "finished_calls": listed(report.calls)}
                reply |= report.reply(self.run.budget.calls_left)
            await self.memory.keep(name, reply)
        if reply["status"] != "running" and number in self.unread:
            self.unread.remove(number)
            self._reported(job, turn)
        return dict(reply)

    @property
    def is_deferring(self) -> bool:
        return self.run.lull.outcome is not None

    def raise_failure(self) -> None:
        """Raise what ended a script in the background, if that is for Airflow and not for the model."""
        for task in self._tasks.values():
            if task.done() and not task.cancelled():
                task.result()

    async def _admit(self, job: Job) -> Literal["runs", "waits", "refused", "barred"]:
        """Decide on a script, and give it an report if it has one without running. No correction lifts a bar."""
        gate = self._gate
        approved = gate is not None and gate.is_approved(job.code, job.helpers)
        if gate and gate.closed:
            job.report = Report(status="refused", error=NO_OTHER)
        elif gate and (problem := hidden_character(job.code, job.helpers)):
            job.report = Report(status="refused", error=problem)
        elif (stored := self.memory.get(_name(job))) and (gate is None or approved):
            self._recall(job, Report.restored(stored))
        else:
            await job.check(self._corrections, self._transcripts, self._helper_options)
            if job.report and not approved:
                await self.memory.keep(_name(job), job.report.stored())
        barred = gate is not None and gate.closed
        if job.report is None or job.report.status != "refused":
            if gate is None or gate.admit(job.code, job.helpers):
                return "runs"
            if gate.waiting:
                return "waits"
            job.report, barred = Report(status="refused", error=NO_OTHER), True
        if approved:
            raise _unmendable(job.report)
        if not self._is_recap:
            job.record(f"refused-{job.number}", "halted")
            self._tell_ending(job, job.report)
        return "barred" if barred else "refused"

    def _recall(self, job: Job, report: Report) -> None:
        job.report = report
        self.run.budget.calls.update(report.spent)
        if self._is_recap:
            return
        self.run.budget.tokens += sum(c.input_tokens + c.output_tokens for c in report.calls if not c.inherited)
        if report.status != "refused":
            self.run.bus.tell(f"Script {job.number} ended in an earlier try, so its outcome is replayed.")
            # A script that "raised" reopens its caught failures, which its correction may have caught again since.
            ending: Literal["returned", "halted"] = "returned" if report.status == "succeeded" else "halted"
            job.record(job.lineage.scope, ending, [call for call in report.calls if not call.inherited])
            self._tell_ending(job, report)

    async def _execute(self, job: Job) -> None:
        if (report := await job.execute()) is None:
            return
        self._tell_ending(job, report)
        if self._gate and report.status == "failed":
            raise _unmendable(report)
        self.memory.rest_on({call.tool for call in report.calls})
        await self.memory.keep(_name(job), report.stored())
        job.report = report

    def _reported(self, job: Job, turn: int) -> None:
        assert job.report is not None
        self._corrections.ended(job.lineage, job.code, job.report, turn)
        if job.report.status == "succeeded":
            self._transcripts.extend(job.lineage.scope, job.report.calls)

    def _show_source(self, job: Job) -> None:
        self.run.bus.tell(f"The model wrote {job.name}:")
        lines = [
            f"# {helper['name']} is an agent with instructions={helper['instructions']!r}" for helper in job.helpers
        ]
        lines += job.code[:MAX_SCRIPT_BYTES].split("\n")
        if self._host.private:  # A model copies the prompt's data into its script.
            lines = [WITHHELD]
        # One record, so that it can be copied whole. Indented, so that no line of it can pass for the log's own.
        self._host.logger.info("%s", "\n".join(f"    {one_line(line, len(line))}" for line in lines))

    def _tell_ending(self, job: Job, report: Report) -> None:
        if report.status == "succeeded":
            self.run.bus.tell(f"Script {job.number} succeeded.")
        else:
            verdict = {"refused": "was refused", "failed": "failed", "over_budget": "met the budget"}[report.status]
            error = Quoting(" ".join(report.error.split()))
            self.run.bus.tell(composed(f"Script {job.number} {verdict}: ", error), warning=True)

    async def pause(self) -> None:
        """End the run as one that goes on when a person has approved its script."""
        self.run.bus.tell("The script passed the check, and waits for a person's approval.")
        await self.run.bus.commit()
        await self._end_run(ev.RunEnded(outcome="paused", retryable=True))

    async def finish(self) -> None:
        """Wait for the scripts in the background, so that none of their failures goes unnoticed."""
        if self._tasks:
            with self.run.lull.waiting():
                await asyncio.wait(self._tasks.values(), return_when=asyncio.FIRST_EXCEPTION)
        self.raise_failure()
        for number in () if self.is_deferring else sorted(self.unread):
            text = f"The model concluded without reading the result of script {number}."
            self.run.bus.tell(text, warning=True)

    async def abandon(self, error: BaseException) -> None:
        if not self._tasks:
            return
        try:
            if isinstance(error, Exception) and self.run.policy.durable:  # The calls in flight finish and are stored.
                self.run.dispatcher.close(TransientAgentError("The run has ended."))
                await asyncio.wait(self._tasks.values())
        finally:
            for task in self._tasks.values():
                task.cancel()
            await asyncio.gather(*self._tasks.values(), return_exceptions=True)


def _name(job: Job) -> str:
    return f"script/{job.number}/{digest(job.code, job.helpers, job.background)}"


def _unmendable(report: Report) -> ScriptError:
    return ScriptError(f"{report.error}\nThis is the script that was approved, and no other may run in this task.")


@asynccontextmanager
async def open_workbench(
    entries: Sequence[WorkflowTool],
    options: Options,
    settings: Settings,
    host: Host,
    ctx: RunContext[Any],
    *,
    task: str = "",
    gate: Gate | None = None,
) -> AsyncIterator[Workbench]:
    """
    Open a run for a model's scripts. It ends with none of them still going.

    :param ctx: The model's own run.
    :param task: Identifies what the model is asked to do.
    """
    helpers = AgentOptions(
        deps=ctx.deps,
        model=cast(Model, ctx.model),
        usage_limits=settings.sub_agent_usage_limits,
        total_usage=ctx.usage if settings.forward_usage else None,
    )
    agents = helpers if settings.inherit_model else replace(helpers, model=None)
    # No person has chosen what a model's script prints.
    host = replace(host, logs_prints=not host.private, shows_secrets=False)
    async with open_run(entries, options, host, partial(Catalog, ctx=ctx, agents=agents)) as run:
        workbench = Workbench(run, host, Memory(run.scope, task), gate, helpers)
        try:
            yield workbench
            await workbench.finish()
        except BaseException as error:
            await workbench.abandon(error)
            raise
