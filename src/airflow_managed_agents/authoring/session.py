"""All the scripts that a model writes in one run: their order, their budget, and what the model is told of each."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal, cast

from pydantic_ai import ModelRetry, RunContext
from pydantic_ai.models import Model

from airflow_managed_agents.authoring.conversations import Conversations
from airflow_managed_agents.authoring.corrections import Corrections
from airflow_managed_agents.authoring.gate import NO_OTHER, Gate, hidden_character
from airflow_managed_agents.authoring.helpers import Helper
from airflow_managed_agents.authoring.job import Job
from airflow_managed_agents.authoring.memory import Memory
from airflow_managed_agents.authoring.outcome import Outcome, listed
from airflow_managed_agents.authoring.script_log import log_outcome, log_recalled, log_source
from airflow_managed_agents.authoring.settings import Settings
from airflow_managed_agents.exceptions import TransientAgentError
from airflow_managed_agents.toolsets.common_ai import mask_secrets
from airflow_managed_agents.workflow import events as ev
from airflow_managed_agents.workflow.catalog import Catalog
from airflow_managed_agents.workflow.errors import ScriptError
from airflow_managed_agents.workflow.local_tools import AgentOptions
from airflow_managed_agents.workflow.options import Options, WorkflowTool
from airflow_managed_agents.workflow.plain import well_formed
from airflow_managed_agents.workflow.replay import digest
from airflow_managed_agents.workflow.report import Logger
from airflow_managed_agents.workflow.run import Host, Run, open_run


class Session:
    """Made by :func:`open_session`. Its methods are called one at a time, in the order of the model's tool calls."""

    def __init__(self, run: Run, logger: Logger, memory: Memory, gate: Gate | None, helpers: AgentOptions) -> None:
        self.run, self.memory, self.helper_options = run, memory, helpers
        self.corrections, self.conversations = Corrections(), Conversations(run)
        self._log, self._gate = logger, gate
        self._jobs: list[Job] = []
        self._tasks: dict[Job, asyncio.Task[None]] = {}
        self._readings = 0
        #: The scripts in the background whose end the model has not been told of.
        self.unread: set[int] = set()
        #: The model's turn in which it last wrote a script.
        self.last_writing_turn = 0
        self.last_error: str | None = None
        #: How many scripts of earlier tries will be sent back to the model once more.
        self.earlier_failures = sum(stored["status"] in ("refused", "failed") for stored in memory.under("script/"))
        run.observe(self._pass_on)

    async def submit(self, code: str, helpers: Sequence[Helper], background: bool, turn: int) -> dict[str, Any]:
        """Check and run a script, and return what the model is told. Raises ``ModelRetry`` for a correction."""
        self.raise_failure()
        # What is logged and approved is masked, and exactly that runs.
        code = mask_secrets(well_formed(code)).replace("\r\n", "\n")
        number, self.last_writing_turn = len(self._jobs) + 1, turn
        lineage = self.corrections.choose(number, code, turn)
        job = Job(self, number, code, mask_secrets(list(helpers)), lineage, background)
        self._jobs.append(job)
        log_source(self.run, self._log, job)
        verdict = await self._admit(job)
        if verdict == "waits":
            return {"status": "waiting for a person's approval"}
        if verdict == "runs":
            lineage.taken = True
            if background:
                if job.outcome is None:
                    self._tasks[job] = asyncio.create_task(self._execute(job))
                self.unread.add(number)
                return {"id": number, "status": "running"}
            if job.outcome is None:
                await self._execute(job)
            self._report(job, turn)
        assert job.outcome is not None
        if verdict != "barred" and job.outcome.status in ("refused", "failed"):
            self.last_error = job.outcome.error
            raise ModelRetry(job.outcome.correction())
        return job.outcome.reply(self.run.budget.calls_left)

    async def status(self, number: int, wait: bool, turn: int) -> dict[str, Any]:
        if not 1 <= number <= len(self._jobs):
            raise ModelRetry(f"No script has the id {number}. The ids so far are 1 to {len(self._jobs)}.")
        job = self._jobs[number - 1]
        self._readings += 1
        name = f"status/{self._readings}/{number}"
        if (reply := self.memory.get(name)) is None:
            while wait and job in self._tasks and not self._tasks[job].done():
                self.raise_failure()
                running = [task for task in self._tasks.values() if not task.done()]
                await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            self.raise_failure()
            reply = {"id": number, "status": "running", "finished_calls": listed(job.finished_calls())}
            if outcome := job.outcome:
                reply |= {"status": outcome.status, "finished_calls": listed(outcome.calls)}
                reply |= outcome.reply(self.run.budget.calls_left)
            await self.memory.keep(name, reply)
        if reply["status"] != "running" and number in self.unread:
            self.unread.remove(number)
            self._report(job, turn)
        return dict(reply)

    def raise_failure(self) -> None:
        """Raise what ended a script in the background, if that is for Airflow and not for the model."""
        for task in self._tasks.values():
            if task.done() and not task.cancelled():
                task.result()

    async def _admit(self, job: Job) -> Literal["runs", "waits", "refused", "barred"]:
        """Decide on a script, and give it an outcome if it has one without running. No correction lifts a bar."""
        gate = self._gate
        approved = gate is not None and gate.is_approved(job.code, job.helpers)
        if gate and gate.closed:
            job.outcome = Outcome(status="refused", error=NO_OTHER)
        elif gate and (problem := hidden_character(job.code, job.helpers)):
            job.outcome = Outcome(status="refused", error=problem)
        elif (stored := self.memory.get(_name(job))) and (gate is None or approved):
            self._recall(job, Outcome.restored(stored))
        else:
            await job.check()
            if job.outcome and not approved:
                await self.memory.keep(_name(job), job.outcome.stored())
        if job.outcome is None or job.outcome.status != "refused":
            if gate is None or gate.admit(job.code, job.helpers):
                return "runs"
            if gate.waiting:
                return "waits"
            job.outcome = Outcome(status="refused", error=NO_OTHER)
        if approved:
            raise _unmendable(job.outcome)
        log_outcome(self.run, job, job.outcome)
        return "barred" if job.outcome.error == NO_OTHER else "refused"

    def _recall(self, job: Job, outcome: Outcome) -> None:
        job.outcome = outcome
        self.run.budget.calls.update(outcome.spent)
        self.run.budget.tokens += sum(c.input_tokens + c.output_tokens for c in outcome.calls if not c.inherited)
        log_recalled(self.run, job, outcome)

    async def _execute(self, job: Job) -> None:
        outcome = await job.execute()
        log_outcome(self.run, job, outcome)
        if self._gate and outcome.status == "failed":
            raise _unmendable(outcome)
        self.memory.rest_on({call.tool for call in outcome.calls})
        await self.memory.keep(_name(job), outcome.stored())
        job.outcome = outcome

    def _report(self, job: Job, turn: int) -> None:
        assert job.outcome is not None
        self.corrections.report(job.lineage, job.code, job.outcome, turn)
        if job.outcome.status == "succeeded":
            self.conversations.extend(job.lineage.scope, job.outcome.calls)

    def _pass_on(self, event: ev.Event) -> None:
        for job in self._jobs:
            if job.outcome is None:
                job.notice(event)

    async def _finish(self) -> None:
        """Wait for the scripts in the background, so that none of their failures goes unnoticed."""
        if self._tasks:
            await asyncio.wait(self._tasks.values(), return_when=asyncio.FIRST_EXCEPTION)
        self.raise_failure()
        for number in sorted(self.unread):
            text = f"The model concluded without reading the result of script {number}."
            self.run.emit(ev.Notice(text=text, warning=True))

    async def _abandon(self, error: BaseException) -> None:
        if not self._tasks:
            return
        try:
            if isinstance(error, Exception) and self.run.keeps_results:  # The calls in flight finish and are stored.
                self.run.dispatcher.close(TransientAgentError("The run has ended."))
                await asyncio.wait(self._tasks.values())
        finally:
            for task in self._tasks.values():
                task.cancel()
            await asyncio.gather(*self._tasks.values(), return_exceptions=True)


def _name(job: Job) -> str:
    return f"script/{job.number}/{digest(job.code, job.helpers, job.background)}"


def _unmendable(outcome: Outcome) -> ScriptError:
    return ScriptError(f"{outcome.error}\nThis is the script that was approved, and no other may run in this task.")


@asynccontextmanager
async def open_session(
    entries: Sequence[WorkflowTool],
    options: Options,
    settings: Settings,
    host: Host,
    ctx: RunContext[Any],
    *,
    task: str = "",
    gate: Gate | None = None,
) -> AsyncIterator[Session]:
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
    async with open_run(entries, options, host, partial(Catalog, ctx=ctx, agents=agents)) as run:
        session = Session(run, host.logger, Memory(run, task), gate, helpers)
        try:
            yield session
            await session._finish()
        except BaseException as error:
            await session._abandon(error)
            raise
