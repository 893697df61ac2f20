"""The same life for a table's task. Each block of a program is a row, so an edit adds, removes or moves one too."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

from airflow_managed_agents.engine.outcome import Deferring
from airflow_managed_agents.engine.run import open_run
from airflow_managed_agents.engine.table.job import TableJob
from airflow_managed_agents.engine.table.run import TableRun
from airflow_managed_agents.script.source import Script
from tests.simulation.audit import WRONG_RESULT, Violation
from tests.simulation.scenario import Scenario
from tests.simulation.scripts import ACTING


def keyed(program):
    for block in program.blocks:
        if block.kind in ACTING and not block.keys:
            program = program.with_keys(block.name, "a:")
    return program


class TableScenario(Scenario):
    """Tables, with a row for each block."""

    flag = "--table"

    def __init__(self, seed):
        super().__init__(seed)
        self._model = None
        self._program = self._agreed = keyed(self._program)

    def _edit(self, what, program):
        super()._edit(what, keyed(program))

    async def _play(self, program, entries, host):
        rows = [{"block": block.name} for block in program.blocks]
        # Only its definitions are kept. A row runs its own block.
        head, _, value = program.source_of([program.blocks], "").rpartition("x = brief(await")
        blocks = ", ".join(f"{block.name!r}: {block.name}" for block in program.blocks)
        source = f"{head}x = await {{{blocks}}}[row['block']](x)\n{value.partition(chr(10))[2]} | row"
        with tempfile.TemporaryDirectory() as folder:
            results, failures = Path(folder, "results.jsonl"), Path(folder, "failures.jsonl")
            job = TableJob(rows=rows, result_path=results, max_calls=1000, max_failures=self._options.max_failures)
            job = job if self._acts else replace(job, failure_path=failures)
            async with open_run(entries, self._options, host, keeping="none") as run:
                if isinstance(outcome := await TableRun(job).run(run, Script.from_text(source), {}), Deferring):
                    return outcome
            return self._as_one_log(rows, lines(results), lines(failures))

    def _as_one_log(self, rows, results, failures):
        failed = {row["block"] for row in failures}
        if [row["block"] for row in results] != [row["block"] for row in rows if row["block"] not in failed]:
            raise Violation(WRONG_RESULT, f"the rows of {rows} are not each in one file, in order")
        if failures:  # Their answers are in no result.
            self._owed.clear()
        self.tally.update(rows=len(rows), failed=len(failures))
        for row in results:
            for entry in row["calls"]:
                entry["conversation"] = entry.get("conversation") and f"{row['block']}/{entry['conversation']}"
        return {name: [each for row in results for each in row[name]] for name in ("calls", "naps")}


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
