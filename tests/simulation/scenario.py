"""The life of one task instance: faulty tries, clears, edits and settlements, and then healthy tries to its end."""

import asyncio
import json
import logging
import random
import re
from collections import Counter
from dataclasses import replace
from functools import partial

from airflow.sdk._shared.secrets_masker import _secrets_masker
from cryptography.fernet import Fernet, MultiFernet
from pydantic_ai.exceptions import ModelHTTPError

from airflow_managed_agents import AgentFailed, AgentRejected, WorkflowTool
from airflow_managed_agents.engine.run import Host, run_script
from airflow_managed_agents.exceptions import TerminalAgentError, TransientAgentError
from airflow_managed_agents.inspection import settle, view
from airflow_managed_agents.inspection.account import Account
from airflow_managed_agents.journal import streams
from airflow_managed_agents.journal.memory import MemoryObjects, MemoryStore
from airflow_managed_agents.journal.shelf import Shelf
from airflow_managed_agents.journal.store import Journal, TaskInstanceKey
from airflow_managed_agents.options import Options, as_entries
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.identity import call_id, timed_out_call
from airflow_managed_agents.script.source import Script
from airflow_managed_agents.toolsets.failures import Bucket, classify_by_type
from airflow_managed_agents.workflow.errors import JournalUnavailable, ReplayError, UnknownOutcome
from tests.simulation import audit
from tests.simulation.audit import UNFINISHED, Violation
from tests.simulation.deferral import Deferrals, check_one_try
from tests.simulation.machine import SimulatedMachine, current_try
from tests.simulation.model import Model
from tests.simulation.scripts import Program
from tests.simulation.troubles import Troubles
from tests.simulation.vendor import REMAINS, SECRET, SESSION_LIFETIME, Throttled, Vendor
from tests.simulation.worker import FAULTS, Worker, WorkersObjects
from tests.support.quotas import Quota

KEY = TaskInstanceKey("dag", "run", "task")
_CIPHER = MultiFernet([Fernet(Fernet.generate_key())])
_RETRIES = 20
_LONGEST_TRY = 3000
_INJECTED = (JournalUnavailable, TransientAgentError, TerminalAgentError, ConnectionError, Throttled, ModelHTTPError)
_SILENT = logging.Logger("simulation", logging.CRITICAL)


def simulate(seed, kind=None):
    """Return the finished scenario. A ``Violation`` has the story so far as its note."""
    _secrets_masker().add_mask(SECRET)
    scenario = (kind or Scenario)(seed)
    with scenario.machine.running() as loop:
        loop.set_exception_handler(lambda _, context: scenario.complain(Violation(UNFINISHED, context)))
        try:
            loop.run_until_complete(scenario.play())
            scenario.check_books()
        except Exception as error:
            error.add_note(
                "\n".join([f"python -m tests.simulation --seed {seed} {getattr(kind, 'flag', '')}", *scenario.story])
            )
            raise
    return scenario


