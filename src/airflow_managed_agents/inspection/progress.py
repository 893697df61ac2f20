"""How far a running try has got, how fast it goes and how long it has left. Nothing here does I/O."""

from collections import deque

from airflow_managed_agents.replay import events as ev

#: The pace is that of this many seconds, which is long enough to span a quota's window of a minute.
_RECENT = 120.0
_LONGEST_SILENCE = 60.0


class Gauge:
    """A fold over the events of one try."""

    def __init__(self) -> None:
        self._asked = self._finished = self._served = self._refused = 0
        self._in_flight: dict[str, ev.CallStarted] = {}
        self._running: set[str] = set()
        #: The time of each recent reading, and how many requests had been served and refused by then.
        self._readings: deque[tuple[float, int, int]] = deque()
        self._shown: tuple[int, int, int] | None = None
        self._shown_at = 0.0

    def __call__(self, event: ev.Event) -> None:
        match event:
            case ev.CallQueued():
                self._asked += 1
            case ev.CallReplayed():
                self._finished += 1
            case ev.CallStarted(probe=False):
                self._in_flight[event.call] = event
                self._finished -= event.resend
            case ev.CallAnswered() | ev.CallFailed() if self._in_flight.pop(event.call, None):
                finished = event.outcome not in ("throttled", "lost", "unsent")
                self._finished += finished
                self._served += finished
                self._refused += event.outcome == "throttled"
            case ev.ScriptStarted():
                self._running.add(event.scope)
            case ev.ScriptEnded():
                self._running.discard(event.scope)
                if not self._running:  # The calls that it left behind will never be sent.
                    self._asked = self._finished + len(self._in_flight)

    def read(self, now: float) -> ev.Progress | None:
        """Call it every few seconds. It returns nothing the first time, or if there is little news."""
        self._readings.append((now, self._served, self._refused))
        while now - self._readings[0][0] > _RECENT:
            self._readings.popleft()
        then, served, refused = self._readings[0]
        state = self._finished, self._asked, len(self._in_flight)
        if not self._asked or now == then or (state == self._shown and now - self._shown_at < _LONGEST_SILENCE):
            return None
        self._shown, self._shown_at = state, now
        served, refused = self._served - served, self._refused - refused
        pace, share = served / (now - then), refused / max(served + refused, 1)
        finished, asked, in_flight = state
        return ev.Progress(
            finished=finished, asked=asked, in_flight=in_flight, per_second=round(pace, 4), refused=round(share, 4)
        )


def in_words(progress: ev.Progress) -> str:
    pace, left = progress.per_second, progress.asked - progress.finished
    text = f"{progress.finished:,} of {progress.asked:,} calls so far have finished, {progress.in_flight:,} in flight."
    if pace or progress.refused:
        rate = f"{pace:,.1f} a second" if pace >= 1 else f"{pace * 60:.1f} a minute"
        text += f" Pace: {rate}, with {progress.refused:.0%} of requests refused."
    return text + (f" About {_duration(left / pace)} left for these calls." if pace and left > 0 else "")


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"
