"""Keeps out of the journal the rows that only repeat it, and stores their counts instead. Nothing here does I/O."""

from collections.abc import Sequence

from airflow_managed_agents.replay import events as ev


class Echoes:
    def __init__(self) -> None:
        #: By scope: the events of each open row that has done nothing new so far.
        self._held: dict[str, list[ev.Event]] = {}
        self._rows: ev.RowsReplayed | None = None
        self._calls: dict[str, ev.CallsReplayed] = {}

    def take(self, event: ev.Event, *, repeats: bool) -> Sequence[ev.Event]:
        """Return what is to be stored now. ``repeats`` says that the journal has all that the event tells."""
        scope = getattr(event, "scope", "")
        if isinstance(event, ev.Deferred):  # A waking takes each row that is not stored as open to have ended.
            open_rows, self._held = self._held, {}
            return [*self.counts(), *(each for held in open_rows.values() for each in held), event]
        if repeats and (scope in self._held or isinstance(event, ev.RowStarted)):
            self._held.setdefault(scope, []).append(event)
            return ()
        held = self.counts() if isinstance(event, ev.ScriptEnded) else self._held.pop(scope, ())
        if not (held and isinstance(event, ev.RowEnded) and event.is_clean):
            return [*held, event]
        self._rows = rows = self._rows or ev.RowsReplayed(at=event.at)
        rows.succeeded += event.outcome == "succeeded"
        rows.skipped += event.outcome == "skipped"
        for call in (each for each in held if isinstance(each, ev.CallReplayed)):
            calls = self._calls.setdefault(call.tool, ev.CallsReplayed(at=event.at, tool=call.tool))
            calls.count, calls.seconds = calls.count + 1, calls.seconds + call.seconds
            calls.input_tokens += call.input_tokens
            calls.output_tokens += call.output_tokens
        return ()

    def counts(self) -> list[ev.Event]:
        """What stands for the rows that were left out since it was last asked."""
        counts = [*self._calls.values(), self._rows] if self._rows else []
        self._rows, self._calls = None, {}
        return counts
