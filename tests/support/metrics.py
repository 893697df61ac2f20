"""Metrics as they reach the backend of Airflow's Stats."""


def collect_metrics(monkeypatch):
    """Return a list that gets the name, the count or a timer's type, and the tags of each metric from now on."""
    from airflow.sdk._shared.observability.metrics import stats

    class Backend:
        def incr(self, name, count=1, *, tags):
            seen.append((name, count, tags))

        def timing(self, name, duration, *, tags):
            seen.append((name, type(duration).__name__, tags))

    seen = []
    monkeypatch.setattr(stats, "_backend", Backend())
    return seen
