"""Runs a task of a real Dag, with fake agents and no Airflow database."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from airflow.sdk import XComArg
from airflow.sdk.bases.decorator import DecoratedOperator
from airflow.sdk.definitions.mappedoperator import MappedOperator

from airflow_managed_agents.journal.memory import MemoryStore
from airflow_managed_agents.journal.store import Store
from airflow_managed_agents.operators.agent_workflow import AgentWorkflowOperator
from airflow_managed_agents.operators.base import BaseWorkflowOperator
from airflow_managed_agents.operators.xcom_row import expanded_over
from airflow_managed_agents.options import WorkflowTool
from airflow_managed_agents.testing._swap import swapped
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
) -> Any:
    """
    Run a workflow task, and return its XCom or raise its error. The Dag is left as it was.

    :param task: An operator or a decorated task, mapped or not, such as ``dag.get_task("review")``.
    :param fakes: One for each agent, by tool name. Each takes on that agent's modes and ``output_type``. Tools
        that are not agents run for real.
    :param inputs: Replace the task's inputs of the same names. Those from XComs or ``expand`` must be given.
    :param context: What templates, ``when`` and parameters such as ``ds`` read.
    :param expanded: For a mapped operator, one value of each other argument that it is expanded over.
    :param retries: How often to try again after a transient failure. The tries share a journal in memory.
    """
    tries, store = TaskTries(task, fakes, inputs, context, expanded), MemoryStore()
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
    ) -> None:
        task = getattr(task, "operator", task) if isinstance(task, XComArg) else task
        kind = task.operator_class if isinstance(task, MappedOperator) else type(task)
        # LLMWorkflowOperator is left out: it would call its real model.
        if not issubclass(kind, BaseWorkflowOperator) or not issubclass(
            kind, AgentWorkflowOperator | DecoratedOperator
        ):
            raise TypeError(
                f"{task!r} is not a workflow task with a script. Give an AgentWorkflowOperator or a "
                '@task.agent_workflow, such as dag.get_task("review").'
            )
        self._inputs, self._context = dict(inputs or {}), dict(context or {})
        if isinstance(task, MappedOperator):
            task = _unmapped(task, self._inputs, dict(expanded or {}))
        self._task = task
        self._field = "op_kwargs" if hasattr(task, "python_callable") else "inputs"
        self._own = _own_inputs(task, self._inputs)
        self.durable: bool = task.durable
        self.entries = swapped(task._entries(), fakes)

    def run(self, entries: Sequence[WorkflowTool], store: Store, try_number: int, max_tries: int) -> Any:
        task = self._task.prepare_for_execution()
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
        task.toolsets = list(entries)
        if self._field == "op_kwargs":
            task.op_args = ()
        setattr(task, self._field, copy.copy(self._own))
        task.render_template_fields(context)
        # Like the XComs that they stand for, the given inputs are not rendered.
        setattr(task, self._field, {**getattr(task, self._field), **self._inputs})
        return task.execute(context)


class _Accessor:
    """What a task finds as ``context["task_state_store"]``."""

    def __init__(self, store: Store) -> None:
        self._store, self.get = store, store.get

    def set(self, key: str, value: Any, *, retention: object = None) -> None:
        self._store.set(key, value, keep=retention is not None)


def _unmapped(task: Any, inputs: dict[str, Any], expanded: dict[str, Any]) -> Any:
    decorated = hasattr(task, "python_callable")
    over = expanded_over(task)
    if decorated:
        given = {name: value for name, value in inputs.items() if name not in task.partial_kwargs["op_kwargs"]}
    else:
        given = {**({"inputs": {}} if inputs and isinstance(over, dict) and "inputs" in over else {}), **expanded}
    for name in over if isinstance(over, dict) else ():
        if name not in given:
            fix = f"inputs={{{name!r}: ...}}" if decorated else f"expanded={{{name!r}: ...}}"
            fix = "inputs={...}" if name == "inputs" and not decorated else fix
            raise ValueError(f"{task.task_id} is expanded over {name!r}. Give one map index's value in {fix}.")
    return task.unmap({"op_kwargs": given} if decorated else given)


def _own_inputs(task: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs that the Dag itself gives the task, less those that the test replaces."""
    if hasattr(task, "python_callable"):
        signature = inspect.signature(task.python_callable)
        own = signature.bind_partial(*task.op_args, **task.op_kwargs).arguments
        if unknown := sorted(given.keys() - signature.parameters.keys()):
            raise ValueError(f"{task.task_id} has no parameter {unknown[0]!r}: {signature}.")
    else:
        own = task.inputs
    if isinstance(own, XComArg):
        if not given:
            raise ValueError(f"The inputs of {task.task_id} come from an XCom. Give them in inputs={{...}}.")
        return {}
    own = {name: value for name, value in own.items() if name not in given}
    for name, value in own.items():
        if any(XComArg.iter_xcom_references(value)):
            raise ValueError(f"The input {name!r} comes from an XCom. Give its value in inputs={{{name!r}: ...}}.")
    return own
