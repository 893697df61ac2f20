"""Finds the workflow tasks of a Dag, and what each would run."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from airflow.sdk import DAG, XComArg

from airflow_managed_agents.operators.agent_for_each import BaseTableOperator
from airflow_managed_agents.operators.base import BaseWorkflowOperator, unwrapped
from airflow_managed_agents.operators.shared_files import shared_files
from airflow_managed_agents.operators.table_arguments import PLACES
from airflow_managed_agents.operators.xcom_row import expanded_over

#: No check depends on the values of these.
_DATA = ("inputs", *PLACES)


@dataclass
class Task:
    """
    A task with toolsets. One that is mapped over other arguments than its data gives one for each set of them.

    :param options: The operator's arguments, as far as they are known before a run.
    :param expanded: The others that it is mapped over, or ``None`` if not even their names are known.
    :param stored: The lists of toolsets whose ``repr`` Airflow stores in the serialized Dag, each with its line.
    :param shared_files: For a table, what is wrong with its instances' paths.
    """

    task_id: str
    line: int
    is_workflow: bool
    options: Mapping[str, Any]
    expanded: Mapping[str, Any] | None
    stored: Sequence[tuple[int, Any]]
    is_table: bool = False
    shared_files: str | None = None


def tasks_of(dags: Sequence[DAG], lines: list[str]) -> list[Task]:
    tasks: list[Task] = []
    for dag in dags:
        for task in dag.tasks:
            is_table = issubclass(task.operator_class, BaseTableOperator)
            shared = shared_files(task) if is_table else None
            tasks += [replace(found, is_table=is_table, shared_files=shared) for found in _describe(dag, task, lines)]
    return [task for task in tasks if task.is_workflow or task.options.get("toolsets")]


def _describe(dag: DAG, task: Any, lines: list[str]) -> Iterator[Task]:
    own_id = re.escape(task.task_id.rpartition(".")[2])
    line = _line_of(rf"""task_id\s*=\s*["']{own_id}["']|def {own_id}\(""", lines)
    stored = [(_line_of(r"""["']toolsets["']\s*:|default_args""", lines), dag.default_args.get("toolsets"))]
    if not task.is_mapped:
        yield Task(task.task_id, line, isinstance(task, BaseWorkflowOperator), vars(task), {}, stored)
        return
    is_workflow = issubclass(task.operator_class, BaseWorkflowOperator)
    # A mapped operator takes its own arguments from default_args only when it is constructed, to run.
    defaults = {**dag.default_args, **getattr(task.task_group, "default_args", {})} if is_workflow else {}
    options = {**defaults, **{name: unwrapped(value) for name, value in task.partial_kwargs.items()}}
    stored.append((line, task.partial_kwargs.get("toolsets")))
    over = expanded_over(task)
    if hasattr(task, "python_callable"):
        options["python_callable"] = task.python_callable
        yield Task(task.task_id, line, is_workflow, options, over if isinstance(over, dict) else None, stored)
        return
    for known, expanded in _variants(over):
        merged = {name: value for name, value in (options | known).items() if name not in (expanded or ())}
        yield Task(task.task_id, line, is_workflow, merged, expanded, [*stored, (line, known.get("toolsets"))])


def _variants(over: Any) -> Iterator[tuple[dict[str, Any], dict[str, Any] | None]]:
    """Each set of arguments that the Dag file writes out, and those that go with it but are no single known value."""
    if isinstance(over, dict):
        known = {name: values for name, values in over.items() if name not in _DATA and isinstance(values, Sequence)}
        rest = {name: values for name, values in over.items() if name not in known}
        yield from ((dict(zip(known, row, strict=True)), rest) for row in itertools.product(*known.values()))
        return
    rows = over if isinstance(over, Sequence) else [over]
    if not all(isinstance(row, Mapping) for row in rows):
        yield {}, None
    # Rows that differ only in their data are checked once.
    for row in {_shape(row): row for row in rows if isinstance(row, Mapping)}.values():
        rest = {name: value for name, value in row.items() if isinstance(value, XComArg)}
        yield {name: value for name, value in row.items() if name not in rest}, rest


def _shape(row: Mapping[str, Any]) -> tuple[object, ...]:
    def part(name: str, value: Any) -> object:
        if name == "inputs" and isinstance(value, Mapping):
            return tuple(value)
        return tuple(map(id, value)) if isinstance(value, list) else id(value)

    return tuple((name, part(name, value)) for name, value in row.items() if name not in PLACES)


def _line_of(pattern: str, lines: list[str]) -> int:
    return next((number for number, text in enumerate(lines, 1) if re.search(pattern, text)), 1)
