"""The servers that work for a contender during a trial. The trial finds them in its environment."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from benchmarks import temporal_server
from benchmarks.contenders import TEMPORAL

_PIDS, _TEMPORAL_ADDRESS = "BENCH_SERVER_PIDS", "BENCH_TEMPORAL_ADDRESS"


@contextmanager
def serving(contender: str, running: Sequence[int] = ()) -> Iterator[dict[str, str]]:
    """Start what the contender needs, and yield the trial's variables. ``running`` are counted too."""
    with ExitStack() as stack:
        env, pids = {}, list(running)
        if contender in TEMPORAL:
            env[_TEMPORAL_ADDRESS], pid = stack.enter_context(temporal_server.started())
            pids.append(pid)
        yield env | {_PIDS: " ".join(map(str, pids))}


def pids() -> list[int]:
    return list(map(int, os.environ.get(_PIDS, "").split()))


def temporal_address() -> str:
    return os.environ[_TEMPORAL_ADDRESS]
