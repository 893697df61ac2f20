"""One try of a workflow: opens its tools and its journal, puts the engine together, and records how it ended."""

import asyncio
import copy
import itertools
import logging
import math
import uuid
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from cryptography.fernet import MultiFernet

from airflow_managed_agents.engine import explain
from airflow_managed_agents.engine.budgets import Budget
from airflow_managed_agents.engine.bus import Bus
from airflow_managed_agents.engine.deferral.lull import Lull
from airflow_managed_agents.engine.deferral.recap import Recap
from airflow_managed_agents.engine.deferral.waking import News, Waking
from airflow_managed_agents.engine.dispatch import Dispatcher
from airflow_managed_agents.engine.machine import Machine
from airflow_managed_agents.engine.outcome import Deferring, Done
from airflow_managed_agents.engine.passes import play
from airflow_managed_agents.engine.scope import Policy, Scope
from airflow_managed_agents.engine.sender import Sender
from airflow_managed_agents.engine.shared.lookups import Lookups
from airflow_managed_agents.exceptions import JournalUnavailable, TransientAgentError
from airflow_managed_agents.inspection.progress import Gauge
from airflow_managed_agents.journal import settings
from airflow_managed_agents.journal.recorder import Recorder
from airflow_managed_agents.journal.store import Journal, Keeping
from airflow_managed_agents.masking import mask_error, masked
from airflow_managed_agents.observe.log import Logger, RunLog
from airflow_managed_agents.observe.privacy import withholding
from airflow_managed_agents.options import LEAST_ABSENCE, Options, WorkflowTool
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.history import History
from airflow_managed_agents.replay.rules import open_try
from airflow_managed_agents.script.source import Script
from airflow_managed_agents.text import composed
from airflow_managed_agents.tools.catalog import Catalog
from airflow_managed_agents.toolsets.failures import Bucket, classify_by_type
from airflow_managed_agents.toolsets.sessions import SessionStopper

_LAST_WRITE_WHEN_STOPPED, _LAST_STOPS_WHEN_STOPPED = 0.5, 1.5
_PROGRESS_SECONDS = 5
_WHICH_AGENT = ("agent", "mode", "cache", "ledger")
_DETACHING_SECONDS = 1.0
_MUCH_FOR_A_DATABASE = 50 * 10**6


@dataclass(frozen=True, kw_only=True)
class Host:
    """
    What whoever starts a run gives it. The defaults suit a run outside Airflow.

    :param journal: Keeps the run's record, and with ``durable`` also what a later try replays.
    :param retries: How many the task has. A clear raises ``max_tries`` above that.
    :param context: What each ``WorkflowTool.when`` is called with.
    :param check_catalog: Raises if the host cannot run these tools, and returns any warnings to log.
    :param private: The log and the run's error quote no data. Events, and so the journal, still do.
    :param logs_prints: Whether what a script prints is logged.
    :param defer_after: If it is set, a durable run may end as ``Deferring``.
    :param woken: Set for each segment but a try's first. The journal must have been told so too.
    :param deadline: When the try's ``execution_timeout`` is up, in seconds since the epoch. The run is stopped then.
    :param shows_secrets: Whether scripts are given answers whole. If not, the journal does not say which are masked.
    """

    journal: Journal | None = None
    durable: bool = False
    try_number: int = 1
    max_tries: int = 0
    retries: int | None = None
    on_clear: ev.OnClear = "auto"
    cipher: Callable[[], MultiFernet | None] = settings.cipher
    context: Any = None
    logger: Logger = logging.getLogger("airflow_managed_agents.workflow")  # noqa: RUF009
    observers: Sequence[ev.Observer] = ()
    check_catalog: Callable[[Catalog], Sequence[str]] | None = None
    machine: Machine = Machine()  # noqa: RUF009
    private: bool = field(default_factory=settings.encrypts)
    logs_prints: bool = True
    shows_secrets: bool = True
    defer_after: float | None = None
    woken: News | None = None
    deadline: float = math.inf


