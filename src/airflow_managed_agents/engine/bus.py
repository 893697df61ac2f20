"""The one way by which an event reaches the history, the journal and the observers."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

from airflow_managed_agents.journal.recorder import Recorder
from airflow_managed_agents.masking import masked
from airflow_managed_agents.observe.log import Logger
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.history import History

E = TypeVar("E", bound=ev.Event)

_UNRECORDED = (ev.CallQueued, ev.Printed)


class Bus:
    """Serves every script of one run. ``history`` is what the earlier tries and this one's events add up to."""

    def __init__(
        self,
        history: History,
        recorder: Recorder | None,
        observers: Sequence[ev.Observer],
        logger: Logger,
        now: Callable[[], float],
        gauge: ev.Observer = lambda event: None,
    ) -> None:
        """:param gauge: Unlike the observers, it also sees what a waking goes over again."""
        self.history, self.now, self._gauge = history, now, gauge
        #: The try has deferred, so the journal is the next segment's. Whatever still runs here adds nothing to it.
        self.is_closed = False
        self.next_number = itertools.count(1).__next__
        self._recorder, self._observers, self._logger = recorder, observers, logger
        self._failed_observers: set[int] = set()

    def emit(self, event: ev.Event, *, repeats: bool = False, again: bool = False) -> None:
        """
        :param repeats: It is a row's event, which the journal has from an earlier pass.
        :param again: An earlier segment of this try has emitted it, so it is neither stored nor shown.
        """
        if self.is_closed:
            return
        event.at = event.at or self.now()
        self.history.apply(event)
        self._gauge(event)
        if again:
            return
        if isinstance(event, ev.Unmasked):
            if self._recorder and self.encrypts:
                self._recorder.add(event)
            return
        if self._recorder and not isinstance(event, _UNRECORDED):
            self._recorder.add(event, repeats=repeats)
        for position, observer in enumerate(self._observers):
            try:
                observer(event)
            except Exception:
                if position not in self._failed_observers:
                    self._failed_observers.add(position)
                    self._logger.exception("An event handler failed. Its later errors are not logged.")

    def record(self, events: Sequence[ev.Event]) -> None:
        """Store, after all, what was emitted ``again``."""
        for event in events:
            if self._recorder:
                self._recorder.add(event)

    def tell(self, text: str, *, warning: bool = False) -> None:
        """Say something to the reader of the log and of the run page."""
        self.emit(ev.Notice(text=masked(text), warning=warning))

    async def commit(self) -> None:
        """In a durable run, return once every event so far is stored."""
        if self._recorder and self._recorder.durable:
            await self._recorder.commit()

    async def whole(self, events: Sequence[E]) -> list[E]:
        """Recorded events, with the prompts and answers that were left in the store."""
        return await self._recorder.whole(events) if self._recorder and events else list(events)

    @property
    def encrypts(self) -> bool:
        return self._recorder is not None and self._recorder.journal.shelf.encrypts

    @property
    def unstored(self) -> int:
        return self._recorder.unstored if self._recorder else 0

    @property
    def costly_unstored(self) -> int:
        return self._recorder.costly_unstored if self._recorder else 0

    @property
    def first_try(self) -> ev.RunStarted:
        """It gives every try its journal's id, its random seed and the start of its clock."""
        assert self.history.first_try is not None
        return self.history.first_try

    def command(self, verb: str, *options: str) -> str:
        """The ``managed-agents`` command line for this run's journal."""
        return self._recorder.journal.command(verb, *options) if self._recorder else f"managed-agents {verb}"
