"""Runs a durable workflow try after try, as Airflow would, over a store in memory."""

import asyncio
import json

from airflow_managed_agents.engine.deferral.waking import News
from airflow_managed_agents.engine.machine import Machine
from airflow_managed_agents.engine.outcome import Deferring
from airflow_managed_agents.engine.run import Host, open_run, run_script
from airflow_managed_agents.engine.table.job import TableJob
from airflow_managed_agents.engine.table.run import TableRun
from airflow_managed_agents.journal import streams
from airflow_managed_agents.journal.format import SIZES
from airflow_managed_agents.journal.memory import MemoryStore
from airflow_managed_agents.journal.shelf import PLAIN
from airflow_managed_agents.journal.store import Journal, TaskInstanceKey
from airflow_managed_agents.options import Options, as_entries, picked
from airflow_managed_agents.script.source import Script
from airflow_managed_agents.threads import BlockingRunner, Stopped
from tests.support.virtual import VirtualMachine

KEY = TaskInstanceKey("claims", "manual__1", "review")


class Killed(Exception):
    """The try was ended as by SIGKILL."""


class _TryStore:
    """One try's view of the store. Once the try is dead, nothing more that it writes arrives."""

    def __init__(self, store):
        self.store, self.get, self.dead = store, store.get, False

    def set(self, key, value, *, keep):
        if not self.dead:
            self.store.set(key, value, keep=keep)


class Task:
    """On the real clock, with real threads."""

    machine, key = Machine(), KEY

    def __init__(self, script, toolsets, store=None, *, deferrable=False, defer_after=60, **options):
        self.defer_after = defer_after if deferrable else None
        self.script, self.toolsets, self.options = script, toolsets, options
        self.store = store or MemoryStore()
        self.try_number, self.max_tries = 0, 9
        self.shelf, self.sizes = PLAIN, SIZES
        self.events = []
        #: If set, each try is stopped, as by SIGTERM, once this returns true.
        self.stop_when = None

    def run(self, inputs=None, *, kill_when=None, on_clear="auto", durable=True):
        """Run the next try. It is killed, after time for a write, once ``kill_when()`` is true."""
        self.try_number += 1
        self.events, self._inputs = [], inputs or {}
        return self._segment(kill_when, on_clear, durable, None)

    def wake(self, why="ended", running=(), *, kill_when=None):
        """Run the next segment of a try that has deferred. ``events`` has those of all its segments."""
        return self._segment(kill_when, "auto", True, News(why, running))

    def _segment(self, *how):
        result = self._complete(self._run(self._inputs, *how))
        return result.event if isinstance(result, Deferring) else result

    def _complete(self, main):
        return BlockingRunner().run(main)

    async def _play(self, script, inputs, entries, host):
        return await run_script(script, inputs, entries, Options(**self.options), host)

    async def _run(self, inputs, kill_when, on_clear, durable, news):
        store = _TryStore(self.store)
        host = Host(
            journal=Journal(
                store, self.key, self.try_number, durable=durable, shelf=self.shelf, sizes=self.sizes, woken=bool(news)
            ),
            durable=durable,
            try_number=self.try_number,
            max_tries=self.max_tries,
            retries=9,
            on_clear=on_clear,
            observers=[self.events.append],
            machine=self.machine,
            defer_after=self.defer_after,
            woken=news,
        )
        entries = as_entries(self.toolsets, durable=durable)
        run = asyncio.create_task(self._play(Script.from_text(self.script), inputs, entries, host))
        while kill_when and not run.done():
            await asyncio.sleep(0.01)
            if kill_when():
                await asyncio.sleep(0.3)
                store.dead = True
                for task in asyncio.all_tasks() - {asyncio.current_task()}:
                    task.cancel()
                await asyncio.wait([run])
                raise Killed
        while self.stop_when and not run.done():
            await asyncio.sleep(0.01)
            if self.stop_when():
                run.cancel()
                break
        return await run

    def clear(self):
        self.max_tries = self.try_number + 9

    def stored(self):
        return streams.read(self.store.get, self.try_number, self.shelf)

    def of(self, kind):
        return [event for event in self.events if event.kind == kind]


class VirtualTask(Task):
    """In virtual time. Its tools cannot use threads."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.machine = VirtualMachine()

    def _complete(self, main):
        with self.machine.running() as loop:
            try:
                return loop.run_until_complete(main)
            except asyncio.CancelledError:
                raise Stopped from None


class TableTask(VirtualTask):
    """Its options are those of a table too. Its files are in ``folder``."""

    def __init__(self, script, toolsets, folder, **options):
        files = {"result_path": folder / "results.jsonl", "failure_path": folder / "failures.jsonl"}
        super().__init__(script, toolsets, **files | options)

    async def _play(self, script, inputs, entries, host):
        options = {name: value for name, value in self.options.items() if name not in ("max_calls", "max_failures")}
        async with open_run(entries, picked(Options, options), host, keeping="none") as run:
            return await TableRun(picked(TableJob, self.options)).run(run, script, inputs)

    def written(self, which="result_path"):
        path = self.options[which]
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else None
