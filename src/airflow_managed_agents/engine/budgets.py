"""The ceilings on what a run may ask for, spend and overlook."""

from collections import Counter

from airflow_managed_agents.engine.call import Call
from airflow_managed_agents.exceptions import AgentFailed, AgentRejected, BudgetExceeded
from airflow_managed_agents.options import Options, is_share
from airflow_managed_agents.text import one_line
from airflow_managed_agents.tools.base import Tool

# A share of fewer calls than this says too little, until the run is over.
_ENOUGH_FOR_A_SHARE = 100


class Budget:
    """Calls and tokens, over all scripts of a run. Replayed ones count, so each try stops at the same point."""

    def __init__(self, options: Options) -> None:
        self.options, self.max_calls = options, options.max_calls
        self.calls: Counter[str] = Counter()
        self.tokens = 0

    @property
    def calls_left(self) -> int:
        return self.max_calls - self.calls.total()

    def check(self, wanted: Counter[Tool]) -> None:
        """Raise unless all of these calls fit."""
        if wanted.total() > self.calls_left:
            raise BudgetExceeded(
                f"The script asked for more than max_calls={self.max_calls} calls. Raise max_calls, "
                "or give it less to do."
            )
        for tool, count in wanted.items():
            if tool.max_calls is not None and self.calls[tool.name] + count > tool.max_calls:
                raise BudgetExceeded(
                    f"The script asked for more than max_calls={tool.max_calls} calls of {tool.name}. Raise "
                    "max_calls in its WorkflowTool, or give it less to do."
                )

    def charge(self, call: Call) -> None:
        """Count a call that the script has asked for."""
        self.calls[call.tool.name] += 1

    def replayed(self, call: Call, tokens: int) -> None:
        self.tokens += tokens

    def out_of_tokens(self) -> BudgetExceeded | None:
        if self.options.max_tokens is None or self.tokens <= self.options.max_tokens:
            return None
        return BudgetExceeded(
            f"The agents have reported {self.tokens:,} tokens, which is past max_tokens="
            f"{self.options.max_tokens}, and the script has more calls to make. Raise max_tokens."
        )


class FailureCount:
    """The failures that one pass over a script has been given, against ``max_failures``."""

    def __init__(self, most: float | None) -> None:
        self._most, self._share = most, is_share(most)
        self._finished = self._failed = 0
        self.latest: Exception | None = None

    def add(self, finished: int, failures: list[Exception], *, final: bool = False) -> Exception | None:
        """Return the error to end the script with, if it has now had more failures than it may catch."""
        self._finished += finished
        self._failed += len(failures)
        self.latest = failures[-1] if failures else self.latest
        if self.latest is None or self._most is None:
            return None
        if self._share and self._finished < _ENOUGH_FOR_A_SHARE and not final:
            return None
        if (self._failed / self._finished if self._share else self._failed) <= self._most:
            return None
        return (AgentRejected if isinstance(self.latest, AgentRejected) else AgentFailed)(
            f"{one_line(str(self.latest))}\n{self._failed:,} of {self._finished:,} finished calls were rejected or "
            f"failed, which is more than max_failures={self._most} lets a script catch."
        )
