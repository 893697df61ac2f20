"""This provider: the toolsets that it is measured with, and its engine outside Airflow."""

import json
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
from airflow_managed_agents.journal.shelf import Shelf
from airflow_managed_agents.journal.store import Journal, TaskInstanceKey
from airflow_managed_agents.options import Options, as_entries, picked
from airflow_managed_agents.script.source import Script
from airflow_managed_agents.threads import BlockingRunner
from airflow_managed_agents.toolsets.agentcore import AgentCoreToolset
from airflow_managed_agents.toolsets.cortex import CortexAgentToolset
from benchmarks import local_agent, sqlite
from benchmarks.contenders import Job
from benchmarks.contenders.transport import ARN
from benchmarks.work import FAILURES, RESULTS, ROWS, Ask, CachedWork, NightWork, TableWork, Work


class LocalAgent(BaseManagedAgentToolset):
    ask: Ask

    @property
    def agent_ref(self) -> Mapping[str, str]:
        return {"platform": "bench", "name": "local"}

    async def invoke(self, prompt: str) -> str:
        return await self.ask(prompt)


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
        self._database = sqlite.connect(file)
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
        # No peer stops its sessions, which takes a second request for each call.
        agent = AgentCoreToolset(agent_runtime_arn=ARN, aws_conn_id="agentcore", end_sessions=False, **common)
    elif work.agent == "cortex":
        agent = CortexAgentToolset(database="DB", schema="S", agent_name="A", snowflake_conn_id="cortex", **common)
    else:
        agent = LocalAgent(**common)
        agent.ask = local_agent.asker(work)
    agent.prepare()
    return agent


def store_in(folder: Path) -> SqliteStore:
    return SqliteStore(folder / "journal.sqlite")


def arguments(work: Work, folder: Path) -> dict[str, Any]:
    """Those of the operator that does the work."""
    tool, more = {}, {}
    if isinstance(work, TableWork):
        more |= {"rows": folder / ROWS, "result_path": folder / RESULTS, "failure_path": folder / FAILURES}
    if isinstance(work, CachedWork):
        tool["cache"] = Cache((folder.parent / "cache").as_uri(), ttl=timedelta(days=30))
    if isinstance(work, NightWork):
        tool["rate_limit"] = f"{work.rate}/s"
        more |= {"call_retries": work.attempts - 1, "give_up_after": work.attempts}
    toolsets = [WorkflowTool(toolset(work), **tool)]
    limits = {"max_calls": work.calls, "max_concurrency": work.concurrency}
    return {"script": work.script(), "toolsets": toolsets, **limits, **more}


def plain(work: Work, folder: Path) -> Job:
    return Workflow(**arguments(work, folder)).run_sync


def durable(work: Work, folder: Path) -> Job:
    """What the operator does, over the folder's store. Given the same folder again, it is the next try."""
    store, given = store_in(folder), arguments(work, folder)
    try_number = streams.last_try(store.keys()) + 1
    task = TaskInstanceKey("bench", folder.name, "review")
    objects = CountedFolder(ObjectStoragePath(folder.as_uri()), task) if work.objects else None
    shelf = Shelf(objects, MultiFernet([Fernet(b"0" * 43 + b"=")]) if work.encrypted else None)
    journal = Journal(store, task, try_number, durable=True, shelf=shelf)
    host = Host(journal=journal, durable=True, try_number=try_number, on_clear="resume")
    entries, script = as_entries(given["toolsets"], durable=True), Script.from_text(given["script"])
    options = picked(Options, vars(Options()) | given)
    if not isinstance(work, TableWork):
        return lambda: BlockingRunner().run(run_script(script, {}, entries, options, host))

    async def each_row() -> Any:
        job = TableJob(**{name: given[name] for name in ("rows", "result_path", "failure_path")})
        async with open_run(entries, options, host, keeping="none") as run:
            return await TableRun(job).run(run, script, {})

    return lambda: BlockingRunner().run(each_row())
