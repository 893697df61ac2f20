"""
What a large journal costs a real API server: ``python -m benchmarks.run_page [--calls N] [--embedded]``.

The journal is written straight into Airflow's SQLite database, in the writes that a fan-out would make.
"""

import argparse
import json
import os
import random
import sqlite3
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import httpx
import psutil
from cryptography.fernet import Fernet

from airflow_managed_agents._rig.local_airflow import LocalAirflow
from airflow_managed_agents.journal.settings import shelf_for
from airflow_managed_agents.journal.store import Journal, TaskInstanceKey
from airflow_managed_agents.replay import events as ev

_DAG = """
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG
with DAG("large"):
    EmptyOperator(task_id="task")
"""
_CALLS_PER_WRITE = 50
_RANDOM = random.Random(0)
_WORDS = ["".join(_RANDOM.choices("etaoinshrdlu", k=_RANDOM.randint(2, 9))) for _ in range(5000)]
_PROSE = " ".join(_RANDOM.choices(_WORDS, k=2_000_000))


class _Table:
    def __init__(self, database: sqlite3.Connection, run: str) -> None:
        self._database, self._run = database, run

    def get(self, key: str) -> None:
        return None

    def set(self, key: str, value: Any, *, keep: bool) -> None:
        self._database.execute(
            "insert or replace into task_state_store (dag_run_id, dag_id, run_id, task_id, key, value, updated_at) "
            "select id, dag_id, run_id, 'task', ?, ?, ? from dag_run where run_id = ?",
            (key, json.dumps(value), f"{datetime.now(UTC):%F %T.%f}", self._run),
        )


def _text(length: int) -> str:
    return _PROSE[(start := _RANDOM.randrange(len(_PROSE) - length)) : start + length]


def _write_calls(journal: Journal, first: int, count: int) -> None:
    for start in range(first, first + count, _CALLS_PER_WRITE):
        events: list[ev.Event] = []
        for number in range(start + 1, start + _CALLS_PER_WRITE + 1):
            call: dict[str, Any] = {"at": time.time(), "call": f"{number:024x}.0", "number": number, "tool": "ask"}
            events += [
                ev.CallStarted(**call, line=1, arguments={"prompt": f"Ticket {number}: {_text(2000)}"}),
                ev.CallAnswered(**call, answer=_text(6000), seconds=1.5, request_id=f"{number:036}", input_tokens=500),
                ev.Delivered(at=call["at"], calls=[call["call"]]),
            ]
        journal.append(events)


def _measure(airflow: LocalAirflow, database: sqlite3.Connection, calls: int) -> None:
    server = psutil.Process(airflow._processes["api-server"].pid)
    http = httpx.Client(headers={"Authorization": f"Bearer {airflow.api.token}"}, timeout=600, trust_env=False)

    def say(what: str, job: Callable[[], Any]) -> Any:
        cpu, began, result = sum(server.cpu_times()[:2]), time.perf_counter(), job()
        cpu, wall = sum(server.cpu_times()[:2]) - cpu, time.perf_counter() - began
        status = dict(line.split(":", 1) for line in Path(f"/proc/{server.pid}/status").read_text().splitlines())
        now, peak = (int(status[name].split()[0]) // 1000 for name in ("VmRSS", "VmHWM"))
        print(f"{what:<40}{wall:>7.2f} s{cpu:>7.2f} s of CPU{now:>6} MB, at most {peak} MB", flush=True)
        return result

    def started(name: str) -> tuple[Journal, str]:
        airflow.api.trigger("large", run_id=name).wait()
        key = TaskInstanceKey("large", name, "task")
        journal = Journal(_Table(database, name), key, 1, durable=True, shelf=shelf_for(key))
        tools: dict[str, ev.ToolInfo] = {"ask": {"platform": "a2a", "agent": "ask", "mode": "replayable"}}
        common: dict[str, Any] = {"durable": True, "resumed": False, "try_number": 1, "max_tries": 0}
        journal.append([ev.RunStarted(at=time.time(), journal_id=name, tools=tools, **common)])
        _write_calls(journal, 0, calls)
        database.execute("update task_instance set state = 'running', try_number = 1 where run_id = ?", (name,))
        return journal, f"{airflow.url}/managed-agents/api/dags/large/runs/{name}/tasks/task"

    def get(url: str, **query: Any) -> httpx.Response:
        return http.get(url, params=query).raise_for_status()

    def search_all(start: int | None = 0) -> None:
        while start is not None:
            start = http.post(f"{url}/tries/1/search", json={"text": "absent", "start": start}).json()["next"]

    def export() -> int:
        with http.stream("GET", f"{url}/export") as response:
            return sum(map(len, response.raise_for_status().iter_bytes()))

    journal, url = started("first")
    say("Before", lambda: get(f"{url}/version"))
    data = say("First opening", lambda: get(url)).json()
    assert (len(data["shown"]["calls"]), data["shown"]["outcome"]) == (calls, "running")
    say("Later opening", lambda: get(url))
    say("Poll, with no news", lambda: http.get(url, params={"unless_version": data["version"]}))
    _write_calls(journal, calls, 100)
    news = say("Poll, with 100 new calls", lambda: get(url, since=data["shown"]["revision"])).json()
    assert len(news["shown"]["calls"]) == 100
    say("One call's details", lambda: get(f"{url}/tries/1/calls/{calls // 2}"))
    journal.append([ev.RunEnded(at=time.time(), outcome="succeeded")])
    database.execute("update task_instance set state = 'success'")
    say("Poll, once the try has ended", lambda: get(url))
    say("Search of every text", search_all)
    say("show", lambda: get(f"{url}/report"))
    for name in "second", "third":
        url = started(name)[1]
        say(f"Opening a {name} such task", lambda: get(url))  # noqa: B023
    say("show --json", export)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--embedded", action="store_true", help="With neither journal_path nor encryption_keys.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (dags := Path(scratch, "dags")).mkdir()
        (dags / "large.py").write_text(_DAG)
        private = {"JOURNAL_PATH": Path(scratch, "objects").as_uri(), "ENCRYPTION_KEYS": Fernet.generate_key().decode()}
        env = {f"AIRFLOW__MANAGED_AGENTS__{name}": "" if options.embedded else value for name, value in private.items()}
        os.environ.update(env)
        with (
            LocalAirflow(dags, env=env) as airflow,
            closing(sqlite3.connect(airflow.home / "airflow.db", timeout=60, isolation_level=None)) as database,
        ):
            _measure(airflow, database, options.calls)


if __name__ == "__main__":
    main()
