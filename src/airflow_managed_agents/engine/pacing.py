"""When a tool's next call may leave. Nothing here does I/O or reads a clock: times are handed in, in seconds."""

from dataclasses import dataclass

#: This many outages in a row, and the agent's remaining calls are left for the next try.
OUTAGES_IN_A_ROW = 5
_LONGEST_BACKOFF = 20.0


@dataclass
class Pace:
    """One tool's calls in flight, and what their endings have shown of its agent."""

    most_in_flight: int | None = None
    in_flight: int = 0
    paused_until: float = float("-inf")
    outages: int = 0
    #: The error with which the agent was taken to be down.
    down: Exception | None = None

    def allows(self, now: float) -> bool:
        return now >= self.paused_until and (self.most_in_flight is None or self.in_flight < self.most_in_flight)

    def responded(self) -> None:
        """The agent itself answered, refused or crashed, so it is up."""
        self.outages = 0

    def throttled(self, now: float, deadline: float, earlier: int, retry_after: float | None, jitter: float) -> bool:
        """
        Pause for a throttle, unless the pause would outlast the call's ``deadline``. Return whether it is waited out.

        :param earlier: How many throttles the call has waited out already.
        :param jitter: A random number from 0 to 1.
        """
        backoff = min(0.5 * 2 ** min(earlier, 8), _LONGEST_BACKOFF) * (1 + jitter) / 2
        seconds = retry_after or min(backoff, deadline - now)
        if not 0 < seconds <= deadline - now:
            return False
        self.paused_until = max(self.paused_until, now + seconds)
        return True

    def met_outage(self, error: Exception) -> bool:
        """Return whether this is the outage with which the agent is taken to be down."""
        self.outages += 1
        if self.outages < OUTAGES_IN_A_ROW or self.down is not None:
            return False
        self.down = error
        return True
