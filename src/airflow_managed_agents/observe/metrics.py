"""Metrics, read from a run's events. None holds a prompt, an answer or an agent's words."""

from datetime import timedelta

from airflow.sdk.observability import stats

from airflow_managed_agents.replay import events as ev


class Metrics:
    """An observer that feeds Airflow's ``Stats``."""

    def __init__(self) -> None:
        self._tags: dict[str, dict[str, str]] = {}

    def __call__(self, event: ev.Event) -> None:
        if isinstance(event, ev.RunStarted):
            self._tags = {name: {"tool": name, "platform": info["platform"]} for name, info in event.tools.items()}
        elif isinstance(event, ev.CallReplayed):
            stats.incr("managed_agents.calls", tags=self._tags_of(event, outcome="replayed"))
        elif isinstance(event, ev.CallAnswered | ev.CallFailed):
            tags = self._tags_of(event, outcome=event.outcome)
            stats.incr("managed_agents.calls", tags=tags)
            stats.timing("managed_agents.call_duration", timedelta(seconds=event.seconds), tags=tags)
            for kind, count in (("input", event.input_tokens), ("output", event.output_tokens)):
                if count:
                    stats.incr("managed_agents.tokens", count, tags=self._tags_of(event, type=kind))
        elif isinstance(event, ev.RunEnded):
            stats.incr("managed_agents.runs", tags={"outcome": event.outcome})

    def _tags_of(self, event: ev.CallEvent, **more: str) -> dict[str, str]:
        # A tool that joined mid-run has a name that a model chose, which would make the tags unbounded.
        return {**self._tags.get(event.tool, {"tool": "other", "platform": "other"}), **more}
