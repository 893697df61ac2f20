"""Metrics, read from a run's events. None holds a prompt, an answer or an agent's words."""

from datetime import timedelta

from airflow.sdk.observability import stats

from airflow_managed_agents.inspection.account import MODEL, Account
from airflow_managed_agents.replay import events as ev


class Metrics:
    """An observer that feeds Airflow's ``Stats``."""

    def __init__(self) -> None:
        self._account = Account()
        self._tags = {MODEL: {"tool": "model", "platform": "model"}}

    def __call__(self, event: ev.Event) -> None:
        if isinstance(event, ev.Deferred):
            stats.incr("managed_agents.deferrals")
        elif isinstance(event, ev.CallReplayed):
            stats.incr("managed_agents.calls", tags=self._tags_of(event.tool, outcome="replayed"))
        elif isinstance(event, ev.CallEnded) and event.source:
            stats.incr("managed_agents.calls", tags=self._tags_of(event.tool, outcome=f"from_{event.source}"))
        elif isinstance(event, ev.CallAnswered | ev.CallFailed):
            tags = self._tags_of(event.tool, outcome=event.outcome)
            stats.incr("managed_agents.calls", tags=tags)
            stats.timing("managed_agents.call_duration", timedelta(seconds=event.seconds), tags=tags)
        elif isinstance(event, ev.RunEnded):
            stats.incr("managed_agents.runs", tags={"outcome": event.outcome})
        if entry := self._count(event):
            tool, added = entry
            if "sent" in added:
                stats.incr("managed_agents.sent", tags=self._tags_of(tool))
            for kind in ("input", "output"):
                if count := added.get(f"{kind}_tokens"):
                    stats.incr("managed_agents.tokens", int(count), tags=self._tags_of(tool, type=kind))

    def recall(self, event: ev.Event) -> None:
        self._count(event)

    def _count(self, event: ev.Event) -> tuple[str, dict[str, float]] | None:
        if isinstance(event, ev.RunStarted):
            self._tags |= {name: {"tool": name, "platform": info["platform"]} for name, info in event.tools.items()}
        return self._account.apply(event)

    def _tags_of(self, tool: str, **more: str) -> dict[str, str]:
        # A tool that joined mid-run has a name that a model chose, which would make the tags unbounded.
        return {**self._tags.get(tool, {"tool": "other", "platform": "other"}), **more}
