"""Tasks against an AgentCore stand-in with a quota. Each task and each server has a process of its own."""

import asyncio
import json
import multiprocessing
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.isolation import silence
from benchmarks.meter import Sample
from benchmarks.results import Unfinished
from benchmarks.text import answer
from benchmarks.work import Work
from tests.support.quotas import Quota

_CONTEXT = multiprocessing.get_context("forkserver")
#: A task that takes this many times the ideal, and a minute, is stopped.
_MOST_TIMES_IDEAL = 2


@dataclass(frozen=True)
class Case:
    """
    ``tasks`` tasks start together, and each does the ``work`` under one quota.

    :param quota: Makes the quota. It must be picklable.
    :param ideal: The shortest time that the quota and the work's concurrency allow.
    :param rate_limit: The quota as a user would state it.
    """

    label: str
    quota: Callable[[], Quota]
    ideal: float
    work: Work
    retry_after: int | None = None
    tasks: int = 1
    rate_limit: str | None = None


def run(case: Case, contender: str) -> Sample:
    """``contender`` is ``default``, ``told`` or ``botocore``. Times and refusals are the server's own."""
    with ExitStack() as stack:

        def start(target: Callable[..., None], *args: Any) -> Connection:
            ours, theirs = _CONTEXT.Pipe()
            process = _CONTEXT.Process(target=target, args=(theirs, *args))
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            return ours

        try:
            server = start(_serve, case)
            tasks = [start(_task, case, contender, connection) for connection in server.recv()]
            for task in tasks:
                task.recv()
            for task in tasks:
                task.send("go")
            deadline = time.monotonic() + _MOST_TIMES_IDEAL * case.ideal + 60
            for task in tasks:
                if not task.poll(deadline - time.monotonic()):
                    raise Unfinished(f"no result within {_MOST_TIMES_IDEAL} times the ideal")
                if problem := task.recv():
                    raise Unfinished(problem)
            server.send("tally")
            seconds, refused = server.recv()
        except EOFError:
            raise Unfinished("one of its processes died") from None
    return {"wall": seconds, "goodput": 100 * case.ideal / seconds, "refusals": refused / case.tasks / case.work.calls}


def _serve(pipe: Connection, case: Case) -> None:
    from airflow_managed_agents._rig.agentcore_server import GatewayError
    from airflow_managed_agents._rig.loopback import serve
    from tests.support.stand_ins import AgentCoreServer

    quota, lock, times, refused = case.quota(), threading.Lock(), [], []
    headers = {"Retry-After": str(case.retry_after)} if case.retry_after else {}

    def refuse(server: int, prompt: str) -> GatewayError | None:
        with lock:
            times.append(now := time.monotonic())
            if quota.admit(now):
                return None
        refused.append(servers[server].requests > case.work.concurrency)  # Its first burst is left out.
        return GatewayError(429, "ThrottlingException", "Rate exceeded.", headers)

    async def respond(prompt: str) -> str:
        await asyncio.sleep(case.work.seconds)
        with lock:
            quota.release()
            times.append(time.monotonic())
        return answer(prompt)

    servers = [AgentCoreServer(respond, refuse=partial(refuse, position)) for position in range(case.tasks)]
    with ExitStack() as stack:
        pipe.send([server.connection(stack.enter_context(serve(server.app))) for server in servers])
        try:
            pipe.recv()
            pipe.send((times[-1] - times[0], sum(refused)))
        finally:
            os._exit(0)  # The container's threads would keep this process alive.


def _task(pipe: Connection, case: Case, contender: str, connection: dict[str, Any]) -> None:
    silence()
    os.environ["AIRFLOW_CONN_AGENTCORE"] = json.dumps(connection)
    job = _botocore(case.work) if contender == "botocore" else _provider(case, told=contender == "told")
    pipe.send("ready")
    pipe.recv()
    try:
        case.work.check(job(), Path())
        pipe.send(None)
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {error}")


def _provider(case: Case, *, told: bool) -> Callable[[], list[str]]:
    from airflow_managed_agents import Workflow, WorkflowTool
    from benchmarks.contenders.provider import toolset

    tool = WorkflowTool(toolset(case.work), rate_limit=case.rate_limit if told else None)
    return Workflow(case.work.script(), toolsets=[tool], max_concurrency=case.work.concurrency).run_sync


def _botocore(work: Work) -> Callable[[], list[str]]:
    from airflow.providers.amazon.aws.hooks.bedrock import BedrockAgentCoreHook
    from botocore.config import Config

    from benchmarks.contenders.by_hand import Questions
    from benchmarks.contenders.transport import ARN

    config = Config(retries={"mode": "adaptive", "total_max_attempts": 10_000}, max_pool_connections=work.concurrency)
    client = BedrockAgentCoreHook(aws_conn_id="agentcore").get_client_type("us-east-1", config)
    threads = ThreadPoolExecutor(work.concurrency)

    def send(prompt: str) -> str:
        payload = json.dumps({"prompt": prompt})
        while True:
            # botocore stops retrying once a client has had 100 refusals more than answers. It goes on pacing.
            with suppress(client.exceptions.ThrottlingException):
                reply = client.invoke_agent_runtime(agentRuntimeArn=ARN, runtimeSessionId="s" * 33, payload=payload)
                return json.load(reply["response"])["result"]

    async def ask(prompt: str) -> str:
        return await asyncio.wrap_future(threads.submit(send, prompt))

    return lambda: asyncio.run(Questions.each(range(work.calls), ask, work.concurrency))
