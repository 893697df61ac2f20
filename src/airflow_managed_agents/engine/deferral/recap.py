"""A woken script runs from its first line again. This keeps what it does out of the record until it is where it was."""

from airflow_managed_agents.engine.bus import Bus
from airflow_managed_agents.replay import events as ev

#: What the stored order of a script's deliveries is made of.
_PATH = (ev.ScriptStarted, ev.RowStarted, ev.Delivered)


class Recap:
    """
    Stands between one pass and the bus. So the journal, the log and the counts read as if the pass had never stopped.

    :param deliveries: How many the script had had. Infinite for a row that had ended, and ``None`` for a new pass.
    :param began: When the pass first began.
    """

    def __init__(self, bus: Bus, deliveries: float | None = None, began: float | None = None) -> None:
        self._bus, self._left, self.began = bus, deliveries or 0, began
        self.is_on = deliveries is not None
        self._path: list[ev.Event] = []

    @property
    def has_arrived(self) -> bool:
        return self._left <= 0

    def emit(self, event: ev.Event, *, repeats: bool = False) -> None:
        self._bus.emit(event, repeats=repeats, again=self.is_on)
        if self.is_on and isinstance(event, _PATH):
            self._path.append(event)
            self._left -= isinstance(event, ev.Delivered)

    def tell(self, text: str, *, warning: bool = False) -> None:
        if not self.is_on:
            self._bus.tell(text, warning=warning)

    def end(self) -> None:
        """If the script has not come as far, as after an edit to an ``output_type``, it is stored as a new pass."""
        if self.is_on and not self.has_arrived:
            self._bus.record(self._path)
        self.is_on, self._path = False, []
