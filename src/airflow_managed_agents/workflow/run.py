"""One try of a workflow: its tools, budget, journal and events, shared by every script that it runs."""

import asyncio
import copy
import itertools
import logging
import uuid
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from airflow_managed_agents.exceptions import TransientAgentError
from airflow_managed_agents.threads import in_thread
from airflow_managed_agents.toolsets.common_ai import mask_secrets
from airflow_managed_agents.toolsets.failures import Bucket, classify_by_type
from airflow_managed_agents.workflow import events as ev
from airflow_managed_agents.workflow import preflight, replay
from airflow_managed_agents.workflow.analysis import Finding, analyse
from airflow_managed_agents.workflow.budgets import Budget
from airflow_managed_agents.workflow.catalog import Catalog
from airflow_managed_agents.workflow.dispatch import Dispatcher
from airflow_managed_agents.workflow.driver import Driver, StartOver
from airflow_managed_agents.workflow.errors import JournalUnavailable, Paused, ReplayError
from airflow_managed_agents.workflow.options import Options, WorkflowTool
from airflow_managed_agents.workflow.recorder import Journal, Recorder
from airflow_managed_agents.workflow.report import Logger, Report
from airflow_managed_agents.workflow.sandbox import Raised, Sandbox
from airflow_managed_agents.workflow.script import Script

_LAST_WRITE_WHEN_STOPPED = 0.5
_UNRECORDED = (ev.CallQueued, ev.Printed)


@dataclass(frozen=True, kw_only=True)
class Host:
    """
    What whoever starts a run gives it. The defaults suit a run outside Airflow.

    :param journal: Keeps the run's record, and with ``durable`` also what a later try replays.
    :param context: What each ``WorkflowTool.when`` is called with.
    :param check_catalog: Raises if the host cannot run these tools, and returns any warnings to log.
    """

    journal: Journal | None = None
    durable: bool = False
    try_number: int = 1
    max_tries: int = 0
    on_clear: replay.OnClear = "auto"
    context: Any = None
    logger: Logger = logging.getLogger("airflow_managed_agents.workflow")  # noqa: RUF009
    observers: Sequence[ev.Observer] = ()
    check_catalog: Callable[[Catalog], Sequence[str]] | None = None