class Scenario:
    def __init__(self, seed):
        self._rng = rng = random.Random(seed)
        self.story, self.tally = [], Counter()
        self.machine = SimulatedMachine(seed)
        self._troubles = troubles = Troubles(seed)
        self.store, self.vendor = MemoryStore(), Vendor(rng, self.machine.now, self._on_job, troubles)
        self._objects = MemoryObjects()
        acts = rng.random() < 0.6
        self._unmarked = not acts and rng.random() < 0.25
        modes = {name: {"replayable": True} for name in ("ask", "search", "chat")}
        modes |= {rng.choice(list(modes)): {}} if self._unmarked else {"ticket": {"at_most_once": True}} if acts else {}
        self._deferrals = Deferrals(seed, self.vendor, self.tally, self.machine.now)
        paced = partial(self._deferrals.agent, rate_limit=troubles.rate_limit)
        self._agents = [
            paced(name, self.vendor, reattaches=rng.random() < 0.4, max_concurrency=rng.choice([None, 2]), **mode)
            for name, mode in modes.items()
        ]
        self._replayed_tools = {name for name, mode in modes.items() if mode}
        self._options = Options(
            max_concurrency=rng.choice([1, 3, 16]),
            throttle_wait=rng.choice([0, 60]) or 60 * (type(troubles.quotas["ask"]) is not Quota),
            max_failures=None if acts else rng.choice([None, 1]),
            **troubles.options,
        )
        self._on_clear = rng.choice(["auto", "auto", "resume", "restart"])
        self._edit_rate, self._acts = rng.choice([0, 0, 0.4, 0.7]), acts
        #: ``_agreed`` is the program that a person goes back to when a call is held.
        self._program = self._agreed = Program.generate(rng, acts=acts)
        if "timeouts" in self._program.kinds:  # A healthy agent is slow at times, which would fail try after try.
            self._options = replace(self._options, max_failures=None)
        self._model = Model(rng, self._program, self._on_turn) if rng.random() < 0.25 else None
        if self._model:  # Nobody edits a model's scripts.
            self._edit_rate = 0
        if self._model and {"polling", "watched ticket"} & set(self._program.kinds):  # It may sleep a minute in all.
            self.vendor.stretch = lambda: 1
        self._workers, self._max_tries = [], _RETRIES
        #: Answers that no request may be sent for again, and those of them that a green run must have used.
        self._kept, self._owed = set(), set()
        self._resends, self._given_up = Counter(), set()
        self._may_start_over = self._started_over = self._succeeded = False
        self._may_respell, self._busy, self._violation = acts, 0.0, None

    async def play(self):
        self._tell("model" if self._model else "script", self._program)
        if self._troubles.any:
            self._tell("troubles", self._troubles.options)
        rate = self._rng.choice([0, 0.05, 0.25])
        for _ in range(self._rng.randint(1, 5)):
            step = self._rng.randrange(self._rng.choice([10, 30, 30, 90]))
            error = await self._try(self._rng.choice(FAULTS), step, rate)
            if not await self._mend(error):
                return
            if error is None or classify_by_type(error).bucket is not Bucket.TRANSIENT or self._rng.random() < 0.15:
                self._clear()
            if self._rng.random() < self._edit_rate:
                self._edit_at_random()
        await self._finish()
        await self._let_old_tries_end()

    async def _finish(self):
        """With nothing going wrong any more, only what the faulty tries left behind may fail a try."""
        failures = Counter()
        while error := await self._try():
            if self.vendor.lifetime < SESSION_LIFETIME and re.search("lost twice|has to start over", str(error)):
                self._tell("too slow", "the script leaves more time between turns than a session lasts")
                return
            if self._troubles.has_bad_rows and (self._give_up_on_bad_rows(error) or "gave_up:" in str(error)):
                if "gave_up:" in str(error) or len(self._workers) > _RETRIES:
                    self._tell("bad row", "the script does not catch its failure, or meets one after another")
                    return
                continue
            # A re-attached run can bring an old failure, and each such run is collected once.
            inherited = any(isinstance(e, ev.CallStarted) and e.reattached for e in self._events(self._workers[-1]))
            failures[type(error)] += not inherited
            excused = inherited or isinstance(error, UnknownOutcome | ReplayError | AgentRejected | AgentFailed)
            # A script is not rerun within a try once an unmarked tool has run. By then a session can have expired, or
            # that tool's new answer can have reworded a turn.
            has_cause = self.vendor.has_an_old_session() or "a turn that the script has not seen" in str(error)
            excused |= self._unmarked and "left to a retry" in str(error) and has_cause
            if not excused or failures[type(error)] > (5 if isinstance(error, ReplayError | UnknownOutcome) else 1):
                raise Violation(UNFINISHED, repr(error))
            if len(self._workers) > _RETRIES:
                raise Violation(UNFINISHED, f"{error!r}, try after try")
            if not await self._mend(error):
                return
            if classify_by_type(error).bucket is not Bucket.TRANSIENT:
                self._clear()
        self.tally["finished"] += 1

    async def _try(self, *plan):
        """Run one try until Airflow takes it to be over. Return its error, or ``None`` if it was green."""
        pause = self._rng.choice([0, 0, 0.5, 20, 20, 3 * SESSION_LIFETIME])
        if pause > SESSION_LIFETIME or self.vendor.lifetime < SESSION_LIFETIME:
            self._may_start_over = True
        await asyncio.sleep(pause)
        self._workers.append(worker := Worker(len(self._workers) + 1, self.store, self._rng, *plan))
        worker.start(self._run(worker, self._program))
        began = self.machine.now()
        await asyncio.wait([worker.over], timeout=_LONGEST_TRY)
        self._busy += self.machine.now() - began
        if not worker.over.done():
            raise Violation(UNFINISHED, f"try {worker.number} hangs")
        gone = worker.dead or worker.superseded or worker.stopped
        error = TransientAgentError("gone") if gone else worker.task.exception()
        self._tell(f"try {worker.number}", f"{worker.struck or 'no fault'}; {repr(error)[:150] if error else 'green'}")
        self.tally.update([worker.struck, "tries", type(error).__name__ if error else "green"])
        if self._violation:
            raise self._violation
        if not isinstance(error, (*_INJECTED, UnknownOutcome, ReplayError, AgentRejected, AgentFailed, type(None))):
            raise Violation(UNFINISHED, repr(error)) from error
        self._review(worker)
        if error is None:
            blocks = {block.name for block in self._program.blocks}
            result = json.dumps(worker.task.result())
            if self._model and SECRET in result:
                raise Violation(audit.LEAKED, "in what a model was told")
            result = json.loads(self._as_sent(result) if self._model else result)
            books = self.vendor.jobs, self._owed, blocks, self._busy, self._given_up
            audit.check_result(result, *books, by_a_model=bool(self._model))
        return error

    async def _run(self, worker, program):
        current_try.set(worker)
        return await self._deferrals.segments(worker, partial(self._segment, worker, program))

    async def _segment(self, worker, program, news):
        shelf = self._shelf(worker.number, WorkersObjects(worker, self._objects))
        host = Host(
            journal=Journal(
                worker, KEY, worker.number, durable=True, sizes=self.machine.sizes, shelf=shelf, woken=bool(news)
            ),
            durable=True,
            try_number=worker.number,
            max_tries=self._max_tries,
            on_clear=self._on_clear,
            logger=_SILENT,
            machine=self.machine,
            defer_after=self._deferrals.after,
            woken=news,
            observers=[lambda event: self._on_event(worker, event)],
        )
        named = [WorkflowTool(a, name=program.tool) if a.at_most_once else a for a in self._agents]
        return await self._play(program, as_entries(named, durable=True), host)

    async def _play(self, program, entries, host):
        if self._model:
            return await self._model.run(entries, self._options, host)
        return await run_script(Script.from_text(program.source), {}, entries, self._options, host)

    def _shelf(self, try_number=None, objects=None):
        number = try_number or len(self._workers)
        objects = (objects or self._objects) if number >= self.machine.objects_from else None
        return Shelf(objects, _CIPHER if number >= self.machine.encrypted_from else None)

    # The books.

    def complain(self, violation):
        self._violation = self._violation or violation

    def check_books(self):
        accounts = {one.number: one for one in self._view().tries}
        for worker in self._workers:
            events = self._events(worker)
            readable = streams.read_stream(self.store.get, streams.try_stream(worker.number), Shelf(self._objects))
            if SECRET in repr([event for event in events if event.kind != "unmasked"] + readable.events):
                raise Violation(audit.LEAKED, f"by try {worker.number}")
            requests = sum(job.try_number == worker.number for job in self.vendor.jobs.values())
            stored = accounts[worker.number].account if worker.number in accounts else Account()
            ended = any(isinstance(event, ev.RunEnded) for event in events)
            check_one_try(worker.events, events, corrects=bool(self._model))
            audit.check_account(requests, worker.account, stored, ended=ended)

    @staticmethod
    def _as_sent(text):
        """Undo the masking of answers. A prompt that a model's script made of one was sent masked."""
        return re.sub(r'("answer": "#\d+)\*\*\*', rf"\1{SECRET}", text)

    def _on_job(self, job):
        self.tally["requests"] += 1
        # An old try pays for calls until a write of its own is refused. That is a stated limit.
        kept = () if current_try.get().superseded else self._kept
        try:
            audit.check_job(job, list(self.vendor.jobs.values()), kept, self._resends)
        except Violation as violation:
            self.complain(violation)

    def _on_turn(self, number):
        self.tally["turns"] += 1
        if not current_try.get().superseded and f"1/turn/{number}" in self._view().history.remembered:
            self.complain(Violation(audit.PAID_AGAIN, f"the model's turn {number}"))

    def _on_event(self, worker, event):
        """The rules let a conversation start over, at the price of its turns and all that was made of them."""
        if not worker.dead:
            worker.account.apply(event)
            worker.events.append(event)
        if not (worker.dead or worker.superseded) and isinstance(event, ev.ConversationRestarted):
            self._forget_turns()
        if isinstance(event, ev.CallAnswered) and event.answer == REMAINS:
            self.complain(Violation(audit.WRONG_RESULT, "what a cancelled run left was taken for its answer"))
        if isinstance(event, ev.SessionsEnded):
            self._may_start_over = True
            self.tally["sessions ended"] += 1
        if isinstance(event, ev.CallsCancelled):
            self.tally.update({"cancelled": event.count, "timed out": event.timed_out})
        if isinstance(event, ev.Slept):  # A clear reopens a timeout even if it cancelled nothing.
            self.tally["expired"] += timed_out_call(event.sleep) is not None
        if isinstance(event, ev.RunStarted):
            worker.journal_id = event.journal_id
        if isinstance(event, ev.CallStarted):
            worker.starts[event.call] = event
            self.tally.update(resent=event.resend, probes=event.probe)
        if isinstance(event, ev.GaveUp) and not worker.dead:
            self._note_given_up(worker.starts[event.call])
            self.tally["gave up"] += 1
            if self._troubles.most_failures(call_id(worker.journal_id, event.call)) < self._options.give_up_after:
                self.complain(Violation(audit.TOO_SOON, worker.starts[event.call].arguments))

    def _note_given_up(self, start):
        self._given_up |= {start.key, start.arguments["prompt"], start.arguments["prompt"].replace("***", SECRET)}
        self._given_up.discard(None)

    def _forget_turns(self):
        self._kept = {answer for answer in self._kept if self.vendor.jobs[answer].session is None}
        self._owed.clear()

    def _events(self, worker):
        return streams.read_stream(self.store.get, streams.try_stream(worker.number), self._shelf()).events

    def _review(self, worker):
        """Note what the try stored or saw, and whether the rules excuse the next one from using it."""
        events, jobs = self._events(worker), self.vendor.jobs
        kinds = Counter(event.kind for event in events)
        starts = [event for event in events if isinstance(event, ev.CallStarted)]
        probes = {start.call for start in starts if start.probe}
        answered = [event for event in events if isinstance(event, ev.CallAnswered) and event.call not in probes]
        self.tally.update(copies=any(f"try-{worker.number}/copy" in key for key in self.store.values))
        self.tally.update(
            replayed=sum(counts.replayed for counts in worker.account.by_tool.values()),
            reattached=sum(start.reattached for start in starts),
        )
        turns = Counter(start.call for start in starts if start.conversation)
        if turns - Counter(event.call for event in answered):
            self._may_start_over = True
        if any(start.at_most_once and start.key is None and not start.reattached for start in starts):
            self._agreed = self._program
        if events:
            self._succeeded = any(isinstance(e, ev.RunEnded) and e.outcome == "succeeded" for e in events)
        fresh = {event.answer for event in answered} | {text for text in worker.seen if text.startswith("#")}
        fresh = {answer.replace("***", SECRET) for answer in fresh}
        fresh = {answer for answer in fresh if jobs[answer].tool in self._replayed_tools}
        # A hand-written script must get an answer with a secret whole, so that one is asked for again.
        leaks = not self._model and any(SECRET in answer and self._is_lost(job) for answer, job in jobs.items())
        fresh -= {answer for answer in fresh if leaks and SECRET in answer and self._is_lost(jobs[answer])}
        self.tally["secrets"] += any(event.masked for event in answered)
        self._kept |= fresh
        self._owed |= fresh
        # Sending a first turn again starts its conversation over too.
        if kinds["conversation_restarted"] or any(s.conversation and s.why and s.why != "new" for s in starts):
            if not (self._may_start_over or self._unmarked or self._started_over):
                raise Violation(audit.PAID_AGAIN, "a conversation started over for no reason")
            self.tally["started over"] += 1
            self._started_over = True
            self._forget_turns()
        if leaks:
            self._may_start_over = self._started_over = True
            self._forget_turns()
        if self._unmarked or any(isinstance(e, ev.ScriptEnded) and e.outcome == "raised" for e in events):
            self._reopen()

    def _is_lost(self, job):
        """Whether an answer that holds a secret is stored only masked, as it also is when a kill parts two writes."""
        stored = (event for worker in self._workers for event in self._events(worker))
        return not any(event.kind == "unmasked" and event.answer == job.text for event in stored)

    def _reopen(self):
        """A call that is sent again has a new answer, which may change any later prompt, a turn's too."""
        failures = self.tally["expired"] + self.tally["gave up"] + sum(job[0] != "#" for job in self.vendor.jobs)
        if self._unmarked or failures:
            self._may_start_over = True
            self._forget_turns()

    # What people do.

    def _clear(self):
        self._tell("clear", self._on_clear)
        self._max_tries = len(self._workers) + _RETRIES
        guarded = any(job.tool == "ticket" for job in self.vendor.jobs.values())
        if not guarded and (self._on_clear == "restart" or (self._on_clear == "auto" and self._succeeded)):
            self._owed.clear()
        self._reopen()

    def _edit_at_random(self):
        chance = self._rng.random()
        if self._may_respell and chance < 0.6 and (program := self._program.respelled(self._rng)):
            self._edit("respell", program)
        elif self._acts and chance > 0.7:
            self._edit("rename", self._program.renamed(self._rng))
        else:
            self._edit("edit", self._program.edited(self._rng))

    def _edit(self, what, program):
        self._tell(what, program)
        self._program, self._may_start_over = program, True
        self._forget_turns()

    async def _mend(self, error):
        """Do what the error asks of a person. False means that the task is left failed."""
        if isinstance(error, UnknownOutcome | ReplayError):
            await self._let_old_tries_end()
        if isinstance(error, UnknownOutcome):
            seen = self._view()
            for row in seen.unknown:
                self._settle_truthfully(row.call, call_id(seen.history.first_try.journal_id, row.call))
        elif isinstance(error, ReplayError):
            return self._release_or_undo(error)
        return True

    def _give_up_on_bad_rows(self, error):
        """Return whether the try failed on one. A person leaves it to ``give_up_after`` for a while, if that is set."""
        seen = self._view()
        cancelled = {
            call for call, (step, _) in (seen.next_try.calls if seen.next_try else {}).items() if step == "cancel"
        }
        failed = [r.start for r in seen.history.records.values() if r.this_try and not r.finished]
        failed = [start for start in failed if start.call not in cancelled]
        bad = [s for s in failed if self._troubles.is_bad(s.tool, s.arguments["prompt"])]
        if not (bad and isinstance(error, TransientAgentError)):
            return False
        if self._on_clear != "restart" and (not self._options.give_up_after or self._troubles.chance(0.3)):
            for start in bad:
                self._note_given_up(start)
                self._settle(start.call, "fail")
            self._clear()
        return True

    def _settle_truthfully(self, call, sent_as):
        done = [job for job in self.vendor.jobs.values() if job.call_id == sent_as and job.acts]
        if not done and self._troubles.chance(0.4):
            self._note_given_up(self._view().history.records[call].start)
            self._settle(call, "fail")
            return
        self._resends[sent_as] += not done
        self._settle(call, *(("answer", done[0].text) if done else ("resend",)))

    def _release_or_undo(self, error):
        if not (holders := [hold.before for hold in self._view().holds]):
            if str(self._workers[-1].struck).startswith("failed writes"):
                return True  # The next try records the hold.
            raise Violation(UNFINISHED, repr(error))
        blocks, restored, harmless = {block.name: block for block in self._program.blocks}, self._program, []
        for row in holders:
            block = blocks.get(name := row.arguments["prompt"].partition("/")[0])
            keys = (row.key or "").partition(name)[0]
            if block and block.keys != keys:
                restored = restored.with_keys(name, keys)
            elif block and not keys:
                restored = replace(restored, tool=row.tool)
            else:  # It is gone, or its key will find it.
                harmless.append(row.call)
        if restored != self._program:
            self._edit("undo", restored)
        elif len(harmless) == len(holders):
            for call in harmless:
                self._settle(call, "release")
            self._agreed, self._may_respell = self._program, False
        elif self._program != self._agreed:
            self._edit("undo", self._agreed)
        elif self.tally["release"]:
            self._tell("held for good", "a ticket with no key was made of the answer to a call that a person released")
            return False
        elif self._started_over or (self._edit_rate and any(job.session for job in self.vendor.jobs.values())):
            self._tell("held for good", "a ticket with no key was made of an answer that had to be asked for again")
            return False
        else:
            raise Violation(UNFINISHED, f"nothing has changed, and yet: {error}")
        return True

    def _settle(self, call, action, answer=None):
        self._tell(action, call)
        parts = settle.settlement(self._view(), call, action, answer, by="person", at=self.machine.now())
        for key, value in parts.items():
            self.store.set(key, value, keep=True)

    def _view(self):
        return view.read(
            self.store.values, view.TaskState("failed", len(self._workers), self._max_tries), self._shelf()
        )

    async def _let_old_tries_end(self):
        _, running = await asyncio.wait([worker.task for worker in self._workers], timeout=_LONGEST_TRY)
        if running:
            raise Violation(UNFINISHED, "an old try never ends")
        if self._violation:
            raise self._violation

    def _tell(self, what, detail):
        self.story.append(f"{what}: {detail}")
        self.tally[what] += not what.startswith("try")
