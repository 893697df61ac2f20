import datetime
from typing import Any

__all__ = ["UTC", "timedelta"]

UTC = datetime.timezone.utc  # noqa: UP017


def timedelta(
    days: float = 0,
    seconds: float = 0,
    microseconds: float = 0,
    milliseconds: float = 0,
    minutes: float = 0,
    hours: float = 0,
    weeks: float = 0,
) -> Any:
    """Monty's own takes only integers."""
    parts = (weeks * 7, days), (hours * 3600, minutes * 60, seconds), (milliseconds * 1000, microseconds)
    whole_days, rest = divmod(sum(parts[0]), 1)
    whole_seconds, rest = divmod(sum(parts[1]) + rest * 86400, 1)
    return datetime.timedelta(int(whole_days), int(whole_seconds), round(sum(parts[2]) + rest * 1e6))
