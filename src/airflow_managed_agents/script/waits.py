"""The host's side of ``runtime/tasks.py``: which future each ticket stands for. Nothing here does I/O."""

from typing import Any, Literal, NamedTuple

What = Literal["call", "sleep", "timeout", "wake"]


class Cancelled(Exception):
    """The result of a wait that the script has cancelled."""


class _Wait(NamedTuple):
    future: int
    what: What
    seconds: float


class Waits:
    """A script can send any notes, so one that makes no sense is ignored."""

    def __init__(self) -> None:
        self._by_ticket: dict[int, _Wait] = {}
        self._tickets: dict[int, int] = {}
        self._calls_and_sleeps = 0
        #: By future, the results that need nothing from outside, in the order in which they became ready.
        self.ready: dict[int, Any] = {}
        #: For the engine: the futures that were cancelled, and each future with a timeout that limits it.
        self.cancelled: list[int] = []
        self.limits: list[tuple[int, int]] = []

    def open(self, ticket: int, future: int, what: What, seconds: float = 0.0) -> None:
        self._by_ticket[ticket], self._tickets[future] = _Wait(future, what, seconds), ticket
        self._calls_and_sleeps += what in ("call", "sleep")

    def close(self, future: int) -> None:
        if wait := self._by_ticket.pop(self._tickets.pop(future, 0), None):
            self._calls_and_sleeps -= wait.what in ("call", "sleep")

    def read(self, notes: list[Any]) -> None:
        for note in notes:
            match note:
                case (str(verb), int(ticket), int(other)) if wait := self._by_ticket.get(ticket):
                    self._apply(verb, wait, self._by_ticket.get(other))

    @property
    def idle_for(self) -> float:
        """If only a timeout can wake the script, the length of the shortest."""
        waits = () if self._calls_and_sleeps else self._by_ticket.values()
        return min((wait.seconds for wait in waits if wait.what == "timeout"), default=0.0)

    def _apply(self, verb: str, wait: _Wait, timeout: _Wait | None) -> None:
        if wait.what == "wake":
            if verb == "wake":
                self.ready[wait.future] = None
        elif verb == "limit" and timeout and timeout.what == "timeout":
            self.limits.append((wait.future, timeout.future))
        elif verb == "cancel":
            self.cancelled.append(wait.future)
            if wait.what != "call":  # Whether a call can be cancelled is for the engine to say.
                self.ready[wait.future] = Cancelled()
