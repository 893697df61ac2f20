"""Eight processes ask one ledger for the same keys at the same instant. Run as a module, this forks them."""

import gc
import json
import multiprocessing
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from airflow_managed_agents import Ledger
from airflow_managed_agents.sharing.folders import BucketFolder, DiskFolder
from airflow_managed_agents.sharing.ledger import key_name
from airflow_managed_agents.testing import FakeAgent
from tests.support.tries import KEY, Task

PROCESSES = 8
SCRIPT = "import asyncio\nawait asyncio.gather(*[refund(str(n), key=n) for n in range(keys)])"


def assert_one_send_each(uri, keys, folder):
    # A process of its own, since one that has used the sandbox cannot fork.
    done = subprocess.run([sys.executable, "-m", __name__, uri, str(keys), folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    sent = sorted((folder / "sent").read_text().splitlines(), key=lambda line: int(line.split()[0]))
    assert [int(line.split()[0]) for line in sent] == list(range(keys))
    assert sorted((folder / "first-claims").read_text().split()) == ["lost"] * (PROCESSES - 1) + ["won"]
    assert [json.loads((folder / f"{n}.json").read_text()) for n in range(PROCESSES)] == [sent] * PROCESSES


def _run(number, start, uri, keys, folder):
    def refund(prompt):
        os.write(sent, f"{prompt} by {number}\n".encode())
        return f"{prompt} by {number}"

    def wait_for_all(event):
        if event.kind == "script_started":
            start.wait(120)

    def create(self, name, data):
        """One process may be ahead for every other key. For the first, all have found it free before any claims it."""
        if not name.endswith(f"{key_name('0')}.0.json"):
            return really_create(self, name, data)
        start.wait(120)
        won = really_create(self, name, data)
        os.write(claims, b"won " if won else b"lost ")
        return won

    kind = BucketFolder if uri.startswith("s3://") else DiskFolder
    really_create, kind.create = kind.create, create
    sent, claims = (os.open(folder / name, os.O_WRONLY | os.O_APPEND | os.O_CREAT) for name in ("sent", "first-claims"))
    task = Task(SCRIPT, [FakeAgent("refund", refund, at_most_once=True, ledger=Ledger(uri))], on_event=wait_for_all)
    task.key = replace(KEY, run_id=f"run-{number}")
    (folder / f"{number}.json").write_text(json.dumps(task.run({"keys": keys})))


if __name__ == "__main__":
    uri, keys, folder = sys.argv[1:]
    if uri.startswith("s3://"):
        import airflow.providers.amazon.aws.fs.s3  # noqa: F401  Once, and not in each process.
        import s3fs  # noqa: F401
    gc.freeze()
    forking = multiprocessing.get_context("fork")
    given = forking.Barrier(PROCESSES), uri, int(keys), Path(folder)
    processes = [forking.Process(target=_run, args=(number, *given)) for number in range(PROCESSES)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))
