"""
Who is measured.

A contender that is a library has a set-up function: given the work and a folder that outlives a try, it does what
is not timed and returns the job. Those that are Airflow operators are in ``benchmarks/dags``.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from benchmarks import temporal_server
from benchmarks.work import Work

Job = Callable[[], Any]

LABELS = {
    "durable": "This provider, durable",
    "plain": "This provider",
    "asyncio": "Bare asyncio",
    "code_mode": "CodeMode",
    "dynamic_workflow": "DynamicWorkflow",
    "dbos": "DBOS",
    "temporal": "Temporal",
    "temporal_local": "Temporal, local activities",
    "agent_operator": "AgentOperator",
    "agent_operator_threads": "AgentOperator, own threads",
    "agent_operator_durable": "AgentOperator, own threads, durable",
    "mapping": "Task mapping",
}

TEMPORAL = ("temporal", "temporal_local")

_SET_UP = {
    "durable": "provider:durable",
    "plain": "provider:plain",
    "asyncio": "floor:bare",
    "code_mode": "harness:code_mode",
    "dynamic_workflow": "harness:dynamic_workflow",
    "dbos": "dbos_steps:steps",
    "temporal": "temporal:activities",
    "temporal_local": "temporal:local_activities",
}


def available(contenders: Iterable[str]) -> list[str]:
    return [name for name in contenders if temporal_server.PROGRAM or name not in TEMPORAL]


def set_up(contender: str, work: Work, folder: Path) -> Job:
    return resolve_name(f"{__name__}.{_SET_UP[contender]}")(work, folder)
