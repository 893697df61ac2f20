"""Runs one trial in a fresh process, with an agent in that process and no logging."""

import gc
import logging
import multiprocessing
import tempfile
import time
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.contenders import set_up
from benchmarks.meter import Sample, measure, sandbox_memory
from benchmarks.results import Unfinished
from benchmarks.work import Work

# As Airflow does it: each trial is forked from one process that has done the imports.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["benchmarks.contenders.provider"])


def run(contender: str, work: Work, folder: Path) -> Sample:
    """A durable contender that is given the folder of an earlier trial replays that."""
    reader, writer = _CONTEXT.Pipe(duplex=False)
    process = _CONTEXT.Process(target=_trial, args=(contender, work, folder, writer))
    process.start()
    writer.close()
    deadline, sandbox = time.monotonic() + work.patience, 0.0
    try:
        while not reader.poll(0.05):
            if time.monotonic() > deadline:
                raise Unfinished(f"no result within {work.patience:,.0f} s")
            sandbox = max(sandbox, sandbox_memory(process.pid))
        sample = reader.recv()
    except EOFError:
        raise Unfinished("its process died") from None
    finally:
        process.kill()
        process.join()
    if isinstance(sample, Unfinished):
        raise sample
    return sample | {"cpu_a_call": sample["cpu"] / work.calls * 1e6, "memory": sample["memory"] + sandbox}


def _trial(contender: str, work: Work, folder: Path, pipe: Connection) -> None:
    from benchmarks.contenders import provider

    logging.disable()
    try:
        set_up(contender, replace(work, calls=10), Path(tempfile.mkdtemp(dir=folder)))()  # Lazy imports and caches.
        job = set_up(contender, work, folder)
        gc.freeze()  # As Airflow's executor does: otherwise a full collection walks all of Airflow's imports.
        provider.InstantAgent.calls = provider.Reads.count = 0
        answers, sample = measure(job)
        work.check(answers)
        if contender == "durable":
            sample |= {"sent": provider.InstantAgent.calls, "reads": provider.Reads.count}
            sample |= {"journal": provider.store_in(folder).size() / 1e6}
        pipe.send(sample)
    except Exception as error:
        pipe.send(Unfinished(f"{type(error).__name__}: {error}"))
