"""The operator that runs a hand-written script."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from airflow.sdk import DAG, Context

from airflow_managed_agents.operators.base import BaseWorkflowOperator
from airflow_managed_agents.script.source import Script

__all__ = ["AgentWorkflowOperator"]


class AgentWorkflowOperator(BaseWorkflowOperator):
    """
    Runs a sandboxed Python script over agents, and returns the script's value as the task's XCom.

    A transient failure lets Airflow retry the task. A script error, a terminal failure, an uncaught rejection and
    a spent budget fail it with no retry.

    :param script: The script's text. It is never rendered with Jinja: pass data in ``inputs``.
    :param script_file: A path to read the script from instead, relative to the Dag file.
    :param inputs: The script's variables. Templated, and may hold XComs.
    :param toolsets: Managed-agent toolsets, other pydantic-ai toolsets, ``Agent`` objects, or ``WorkflowTool``.
    :param durable: Keep a journal in the task state store. A retry then pays for no finished call of a
        ``replayable`` or ``at_most_once`` tool.
    :param on_clear: What clearing a durable task does. ``"auto"`` resumes a failed task and restarts one that
        succeeded; ``"resume"`` and ``"restart"`` always do that. A journal with at-most-once calls always resumes.
    :param deferrable: Give up the worker while the script only waits for remote runs, a sleep or a quota. It needs
        ``durable=True``. ``None`` follows ``[operators] default_deferrable`` for a durable task.
    :param defer_after: The seconds that a run must have been waited for, or that a sleep or a quota must have left.
    :param poll_interval: How often the trigger asks about each run, in seconds.

    ``max_calls``, ``max_concurrency``, ``max_tokens``, ``throttle_wait``, ``call_retries``, ``give_up_after``,
    ``max_failures``, ``on_event`` and ``resource_limits`` are those of :class:`~airflow_managed_agents.Workflow`.
    """

    template_fields: Sequence[str] = ("inputs",)
    template_fields_renderers: ClassVar[dict[str, str]] = {"inputs": "json"}

    def __init__(
        self,
        *,
        script: str | None = None,
        script_file: str | os.PathLike[str] | None = None,
        inputs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.script = script
        self.script_file = script_file
        self.inputs = {} if inputs is None else inputs
        _check_script(script, script_file, self.get_dag())

    @classmethod
    def partial(cls, **kwargs: Any) -> Any:
        # A mapped operator is not constructed until it runs, and its syntax errors should not wait that long.
        mapped = super().partial(**kwargs)
        if "script" in kwargs or "script_file" in kwargs:
            _check_script(kwargs.get("script"), kwargs.get("script_file"), mapped.kwargs["dag"])
        return mapped

    def execute(self, context: Context) -> Any:
        return self._run_script(context, lambda catalog: (self._located_script(), self.inputs))

    def _located_script(self) -> Script:
        script = _load_script(self.script, self.script_file, dag := self.get_dag())
        return script.located_in(dag.fileloc) if dag and self.script is not None else script


def _load_script(text: str | None, path: str | os.PathLike[str] | None, dag: DAG | None) -> Script:
    return Script.load(text, Path(dag.fileloc).parent / path if dag and path else path)


def _check_script(text: str | None, path: str | os.PathLike[str] | None, dag: DAG | None) -> None:
    # A task that is added to its Dag later does not know yet where a relative path starts.
    if dag or text is not None or path is None:
        _load_script(text, path, dag)
