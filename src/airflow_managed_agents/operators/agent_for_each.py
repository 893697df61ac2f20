"""The operator that runs a script once for each row of a table."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from airflow.sdk import Context, ObjectStoragePath
from airflow.sdk.definitions.mappedoperator import MappedOperator

from airflow_managed_agents.exceptions import WorkflowError
from airflow_managed_agents.operators.agent_workflow import AgentWorkflowOperator
from airflow_managed_agents.operators.base import BaseWorkflowOperator
from airflow_managed_agents.operators.xcom_row import expanded_over
from airflow_managed_agents.options import Options, picked
from airflow_managed_agents.script.source import Script
from airflow_managed_agents.tables.outputs import check_suffixes
from airflow_managed_agents.tables.place import PathLike, is_path, text_of
from airflow_managed_agents.tables.row_type import RowType

if TYPE_CHECKING:
    from airflow_managed_agents.engine.run import Run
    from airflow_managed_agents.engine.table.run import TableRun

__all__ = ["AgentForEachOperator"]

#: The arguments that say where a table is, and where its rows go.
PLACES = ("rows", "result_path", "failure_path")
_LIMITS = ("max_calls", "max_failures")
_BY_INSTANCE = re.compile(r"(?s)\{[{%].*(map_index|\btask\b)")


class BaseTableOperator(BaseWorkflowOperator):
    """``AgentForEachOperator`` describes the arguments."""

    _journal_keeping = "none"
    _table_run: "TableRun | None" = None
    _shared_files: Sequence[str] = ()

    def __init__(
        self,
        *,
        rows: Any,
        result_path: PathLike,
        failure_path: PathLike | None = None,
        row_type: type[Any] | None = None,
        encoding: str = "utf-8",
        max_calls: int | Literal["auto"] = "auto",
        max_failures: float | Literal["auto"] | None = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(max_calls=max_calls, max_failures=max_failures, **kwargs)  # type: ignore[arg-type]
        self.rows = _renderable(rows)
        self.result_path = _renderable(result_path)
        self.failure_path = _renderable(failure_path)
        self.row_type = row_type
        self.encoding = encoding
        check_table(vars(self))

    @classmethod
    def partial(cls, **kwargs: Any) -> Any:
        check_table(kwargs)
        return super().partial(**kwargs)

    def _options(self) -> Options:
        given = {name: value for name, value in vars(self).items() if name not in _LIMITS or value != "auto"}
        return picked(Options, given).check_for(durable=self.durable)

    async def _play(self, run: "Run", script: Script, inputs: Mapping[str, Any]) -> Any:
        from airflow_managed_agents.engine.table.job import TableJob
        from airflow_managed_agents.engine.table.run import TableRun

        if self._shared_files:
            raise WorkflowError(overwriting(self._shared_files))
        row_type = self.row_type and RowType(self.row_type)
        self._table_run = TableRun(picked(TableJob, vars(self) | {"row_type": row_type}))
        return await self._table_run.run(run, script, inputs)

    def _before_rendering(self, context: Context) -> None:
        map_index, dag = getattr(context.get("ti"), "map_index", None), self.get_dag()
        if dag and map_index is not None and map_index >= 0:
            self._shared_files = shared_files(dag.task_dict[self.task_id], vars(self))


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


def check_table(arguments: Mapping[str, Any]) -> None:
    """Raise what is wrong with those of a table's arguments that are known."""
    if arguments.get("result_path", "") is None:
        raise TypeError("result_path is missing. Give the file that the results go to.")
    check_suffixes(arguments.get("result_path"), arguments.get("failure_path"))
    if arguments.get("row_type") is not None:
        RowType(arguments["row_type"])


def shared_files(task: Any, unrendered: Mapping[str, Any]) -> list[str]:
    """The arguments that name one file for all instances of a task that is mapped, or in a mapped group."""
    over = expanded_over(task) if isinstance(task, MappedOperator) else {}
    fixed = {**getattr(task, "partial_kwargs", {}), **getattr(task, "partial_kwargs", {}).get("op_kwargs", {})}
    in_mapped_group = task.get_closest_mapped_task_group() is not None
    shared = []
    for name in PLACES[1:]:
        if (value := unrendered.get(name)) is None:
            continue
        if name in over if isinstance(over, Mapping) else value != _renderable(fixed.get(name)):
            continue
        if not (_BY_INSTANCE.search(text_of(value)) if is_path(value) else in_mapped_group):
            shared.append(name)
    return shared


def overwriting(names: Sequence[str]) -> str:
    return (
        f"Every instance of this mapped task has the same {' and '.join(names)}, so each would overwrite the others' "
        "rows. Put {{ ti.map_index }} into the path, or give each its own with expand_kwargs."
    )


def _renderable(value: Any) -> Any:
    """Airflow takes anything with a ``resolve`` method for an XCom, and so would call a ``pathlib.Path``'s."""
    if isinstance(value, list | tuple) and value and is_path(value[0]):
        return [_renderable(path) for path in value]
    return os.fspath(value) if isinstance(value, os.PathLike) and not isinstance(value, ObjectStoragePath) else value
