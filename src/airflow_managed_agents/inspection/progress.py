"""How far a running try has got, how fast it goes and how long it has left. Nothing here does I/O."""

from collections import deque

from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.text import counted, duration

#: The pace is that of this many seconds, which is long enough to span a quota's window of a minute.
_RECENT = 120.0
_LONGEST_SILENCE = 60.0


class Gauge:
    """A fold over the events of one try."""

    def __init__(self) -> None:
        self._asked = self._finished = self._served = self._refused = 0
        self._in_flight: dict[str, ev.CallStarted] = {}
        self._running: set[str] = set()
        #: The time of each recent reading, the requests that had been served and refused by then, and the rows.
        self._readings: deque[tuple[float, int, int, int]] = deque()
        self._shown: tuple[int, ...] | None = None
        #: Of a table: a row is served if it took an agent's work, and working until then.
        self._rows = self._rows_done = self._rows_failed = self._rows_served = 0
        self._working: set[str] = set()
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
                self._working.add(event.scope)
            case ev.TableRead():
                self._rows = event.rows
                self._readings.clear()  # The time that it took to read says nothing of the pace.
            case ev.RowEnded():
                self._rows_done += event.outcome != "waiting"
                self._rows_failed += event.outcome == "failed"
                self._rows_served += event.outcome != "waiting" and event.scope in self._working
                self._working.discard(event.scope)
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
        self._readings.append((now, self._served, self._refused, self._rows_served))
        while now - self._readings[0][0] > _RECENT:
            self._readings.popleft()
        then, served, refused, rows = self._readings[0]
        state = self._finished, self._asked, len(self._in_flight), self._rows_done
        is_stale = state == self._shown and now - self._shown_at < _LONGEST_SILENCE
        if not (self._asked or self._rows) or now == then or is_stale:
            return None
        self._shown, self._shown_at = state, now
        served, refused = self._served - served, self._refused - refused
        pace, share = served / (now - then), refused / max(served + refused, 1)
        return ev.Progress(
            finished=self._finished,
            asked=self._asked,
            in_flight=len(self._in_flight),
            per_second=round(pace, 4),
            refused=round(share, 4),
            rows=self._rows,
            rows_done=self._rows_done,
            rows_failed=self._rows_failed,
            rows_per_second=round((self._rows_served - rows) / (now - then), 4),
        )


def in_words(progress: ev.Progress) -> str:
    if progress.rows:
        pace, left, unit, of_what = progress.rows_per_second, progress.rows - progress.rows_done, " rows", ""
        failed = f", {progress.rows_failed:,} of them failed" * bool(progress.rows_failed)
        text = f"{progress.rows_done:,} of {progress.rows:,} rows are done{failed}, "
        text += f"{counted(progress.in_flight, 'call')} in flight."
    else:
        pace, left, unit, of_what = progress.per_second, progress.asked - progress.finished, "", " for these calls"
        text = (
            f"{progress.finished:,} of {progress.asked:,} calls so far have finished, {progress.in_flight:,} in flight."
        )
    if pace or progress.refused:
        rate = f"{pace:,.1f}{unit} a second" if pace >= 1 else f"{pace * 60:.1f}{unit} a minute"
        text += f" Pace: {rate}, with {progress.refused:.0%} of requests refused."
    return text + (f" About {duration(left / pace)} left{of_what}." if pace and left > 0 else "")
