"""One script of a model: its check, its share of the budget, and which of its errors are the model's to mend."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from airflow_managed_agents.authoring import description
from airflow_managed_agents.authoring.corrections import Lineage
from airflow_managed_agents.authoring.helpers import Helper, helper_tools
from airflow_managed_agents.authoring.outcome import MAX_PRINTED, MAX_RESULT, FinishedCall, Outcome, cut
from airflow_managed_agents.authoring.script_tool import AFTER, ScriptTool
from airflow_managed_agents.exceptions import AgentRejected, Reached, TerminalAgentError, TransientAgentError
from airflow_managed_agents.text import counted
from airflow_managed_agents.workflow import events as ev
from airflow_managed_agents.workflow.budgets import Budget
from airflow_managed_agents.workflow.errors import BudgetExceeded, ReplayError, ScriptError
from airflow_managed_agents.workflow.replay import Record
from airflow_managed_agents.workflow.run import Run
from airflow_managed_agents.workflow.script import Script
from airflow_managed_agents.workflow.tools import Tool

if TYPE_CHECKING:
    from airflow_managed_agents.authoring.session import Session


class Job:
    """``outcome`` is set once the script has ended in a way that the model can be told of."""

    def __init__(
        self, session: "Session", number: int, code: str, helpers: Sequence[Helper], lineage: Lineage, background: bool
    ) -> None:
        self.session, self.number, self.code, self.helpers = session, number, code, helpers
        self.lineage, self.background = lineage, background
        self.name = f"script {number}"
        self.outcome: Outcome | None = None
        #: The run as this script sees it, from the check on.
        self.view: Run | None = None
        self._run = session.run
        self._inherited = set(lineage.finished)
        self._asked: dict[str, str] = {}  # The tool of each call, by identity.
        self._numbers: set[int] = set()
        self._sent: set[str] = set()
        self._replayed: set[str] = set()
        self._spent: Counter[str] = Counter()
        self._printed: list[str] = []
        self._wanted: Tool | None = None  # The tool whose call did not fit the budget.

    async def check(self) -> None:
        """Set ``outcome`` if the script cannot run."""
        run = self._run
        try:
            self._script = Script.from_text(self.code, self.name)
            helpers = helper_tools(self.helpers, run.catalog.names, self.session.helper_options)
            tools = [*run.catalog.tools.values(), *helpers]
            catalog = run.catalog.with_tools(cast(Tool, ScriptTool(tool, self)) for tool in tools)
            # This one only stops a flood of requests early. The exact count is the run's own, in `charge`.
            rough = Budget(replace(run.options, max_calls=run.budget.calls_left + len(self._inherited)))
            self.view = run.confined(catalog, rough, self._guard)
            self.view.keeps_results = True
            await self.view.check_strictly(self._script, description.stubs(tools))
        except ScriptError as error:
            self.outcome = Outcome(status="refused", error=str(error))

    async def execute(self) -> Outcome:
        """Run the checked script. What is not the model's to mend is raised."""
        assert self.view is not None
        try:
            result = await self.view.script(self._script, {}, scope=self.lineage.scope, checked=True)
            outcome = _returned(result)
        except (ScriptError, AgentRejected) as error:
            outcome = Outcome(status="failed", error=str(error))
        except RecursionError:
            outcome = Outcome(status="failed", error="RecursionError: the script or a value is nested too deeply.")
        except BudgetExceeded:
            outcome = Outcome(status="over_budget")
        except ReplayError:
            if all(call.call in self._asked for call in self.lineage.actions if call.key is None):
                raise
            error_text = "The script asks for a new action, but leaves out one that has happened, so it was stopped."
            outcome = Outcome(status="failed", error=error_text, calls=self.lineage.actions)
        self._raise_hidden_outage()
        self._refund()
        if outcome.status == "over_budget":
            outcome.error = self._over_budget()
        earlier = [replace(call, inherited=True) for call in outcome.calls if call.call not in self._asked]
        outcome.calls, outcome.spent = earlier + self.finished_calls(), dict(+self._spent)
        outcome.printed = cut("".join(self._printed), MAX_PRINTED)
        return outcome

    def charge(self, tool: Tool) -> None:
        """Take one call from the run's budget, or raise ``BudgetExceeded``."""
        try:
            self._run.budget.check(Counter([tool]))
        except BudgetExceeded:
            self._wanted = tool
            raise
        self._run.budget.calls[tool.name] += 1
        self._spent[tool.name] += 1

    def finished_calls(self) -> list[FinishedCall]:
        records = (self._record(call) for call in self._asked)
        return [self._finished(record) for record in records if record and record.finished]

    def notice(self, event: ev.Event) -> None:
        """Take an event of the whole run."""
        if isinstance(event, ev.CallStarted) and event.number in self._numbers:
            self._sent.add(event.call)
        elif isinstance(event, ev.CallFailed) and event.outcome in ("transient", "terminal") and self.view:
            # No correction follows an outage, so only a journal has a use for further answers.
            self.view.keeps_results = self._run.keeps_results

    def _guard(self, event: ev.Event) -> None:
        assert self.view is not None
        match event:
            case ev.CallQueued():
                if event.call not in self._asked and event.call not in self._inherited:
                    self.charge(self.view.catalog.tools[event.tool])
                self._asked[event.call] = event.tool
                self._numbers.add(event.number)
            case ev.CallReplayed():
                self._replayed.add(event.call)
                if event.call not in self._inherited:
                    self._run.budget.tokens += event.input_tokens + event.output_tokens
            case ev.Printed():
                self._printed.append(event.text)

    def _record(self, call: str) -> Record | None:
        """The call's record, if this script sent it or was answered from it."""
        return self._run.history.records.get(call) if call in self._sent or call in self._replayed else None

    def _refund(self) -> None:
        """Give back the calls that were still queued when the script ended."""
        used = self._inherited | self._replayed | self._sent
        refund = Counter(tool for call, tool in self._asked.items() if call not in used)
        self._run.budget.calls -= refund
        self._spent -= refund

    def _raise_hidden_outage(self) -> None:
        """A script can fail in one branch while another is parked, and the model could then conclude without it."""
        for record in filter(None, map(self._record, self._asked)):
            ending = record.ending
            if not isinstance(ending, ev.CallFailed) or ending.error.startswith(BudgetExceeded.__name__):
                continue
            if ending.outcome in ("transient", "terminal"):
                kind = TransientAgentError if ending.outcome == "transient" else TerminalAgentError
                raise kind(f"{ending.tool}: {ending.error}", reached=Reached(ending.reached))

    def _over_budget(self) -> str:
        budget, tool = self._run.budget, self._wanted
        if budget.out_of_tokens() or not budget.calls_left:
            return "The budget is spent, so the script was stopped. Conclude now with the results so far."
        what = f"more than the {counted(budget.calls_left, 'call')} left, or more than one function allows"
        if tool and tool.max_calls is not None and budget.calls[tool.name] >= tool.max_calls:
            what = f"more than the {counted(tool.max_calls, 'call')} that {tool.name} allows"
        return f"The script was stopped, as it asked for {what}. Conclude with the results so far, or ask for less."

    def _finished(self, record: Record) -> FinishedCall:
        assert self.view is not None
        assert record.ending is not None
        start, ending = record.start, record.ending
        tool = self.view.catalog.tools[start.tool]
        result = tool.result_of(ending)
        failed = isinstance(result, Exception)
        return FinishedCall(
            call=start.call,
            tool=start.tool,
            arguments={name: value for name, value in (start.arguments or {}).items() if name != AFTER},
            answer=None if failed else cut(_as_text(result), MAX_RESULT),
            error=str(result) if failed else None,
            key=start.key,
            at_most_once=start.at_most_once,
            # A turn is sent again if the correction takes the conversation another way, so it keeps its price.
            reusable=not failed and tool.mode != "default" and start.conversation is None,
            inherited=start.call in self._inherited,
            conversation=start.conversation,
            handle=ending.handle,
            seconds=ending.seconds,
            input_tokens=ending.input_tokens,
            output_tokens=ending.output_tokens,
        )


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _returned(result: Any) -> Outcome:
    try:
        size = len(_as_text(result))
    except ValueError:
        return Outcome(status="failed", error="ValueError: the result holds an integer that is too long for JSON.")
    if size > MAX_RESULT:
        error = f"The result has {size:,} characters, and the limit is {MAX_RESULT:,}. Return less."
        return Outcome(status="failed", error=error)
    return Outcome(status="succeeded", result=result)
