"""Airflow makes a new version of a Dag whenever its serialized form changes, so that must hold no memory address."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import dataclasses
from datetime import timedelta
from pathlib import Path

from airflow.models.serialized_dag import SerializedDagModel
from airflow.providers.common.ai.toolsets.sql import SQLToolset
from airflow.sdk import DAG, ObjectStoragePath, TaskGroup, task, task_group
from airflow.serialization.serialized_objects import DagSerialization
from pydantic_ai import Agent, FunctionToolset

from airflow_managed_agents import AgentForEachOperator, AgentWorkflowOperator, LLMWorkflowOperator, WorkflowTool
from airflow_managed_agents import Cache, Ledger
from airflow_managed_agents.toolsets.agentcore import AgentCoreToolset

def paid(claim: str): ...
async def script(x): return x
def prompt(x): return x

def wrapped():
    ask = AgentCoreToolset(tool_name="ask", description="d", agent_runtime_arn="arn")
    cache = Cache("/cache/{{ ds }}", ttl=timedelta(days=1), version="{{ ds }}")
    return [
        AgentCoreToolset(tool_name="cached", description="d", agent_runtime_arn="arn", replayable=True, cache=cache),
        WorkflowTool(ask, name="kept", replayable=True, cache=cache),
        WorkflowTool(ask, name="pay", at_most_once=True, ledger=Ledger(ObjectStoragePath("file:///l")), when=bool),
        ask,
        ask.prefixed("other"),
        WorkflowTool(FunctionToolset([paid]), when=lambda context: True),
        WorkflowTool(Agent("test"), name="local"),
        WorkflowTool(SQLToolset("db", allowed_tables=list("abcdefg")).prefixed("db"), max_calls=3),
    ]

def in_group(build):
    def grouped(toolsets):
        with TaskGroup("g", default_args={"toolsets": toolsets}):
            build()
    return grouped

def ways(kind, decorator, over, **own):
    def partial(**more): return kind.partial(task_id="t", **own, **more)
    def unmapped(**more): return kind(task_id="t", **own, **{name: v[0] for name, v in over.items()}, **more)
    row = {name: values[0] for name, values in over.items()}
    return {
        "plain": lambda t: unmapped(toolsets=t),
        "default_args": lambda t: (unmapped(), decorator()("x"), decorator().expand(x=["x"])),
        "default_args_mapped": lambda t: partial().expand(**over),
        "group": in_group(unmapped),
        "task_defaults": lambda t: unmapped(default_args={"toolsets": t}),
        "partial": lambda t: partial(toolsets=t).expand(**over),
        "expand": lambda t: partial().expand(toolsets=[t, t[:1]], **over),
        "expand_kwargs": lambda t: partial().expand_kwargs([{"toolsets": t, **row}]),
        "decorated": lambda t: decorator(toolsets=t).expand_kwargs([{"x": "x"}]),
        "override": lambda t: decorator(toolsets=[]).override(toolsets=t).expand(x=["x"]),
    }

KINDS = {
    "agent": ways(AgentWorkflowOperator, lambda **kw: task.agent_workflow(**kw)(script), {"inputs": [{}]}, script="1"),
    "llm": ways(
        LLMWorkflowOperator, lambda **kw: task.llm_workflow(llm_conn_id="c", **kw)(prompt), {"prompt": ["p"]},
        llm_conn_id="c",
    ),
}
for kind, builders in KINDS.items():
    for way, build in builders.items():
        for entries, toolsets in {"wrapped": wrapped(), "bare": [FunctionToolset([paid])]}.items():
            with DAG("d", default_args={"toolsets": toolsets} if way.startswith("default_args") else {}) as dag:
                build(toolsets)
            data = DagSerialization.to_dict(dag)
            print("dag", kind, way, entries, SerializedDagModel.hash(data), " at 0x" in str(data))

@dataclasses.dataclass
class Ticket:
    id: int

async def per_row(row): return row
FILES = [Path("/in/a.csv"), ObjectStoragePath("file:///in/b.csv")]
for name, path in {"path": Path, "object": lambda text: ObjectStoragePath(f"file://{text}")}.items():
    own = {"toolsets": wrapped(), "row_type": Ticket, "result_path": path("/out/{{ ti.map_index }}.jsonl")}
    with DAG("d", default_args={"row_type": Ticket, "failure_path": path("/f/{{ ti.map_index }}.jsonl")}) as dag:
        AgentForEachOperator(task_id="a", script="row", rows=[Ticket(1)], **own)
        AgentForEachOperator.partial(task_id="b", script="row", **own).expand(rows=FILES)
        label = task.agent_for_each(**own)(per_row)
        label(rows=FILES), label.expand(rows=FILES), label.override(row_type=Ticket).expand_kwargs([{"rows": FILES}])
        task_group(group_id="g")(lambda file: label(rows=file)).expand(file=FILES)
    data = DagSerialization.to_dict(dag)
    print("dag table", name, "wrapped", SerializedDagModel.hash(data), " at 0x" in str(data))
"""
#: Where Airflow stores an entry's own ``repr``. ``managed-agents check`` warns of these.
NEED_THE_WRAPPER = {"default_args", "default_args_mapped", "expand", "expand_kwargs", "override"}


@pytest.mark.slow
def test_two_processes_serialize_the_same_dag_wherever_toolsets_is_given(tmp_path):
    (file := tmp_path / "dags.py").write_text(PROGRAM)
    parses = [
        subprocess.Popen(
            [sys.executable, file], stdout=subprocess.PIPE, text=True, env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    ]
    first, second = ([s.split() for s in p.communicate()[0].splitlines() if s.startswith("dag ")] for p in parses)
    assert len(first) == 42
    unstable = {tuple(one[1:4]) for one, other in zip(first, second, strict=True) if one != other or "True" in one}
    assert unstable == {(kind, way, "bare") for kind in ("agent", "llm") for way in NEED_THE_WRAPPER}
