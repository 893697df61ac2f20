"""
Who is measured.

A contender that is a library has a set-up function: given the work and a folder that outlives a try, it does what
is not timed and returns the job. Those that are Airflow operators are in ``benchmarks/dags``.
"""

from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name

from benchmarks.work import Work

Job = Callable[[], list[str]]

LABELS = {
    "durable": "This provider, durable",
    "plain": "This provider",
    "asyncio": "Bare asyncio",
    "code_mode": "CodeMode",
    "dynamic_workflow": "DynamicWorkflow",
    "dbos": "DBOS",
    "agent_operator": "AgentOperator",
    "agent_operator_threads": "AgentOperator, own threads",
    "agent_operator_durable": "AgentOperator, own threads, durable",
    "mapping": "Task mapping",
}

_SET_UP = {
    "durable": "provider:durable",
    "plain": "provider:plain",
    "asyncio": "floor:bare",
    "code_mode": "harness:code_mode",
    "dynamic_workflow": "harness:dynamic_workflow",
    "dbos": "dbos_steps:steps",
}


def set_up(contender: str, work: Work, folder: Path) -> Job:
    return resolve_name(f"{__name__}.{_SET_UP[contender]}")(work, folder)
