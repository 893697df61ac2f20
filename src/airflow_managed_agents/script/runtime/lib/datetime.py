import datetime

__all__ = ["UTC"]

UTC = datetime.timezone.utc  # noqa: UP017
