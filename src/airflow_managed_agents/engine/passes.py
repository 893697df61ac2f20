"""A script within a scope: its checks, and as many passes as it takes."""

from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from airflow_managed_agents.engine import explain
from airflow_managed_agents.engine.driver import Driver
from airflow_managed_agents.engine.outcome import Done, Failed, Restart, Waiting
from airflow_managed_agents.engine.scope import Scope
from airflow_managed_agents.masking import masked
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.conversations import Conversation
from airflow_managed_agents.script import preflight
from airflow_managed_agents.script.analysis import analyse
from airflow_managed_agents.script.findings import Finding
from airflow_managed_agents.script.inputs import check_inputs
from airflow_managed_agents.script.rewrite import rewrite
from airflow_managed_agents.script.source import Script
from airflow_managed_agents.script.steps import Raised
from airflow_managed_agents.text import Quoting, composed


async def findings(scope: Scope, script: Script, inputs: Mapping[str, Any], stubs: str | None = None) -> list[Finding]:
    try:
        # Not the script's own sandbox, which would keep the type checker's memory for the whole run.
        async with scope.machine.sandbox(scope.budget.options.limits) as sandbox:
            return await preflight.find_problems(script, scope.catalog, inputs, sandbox, stubs)
    except Raised as crash:
        raise script.error(str(crash), None) from None
    except RecursionError:
        raise script.error("SyntaxError: it is nested too deeply.", None) from None


async def play(
    scope: Scope, script: Script, inputs: Mapping[str, Any], *, check: bool = True
) -> Done | Failed | Waiting:
    """Run a script. What is found wrong before its first pass is raised."""
    bus, source = scope.bus, masked(script.source)
    started = partial(ev.ScriptStarted, scope=scope.name, filename=script.filename, first_line=script.first_line)
    bus.emit(started(source=source))
    plain_inputs = check_inputs(
        inputs,
        scope.catalog.names,
        scope.budget.options.limits,
        lambda text, warning: bus.tell(Quoting(text), warning=warning),
    )
    found = await findings(scope, script, plain_inputs) if check else []
    if certain := [finding for finding in found if finding.certain]:
        raise preflight.refusal(script, certain)
    for finding in found:
        bus.tell(composed(f"{script.where(finding.line)}: ", Quoting(finding.message)), warning=True)
    program = rewrite(script, scope.catalog.names, plain_inputs, found)
    used, policy = analyse(script.tree).free_names, scope.policy
    may_start_over = analyse(script.tree).may_converse or any(tool.shared for tool in scope.catalog.tools.values())
    scope = replace(scope, policy=replace(policy, rereads=policy.durable or policy.corrected or may_start_over))
    with closing(scope.machine.thread()) as thread:
        for name, tool in list(scope.catalog.tools.items()):
            if name in used:
                await thread.run(tool.prepare)
    async with scope.machine.sandbox(scope.budget.options.limits, scope.policy.max_sleep) as sandbox:
        for _, tool_name, name in bus.history.conversations.broken(scope.name):
            why = "a turn was in flight when the last try ended, and cannot be re-attached"
            bus.emit(ev.ConversationRestarted(scope=scope.name, tool=tool_name, conversation=name, why=why))
        paid: set[str] = set()
        restarts: Counter[Conversation] = Counter()
        while True:
            driver = Driver(scope, program, plain_inputs, sandbox, paid)
            if not isinstance(outcome := await driver.drive(), Restart):
                return outcome
            restarts.update(set(outcome.conversations))
            conversation = max(sorted(restarts), key=restarts.__getitem__)
            if restarts[conversation] > 1 + scope.budget.options.call_retries:
                return Failed(explain.lost_too_often(conversation, restarts[conversation]))
            scope.budget.calls -= driver.spent
            bus.emit(started(source=source))
