"""Runs a task of a real Dag, with fake agents and no Airflow database."""

import copy
import inspect
import os
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from airflow.sdk import XComArg
from airflow.sdk.definitions.mappedoperator import MappedOperator
from pydantic_ai import Agent
from pydantic_ai.models import Model

from airflow_managed_agents.journal.memory import MemoryStore
from airflow_managed_agents.journal.store import Store
from airflow_managed_agents.operators.agent_for_each import BaseTableOperator
from airflow_managed_agents.operators.base import BaseWorkflowOperator
from airflow_managed_agents.operators.llm_workflow import LLMWorkflowOperator
from airflow_managed_agents.operators.table_arguments import PLACES
from airflow_managed_agents.operators.xcom_row import expanded_over
from airflow_managed_agents.options import WorkflowTool
from airflow_managed_agents.replay.events import CallReplayed, Event
from airflow_managed_agents.testing._memories import in_memory
from airflow_managed_agents.testing._swap import swapped
from airflow_managed_agents.testing._table import TableStandIn
from airflow_managed_agents.testing._triggerer import over_all_segments
from airflow_managed_agents.testing.fake_agent import FakeAgent
from airflow_managed_agents.toolsets.failures import Bucket, classify_by_type


def run_task(
    task: Any,
    fakes: Sequence[FakeAgent] = (),
    *,
    inputs: Mapping[str, Any] | None = None,
    context: Mapping[str, Any] | None = None,
    expanded: Mapping[str, Any] | None = None,
    retries: int = 0,
    rows: Any = None,
    folder: str | os.PathLike[str] | None = None,
    model: Model | None = None,
) -> Any:
    """
    Run a workflow task, and return its XCom or raise its error. The Dag is left as it was.

    Each cache and ledger is replaced by an empty one in memory, which the tries share. A task that defers is woken as
    soon as a fake's run has ended or a deadline has come.

    A table's XCom also has the attributes ``results`` and ``failures``, which are the rows of its two files.

    :param task: An operator or a decorated task, mapped or not, such as ``dag.get_task("review")``.
    :param fakes: One for each agent, by tool name. Each takes on that agent's modes and ``output_type``. Tools
        that are not agents run for real.
    :param inputs: Replace the task's inputs of the same names. Those from XComs or ``expand`` must be given.
        For ``LLMWorkflowOperator`` they are its templated arguments, such as ``prompt``.
    :param context: What templates, ``when`` and parameters such as ``ds`` read.
    :param expanded: For a mapped operator, one value of each other argument that it is expanded over.
    :param retries: How often to try again after a transient failure. The tries share a journal in memory.
    :param rows: A table's rows, or the path to read them from. Needed unless the Dag writes its rows out.
    :param folder: Where a table's files go, in place of a temporary folder. The Dag's own paths are never used.
    :param model: A pydantic-ai model, such as a ``FunctionModel``, in place of the task's. No script needs approval.
    """
    tries, store = TaskTries(task, fakes, inputs, context, expanded, rows, model, folder), MemoryStore()
    for number in range(1, retries + 1):
        try:
            return tries.run(tries.entries, store, number, retries)
        except Exception as error:
            if classify_by_type(error).bucket is not Bucket.TRANSIENT:
                raise
    return tries.run(tries.entries, store, retries + 1, retries)


class TaskTries:
    """A task that can be tried any number of times. ``entries`` are its tools, with the fakes in place."""

    def __init__(
        self,
        task: Any,
        fakes: Sequence[FakeAgent],
        inputs: Mapping[str, Any] | None,
        context: Mapping[str, Any] | None,
        expanded: Mapping[str, Any] | None,
        rows: Any,
        model: Model | None,
        folder: str | os.PathLike[str] | None = None,
    ) -> None:
        task = getattr(task, "operator", task) if isinstance(task, XComArg) else task
        kind = task.operator_class if isinstance(task, MappedOperator) else type(task)
        _check_kind(task, kind, model, is_given_a_table=rows is not None or folder is not None)
        self._inputs, self._context, self._model = dict(inputs or {}), dict(context or {}), model
        self._table = TableStandIn(task, rows, folder, expanded or {}) if issubclass(kind, BaseTableOperator) else None
        #: The attribute that holds its inputs, unless each is an attribute itself.
        self._field = "op_kwargs" if hasattr(task, "python_callable") else None if model else "inputs"
        if isinstance(task, MappedOperator):
            task = _unmapped(task, self._field, self._inputs, dict(expanded or {}))
        self._task = task
        self._own = _own_inputs(task, self._field, self._inputs)
        #: The calls that the latest try replayed. A table's journal has only their number.
        self.replayed: set[str] = set()
        self.durable: bool = task.durable
        #: ``None`` if the task cannot defer.
        self.defer_after: float | None = task.defer_after if task.deferrable else None
        self.entries = in_memory(swapped(task._entries(), fakes))

    def run(self, entries: Sequence[WorkflowTool], store: Store, try_number: int, max_tries: int) -> Any:
        task = self._task.prepare_for_execution()
        task.defer_after = self.defer_after or 0
        task.retries = max_tries  # More tries than the task allows would be read as a clear.
        ti = SimpleNamespace(
            dag_id=task.dag_id,
            run_id="test",
            task_id=task.task_id,
            map_index=-1,
            try_number=try_number,
            max_tries=max_tries,
        )
        context = {"params": task.params.dump(), "run_id": ti.run_id, **self._context}
        context.update(ti=ti, task_instance=ti, task=task, task_state_store=_Accessor(store))
        task.toolsets, task.on_event, self.replayed = list(entries), self._observe, set()
        if self._field == "op_kwargs":
            task.op_args = ()
        if self._model:
            task.llm_conn_id, task.model_id, task.require_approval = "", None, False
            task._agent = lambda: Agent(self._model, **task._agent_options())
        if self._table:
            self._table.clear_paths(task)
        self._render(task, context)
        return self._table.execute(task, context) if self._table else over_all_segments(task, context)

    def _observe(self, event: Event) -> None:
        if isinstance(event, CallReplayed):
            self.replayed.add(event.call)
        if self._task.on_event:
            self._task.on_event(event)

    def _render(self, task: Any, context: dict[str, Any]) -> None:
        """Like the XComs that they stand for, the given inputs are not rendered."""
        if self._field:
            setattr(task, self._field, copy.copy(self._own))
            task.render_template_fields(context)
            setattr(task, self._field, {**getattr(task, self._field), **self._inputs})
        else:
            vars(task).update(dict.fromkeys(self._inputs))
            task.render_template_fields(context)
            vars(task).update(self._inputs)


