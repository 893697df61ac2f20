"""Several task instances that live at the same time, and share a ledger and a cache."""

import asyncio
import logging
import random
import tempfile
from collections import Counter
from datetime import timedelta
from functools import partial
from pathlib import Path

from cryptography.fernet import Fernet, MultiFernet

from airflow_managed_agents import Cache, Ledger, WorkflowTool
from airflow_managed_agents.engine.outcome import Deferring
from airflow_managed_agents.engine.run import Host, open_run, run_script
from airflow_managed_agents.engine.table.job import TableJob
from airflow_managed_agents.engine.table.run import TableRun
from airflow_managed_agents.exceptions import TransientAgentError, UnknownOutcome, WorkflowError
from airflow_managed_agents.journal import format, streams
from airflow_managed_agents.journal.memory import MemoryStore
from airflow_managed_agents.journal.shelf import Shelf
from airflow_managed_agents.journal.store import Journal, TaskInstanceKey
from airflow_managed_agents.options import Options, as_entries
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.history import History
from airflow_managed_agents.script.source import Script
from airflow_managed_agents.sharing import by_hand
from airflow_managed_agents.sharing.claims import claim_of
from airflow_managed_agents.sharing.folders import MemoryFolder
from airflow_managed_agents.sharing.ledger import LedgerStore, key_name
from tests.simulation import audit
from tests.simulation.audit import Violation
from tests.simulation.deferral import Deferrals
from tests.simulation.machine import SimulatedMachine, current_try
from tests.simulation.table import lines
from tests.simulation.troubles import Troubles
from tests.simulation.vendor import SECRET, Agent, Vendor
from tests.simulation.worker import FAULTS, Worker

_SILENT = logging.Logger("simulation", logging.CRITICAL)
_CIPHER = MultiFernet([Fernet(Fernet.generate_key())])
_MOST_TRIES = 30
_ONE = """\
import asyncio
async def one(key):
    try:
        about = await ask(key)
    except (AgentRejected, AgentFailed):
        about = None
    try:
{pay}
    except AgentFailed:
        paid = None
    return {{"key": key, "about": about, "paid": paid}}
"""
_PLAIN = "        paid = await TOOL(f'{key}|{about}', key=key)"
_RECALLED = """\
        first = asyncio.create_task(TOOL(f'{key}|first', key=key))
        await asyncio.sleep(0.02)
        first.cancel()
        await asyncio.gather(first, return_exceptions=True)
        paid = await TOOL(f'{key}|again', key=key)"""
_ENDS = {"gather": "await asyncio.gather(*[one(key) for key in keys])", "table": "await one(row['key'])"}


class WorkersFolder:
    """Nothing fences it, so a superseded worker's files arrive. One whose write fails may be there."""

    def __init__(self, worker, folder, rng):
        self._worker, self._folder, self._rng, self.uri = worker, folder, rng, folder.uri

    def read(self, name):
        self._worker.step("before a look")
        return self._folder.read(name)

    def create(self, name, data):
        return self._change(self._folder.create, name, data)

    def write(self, name, data):
        self._change(self._folder.write, name, data)

    def _change(self, change, name, data):
        self._worker.step("before a file")
        failing = self._worker.dead or self._worker.fails_a_write()
        arrives = not failing or (not self._worker.dead and self._rng.random() < 0.5)
        created = arrives and change(name, data)
        self._worker.step("after a file")
        if failing:
            raise TimeoutError("the store did not reply")
        return created


class Instance:
    def __init__(self, number, rng):
        self.key, self.store = TaskInstanceKey("dag", f"run-{number}", "task"), MemoryStore()
        self.keys = rng.choices("abc", k=rng.randint(1, 3))
        self.tool, self.kind = rng.choice(["ticket", "pay"]), rng.choice(["gather", "gather", "gather", "table"])
        pay = rng.choice([_PLAIN, _PLAIN, _RECALLED]).replace("TOOL", self.tool)
        self.script = Script.from_text(_ONE.format(pay=pay) + _ENDS[self.kind])
        self.workers, self.max_tries = [], _MOST_TRIES

    @property
    def at_rest(self):
        return all(worker.task.done() for worker in self.workers)


