"""Finds the workflow tasks of a Dag file, and what each would run."""

import importlib.util
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from airflow.sdk import DAG
from airflow.sdk.definitions._internal.contextmanager import DagContext

from airflow_managed_agents.operators.base import BaseWorkflowOperator, unwrapped


@dataclass
class Task:
    """
    A task with toolsets, mapped or not.

    :param options: The operator's arguments, as far as they are known before a run.
    :param expanded: Those that it is mapped over, or ``None`` if not even their names are known.
    """

    task_id: str
    line: int
    is_workflow: bool
    options: Mapping[str, Any]
    expanded: Mapping[str, Any] | None


def load_tasks(path: Path) -> list[Task]:
    """Import the file as Airflow's Dag processor would. Whatever it raises is raised."""
    name = f"managed_agents_check_{len(sys.modules)}"
    spec = importlib.util.spec_from_loader(name, loader := SourceFileLoader(name, str(path.resolve())))
    assert spec is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))
    DagContext.autoregistered_dags.clear()
    DagContext.current_autoregister_module_name = name
    try:
        loader.exec_module(module)
    finally:
        DagContext.current_autoregister_module_name = None
        sys.path.remove(str(path.resolve().parent))
    dags = {dag for dag, _ in DagContext.autoregistered_dags}
    dags.update(value for value in vars(module).values() if isinstance(value, DAG))
    lines = path.read_text("utf-8", "replace").split("\n")
    tasks = [_describe(task, lines) for dag in sorted(dags, key=lambda dag: dag.dag_id) for task in dag.tasks]
    return [task for task in tasks if task.is_workflow or task.options.get("toolsets")]


def _describe(task: Any, lines: list[str]) -> Task:
    own_id = re.escape(task.task_id.rpartition(".")[2])
    mention = re.compile(rf"""task_id\s*=\s*["']{own_id}["']|def {own_id}\(""")
    line = next((number for number, text in enumerate(lines, 1) if mention.search(text)), 1)
    if not task.is_mapped:
        return Task(task.task_id, line, isinstance(task, BaseWorkflowOperator), vars(task), {})
    options = {name: unwrapped(value) for name, value in task.partial_kwargs.items()}
    expand_input = task.expand_input
    if hasattr(task, "python_callable"):
        options["python_callable"], expand_input = task.python_callable, task.op_kwargs_expand_input
    expanded = expand_input.value if isinstance(expand_input.value, dict) else None
    return Task(task.task_id, line, issubclass(task.operator_class, BaseWorkflowOperator), options, expanded)
