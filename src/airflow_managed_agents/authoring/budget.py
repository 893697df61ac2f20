"""What one of a model's scripts takes from the run's budget."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from airflow_managed_agents.engine.budgets import Budget
from airflow_managed_agents.engine.call import Call, State
from airflow_managed_agents.exceptions import BudgetExceeded
from airflow_managed_agents.text import counted
from airflow_managed_agents.tools.base import Tool


class ScriptBudget(Budget):
    """
    Its own ceiling only stops a flood of calls early. The exact count is the run's, which each new call is taken from.

    :param inherited: The identities of the calls that a failed script finished, which this one gets free.
    """

    def __init__(self, run: Budget, inherited: Collection[str]) -> None:
        super().__init__(replace(run.options, max_calls=run.calls_left + len(inherited)))
        self._run, self.inherited = run, set(inherited)
        #: The script's calls, by identity. A shared key or another pass gives one identity several.
        self.asked: dict[str, list[Call]] = {}
        #: What the script has taken from the run's budget, by tool.
        self.spent: Counter[str] = Counter()
        self._refused: Tool | None = None

    def charge(self, call: Call) -> None:
        if call.identity not in self.asked and call.identity not in self.inherited:
            self.take(call.tool)
        self.asked.setdefault(call.identity, []).append(call)
        super().charge(call)

    def replayed(self, call: Call, tokens: int) -> None:
        if call.identity not in self.inherited:
            self._run.tokens += tokens

    def take(self, tool: Tool) -> None:
        """Take one call from the run's budget, or raise ``BudgetExceeded``."""
        try:
            self._run.check(Counter([tool]))
        except BudgetExceeded:
            self._refused = tool
            raise
        self._run.calls[tool.name] += 1
        self.spent[tool.name] += 1

    def used(self, identity: str) -> bool:
        """Whether the script sent this call, or was answered from its record."""
        return any(call.starts or call.state is State.REPLAYED for call in self.asked[identity])

    def refund(self) -> None:
        """Give back the calls that were still queued when the script ended."""
        unused = (identity for identity in self.asked if identity not in self.inherited and not self.used(identity))
        refund = Counter(self.asked[identity][0].tool.name for identity in unused)
        self._run.calls -= refund
        self.spent -= refund

    def why_stopped(self) -> str:
        run, tool = self._run, self._refused
        if run.out_of_tokens() or not run.calls_left:
            return "The budget is spent, so the script was stopped. Conclude now with the results so far."
        what = f"more than the {counted(run.calls_left, 'call')} left, or more than one function allows"
        if tool and tool.max_calls is not None and run.calls[tool.name] >= tool.max_calls:
            what = f"more than the {counted(tool.max_calls, 'call')} that {tool.name} allows"
        return f"The script was stopped, as it asked for {what}. Conclude with the results so far, or ask for less."
