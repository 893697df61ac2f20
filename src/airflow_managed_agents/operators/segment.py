"""One worker's part of a try that may defer: what it takes over, and how it hands the try to the triggerer."""

import math
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, replace
from datetime import timedelta
from functools import cache, partial
from typing import Any, NoReturn

from airflow.sdk import BaseOperator

from airflow_managed_agents.engine.deferral.waking import News
from airflow_managed_agents.engine.outcome import Deferring
from airflow_managed_agents.operators.outset import Outset
from airflow_managed_agents.options import WorkflowTool
from airflow_managed_agents.script.inputs import Exact, check_inputs
from airflow_managed_agents.script.source import Script
from airflow_managed_agents.toolsets.leaves import template_fields
from airflow_managed_agents.triggers.runs import AgentRunsTrigger, Watched

#: A task is woken after this many seconds, or after as many as its try has lasted, whatever it waits for.
_LONGEST_UNWATCHED = 3600.0
#: If no trigger has fired so long after that or after a deadline, the scheduler wakes it.
_TRIGGERERS_SLACK = 300.0
#: The run is stopped by the loop's clock, which may be ahead of the wall clock by so many seconds.
_CLOCKS_APART = 1.0

ScriptAndInputs = tuple[Script, Mapping[str, Any]]


class Segment:
    """:param news: Set for each segment but a try's first."""

    def __init__(self, outset: Outset, news: News | None, execution_timeout: timedelta | None) -> None:
        self.outset, self.news = outset, news
        self._began = outset.keep("began", time.time)
        self.deadline = self._began + execution_timeout.total_seconds() if execution_timeout else math.inf

    @property
    def is_out_of_time(self) -> bool:
        return time.time() >= self.deadline - _CLOCKS_APART

    def entries(self, entries: list[WorkflowTool]) -> list[WorkflowTool]:
        """With the templated fields, and the word of each ``when``, that the try began with."""
        return [self._entry(entry, f"toolsets[{position}]") for position, entry in enumerate(entries)]

    def _entry(self, entry: WorkflowTool, place: str) -> WorkflowTool:
        parts: list[object] = []

        def keep_fields(part: object) -> None:
            parts.append(part)
            for name in template_fields(part):
                where = f"{place}, {len(parts)}: {type(part).__name__}.{name}"
                setattr(part, name, self.outset.keep(where, partial(getattr, part, name)))

        entry = entry.rendered(keep_fields)
        if (when := entry.when) is None:
            return entry
        return replace(entry, when=lambda context: self.outset.keep(f"{place}.when", lambda: bool(when(context))))

    def script(self, fresh: Callable[[], ScriptAndInputs], tools: Collection[str]) -> ScriptAndInputs:
        fresh = cache(fresh)
        script = Script(**self.outset.keep("script", lambda: asdict(fresh()[0])))
        if not self.outset.is_stored:
            return fresh()
        inputs = self.outset.recall("inputs", lambda: check_inputs(fresh()[1], tools))
        return script, {name: Exact(value) for name, value in inputs.items()}

    def defer(self, task: BaseOperator, deferring: Deferring, poll_interval: float, method: str) -> NoReturn:
        self.outset.store(deferring.began_with)
        now, recipes, watched = time.time(), list[dict[str, Any]](), list[Watched]()
        for record, run_id, recipe in deferring.runs:
            if recipe and recipe not in recipes:
                recipes.append(recipe)
            position, start = recipes.index(recipe) if recipe else None, record.start
            watched.append({"call": start.call, "run_id": run_id, "recipe": position, "cancel": not start.at_most_once})
        until = min(deferring.event.until or math.inf, now + max(_LONGEST_UNWATCHED, now - self._began))
        trigger = AgentRunsTrigger(
            runs=watched,
            recipes=recipes,
            deferred_at=now,
            waiting_since=min((run.record.start.at for run in deferring.runs), default=now),
            until=until,
            poll_interval=poll_interval,
        )
        timeout = timedelta(seconds=max(until - now, 0) + _TRIGGERERS_SLACK)
        task.defer(trigger=trigger, method_name=method, timeout=timeout)
