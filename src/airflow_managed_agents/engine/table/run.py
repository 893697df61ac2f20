"""A table's run from end to end: check the script, read the rows, run each, and write the files."""

from collections.abc import Mapping
from contextlib import AsyncExitStack, closing
from dataclasses import replace
from typing import Any

from airflow_managed_agents.engine import explain
from airflow_managed_agents.engine.outcome import Deferring, Failed, Waiting, ending_of, record_holds
from airflow_managed_agents.engine.passes import Prepared, prepare
from airflow_managed_agents.engine.run import Run
from airflow_managed_agents.engine.table.job import Table, TableJob
from airflow_managed_agents.engine.table.tally import Tally
from airflow_managed_agents.engine.table.window import Window
from airflow_managed_agents.exceptions import WorkflowError
from airflow_managed_agents.journal.scratch import DiskMap
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.script.parking import Workers
from airflow_managed_agents.script.per_row import ANY_ROW, NAME_IS_TAKEN, ROW
from airflow_managed_agents.script.source import Script
from airflow_managed_agents.text import counted
from airflow_managed_agents.values import size_of

_CALLS_A_ROW = 10
#: With a second, a row that computes for long does not stop the others.
_WORKERS = 2
_LARGE_INPUTS = 10**6


class TableRun:
    """``run`` must be opened to keep none of its journal in memory."""

    def __init__(self, job: TableJob) -> None:
        self._job = job

    async def run(self, run: Run, script: Script, inputs: Mapping[str, Any]) -> dict[str, Any] | Deferring:
        """Return the task's XCom."""
        job, scope, bus, machine = self._job, run.scope, run.scope.bus, run.scope.machine
        if ROW in (*inputs, *scope.catalog.names):
            raise WorkflowError(NAME_IS_TAKEN)
        prepared = await prepare(scope, script, inputs, row=job.row_type.stub if job.row_type else ANY_ROW)
        if (size := size_of(prepared.inputs)) > _LARGE_INPUTS:
            advice = "Join what a row needs into the table instead."
            prepared.scope.recap.tell(
                f"Each row gets its own copy of {size / 1e6:,.0f} MB of inputs, which is slow. {advice}", warning=True
            )
        with closing(machine.thread()) as thread:
            table = await thread.run(Table, job, machine.disk_map())
            prepared.scope.recap.emit(ev.TableRead(rows=len(table), files=len(table.source.files)))
            scope.budget.max_calls = _CALLS_A_ROW * len(table) if job.max_calls == "auto" else job.max_calls
            tally = Tally(job, table, bus, machine.disk_map)
            outcome = await self._each_row(run, prepared, table, tally)
            if isinstance(outcome, Deferring):
                if prepared.scope.recap.is_on:
                    return outcome
                source = {"rows": await thread.run(table.source.as_data), "files": table.source.listing()}
                return replace(outcome, began_with={"inputs": prepared.inputs, **source})
            bus.emit(ending_of(outcome, scope.name, script))
            if isinstance(outcome, Waiting) and outcome.unmatched:
                record_holds(bus, scope.name, outcome)
            if outcome:
                raise explain.error_of(outcome, script, bus)
            await thread.run(table.source.check_unchanged)
            await run.lookups.finish()
            await bus.commit()  # Airflow refuses it if another worker has taken the task over.
            await thread.run(table.outputs.publish, tally.results.values(), tally.failures.values())
        self._report(run, tally, summary := tally.summary())
        return summary

    @staticmethod
    async def _each_row(
        run: Run, prepared: Prepared, table: Table, tally: Tally
    ) -> Failed | Waiting | Deferring | None:
        machine, limits = run.scope.machine, run.scope.budget.options.limits
        async with AsyncExitStack() as stack:
            sandboxes = [await stack.enter_async_context(machine.sandbox(limits)) for _ in range(_WORKERS)]
            workers = stack.enter_context(closing(Workers(sandboxes, DiskMap(resident=_WORKERS))))
            return await Window(prepared, workers, tally, run.stop_sessions).run(table.items, table.misfits)

    @staticmethod
    def _report(run: Run, tally: Tally, summary: dict[str, Any]) -> None:
        tell = run.scope.bus.tell
        tell(
            f"Wrote {counted(summary['succeeded'], 'result')} to {summary['result_path']}.",
            warning=not summary["succeeded"],
        )
        if summary["failed"]:
            tell(f"Wrote {counted(summary['failed'], 'failed row')} to {summary['failure_path']}.", warning=True)
        if tally.holds_secrets:
            tell("A result holds a secret that Airflow knows. It is written as it is.", warning=True)
