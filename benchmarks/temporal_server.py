"""Temporal's development server, on loopback and on a SQLite file."""

import json
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from benchmarks.results import Unfinished
from benchmarks.sqlite import PRAGMAS

PROGRAM = shutil.which("temporal")
MISSING = "Temporal is left out: there is no `temporal` program on PATH. conda-forge has it, as temporalio-cli."

_HOST = "127.0.0.1"
_START_SECONDS = 60
_SETTINGS = {
    # This is the server's one call to the outside. The socket guard cannot stop it, since it guards only Python.
    "frontend.enableServerVersionCheck": False,
    "system.enableEagerWorkflowStart": True,
    "system.enableActivityEagerExecution": True,
    # Partitions spread a queue over hosts. With one host and one worker they only forward tasks to each other.
    "matching.numTaskqueueReadPartitions": 1,
    "matching.numTaskqueueWritePartitions": 1,
}


def version() -> str:
    return subprocess.run([PROGRAM, "--version"], capture_output=True, text=True, check=True).stdout.strip()


@contextmanager
def started() -> Iterator[tuple[str, int]]:
    """Yield the address and the process id of a server with an empty database."""
    with socket.create_server((_HOST, 0)) as holder:
        port = holder.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="managed-agents-temporal-") as home:
        log = Path(home, "server.out")
        command = [PROGRAM, "server", "start-dev", "--headless", "--ip", _HOST, "--port", str(port)]
        command += ["--db-filename", f"{home}/temporal.sqlite", "--log-level", "error"]
        command += [f"--sqlite-pragma={pragma}" for pragma in PRAGMAS]
        command += [f"--dynamic-config-value={name}={json.dumps(value)}" for name, value in _SETTINGS.items()]
        env = {"HOME": home, "TEMPORAL_VERSION_CHECK_DISABLED": "1"}
        with log.open("wb") as output:
            process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            _wait_until_idle(process, log, f"{_HOST}:{port}")
            yield f"{_HOST}:{port}", process.pid
        finally:
            process.kill()
            process.wait()


def _wait_until_idle(process: subprocess.Popen[bytes], log: Path, address: str) -> None:
    """It prints its address once it serves, and then starts workflows of its own, which no trial should pay for."""
    deadline, meter = time.monotonic() + _START_SECONDS, psutil.Process(process.pid)
    while process.poll() is None and time.monotonic() < deadline:
        if address.partition(":")[2] in log.read_text() and meter.cpu_percent(1) < 5:
            return
        time.sleep(0.1)
    raise Unfinished(f"Temporal's server did not start: {log.read_text()[-150:]}")