class Run:
    """Made by :func:`open_run`."""

    scope: Scope

    def __init__(self, host: Host, keeping: Keeping) -> None:
        self._host, self._keeping = host, keeping
        self._recorder: Recorder | None = None
        self._journal_failed = self._is_large = self._ended = False

    async def script(self, script: Script, inputs: Mapping[str, Any]) -> Any:
        """Check a hand-written script, run it and return its value, or ``Deferring``."""
        records = self.scope.bus.history.drop_arguments(but=self.scope.catalog.at_most_once)
        for record, start in zip(records, await self.scope.bus.whole([r.start for r in records]), strict=True):
            record.start = start
        if isinstance(outcome := await play(self.scope, script, inputs), Done):
            if masked(outcome.value) is not outcome.value:
                text = (
                    "The result holds a secret that Airflow knows. It is returned as it is, and XComs are not masked."
                )
                self.scope.bus.tell(text, warning=True)
            return outcome.value
        if isinstance(outcome, Deferring):
            return outcome
        raise explain.error_of(outcome, script, self.scope.bus)

    async def begin(self, catalog: Catalog, options: Options, resources: AsyncExitStack) -> None:
        host, machine, gauge = self._host, self._host.machine, Gauge()
        history = History(new_map=machine.disk_map) if self._keeping == "none" else History()
        warnings = list(host.check_catalog(catalog)) if host.check_catalog else []
        if options.give_up_after and not any(tool.mode == "replayable" for tool in catalog.tools.values()):
            warnings += ["give_up_after has no effect, since no agent is marked replayable=True."]
        observers: list[ev.Observer] = [RunLog(host.logger, private=host.private, prints=host.logs_prints)]
        observers += host.observers
        if host.journal:
            self._recorder = Recorder(host.journal, machine.thread(), self, durable=host.durable)
            resources.callback(self._recorder.close)
            if host.durable:
                recalls = ev.recalls_of(observers) if host.woken else []
                look_up_to = host.max_tries + 1 if catalog.at_most_once else 0
                await self._recorder.load(history, look_up_to, self._keeping, recalls)
        if on_event := options.on_event:
            observers.append(partial(self._pass_on, on_event))
        bus, budget = Bus(history, self._recorder, observers, host.logger, machine.now, gauge), Budget(options)
        self._stopper = SessionStopper(partial(bus.tell, warning=True))
        payer = host.journal.task.as_payer() if host.journal else None
        self.lookups = Lookups(bus, machine, payer, host.cipher, shows_secrets=host.shows_secrets)
        resources.callback(self.lookups.close)
        modes = {"durable": host.durable, "deferrable": host.defer_after is not None, "private": host.private}
        sender = Sender(bus, budget, machine, self._stopper, self.lookups, **modes)
        dispatcher = Dispatcher(bus, budget, sender, machine.chance.random)
        news = host.woken and self._checked(host.woken, history)
        self.scope = Scope(
            catalog=catalog,
            budget=budget,
            policy=Policy(durable=host.durable),
            recap=Recap(bus),
            bus=bus,
            dispatcher=dispatcher,
            machine=machine,
            lull=Lull(bus, budget, dispatcher, sender, host.defer_after, host.deadline),
            waking=Waking(bus, news, max(host.defer_after or 0, LEAST_ABSENCE)),
        )
        if news:
            self._wake(news, gauge)
        else:
            self._open_try()
            for warning in warnings:
                bus.tell(warning, warning=True)
        # Airflow answers a superseded try's reads with "no such key", which looks like a first try. It does refuse
        # that try's writes, so one write comes before any call.
        await bus.commit()
        for chore in self._report_progress(gauge), self.scope.lull.watch():
            resources.callback(asyncio.create_task(chore).cancel)
        if host.deadline < math.inf and (main := asyncio.current_task()):
            resources.callback(asyncio.get_running_loop().call_later(host.deadline - bus.now(), main.cancel).cancel)

    def _checked(self, news: News, history: History) -> News | None:
        """Return nothing if the journal is lost, which is then dealt with as at the start of a try."""
        if history.last_try is None and not history.damage:
            history.apply(ev.Damaged(problem="it was deleted or has expired while the task was deferred"))
        if history.damage:
            return None
        if not (
            history.segments.deferred and history.last_try and history.last_try.try_number == self._host.try_number
        ):
            # Airflow lets every worker of a try write. It refuses them all once this one has failed.
            raise JournalUnavailable("Another worker has taken up this try since it deferred.")
        return news

    def _wake(self, news: News, gauge: Gauge) -> None:
        scope, history, deferred = self.scope, self.scope.bus.history, self.scope.waking.deferred
        scope.bus.next_number = itertools.count(history.segments.last_call + 1).__next__
        scope.budget.tokens = deferred.tokens
        scope.bus.emit(ev.Woke(why=news.why))
        for call in deferred.runs:
            gauge(history.records[call].start)
        scope.dispatcher.take_over(deferred, scope.catalog.tools.values())

    def check_agents(self) -> None:
        """What is rendered is as the try began, but the Dag file may have been edited since."""
        assert self.scope.bus.history.last_try
        began_with, now = self.scope.bus.history.last_try.tools, self.scope.catalog.describe()
        for name in sorted(began_with.keys() | now.keys()):
            before, after = began_with.get(name), now.get(name)
            if not (before and after) or any(before.get(fact) != after.get(fact) for fact in _WHICH_AGENT):
                raise TransientAgentError(
                    composed(f"The tool {name} was changed while the task was deferred. The next try uses it as it is.")
                )

    def _pass_on(self, on_event: ev.Observer, event: ev.Event) -> None:
        with withholding(self._host.private):
            on_event(copy.deepcopy(event))

    async def _report_progress(self, gauge: Gauge) -> None:
        while not self._ended:
            if progress := gauge.read(asyncio.get_running_loop().time()):
                self.scope.bus.emit(progress)
            await asyncio.sleep(_PROGRESS_SECONDS)

    def _open_try(self) -> None:
        host, bus, catalog = self._host, self.scope.bus, self.scope.catalog
        history, guarded = bus.history, bool(catalog.at_most_once)
        opening = open_try(history, host.try_number, host.max_tries, host.on_clear, guarded)
        if opening.action == "refuse":
            raise explain.unreadable_journal(opening, bus)
        resumed, damaged = opening.action == "resume", bool(history.damage)
        raised = host.retries is not None and host.try_number > 1 and host.max_tries > host.retries
        was_cleared = opening.cleared or (raised and history.last_try is None)
        new_id = uuid.UUID(int=host.machine.chance.getrandbits(128), version=4).hex
        bus.emit(
            ev.RunStarted(
                journal_id=bus.first_try.journal_id if resumed else new_id,
                durable=host.durable,
                resumed=resumed,
                try_number=host.try_number,
                max_tries=host.max_tries,
                on_clear=host.on_clear,
                cleared=opening.cleared,
                asks_again=not resumed and was_cleared and any(tool.memory for tool in catalog.tools.values()),
                keep=guarded or (resumed and history.holds_at_most_once),
                tools=catalog.describe(),
            )
        )
        if host.journal and host.durable:
            price = ", which repeats its at-most-once calls" if history.holds_at_most_once else ""
            price += " that no ledger has" if price and any(tool.has_ledger for tool in catalog.tools.values()) else ""
            advice = f" To start afresh{price}, run: {bus.command('reset')}" if resumed else ""
            bus.tell(opening.reason + (" Every call is sent again." if damaged else advice), warning=damaged)

    def stored(self, answers: list[tuple[ev.CallAnswered, ev.Stashed]]) -> None:
        for answer in answers:
            self.scope.bus.history.stash(*answer)
        journal = self._host.journal
        if journal and journal.bytes_in_store > _MUCH_FOR_A_DATABASE and not (self._is_large or self._ended):
            self._is_large = True
            self.scope.bus.tell(
                f"This try has put over {_MUCH_FOR_A_DATABASE // 10**6} MB into Airflow's database. Set "
                "[managed_agents] journal_path to keep large journals in object storage.",
                warning=True,
            )

    def not_stored(self, error: JournalUnavailable) -> None:
        if self._host.durable:
            self.scope.dispatcher.close(error)
        elif not self._journal_failed:
            self._journal_failed = True
            self._host.logger.warning("The run page will lack this run's record. %s", error)

    async def end(self, ending: ev.RunEnded) -> None:
        """Record how the try ended, unless that has been done. Only a durable success must be stored."""
        if self._ended:
            return
        self._ended = True
        try:
            if ending.outcome != "succeeded":
                await self.lookups.wind_down(_LAST_WRITE_WHEN_STOPPED if ending.outcome == "stopped" else None)
            await self._end_conversations(ending)
            await self._stopper.finish(_LAST_STOPS_WHEN_STOPPED if ending.outcome == "stopped" else None)
        finally:
            if going := self._host.durable and self.scope.bus.history.runs.going():
                self.scope.bus.tell(explain.runs_going(going, self.scope.bus), warning=True)
            self.scope.bus.emit(ending)
        if ending.outcome == "succeeded" and self._host.durable:
            await self.scope.bus.commit()
        elif self._recorder:
            patience = _LAST_WRITE_WHEN_STOPPED if ending.outcome == "stopped" else None
            with suppress(JournalUnavailable, TimeoutError):
                await asyncio.wait_for(self._recorder.commit(), patience)

    async def defer(self, deferring: Deferring) -> None:
        """Store all that the next segment needs."""
        bus, dispatcher = self.scope.bus, self.scope.dispatcher
        await dispatcher.wait(list(dispatcher.flights), _DETACHING_SECONDS)
        await self._stopper.finish(None)
        bus.emit(deferring.event)
        self._ended = bus.is_closed = True
        await bus.commit()

    async def _end_conversations(self, ending: ev.RunEnded) -> None:
        """Stop their sessions, unless a later try may need them. Any failed task can be cleared."""
        if not self._host.durable or ending.outcome == "succeeded":
            await self.stop_sessions(None)

    async def stop_sessions(self, scope: str | None) -> None:
        """Stop those of one row's conversations, or of all."""
        bus, tools, live = self.scope.bus, self.scope.catalog.tools, self.scope.bus.history.conversations.live
        used = {id_: tool for name in (live if scope is None else [scope]) for id_, tool in live.get(name, {}).items()}
        sessions = [session for name, tool in used.items() if tool in tools and (session := tools[tool].session(name))]
        if names := [session.id for session in sessions if session.ends]:
            bus.emit(ev.SessionsEnded(sessions=names, scope=scope))
            try:
                await bus.commit()
            except JournalUnavailable:  # A later try would send a turn to a session that has forgotten the others.
                return
        for session in sessions:
            self._stopper.release(session)


