"""The two clocks that a script reads. They move only with its deliveries, so they repeat. Nothing here does I/O."""

from collections.abc import Iterable, Sequence

from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.script.steps import Moment


class ScriptClock:
    """The monotonic clock runs ``gap`` behind the wall clock, since it leaves out the time between tries."""

    def __init__(self, began: float, recorded: Sequence[ev.Delivered], resumed_at: float | None) -> None:
        self.wall, self.gap = began, 0.0
        # What is new in this try goes on from the last reading of an earlier one.
        last = max((delivery.at - delivery.gap for delivery in recorded), default=began)
        self._new_gap = 0.0 if resumed_at is None else resumed_at - last

    @property
    def moment(self) -> Moment:
        return Moment(self.wall, self.wall - self.gap)

    def after(self, seconds: float) -> Moment:
        return Moment(self.wall + seconds, self.wall - self.gap + seconds)

    def advance(self, now: float, recorded: ev.Delivered | None, sleeps: Iterable[Moment]) -> None:
        """Move to a delivery's time. Neither clock goes back, or stops short of the end of a sleep in it."""
        least = [self.moment, *sleeps]
        at, gap = (recorded.at, recorded.gap) if recorded else (now, self._new_gap)
        self.wall = max(at, *(moment.wall for moment in least))
        # The wall clock can be past a recorded delivery, if a call before it had to be sent again.
        gap += self.wall - at
        self.gap = max(min(gap, self.wall - max(moment.monotonic for moment in least)), 0.0)
