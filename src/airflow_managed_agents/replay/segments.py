"""How far the latest try has got, which is where it goes on after a deferral. Nothing here does I/O."""

from airflow_managed_agents.replay import events as ev


class Segments:
    """A try runs in segments, each in one worker. All but the last end in a deferral."""

    def __init__(self) -> None:
        self._begin_try()

    def _begin_try(self) -> None:
        #: That of the latest segment, from 0.
        self.number = 0
        #: Set from a deferral until its waking.
        self.deferred: ev.Deferred | None = None
        #: By scope: when each pass began that has not come to an end.
        self.open: dict[str, float] = {}
        #: The highest numbers of a call and of a model's turn.
        self.last_call = self.last_turn = 0

    def apply(self, event: ev.Event) -> None:
        match event:
            case ev.CallStarted() | ev.CallReplayed() | ev.OutcomeUnknown():
                self.last_call = max(self.last_call, event.number)
            case ev.ScriptStarted() | ev.RowStarted():
                self.open[event.scope] = event.at
            case ev.ScriptEnded():
                self.open.pop(event.scope, None)
            case ev.RowEnded() if event.outcome != "waiting":
                self.open.pop(event.scope, None)
            case ev.ModelTurn():
                self.last_turn = event.number
            case ev.Deferred():
                self.deferred = event
            case ev.Woke():
                self.number, self.deferred = self.number + 1, None
            case ev.RunStarted():
                self._begin_try()