class LedgerScenario:
    """Several task instances against one ledger."""

    flag = "--ledger"

    def __init__(self, seed):
        self._rng = rng = random.Random(seed)
        self.story, self.tally, self.machine = [], Counter(), SimulatedMachine(seed)
        troubles = Troubles(seed)
        troubles.is_bad = lambda tool, prompt: False
        self.vendor = Vendor(rng, self.machine.now, self._on_job, troubles)
        self._options = Options(max_concurrency=rng.choice([1, 16]), max_failures=None, **troubles.options)
        self._ask = Agent("ask", self.vendor, reattaches=False, replayable=True)
        self._deferrals = deferrals = Deferrals(seed, self.vendor, self.tally, self.machine.now)
        limits = {"at_most_once": True, "timeout": 20 if deferrals.after is None else 200}
        self._ticket = deferrals.agent("ticket", self.vendor, reattaches=rng.random() < 0.4, **limits)
        self._ledger, self._cache, self._cipher = (
            MemoryFolder("ledger"),
            MemoryFolder("cache"),
            rng.choice([None, _CIPHER]),
        )
        self._instances = {each.key.run_id: each for each in (Instance(n, rng) for n in range(rng.randint(2, 3)))}
        #: By key: the sends that a person has allowed beyond the first.
        self._allowed, self._violation = Counter(), None

    async def play(self):
        first = next(iter(self._instances.values()))
        if self._rng.random() < 0.15:
            await self._try(first, *self._plan(), ledger=False)
            await asyncio.wait([first.workers[0].task])
            await self._try(first)
            self.tally["upgraded"] += 1
        for life in asyncio.as_completed([self._live(each) for each in self._instances.values()]):
            await life

    def complain(self, violation):
        self._violation = self._violation or violation

    def check_books(self):
        if self._violation:
            raise self._violation
        if SECRET.encode() in b"".join([*self._ledger.files.values(), *self._cache.files.values()]):
            raise Violation(audit.LEAKED, "in the ledger or the cache")

    def _plan(self):
        return self._rng.choice(FAULTS), self._rng.randrange(self._rng.choice([15, 40])), self._rng.choice([0, 0.25])

    async def _live(self, instance):
        faulty = self._rng.randint(0, 3)
        for number in range(_MOST_TRIES):
            await asyncio.sleep(self._rng.choice([0, 0, 0.01, 1, 30]))
            error = await self._try(instance, *(self._plan() if number < faulty else ()))
            if error is None and number >= faulty:
                self.tally["finished"] += 1
                return
            if isinstance(error, UnknownOutcome):
                await asyncio.wait([worker.task for worker in instance.workers])
                for call in error.calls:
                    self._settle_truthfully(instance, call)
            elif isinstance(error, WorkflowError):
                raise Violation(audit.UNFINISHED, repr(error))
            if not isinstance(error, TransientAgentError):
                instance.max_tries = len(instance.workers) + _MOST_TRIES
        raise Violation(audit.UNFINISHED, f"{error!r}, try after try")

    async def _try(self, instance, *plan, ledger=True):
        instance.workers.append(worker := Worker(len(instance.workers) + 1, instance.store, self._rng, *plan))
        worker.start(self._run(instance, worker, ledger))
        await asyncio.wait([worker.over], timeout=3000)
        if not worker.over.done():
            raise Violation(audit.UNFINISHED, "a try hangs")
        gone = worker.dead or worker.superseded or worker.stopped
        error = TransientAgentError("gone") if gone else worker.task.exception()
        self.story.append(f"{instance.key.run_id} {instance.keys}: {worker.struck or 'no fault'}; {error!r:.250}")
        self.tally.update([worker.struck, "tries"])
        if self._violation:
            raise self._violation
        if error is None:
            self._check(instance, worker.task.result())
        return error

    async def _run(self, instance, worker, ledger):
        current_try.set(worker)
        return await self._deferrals.segments(worker, partial(self._segment, instance, worker, ledger))

    async def _segment(self, instance, worker, ledger, news):
        cache = Cache(WorkersFolder(worker, self._cache, self._rng), ttl=timedelta(seconds=40))
        ledger = Ledger(WorkersFolder(worker, self._ledger, self._rng)) if ledger else None
        entries = [WorkflowTool(self._ask, cache=cache), WorkflowTool(self._ticket, name=instance.tool, ledger=ledger)]
        host = Host(
            journal=Journal(
                worker, instance.key, worker.number, durable=True, shelf=Shelf(None, self._cipher), woken=bool(news)
            ),
            durable=True,
            try_number=worker.number,
            max_tries=instance.max_tries,
            cipher=lambda: self._cipher,
            logger=_SILENT,
            machine=self.machine,
            defer_after=self._deferrals.after,
            woken=news,
            observers=[
                lambda event: self.tally.update(
                    [getattr(event, "source", None) in ("cache", "ledger") and event.source]
                )
            ],
        )
        entries = as_entries(entries, durable=True)
        if instance.kind == "gather":
            return await run_script(instance.script, {"keys": instance.keys}, entries, self._options, host)
        with tempfile.TemporaryDirectory() as folder:
            job = TableJob(rows=[{"key": key} for key in instance.keys], result_path=Path(folder, "results.jsonl"))
            async with open_run(entries, self._options, host, keeping="none") as run:
                if isinstance(outcome := await TableRun(job).run(run, instance.script, {}), Deferring):
                    return outcome
            return lines(job.result_path)

    def _sent(self, key):
        return [job for job in self.vendor.jobs.values() if job.tool == "ticket" and job.key == key]

    def _on_job(self, job):
        earlier = self._sent(job.key) if job.tool == "ticket" else []
        if len(earlier) > self._allowed[job.key] or any(other.acts for other in earlier):
            self.complain(Violation(audit.SENT_TWICE, job.prompt))

    def _check(self, instance, results):
        for key, result in zip(instance.keys, results, strict=True):
            asked = self.vendor.jobs.get(result["about"])
            if result["about"] is not None and (asked is None or asked.prompt != key):
                raise Violation(audit.WRONG_RESULT, f"no agent said that of {result}")
            done = [job.text.replace(SECRET, "") for job in self._sent(key) if job.acts]
            given_up = result["paid"] is None and self.tally[f"{instance.key.run_id} gave up {key}"]
            if not given_up and [str(result["paid"]).replace(SECRET, "")] != done:
                raise Violation(audit.WRONG_RESULT, f"{result}, though what happened is {done}")

    def _settle_truthfully(self, instance, call):
        """A person waits for any worker that could still send the key, as the docs ask."""
        shelf, ledger = Shelf(None, self._cipher), LedgerStore(self._ledger, self._cipher)
        stored = streams.read(instance.store.get, len(instance.workers), shelf)
        history = History(stored.for_replay())
        if not ((record := history.records.get(call.call)) and record.unsettled):
            return
        done = [job.text.replace(SECRET, "") for job in self._sent(call.key) if job.acts]
        action, answer = ("answer", done[0]) if done else (self._rng.choice(["resend", "resend", "fail"]), None)
        log, claim, now = (
            ledger.read(key_name(call.key)),
            claim_of(record, history.first_try.journal_id),
            self.machine.now(),
        )
        try:
            if by_hand.check_settlement(
                log, record, claim, action, answer, lambda by: by_hand.Holder(self._instances[by.run_id].at_rest)
            ):
                by_hand.settle(ledger, log, claim, action, answer, by="person", at=now)
                self._allowed[call.key] += not done
        except by_hand.Refusal as refusal:
            self.story.append(f"{instance.key.run_id} {call.key}: {refusal}")
            self.tally["refused"] += 1
            return
        event = ev.Settled(at=now, call=call.call, after_try=len(instance.workers), action=action, answer=answer)
        for index, part in enumerate(format.encode([event], durable=True, shelf=shelf), stored.settlements.parts):
            instance.store.set(streams.part_key(streams.SETTLEMENTS, index), part, keep=True)
        self.story.append(f"{instance.key.run_id} {call.key}: {action}")
        self.tally.update([action, *[f"{instance.key.run_id} gave up {call.key}"] * (action == "fail")])
