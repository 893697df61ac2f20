"""This provider: the toolsets that it is measured with, and its engine outside Airflow."""

import asyncio
import json
import random
import sqlite3
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from airflow.sdk import ObjectStoragePath
from cryptography.fernet import Fernet, MultiFernet

from airflow_managed_agents import BaseManagedAgentToolset, Cache, Workflow, WorkflowTool
from airflow_managed_agents.engine.run import Host, open_run, run_script
from airflow_managed_agents.engine.table.job import TableJob
from airflow_managed_agents.engine.table.run import TableRun
from airflow_managed_agents.journal import streams
from airflow_managed_agents.journal.object_storage import ObjectFolder
from airflow_managed_agents.journal.shelf import PLAIN, Shelf
from airflow_managed_agents.journal.store import Journal, TaskInstanceKey
from airflow_managed_agents.options import Options, as_entries
from airflow_managed_agents.script.source import Script
from airflow_managed_agents.threads import BlockingRunner
from airflow_managed_agents.toolsets.agentcore import AgentCoreToolset
from airflow_managed_agents.toolsets.cortex import CortexAgentToolset
from benchmarks.contenders import Job
from benchmarks.contenders.transport import ARN
from benchmarks.work import NightWork, TableWork, WordyWork, Work, answer, prose


class InstantAgent(BaseManagedAgentToolset):
    calls = 0

    @property
    def agent_ref(self) -> Mapping[str, str]:
        return {"platform": "bench", "name": "instant"}

    async def invoke(self, prompt: str) -> str:
        InstantAgent.calls += 1
        return prose(prompt.partition(":")[0], 6000) if len(prompt) > 1000 else answer(prompt)


class SlowAgent(InstantAgent):
    #: On average. A call takes from half to one and a half times that.
    seconds = 0.0

    async def invoke(self, prompt: str) -> str:
        await asyncio.sleep(self.seconds * random.uniform(0.5, 1.5))
        return await super().invoke(prompt)


class Reads:
    """Of keys and of objects."""

    count = 0


class CountedFolder(ObjectFolder):
    def get(self, name: str, *, kept: bool) -> bytes | None:
        Reads.count += 1
        return super().get(name, kept=kept)


class SqliteStore:
    """Stands in for Airflow's task state store, on the database that DBOS is given: one commit a write."""

    def __init__(self, file: Path) -> None:
        self._database = sqlite3.connect(file, isolation_level=None, check_same_thread=False)
        self._database.execute("PRAGMA journal_mode=WAL")
        self._database.execute("CREATE TABLE IF NOT EXISTS state (key TEXT PRIMARY KEY, value TEXT)")

    def get(self, key: str) -> Any:
        Reads.count += 1
        row = self._database.execute("SELECT value FROM state WHERE key = ?", [key]).fetchone()
        return row and json.loads(row[0])

    def set(self, key: str, value: Any, *, keep: bool) -> None:
        self._database.execute("REPLACE INTO state VALUES (?, ?)", [key, json.dumps(value)])

    def keys(self) -> list[str]:
        return [key for (key,) in self._database.execute("SELECT key FROM state")]

    def size(self) -> int:
        return self._database.execute("SELECT sum(length(value)) FROM state").fetchone()[0]


def toolset(work: Work) -> BaseManagedAgentToolset:
    """The work's agent, with its client ready to send."""
    common = {"tool_name": "ask", "description": "Answers.", "replayable": True}
    if work.agent == "agentcore":
        agent = AgentCoreToolset(agent_runtime_arn=ARN, aws_conn_id="agentcore", **common)
    elif work.agent == "cortex":
        agent = CortexAgentToolset(database="DB", schema="S", agent_name="A", snowflake_conn_id="cortex", **common)
    elif work.agent == "slow":
        agent = SlowAgent(**common)
        agent.seconds = work.seconds
    else:
        agent = InstantAgent(**common)
    agent.prepare()
    return agent


def store_in(folder: Path) -> SqliteStore:
    return SqliteStore(folder / "journal.sqlite")


def plain(work: Work, folder: Path) -> Job:
    workflow = Workflow(work.script(), toolsets=[toolset(work)], max_calls=work.calls, max_concurrency=work.concurrency)
    return workflow.run_sync


def durable(work: Work, folder: Path) -> Job:
    """What the operator does, over the folder's store. Given the same folder again, it is the next try."""
    store = store_in(folder)
    try_number = streams.last_try(store.keys()) + 1
    task, shelf = TaskInstanceKey("bench", folder.name, "review"), PLAIN
    if isinstance(work, WordyWork):
        objects = CountedFolder(ObjectStoragePath(folder.as_uri()), task) if work.objects else None
        shelf = Shelf(objects, MultiFernet([Fernet(b"0" * 43 + b"=")]) if work.encrypted else None)
    journal = Journal(store, task, try_number, durable=True, shelf=shelf)
    host = Host(journal=journal, durable=True, try_number=try_number, on_clear="resume")
    cache = Cache((folder.parent / "cache").as_uri(), ttl=timedelta(days=30)) if isinstance(work, NightWork) else None
    entries = as_entries([WorkflowTool(toolset(work), cache=cache)], durable=True)
    options = Options(max_calls=work.calls, max_concurrency=work.concurrency)
    script = Script.from_text(work.script())
    if not isinstance(work, TableWork):
        return lambda: BlockingRunner().run(run_script(script, {}, entries, options, host))
    job = TableJob(rows=folder / "rows.jsonl", result_path=folder / "results.jsonl")
    with job.rows.open("w") as file:
        file.writelines(f"{json.dumps(row)}\n" for row in work.rows())

    async def each_row() -> Any:
        async with open_run(entries, options, host, keeping="none") as run:
            await TableRun(job).run(run, script, {})
        return job.result_path.open()

    return lambda: BlockingRunner().run(each_row())
