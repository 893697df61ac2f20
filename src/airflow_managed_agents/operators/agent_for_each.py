"""The operator that runs a script once for each row of a table."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Literal

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowFailException

from airflow_managed_agents.exceptions import WorkflowError
from airflow_managed_agents.operators.agent_workflow import AgentWorkflowOperator
from airflow_managed_agents.operators.base import BaseWorkflowOperator, unwrapped
from airflow_managed_agents.operators.lineage import lineage_of
from airflow_managed_agents.operators.shared_files import shared_files
from airflow_managed_agents.operators.table_arguments import (
    OUTPUTS,
    PLACES,
    check_complete,
    check_given,
    checking_when_expanded,
    options_of,
)
from airflow_managed_agents.operators.xcom_row import plain_texts
from airflow_managed_agents.options import Options, picked
from airflow_managed_agents.script.source import Script
from airflow_managed_agents.tables.place import PathLike, is_path, text_of
from airflow_managed_agents.tables.row_type import RowType

if TYPE_CHECKING:
    from airflow.providers.openlineage.extractors import OperatorLineage

    from airflow_managed_agents.engine.run import Run

__all__ = ["AgentForEachOperator"]


class BaseTableOperator(BaseWorkflowOperator):
    """``AgentForEachOperator`` describes the arguments."""

    _journal_keeping = "none"

    def __init__(
        self,
        *,
        rows: Any = None,
        result_path: PathLike | None = None,
        failure_path: PathLike | None = None,
        row_type: type[Any] | None = None,
        encoding: str = "utf-8",
        max_calls: int | Literal["auto"] = "auto",
        max_failures: float | Literal["auto"] | None = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(max_calls=max_calls, max_failures=max_failures, **kwargs)  # type: ignore[arg-type]
        self.rows = rows
        self.result_path = result_path
        self.failure_path = failure_path
        self.row_type = unwrapped(row_type)
        self.encoding = encoding
        if not self._mapped_arguments:  # The run refuses an XCom's values, with no retry and without quoting them.
            check_complete(self.task_id, vars(self))

    def get_openlineage_facets_on_start(self) -> "OperatorLineage[Any, Any]":
        return lineage_of(self.rows, [self.result_path, self.failure_path])

    def _options(self) -> Options:
        return options_of(vars(self)).check_for(durable=self.durable)

    def _before_rendering(self, spared: set[int]) -> set[int]:
        for name in PLACES:
            setattr(self, name, _renderable(getattr(self, name), spared))
        # Jinja would take a cell's last line break, and in a native Dag make a number of "42".
        return spared | set(map(id, plain_texts(self.rows)))

    def _run_script(self, context: Context, script_for: Callable[..., tuple[Script, Mapping[str, Any]]]) -> Any:
        dag, map_index = self.get_dag(), getattr(context.get("ti"), "map_index", None)
        is_one_of_many = map_index is not None and map_index >= 0
        if dag and is_one_of_many and (problem := shared_files(dag.task_dict[self.task_id], context)):
            raise AirflowFailException(f"{problem} No call was made.")
        return super()._run_script(context, script_for)

    async def _play(self, run: "Run", script: Script, inputs: Mapping[str, Any]) -> Any:
        from airflow_managed_agents.engine.table.job import TableJob
        from airflow_managed_agents.engine.table.run import TableRun

        if self.result_path is None and not self._is_woken:
            raise WorkflowError("result_path is None. If it is an XCom, check that its task returns the path.")
        row_type = self.row_type and RowType(self.row_type)
        job = picked(TableJob, vars(self) | {"row_type": row_type} | self._places_at_outset())
        return await TableRun(job).run(run, script, inputs)

    def _places_at_outset(self) -> dict[str, Any]:
        """Those that a waking finds otherwise. A path that is still the same is used as it is, with its options."""
        from airflow_managed_agents.tables.source import Source

        if self._segment is None:
            return {}
        outset, places = self._segment.outset, dict[str, Any]()
        for name in OUTPUTS:
            now = getattr(self, name) and text_of(getattr(self, name))
            places |= {} if (then := outset.keep(name, lambda now=now: now)) == now else {name: then}  # type: ignore[misc]
        if outset.is_stored:
            rows = outset.recall("rows", lambda: Source(self.rows).as_data())
            places |= {} if is_path(self.rows) and rows == [text_of(self.rows)] else {"rows": rows}
            places["listed"] = outset.recall("files", lambda: Source(self.rows).listing())
        return places


class AgentForEachOperator(BaseTableOperator, AgentWorkflowOperator):
    """
    Runs a sandboxed script once for each row of a table, and writes the results to a file in the rows' order.

    The script has its row in the variable ``row``. Its value is a dict, or ``None`` to skip the row. The task's XCom
    has ``rows``, ``succeeded``, ``skipped``, ``failed``, ``result_path`` and ``failure_path``.

    :param rows: A list of dicts, an XCom, or a path or glob of JSON Lines, CSV or Parquet. Templated.
    :param result_path: A file of JSON Lines or Parquet, by its suffix. It appears when the task succeeds. Templated.
    :param failure_path: A file of JSON Lines for the rows that fail, each with an ``_error``. Without it, such a row
        fails the task. Templated.
    :param row_type: A ``TypedDict``, a pydantic model or a dataclass that each row must fit.
    :param encoding: That of a text file.
    :param max_calls: For the whole task. ``"auto"`` is 10 times the number of rows.
    :param max_failures: How many rows may fail or catch a failure, or what share of them. ``"auto"`` is the larger of
        10 and 5%.

    The other arguments are those of :class:`~airflow_managed_agents.AgentWorkflowOperator`.
    """

    template_fields: Sequence[str] = (*AgentWorkflowOperator.template_fields, *PLACES)

    @classmethod
    def partial(cls, **kwargs: Any) -> Any:
        if cls.__init__ is not AgentForEachOperator.__init__:  # A subclass may work its places out for itself.
            return super().partial(**kwargs)
        check_given(kwargs)
        return checking_when_expanded(super().partial(**kwargs))


def _renderable(value: Any, spared: set[int]) -> Any:
    """Airflow renders text and an ``ObjectStoragePath``, but no ``pathlib.Path``."""
    if id(value) in spared:
        return value
    if isinstance(value, list | tuple) and any(isinstance(item, PurePath) for item in value):
        return [_renderable(item, spared) for item in value]
    return os.fspath(value) if isinstance(value, PurePath) else value
