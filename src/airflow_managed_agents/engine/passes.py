"""A script within a scope: its checks, and as many passes as it takes."""

from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

from airflow_managed_agents.engine import explain
from airflow_managed_agents.engine.driver import Driver
from airflow_managed_agents.engine.outcome import Deferring, Done, Failed, Restart, Waiting
from airflow_managed_agents.engine.scope import Scope
from airflow_managed_agents.masking import masked
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.conversations import Conversation
from airflow_managed_agents.replay.identity import digest
from airflow_managed_agents.script import preflight
from airflow_managed_agents.script.analysis import analyse
from airflow_managed_agents.script.findings import Finding
from airflow_managed_agents.script.inputs import check_inputs
from airflow_managed_agents.script.per_row import ROW
from airflow_managed_agents.script.rewrite import Program, rewrite
from airflow_managed_agents.script.source import Script
from airflow_managed_agents.script.steps import Raised, Stepper
from airflow_managed_agents.text import Quoting, composed


async def findings(
    scope: Scope, script: Script, inputs: Collection[str], stubs: str | None = None, row: str | None = None
) -> list[Finding]:
    try:
        # Not the script's own sandbox, which would keep the type checker's memory for the whole run.
        async with scope.machine.sandbox(scope.budget.options.limits) as sandbox:
            return await preflight.find_problems(script, scope.catalog, inputs, sandbox, stubs, row)
    except Raised as crash:
        raise script.error(str(crash), None) from None
    except RecursionError:
        raise script.error("SyntaxError: it is nested too deeply.", None) from None


class Prepared(NamedTuple):
    scope: Scope
    program: Program
    inputs: dict[str, Any]


async def prepare(
    scope: Scope, script: Script, inputs: Mapping[str, Any], *, check: bool = True, row: str | None = None
) -> Prepared:
    """
    Raise what is found wrong before a script's first pass.

    :param row: For a table's script, the declaration of the variable ``row``.
    """
    scope = replace(scope, recap=(recap := scope.waking.recap(scope.name)))
    _announce(scope, script)
    plain_inputs = check_inputs(
        inputs,
        scope.catalog.names,
        scope.budget.options.limits,
        lambda text, warning: recap.tell(Quoting(text), warning=warning),
    )
    found = await findings(scope, script, plain_inputs, row=row) if check else []
    if certain := [finding for finding in found if finding.certain]:
        raise preflight.refusal(script, certain)
    for finding in found:
        recap.tell(composed(f"{script.where(finding.line)}: ", Quoting(finding.message)), warning=True)
    program = rewrite(script, scope.catalog.names, [*plain_inputs, *[ROW] * bool(row)], found)
    used, policy = analyse(script.tree).free_names, scope.policy
    may_start_over = analyse(script.tree).may_converse or any(tool.shared for tool in scope.catalog.tools.values())
    scope = replace(scope, policy=replace(policy, rereads=policy.durable or policy.corrected or may_start_over))
    with closing(scope.machine.thread()) as thread:
        for name, tool in list(scope.catalog.tools.items()):
            if name in used:
                await thread.run(tool.prepare)
    _name_edition(scope, script, plain_inputs)
    return Prepared(scope, program, plain_inputs)


async def play(
    scope: Scope, script: Script, inputs: Mapping[str, Any], *, check: bool = True
) -> Done | Failed | Waiting | Deferring:
    """Check a script and run it."""
    prepared = await prepare(scope, script, inputs, check=check)
    async with scope.machine.sandbox(scope.budget.options.limits, scope.policy.max_sleep) as sandbox:
        outcome = await Passes(*prepared, sandbox).run()
    return replace(outcome, began_with={"inputs": prepared.inputs}) if isinstance(outcome, Deferring) else outcome


class Passes:
    """Runs a script that has been announced, again each time that a conversation has to start over."""

    def __init__(self, scope: Scope, program: Program, inputs: dict[str, Any], sandbox: Stepper) -> None:
        self._scope, self._program, self._inputs, self._sandbox = scope, program, inputs, sandbox
        self._paid: set[str] = set()
        for _, tool, name in () if scope.recap.is_on else scope.bus.history.conversations.broken(scope.name):
            why = "a turn was in flight when the last try ended, and cannot be re-attached"
            scope.bus.emit(ev.ConversationRestarted(scope=scope.name, tool=tool, conversation=name, why=why))
        #: That of the latest pass.
        self.driver = Driver(scope, program, inputs, sandbox, self._paid)
        #: Whether any pass had a side effect.
        self.acted = self._halted = False

    @property
    def is_recap(self) -> bool:
        """Whether it had ended before the try deferred, and has only gone over that."""
        return self._scope.recap.is_on and self._scope.recap.began is None

    def halt(self) -> None:
        """Start nothing new. It ends as ``Waiting``, unless it has ended already."""
        self._halted = True
        self.driver.broker.halt(Waiting())

    async def run(self) -> Done | Failed | Waiting | Deferring:
        scope, restarts = self._scope, Counter[Conversation]()
        while True:
            outcome = await self.driver.drive()
            self.acted |= self.driver.broker.acted
            if not isinstance(outcome, Restart):
                return outcome
            if self._halted:
                return Waiting()
            restarts.update(set(outcome.conversations))
            conversation = max(sorted(restarts), key=restarts.__getitem__)
            if restarts[conversation] > 1 + scope.budget.options.call_retries:
                return Failed(explain.lost_too_often(conversation, restarts[conversation]))
            scope.budget.calls -= self.driver.spent
            if scope.row:
                scope.bus.emit(ev.RowStarted(scope=scope.name, row=scope.row.number))
            else:
                _announce(scope, self._program.script)
                _name_edition(scope, self._program.script, self._inputs)
            self.driver = Driver(scope, self._program, self._inputs, self._sandbox, self._paid)


def _announce(scope: Scope, script: Script) -> None:
    place: dict[str, Any] = {"filename": script.filename, "first_line": script.first_line}
    scope.recap.emit(ev.ScriptStarted(scope=scope.name, source=masked(script.source), **place))


def _name_edition(scope: Scope, script: Script, inputs: dict[str, Any]) -> None:
    """The edition decides which recorded order is repeated."""
    if (scope.policy.durable or scope.policy.corrected) and not scope.recap.is_on:
        tools = {name: [tool.agent, tool.returns] for name, tool in scope.catalog.tools.items()}
        scope.bus.emit(ev.EditionNamed(scope=scope.name, edition=digest(script.source, repr(inputs), repr(tools))))
