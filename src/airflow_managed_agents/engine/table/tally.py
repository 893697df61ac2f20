"""What has become of a table's rows, and whether that ends the task."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from airflow_managed_agents.engine.bus import Bus
from airflow_managed_agents.engine.outcome import Failed
from airflow_managed_agents.engine.table.job import Item, Table, TableJob
from airflow_managed_agents.exceptions import AgentFailed, AgentRejected, WorkflowError
from airflow_managed_agents.inspection.account import row_name
from airflow_managed_agents.masking import masked
from airflow_managed_agents.observe.privacy import outline_of
from airflow_managed_agents.options import is_share
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.maps import Map
from airflow_managed_agents.text import Quoting, composed, counted

_LEAST_FAILURES, _SHARE_OF_FAILURES = 10, 0.05
_LONGEST_ERROR = 4000


class Tally:
    """Each method that takes a row's end returns what the task must now fail with, if anything."""

    def __init__(self, job: TableJob, table: Table, bus: Bus, new_map: Callable[[], Map[Any, Any]]) -> None:
        self._job, self._table, self._bus = job, table, bus
        #: By the row's number.
        self.results: Map[int, dict[str, Any]] = new_map()
        self.failures: Map[int, dict[str, Any]] = new_map()
        self.counts: Counter[ev.RowOutcome] = Counter()
        self.holds_secrets = False
        self._troubled = 0
        self._latest: Failed | None = None

    def finished(self, item: Item, result: dict[str, Any] | None, caught: Exception | None) -> Failed | None:
        if result is not None:
            try:
                self._table.outputs.expect([result])
            except WorkflowError as error:
                return in_row(Failed(error), item)
            self.results[item.number] = result
            self.holds_secrets = self.holds_secrets or masked(result) is not result
        self._record(item, "skipped" if result is None else "succeeded", met_failure=caught is not None)
        return self._count(item, Failed(caught)) if caught else None

    def failed(self, item: Item, failed: Failed, *, acted: bool = False) -> Failed | None:
        error, failed = failed.error, replace(failed, raised=True)
        # The type of an agent's failure is not in its text.
        kind = f"{type(error).__name__}: " * isinstance(error, AgentRejected | AgentFailed)
        text = Quoting(masked(f"{kind}{error}")[:_LONGEST_ERROR], kind + outline_of(error))
        self._record(item, "failed", error=text, where=item.where, line=failed.line)
        if acted:
            return in_row(
                failed,
                item,
                "The row had a side effect, which a run over the failure file would repeat. So it fails the task. "
                "Mend the script, catch the error or give the agent a ledger, and clear the task.",
            )
        if self._job.failure_path is None:
            return in_row(failed, item, "To write such rows to a file and go on, set failure_path.")
        self.failures[item.number] = {**item.row.given, "_error": str.__str__(text)}
        return self._count(item, failed)

    def waiting(self, item: Item) -> None:
        self._record(item, "waiting")

    def verdict(self) -> Failed | None:
        """Once every row has ended."""
        if left := len(self._table) - (self.counts.total() - self.counts["waiting"]):
            return Failed(RuntimeError(f"{counted(left, 'row')} did not come to an end, so no file is written."))
        if self._latest and self.counts["failed"] == len(self._table):
            return self._too_many(self._latest, f"Every row failed ({len(self._table):,}).")
        return None

    def summary(self) -> dict[str, Any]:
        outputs = self._table.outputs
        counts = {outcome: self.counts[outcome] for outcome in ("succeeded", "skipped", "failed")}
        paths = {"result_path": outputs.result_uri, "failure_path": outputs.failure_uri}
        return {"rows": len(self._table), **counts, **paths}

    def _record(self, item: Item, outcome: ev.RowOutcome, **details: Any) -> None:
        self.counts[outcome] += 1
        self._bus.emit(ev.RowEnded(scope=item.scope, row=item.number, outcome=outcome, **details), again=item.is_told)

    def _count(self, item: Item, failed: Failed) -> Failed | None:
        self._troubled += 1
        self._latest = in_row(failed, item)
        rows, most = len(self._table), self._job.max_failures
        if most is None:
            return None
        if isinstance(most, str):
            allowed = max(_LEAST_FAILURES, _part(_SHARE_OF_FAILURES, rows))
            words = f"max_failures, by default the larger of {_LEAST_FAILURES} and {_SHARE_OF_FAILURES:.0%},"
        else:
            allowed, words = _part(most, rows) if is_share(most) else int(most), f"max_failures={most}"
        if self._troubled <= allowed:
            return None
        count = f"{self._troubled:,} of {counted(rows, 'row')} failed or caught a failure"
        failed = self._too_many(self._latest, f"{count}, and {words} allows {allowed:,}.")
        return replace(failed, max_failures=allowed)

    @staticmethod
    def _too_many(latest: Failed, cause: str) -> Failed:
        """The latest row's error decides whether Airflow retries, as the latest call's does in a workflow."""
        latest.error.add_note(composed(f"{cause} This is the latest. No file is written."))
        return replace(latest, raised=True)


def _part(share: float, rows: int) -> int:
    return math.floor(round(share * rows, 6))  # 0.29 * 100 is a little under 29.


def in_row(failed: Failed, item: Item, *advice: str) -> Failed:
    failed.error.add_note(composed(f"In {row_name(item.number, item.where)}.", *advice, between=" "))
    return failed
