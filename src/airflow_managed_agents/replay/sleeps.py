"""Which sleep of a script is which recorded one, and how far each has got. Nothing here does I/O."""

from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.replay.identity import SleepId
from airflow_managed_agents.replay.maps import Map, NewMap


class Sleeps:
    """
    A sleep is known by its length and by how many of that length came before it.

    An edit shifts that count, and a new item would skip its wait for another's. So in an edited script a long sleep is
    known by the call that it follows.
    """

    def __init__(self, new_map: NewMap) -> None:
        self.ended: Map[str, None] = new_map()
        #: When each long sleep that has begun is to end.
        self.deadlines: Map[str, float] = new_map()
        self._by_place: Map[str, str] = new_map()
        self._placed: Map[str, None] = new_map()

    def apply(self, event: ev.SleepBegan | ev.Slept) -> None:
        if isinstance(event, ev.SleepBegan):
            self.deadlines[event.sleep] = event.until
        else:
            self.ended[event.sleep] = None
            self.deadlines.pop(event.sleep, None)
        if event.place and event.sleep not in self._placed:
            self._by_place[event.place] = event.sleep
            self._placed[event.sleep] = None

    def in_edited_script(self, sleep: SleepId) -> SleepId:
        if sleep.place is None or (sleep.name in self.ended and sleep.name not in self._placed):  # As 0.1.0 wrote it.
            return sleep
        return sleep._replace(name=self._by_place.get(sleep.place, f"sleep-{sleep.place}"))
