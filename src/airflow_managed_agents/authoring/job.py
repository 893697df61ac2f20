"""One script of a model: its scope, its check, and which of its errors are the model's to mend."""

import json
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from airflow_managed_agents.authoring import description
from airflow_managed_agents.authoring.budget import ScriptBudget
from airflow_managed_agents.authoring.corrections import Corrections, Lineage
from airflow_managed_agents.authoring.helpers import Helper, helper_tools
from airflow_managed_agents.authoring.report import MAX_PRINTED, MAX_RESULT, CallSummary, Report, cut
from airflow_managed_agents.authoring.script_tool import ScriptTool, own_arguments
from airflow_managed_agents.authoring.transcripts import Transcripts
from airflow_managed_agents.engine import explain, passes
from airflow_managed_agents.engine.outcome import Deferring, Done, Failed, Waiting
from airflow_managed_agents.engine.scope import Scope
from airflow_managed_agents.exceptions import (
    AgentRejected,
    BudgetExceeded,
    Reached,
    ReplayError,
    ScriptError,
    TerminalAgentError,
    TransientAgentError,
)
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.record import CallRecord
from airflow_managed_agents.script.preflight import refusal
from airflow_managed_agents.script.source import MAX_SCRIPT_BYTES, Script
from airflow_managed_agents.tools.agent import AgentOptions


@dataclass(eq=False)
class Job:
    """``run`` is the run's own scope. ``report`` is set once the script has ended in a way that the model is told."""

    run: Scope
    number: int
    code: str
    helpers: Sequence[Helper]
    lineage: Lineage
    background: bool
    #: The model's turn that wrote it.
    turn: int
    report: Report | None = None
    _budget: ScriptBudget | None = None
    _printed: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"script {self.number}"

    async def check(self, corrections: Corrections, transcripts: Transcripts, helper_options: AgentOptions) -> None:
        """Give the script its scope, and set ``report`` if it cannot run. Any finding at all refuses it."""
        run = self.run
        try:
            self._script = Script.from_text(self.code, self.name)
            tools = [*run.catalog.tools.values(), *helper_tools(self.helpers, run.catalog.names, helper_options)]
            self._budget = budget = ScriptBudget(run.budget, self.lineage.finished)
            given = self.lineage, self.turn, self.background, corrections, transcripts, budget, run.bus
            self._scope = replace(
                run,
                name=self.lineage.scope,
                catalog=run.catalog.with_tools(ScriptTool(tool, *given) for tool in tools),
                budget=budget,
                policy=replace(run.policy, corrected=True, max_sleep=budget.options.limits.get("max_duration_secs")),
                on_print=self._printed.append,
            )
            if findings := await passes.findings(self._scope, self._script, {}, description.stubs(tools)):
                raise refusal(self._script, findings)
        except ScriptError as error:
            self._check_nothing_is_forgotten(())
            self.report = Report(status="refused", error=str(error))

    async def execute(self) -> Report | None:
        """Run the checked script, until it ends or the run defers. What is not the model's to mend is raised."""
        budget = self._budget
        assert budget is not None
        outcome = await passes.play(self._scope, self._script, {}, check=False)
        if isinstance(outcome, Deferring):
            return None
        report = _returned(outcome.value) if isinstance(outcome, Done) else self._failed(outcome, budget)
        self._check_nothing_is_forgotten(budget.asked)
        budget.refund()
        if report.status == "over_budget":
            report.error = budget.why_stopped()
        earlier = [replace(call, inherited=True) for call in report.calls if call.identity not in budget.asked]
        report.calls, report.spent = earlier + self.finished_calls(), dict(+budget.spent)
        report.printed = cut("".join(self._printed), MAX_PRINTED)
        return report

    def finished_calls(self) -> list[CallSummary]:
        if (budget := self._budget) is None:
            return []
        records = map(self.run.bus.history.records.get, filter(budget.used, budget.asked))
        return [self._summary(record, budget) for record in records if record and record.finished]

    def record(self, scope: str, ending: Literal["returned", "halted"], calls: Sequence[CallSummary] = ()) -> None:
        """Put a script that does not run into the run's record, as if it had run with every call replayed."""
        bus = self.run.bus
        bus.emit(ev.ScriptStarted(scope=scope, source=self.code[:MAX_SCRIPT_BYTES], filename=self.name))
        for call in calls:
            which: dict[str, Any] = {"call": call.identity, "number": bus.next_number(), "tool": call.tool}
            tokens: dict[str, Any] = {"input_tokens": call.input_tokens, "output_tokens": call.output_tokens}
            bus.emit(ev.CallQueued(**which))
            bus.emit(ev.CallReplayed(**which, **tokens, outcome=call.outcome, seconds=call.seconds))
        bus.emit(ev.ScriptEnded(scope=scope, outcome=ending))

    def _check_nothing_is_forgotten(self, asked: Container[str]) -> None:
        """The model hears only of the actions that a script asks for. It could repeat others of an earlier try."""
        recorded = self.run.bus.history.must_match(self.lineage.scope, self.run.catalog.at_most_once)
        if lost := [r for call, r in recorded.items() if call not in asked and call not in self.lineage.finished]:
            raise explain.forgotten(self.name, lost, self.run.bus)

    def _failed(self, outcome: Failed | Waiting, budget: ScriptBudget) -> Report:
        actions = self.lineage.actions
        match error := explain.error_of(outcome, self._script, self.run.bus):
            case ScriptError() | AgentRejected():
                report = Report(status="failed", error=str(error))
            case RecursionError():
                report = Report(status="failed", error="RecursionError: the script or a value is nested too deeply.")
            case BudgetExceeded():
                report = Report(status="over_budget")
            case ReplayError() if any(call.identity not in budget.asked for call in actions):
                text = "The script asks for a new action, but leaves out one that has happened, so it was stopped."
                report = Report(status="failed", error=text, calls=actions)
            case _:
                raise error
        # A script can fail in one branch while another is parked, and the model could then conclude without it.
        for call in outcome.calls:
            if isinstance(ending := call.ending, ev.CallFailed) and not isinstance(call.error, BudgetExceeded):
                kind = TerminalAgentError if ending.outcome == "terminal" else TransientAgentError
                raise kind(f"{ending.tool}: {ending.error}", reached=Reached(ending.reached))
        return report

    def _summary(self, record: CallRecord, budget: ScriptBudget) -> CallSummary:
        assert record.ending is not None
        start, ending = record.start, record.ending
        tool = budget.asked[start.call][0].tool
        result = tool.result_of(ending)
        failed = isinstance(result, Exception)
        return CallSummary(
            identity=start.call,
            tool=tool.name,
            arguments=own_arguments(start.arguments or {}),
            answer=None if failed else cut(_as_text(result), MAX_RESULT),
            error=str(result) if failed else None,
            key=start.key,
            at_most_once=start.at_most_once,
            # A correction may take a conversation another way, which sends its turns again. So none is promised free.
            reusable=not failed and tool.mode != "default" and start.conversation is None,
            inherited=start.call in budget.inherited,
            conversation=start.conversation,
            handle=ending.handle,
            seconds=ending.seconds,
            input_tokens=ending.input_tokens,
            output_tokens=ending.output_tokens,
        )


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _returned(result: Any) -> Report:
    try:
        size = len(_as_text(result))
    except ValueError:
        return Report(status="failed", error="ValueError: the result holds an integer that is too long for JSON.")
    if size > MAX_RESULT:
        error = f"The result has {size:,} characters, and the limit is {MAX_RESULT:,}. Return less."
        return Report(status="failed", error=error)
    return Report(status="succeeded", result=result)