class Run:
    """Made by :func:`open_run`."""

    dispatcher: Dispatcher

    def __init__(self, catalog: Catalog, options: Options, host: Host) -> None:
        self.catalog, self.options, self._host = catalog, options, host
        self.budget = Budget(options)
        self.history = replay.History()
        self.next_number = itertools.count(1).__next__
        #: Whether a failed script's other calls go on and finish, because their answers will be used.
        self.keeps_results = host.durable
        self.report = Report(host.logger)
        self._observers: list[ev.Observer] = [self.report, *host.observers]
        if on_event := options.on_event:
            self._observers.append(lambda event: on_event(copy.deepcopy(event)))
        self._failed_observers: set[int] = set()
        self._recorder: Recorder | None = None
        self._journal_failed = False
        self._guard: ev.Observer | None = None
        self._max_sleep: float | None = None

    def observe(self, observer: ev.Observer) -> None:
        self._observers.append(observer)

    def confined(self, catalog: Catalog, budget: Budget, guard: ev.Observer) -> Self:
        """
        The same run, as one untrusted script sees it: with tools and a budget of its own, and a limit on its sleep.

        :param guard: Sees the events that the script itself causes, before anything else does. What it raises for
            a ``CallQueued`` ends the script before that call is sent.
        """
        view = copy.copy(self)
        view.catalog, view.budget, view._guard = catalog, budget, guard
        view._max_sleep = self.options.limits.get("max_duration_secs")
        return view

    @property
    def seed(self) -> str:
        return self._first_try.journal_id

    @property
    def started_at(self) -> float:
        return self._first_try.at

    @property
    def _first_try(self) -> ev.RunStarted:
        assert self.history.first_try is not None
        return self.history.first_try

    def emit(self, event: ev.Event) -> None:
        if self._guard:
            self._guard(event)
        if isinstance(event, ev.Notice):
            event.text = mask_secrets(event.text)
        self.history.apply(event)
        if self._recorder and not isinstance(event, _UNRECORDED):
            self._recorder.add(event)
        for position, observer in enumerate(self._observers):
            try:
                observer(event)
            except Exception:
                if position not in self._failed_observers:
                    self._failed_observers.add(position)
                    self._host.logger.exception("An event handler failed. Its later errors are not logged.")

    async def commit(self) -> None:
        """In a durable run, return once every event so far is stored."""
        if self._recorder and self._host.durable:
            await self._recorder.commit()

    def _unstored(self) -> int:
        return self._recorder.unstored if self._recorder else 0

    def command(self, verb: str, *options: str) -> str:
        return self._host.journal.command(verb, *options) if self._host.journal else f"managed-agents {verb}"

    async def check_strictly(self, script: Script, stubs: str) -> None:
        """Refuse a script with no inputs for any finding at all. ``stubs`` declares the tools to the type checker."""
        if findings := await self._findings(script, {}, stubs):
            raise preflight.refusal(script, findings)

    async def script(self, script: Script, inputs: Mapping[str, Any], *, scope: str = "", checked: bool = False) -> Any:
        """
        Check a script, run it and return its value. Calls are matched with the journal within ``scope``.

        :param checked: The script has passed :meth:`check_strictly`.
        """
        if not scope:  # A model's scripts have one, and the model is shown their recorded calls.
            self.history.drop_arguments(but=self.catalog.at_most_once)
        source = mask_secrets(script.source)
        started = partial(ev.ScriptStarted, scope=scope, filename=script.filename, first_line=script.first_line)
        self.emit(started(source=source))
        plain_inputs = preflight.check_inputs(inputs, self.catalog.names)
        if not checked:
            await self._check(script, plain_inputs)
        await self._prepare_tools(script)
        async with Sandbox(self.options.limits, self._max_sleep) as sandbox:
            for _, tool, name in self.history.broken_conversations(scope):
                why = "a turn was in flight when the last try ended, and cannot be re-attached"
                self.emit(ev.ConversationRestarted(scope=scope, tool=tool, conversation=name, why=why))
            paid: set[str] = set()
            restarted: set[replay.Conversation] = set()
            while True:
                driver = Driver(self, script, scope, sandbox, paid)
                try:
                    return await driver.drive(plain_inputs)
                except StartOver as start_over:
                    if (conversation := start_over.args[0]) in restarted:
                        raise TransientAgentError(
                            f"The conversation {conversation[2]!r} with {conversation[1]} was lost twice in one try."
                        ) from None
                    restarted.add(conversation)
                    self.budget.calls -= driver.spent
                    self.emit(started(source=source))

    async def _findings(self, script: Script, inputs: Mapping[str, Any], stubs: str | None = None) -> list[Finding]:
        try:
            # Not the script's own sandbox, which would keep the type checker's memory for the whole run.
            async with Sandbox(self.options.limits) as sandbox:
                return await preflight.find_problems(script, self.catalog, inputs, sandbox, stubs)
        except Raised as crash:
            raise script.error(str(crash), None) from None
        except RecursionError:
            raise script.error("SyntaxError: it is nested too deeply.", None) from None

    async def _check(self, script: Script, inputs: Mapping[str, Any]) -> None:
        findings = await self._findings(script, inputs)
        if certain := [finding for finding in findings if finding.certain]:
            raise preflight.refusal(script, certain)
        for finding in findings:
            self.emit(ev.Notice(text=f"{script.where(finding.line)}: {finding.message}", warning=True))

    async def _prepare_tools(self, script: Script) -> None:
        named = analyse(script.tree).free_names
        for name, tool in self.catalog.tools.items():
            if name in named:
                await in_thread(tool.prepare)

    async def _begin(self, resources: AsyncExitStack) -> None:
        host, guarded = self._host, bool(self.catalog.at_most_once)
        warnings = host.check_catalog(self.catalog) if host.check_catalog else ()
        recorder = Recorder(host.journal, self._on_journal_error, durable=host.durable) if host.journal else None
        opening = None
        if recorder:
            resources.callback(recorder.close)
        if recorder and host.durable:
            self.history = await recorder.load()
            opening = replay.open_try(self.history, host.try_number, host.max_tries, host.on_clear, guarded)
            if opening.action == "refuse" and self.history.too_new:
                raise ReplayError(f"{opening.reason} Nothing is sent. Clear the task once this worker is upgraded.")
            if opening.action == "refuse":
                raise ReplayError(
                    f"{opening.reason} It may have held at-most-once calls, so nothing is sent. Check what the "
                    f"agents have done, then discard the journal and clear the task:\n  {self.command('reset')}"
                )
        resumed = opening is not None and opening.action == "resume"
        damaged = bool(self.history.damage)
        if opening and resumed and self.history.last_try and self.history.last_try.try_number == host.try_number:
            opening = opening._replace(reason="The task goes on after waiting, so it resumes the journal.")
        self._recorder = recorder
        self.emit(
            ev.RunStarted(
                journal_id=self.seed if resumed else uuid.uuid4().hex,
                durable=host.durable,
                resumed=resumed,
                try_number=host.try_number,
                max_tries=host.max_tries,
                on_clear=host.on_clear,
                cleared=opening is not None and opening.cleared,
                keep=guarded or (resumed and self.history.holds_at_most_once),
                tools=self.catalog.describe(),
            )
        )
        self.dispatcher = Dispatcher(
            self.options, self.budget, self.emit, self.commit, self._unstored, self.seed, durable=host.durable
        )
        if opening:
            price = ", which repeats its at-most-once calls" if self.history.holds_at_most_once else ""
            advice = f" To start afresh{price}, run: {self.command('reset')}" if resumed else ""
            advice = " Every call is sent again." if damaged else advice
            self.emit(ev.Notice(text=opening.reason + advice, warning=damaged))
        for warning in warnings:
            self.emit(ev.Notice(text=warning, warning=True))
        # Airflow answers a superseded try's reads with "no such key", but refuses its writes.
        await self.commit()

    def _on_journal_error(self, error: JournalUnavailable) -> None:
        if self._host.durable:
            self.dispatcher.close(error)
        elif not self._journal_failed:
            self._journal_failed = True
            self._host.logger.warning("The run page will lack this run's record. %s", error)

    async def _end(self, error: BaseException | None) -> None:
        if error is None:
            self.emit(ev.RunEnded(outcome="succeeded"))
        elif isinstance(error, Exception):
            text = mask_secrets("\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())]))
            retryable = classify_by_type(error).bucket is Bucket.TRANSIENT
            self.emit(ev.RunEnded(outcome="failed", error=text[:8000], retryable=retryable))
        else:
            self.emit(ev.RunEnded(outcome="paused" if isinstance(error, Paused) else "stopped", retryable=True))
        if self._recorder is None:
            return
        if error is None and self._host.durable:
            await self._recorder.commit()
            return
        patience = None if isinstance(error, Exception | Paused | None) else _LAST_WRITE_WHEN_STOPPED
        with suppress(JournalUnavailable, TimeoutError):
            await asyncio.wait_for(self._recorder.commit(), patience)


@asynccontextmanager
async def open_run(
    entries: Sequence[WorkflowTool],
    options: Options,
    host: Host,
    make_catalog: Callable[..., Catalog] = Catalog,
) -> AsyncIterator[Run]:
    """Enter the toolsets, open or resume the journal, and on the way out record how the run ended."""
    async with AsyncExitStack() as resources:
        catalog = make_catalog(resources, durable=host.durable, context=host.context)
        await catalog.add(entries)
        run = Run(catalog, options, host)
        await run._begin(resources)
        resources.callback(asyncio.create_task(run.report.show_progress()).cancel)
        try:
            yield run
        except BaseException as error:
            await run._end(error)
            raise
        await run._end(None)


async def run_script(
    script: Script, inputs: Mapping[str, Any], entries: Sequence[WorkflowTool], options: Options, host: Host
) -> Any:
    async with open_run(entries, options, host) as run:
        return await run.script(script, inputs)
