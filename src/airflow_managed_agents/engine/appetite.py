"""Predicts from its first answers whether a gather will fit in the script's memory. Nothing here does I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from airflow_managed_agents.script.steps import RawCall
from airflow_managed_agents.text import composed
from airflow_managed_agents.values import size_of

#: Fewer calls than this are no gather to speak of, and fewer answers predict nothing.
_ENOUGH_CALLS, _ENOUGH_ANSWERS = 16, 8
#: What the sandbox needs besides the text itself.
_MARGIN = 1.25


@dataclass(slots=True)
class _Gather:
    slots: range
    calls: int
    line: int | None
    #: It is a plain fan-out, which holds every answer until it has all.
    keeps_all: bool
    answers: int = 0
    size: int = 0

    @property
    def predicted(self) -> float:
        return self.size / max(self.answers, 1) * self.calls


class Appetite:
    """The calls that a script asks for in one step are taken for one gather."""

    def __init__(self, max_memory: float) -> None:
        self._limit = max_memory
        self._gathers: list[_Gather] = []
        #: The first one that looked too large.
        self._large: _Gather | None = None

    @property
    def line(self) -> int | None:
        return self._large.line if self._large else None

    def asked(self, calls: Sequence[RawCall]) -> None:
        if len(calls) >= _ENOUGH_CALLS:
            keeps_all = all(call.in_batch and call.line == calls[0].line for call in calls)
            self._gathers.append(
                _Gather(range(calls[0].slot, calls[-1].slot + 1), len(calls), calls[0].line, keeps_all)
            )

    def answered(self, results: Mapping[int, Any]) -> tuple[str, bool] | None:
        """Return what to say, if there is news, and whether the script is now certain to run out of memory."""
        news = None
        for gather in self._gathers:
            own = [result for slot, result in results.items() if slot in gather.slots]
            gather.keeps_all &= not any(isinstance(result, Exception) for result in own)  # That ends it.
            gather.answers, gather.size = gather.answers + len(own), gather.size + sum(map(size_of, own))
            is_certain = gather.keeps_all and gather.size > self._limit
            looks_large = gather.answers >= _ENOUGH_ANSWERS and gather.predicted * _MARGIN > self._limit
            if is_certain or (looks_large and not self._large):
                self._large = gather
                news = self.advice, is_certain
        self._gathers = [gather for gather in self._gathers if gather.answers < gather.calls]
        return news

    @property
    def advice(self) -> str:
        if (gather := self._large) is None:
            return ""
        needs = "needs" if gather.keeps_all else "needs, if the script keeps them all,"
        return composed(
            f"Judging by {gather.answers:,} of its {gather.calls:,} answers, this gather {needs} about "
            f"{gather.predicted * _MARGIN / 2**20:,.0f} MB, and resource_limits['max_memory'] is "
            f"{self._limit / 2**20:,.0f} MB. Raise that, gather in chunks, or use AgentForEachOperator."
        )
