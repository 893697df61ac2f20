"""The ceilings on what a run may ask for, spend and overlook."""

from collections import Counter

from airflow_managed_agents.workflow.errors import BudgetExceeded
from airflow_managed_agents.workflow.options import Options
from airflow_managed_agents.workflow.tools import Tool

# A share of fewer calls than this says too little, until the run is over.
_ENOUGH_FOR_A_SHARE = 100


class Budget:
    """Calls and tokens, over all scripts of a run. Replayed ones count, so each try stops at the same point."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.calls: Counter[str] = Counter()
        self.tokens = 0

    @property
    def calls_left(self) -> int:
        return self._options.max_calls - self.calls.total()

    def check(self, wanted: Counter[Tool]) -> None:
        """Raise unless all of these calls fit."""
        if wanted.total() > self.calls_left:
            raise BudgetExceeded(
                f"The script asked for more than max_calls={self._options.max_calls} calls. Raise max_calls, "
                "or give it less to do."
            )
        for tool, count in wanted.items():
            if tool.max_calls is not None and self.calls[tool.name] + count > tool.max_calls:
                raise BudgetExceeded(
                    f"The script asked for more than max_calls={tool.max_calls} calls of {tool.name}. Raise "
                    "max_calls in its WorkflowTool, or give it less to do."
                )

    def out_of_tokens(self) -> BudgetExceeded | None:
        if self._options.max_tokens is None or self.tokens <= self._options.max_tokens:
            return None
        return BudgetExceeded(
            f"The agents have reported {self.tokens:,} tokens, which is past max_tokens="
            f"{self._options.max_tokens}, and the script has more calls to make. Raise max_tokens."
        )


def too_many_failures(options: Options, failures: int, finished: int, *, final: bool = False) -> str | None:
    """Say so if a script has been given more failures than it may catch."""
    if options.max_failures is None:
        return None
    if share := options.failure_share:
        if failures / max(finished, 1) <= share or (finished < _ENOUGH_FOR_A_SHARE and not final):
            return None
    elif failures <= options.max_failures:
        return None
    return (
        f"{failures:,} of {finished:,} finished calls were rejected or failed, which is more than "
        f"max_failures={options.max_failures} lets a script catch."
    )
