"""The contenders as Airflow tasks. Each takes its work from the Dag run's conf, and leaves a reading beside it."""

import asyncio
import json
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from airflow.providers.common.ai.managed_agents.base import ManagedAgentRequest
from airflow.providers.common.ai.operators.agent import AgentOperator
from airflow.providers.common.ai.toolsets import ManagedAgentToolset
from airflow.sdk import BaseOperator, Context
from dbos import DBOS

from airflow_managed_agents import AgentForEachOperator, AgentWorkflowOperator
from benchmarks import servers
from benchmarks import work as works
from benchmarks.contenders import Job, harness, provider, set_up, transport
from benchmarks.meter import Sample, measure
from benchmarks.text import answer
from benchmarks.work import Work


def assignment(context: Context) -> tuple[Work, Path]:
    """The trial's work and folder. Its variables go into the environment."""
    conf = context["dag_run"].conf
    os.environ.update(conf["env"])
    return getattr(works, conf["kind"])(**conf["work"]), Path(conf["folder"])


def _measured(context: Context, job: Job, decode: Any = lambda result: result) -> Any:
    work, folder = assignment(context)
    with _running(folder):
        result, sample = measure(job, servers.pids())
    work.check(decode(result), folder)
    _leave(sample, folder)
    return result


@contextmanager
def _running(folder: Path) -> Iterator[None]:
    """Tells the runner which process to watch, or to kill."""
    (file := folder / f"{os.getpid()}.pid").touch()
    try:
        yield
    finally:
        file.unlink()


def _leave(sample: Sample, folder: Path) -> None:
    (folder / f"{os.getpid()}.json").write_text(json.dumps(sample))


class Library(BaseOperator):
    """Runs the library that the Dag is named after, as a ``@task`` would."""

    def execute(self, context: Context) -> Any:
        try:
            return _measured(context, set_up(self.dag_id, *assignment(context)))
        finally:
            if self.dag_id == "dbos":
                DBOS.destroy()


class Provider(AgentWorkflowOperator):
    def execute(self, context: Context) -> Any:
        work, folder = assignment(context)
        vars(self).update(provider.arguments(work, folder))
        if work.objects:
            os.environ["AIRFLOW__MANAGED_AGENTS__JOURNAL_PATH"] = folder.as_uri()
        store, writes = type(context["task_state_store"]), 0

        def counted(*args: Any, write: Any = store.set, **kwargs: Any) -> None:
            nonlocal writes
            writes += 1
            write(*args, **kwargs)

        with patch.object(store, "set", counted):
            result = _measured(context, lambda: super(Provider, self).execute(context))
        (folder / "writes.json").write_text(json.dumps({"writes": writes}))
        return result


class TableProvider(Provider, AgentForEachOperator):
    pass


class _OwnThreads(ManagedAgentToolset):
    """No setting widens common.ai's toolset beyond asyncio's default pool, but a subclass can."""

    threads: ThreadPoolExecutor

    async def invoke(self, prompt: str) -> Any:
        return await asyncio.wrap_future(self.threads.submit(self.invoke_sync, prompt))


class CodeModeAgent(AgentOperator):
    def execute(self, context: Context) -> Any:
        work, _ = assignment(context)
        kind = ManagedAgentToolset if self.dag_id == "agent_operator" else _OwnThreads
        toolset = kind(transport.client(work.concurrency), tool_name="ask", replayable=True)
        toolset.threads = ThreadPoolExecutor(work.concurrency)
        self.toolsets, self.capabilities = [toolset], [harness.code_mode_for(work)]
        self.llm_hook.get_conn = lambda: harness.scripted_model("run_code", [work.script()])
        return _measured(context, lambda: super(CodeModeAgent, self).execute(context), json.loads)


class OneCall(BaseOperator):
    """One map index. Its reading is of its whole process, since starting that is the cost of mapping."""

    def __init__(self, *, prompt: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.prompt = prompt

    def execute(self, context: Context) -> str:
        _, folder = assignment(context)
        agent = transport.client(1)
        with _running(folder):
            text, sample = measure(lambda: agent.invoke(ManagedAgentRequest(prompt=self.prompt)).text)
        if text != answer(self.prompt):
            raise ValueError(f"The answer is wrong: {text!r}")
        _leave(sample | {"cpu": time.process_time()}, folder)
        return text
