"""Runs one trial in a fresh process, with no Airflow around it and no logging."""

import gc
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks import local_agent, servers
from benchmarks.agents import Agents
from benchmarks.contenders import set_up
from benchmarks.isolation import silence
from benchmarks.kills import Kills, Moment
from benchmarks.meter import Sample, a_call, measure, sandbox_memory
from benchmarks.results import Unfinished
from benchmarks.work import Work

# As Airflow does it: each trial is forked from one process that has done the imports.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["benchmarks.contenders.provider"])


def run(contender: str, work: Work, folder: Path, agents: Agents | None = None, kills: Sequence[Moment] = ()) -> Sample:
    """
    A durable contender that is given the folder of an earlier trial replays that.

    :param agents: Needed unless the work's agent is ``local``.
    :param kills: After each, a new process takes the job up. The contender's servers live on.
    """
    work.prepare(folder)
    with servers.serving(contender) as env:
        if agents:
            agents.reset(work)
            env["AIRFLOW_CONN_AGENTCORE"] = json.dumps(agents.connections["agentcore"])
        to_come, sample = Kills(agents, kills), None
        while sample is None:
            sample = _try(contender, work, folder, env, to_come)
    to_come.check()
    return sample | a_call(sample, work.calls) | (agents.tally().figures(work) if agents else {})


def sending(calls: int, sample: Sample) -> Sample:
    """Refuse the figures of a trial whose ``local`` agent got any other number of calls."""
    if sample["sent"] != calls:
        raise Unfinished(f"it sent {sample['sent']:,} calls, not {calls:,}")
    return sample


def tries(new_folder: Callable[[], Path]) -> Callable[[Work, str], Sample]:
    """Return a durable trial. Its kind is ``first try``, or any other for a replay of that work's latest."""
    folders: dict[Work, Path] = {}

    def trial(work: Work, kind: str) -> Sample:
        if kind == "first try":
            folders[work] = new_folder()
        return sending(work.calls if kind == "first try" else 0, run("durable", work, folders[work]))

    return trial


def _try(contender: str, work: Work, folder: Path, env: dict[str, str], kills: Kills) -> Sample | None:
    """Return nothing if it was killed."""
    reader, writer = _CONTEXT.Pipe(duplex=False)
    process = _CONTEXT.Process(target=_trial, args=(contender, work, folder, env, writer))
    process.start()
    writer.close()
    deadline, sandbox = time.monotonic() + work.patience, 0.0
    try:
        while not reader.poll(0.02 if kills else 0.05):
            if time.monotonic() > deadline:
                raise Unfinished(f"no result within {work.patience:,.0f} s")
            if kills.strike(process.kill):
                return None
            if not kills:
                sandbox = max(sandbox, sandbox_memory(process.pid))
        sample = reader.recv()
    except EOFError:
        raise Unfinished("its process died") from None
    finally:
        process.kill()
        process.join()
    if isinstance(sample, Unfinished):
        raise sample
    return sample | {"memory": sample["memory"] + sandbox}


def _trial(contender: str, work: Work, folder: Path, env: dict[str, str], pipe: Connection) -> None:
    from benchmarks.contenders import provider

    silence()
    os.environ.update(env)
    try:
        if work.agent == "local":  # Lazy imports and caches. A server would count these calls.
            few, elsewhere = Work(10, concurrency=work.concurrency, agent="local"), Path(tempfile.mkdtemp(dir=folder))
            set_up(contender, few, elsewhere)()
        job = set_up(contender, work, folder)
        gc.freeze()  # As Airflow's executor does: otherwise a full collection walks all of Airflow's imports.
        local_agent.Calls.count = provider.Reads.count = 0
        result, sample = measure(job, servers.pids())
        work.check(result, folder)
        if contender == "durable":
            sample |= {"reads": provider.Reads.count, "journal": provider.store_in(folder).size() / 1e6}
        pipe.send(sample | ({"sent": local_agent.Calls.count} if work.agent == "local" else {}))
    except Exception as error:
        pipe.send(Unfinished(f"{type(error).__name__}: {error}"))
