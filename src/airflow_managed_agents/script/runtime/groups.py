"""Exception groups, and ``except*``."""

from typing import Any

from .errors import Error, carrier, caught, isinstance_


class ExceptionGroup(Error):
    def __init__(self, message: str, exceptions: Any) -> None:
        self.message, self.exceptions = message, tuple(exceptions)

    def __str__(self) -> str:
        count = len(self.exceptions)
        return f"{self.message} ({count} sub-exception{'' if count == 1 else 's'})"

    def split(self, wanted: Any) -> tuple[Any, Any]:
        if isinstance_(self, wanted):
            return self, None
        halves = [_split(error, wanted) for error in self.exceptions]
        parts = [[half[side] for half in halves if half[side] is not None] for side in (0, 1)]
        matching, rest = [ExceptionGroup(self.message, part) if part else None for part in parts]
        return matching, rest

    def subgroup(self, wanted: Any) -> Any:
        return self.split(wanted)[0]

    def _to_report(self) -> Any:
        # An agent's failure must fail the task as it would outside a group, so that Airflow retries.
        first = self.exceptions[0]
        return first._to_report() if isinstance(first, Error) else first


def _split(error: Any, wanted: Any) -> tuple[Any, Any]:
    if isinstance(error, ExceptionGroup):
        return error.split(wanted)
    return (error, None) if isinstance_(error, wanted) else (None, error)


class Unhandled:
    """What the ``except*`` clauses have left of an exception."""

    def __init__(self, error: BaseException) -> None:
        self._rest = caught(error)

    def take(self, wanted: Any) -> Any:
        taken, self._rest = _split(self._rest, wanted)
        return taken if taken is None or isinstance(taken, ExceptionGroup) else ExceptionGroup("", [taken])

    def raise_the_rest(self) -> None:
        if self._rest is not None:
            raise carrier(self._rest)