@asynccontextmanager
async def open_run(
    entries: Sequence[WorkflowTool],
    options: Options,
    host: Host,
    make_catalog: Callable[..., Catalog] = Catalog,
    *,
    keeping: Keeping = "all",
) -> AsyncIterator[Run]:
    async with AsyncExitStack() as resources:
        catalog = make_catalog(resources, durable=host.durable, context=host.context)
        await catalog.add(entries)
        run = Run(host, keeping)
        await run.begin(catalog, options, resources)
        try:
            if host.woken:
                run.check_agents()
            await run.lookups.open(list(catalog.tools.values()))
            yield run
            await run.lookups.finish()
        except Exception as error:
            mask_error(error)
            text = masked("\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())]))
            retryable = classify_by_type(error).bucket is Bucket.TRANSIENT
            wait = run.scope.dispatcher.retry_after if retryable else None
            await run.end(ev.RunEnded(outcome="failed", error=text[:8000], retryable=retryable, retry_after=wait))
            with withholding(host.private):
                raise
        except BaseException:
            await run.end(ev.RunEnded(outcome="stopped", retryable=True))
            raise
        deferring = run.scope.lull.outcome
        await (run.defer(deferring) if deferring else run.end(ev.RunEnded(outcome="succeeded")))


async def run_script(
    script: Script, inputs: Mapping[str, Any], entries: Sequence[WorkflowTool], options: Options, host: Host
) -> Any:
    async with open_run(entries, options, host, keeping="events") as run:
        return await run.script(script, inputs)