def _check_kind(task: Any, kind: Any, model: object, *, is_given_a_table: bool) -> None:
    if not issubclass(kind, BaseWorkflowOperator):
        raise TypeError(
            f"{task!r} is not a workflow task. Give one of this provider's operators or decorated tasks, such as "
            'dag.get_task("review").'
        )
    if is_given_a_table and not issubclass(kind, BaseTableOperator):
        raise TypeError(f"{task.task_id} does not run over a table, so it takes neither rows nor folder.")
    if not issubclass(kind, LLMWorkflowOperator):
        if model is not None:
            raise TypeError(f"{task.task_id} has a script of its own, so it takes no model.")
    elif not isinstance(model, Model):
        raise TypeError(
            f"{task.task_id} would call its real model. Give model=, an instance such as pydantic-ai's FunctionModel."
        )


class _Accessor:
    """What a task finds as ``context["task_state_store"]``."""

    def __init__(self, store: Store) -> None:
        self._store, self.get = store, store.get

    def set(self, key: str, value: Any, *, retention: object = None) -> None:
        self._store.set(key, value, keep=retention is not None)


def _unmapped(task: Any, field: str | None, inputs: dict[str, Any], expanded: dict[str, Any]) -> Any:
    decorated = field == "op_kwargs"
    over = expanded_over(task)
    if decorated:
        given = {name: value for name, value in inputs.items() if name not in task.partial_kwargs["op_kwargs"]}
    elif field:
        given = {**({"inputs": {}} if inputs and isinstance(over, dict) and "inputs" in over else {}), **expanded}
    else:
        given = {name: value for name, value in inputs.items() if name not in task.partial_kwargs} | expanded
    if issubclass(task.operator_class, BaseTableOperator):  # These are replaced before it runs.
        given = {name: value for name, value in given.items() if name not in PLACES}
        over = {name: values for name, values in over.items() if name not in PLACES} if isinstance(over, dict) else over
    for name in over if isinstance(over, dict) else ():
        if name not in given:
            fix = f"inputs={{{name!r}: ...}}" if decorated else f"expanded={{{name!r}: ...}}"
            fix = "inputs={...}" if name == "inputs" and not decorated else fix
            raise ValueError(f"{task.task_id} is expanded over {name!r}. Give one map index's value in {fix}.")
    return task.unmap({"op_kwargs": given} if decorated else given)


def _own_inputs(task: Any, field: str | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs that the Dag itself gives the task, less those that the test replaces."""
    if field == "op_kwargs":
        signature = inspect.signature(task.python_callable)
        if isinstance(task, BaseTableOperator) and (places := sorted(given.keys() & PLACES)):
            raise ValueError(f"{places[0]} is no input of {task.task_id}. Give rows= or folder=.")
        own = signature.bind_partial(*task.op_args, **task.op_kwargs).arguments
        if unknown := sorted(given.keys() - signature.parameters.keys()):
            raise ValueError(f"{task.task_id} has no parameter {unknown[0]!r}: {signature}.")
    elif field:
        own = task.inputs
    else:
        own = {name: getattr(task, name) for name in task.template_fields}
        if unknown := sorted(given.keys() - own.keys()):
            raise ValueError(f"{task.task_id} has no input {unknown[0]!r}. It has {', '.join(own)}.")
    if isinstance(own, XComArg):
        if not given:
            raise ValueError(f"The inputs of {task.task_id} come from an XCom. Give them in inputs={{...}}.")
        return {}
    own = {name: value for name, value in own.items() if name not in given}
    for name, value in own.items():
        if any(XComArg.iter_xcom_references(value)):
            raise ValueError(f"The input {name!r} comes from an XCom. Give its value in inputs={{{name!r}: ...}}.")
    return own
