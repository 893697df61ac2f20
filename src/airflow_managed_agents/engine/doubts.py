"""The failed calls of one tool that ``give_up_after`` waits to judge, until it is known that their agent is up."""

from collections import deque
from collections.abc import Callable, Iterator

from airflow_managed_agents.engine.bus import Bus
from airflow_managed_agents.engine.call import Call, State
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.text import counted


class Doubts:
    """``replay/strikes.py`` says which failures count."""

    def __init__(self, bus: Bus, give_up_after: int | None, chance: Callable[[], float]) -> None:
        self._bus, self._give_up_after, self._chance = bus, give_up_after, chance
        #: In the order of their failures.
        self.calls: deque[Call] = deque()
        #: The probe that is queued or in flight.
        self.probe: Call | None = None
        self._answered = 0
        self._example: Call | None = None

    def note_answer(self, call: Call) -> None:
        """Keep one answered call to probe with. It is drawn at random, in case one has stopped working."""
        self._answered += 1
        if self._chance() * self._answered < 1:
            self._example = call

    def judged(self, *, every: bool = False) -> Iterator[Call]:
        """Take out the calls whose failure now counts, or ``every`` call. One that is given up has its result."""
        strikes = self._bus.history.strikes
        while self.calls:
            call = self.calls[0]
            in_doubt = strikes.in_doubt(call.tool.name, call.identity)
            if in_doubt and not every:
                return
            count = strikes.count(call.tool.name, call.identity)
            if not in_doubt and count >= (self._give_up_after or 0):
                self._give_up(call, count)
            else:
                call.advice = f"{self._standing(count, in_doubt=in_doubt)} {call.advice}"
            yield self.calls.popleft()

    def new_probe(self) -> Call | None:
        """An answered call to send again, on behalf of the latest one in doubt. Nobody is given its answer."""
        if (example := self._example) is None:
            return None
        doubted, number = self.calls[-1], self._bus.next_number()
        name = f"probe.{self._bus.history.last_try and self._bus.history.last_try.try_number}.{number}"
        what = example.tool, example.arguments, example.key, None, None
        self.probe = Call(doubted.owner, name, name, number, *what, doubted.scope, example.line, 0, probe=True)
        self.probe.move(State.QUEUED)
        self._bus.tell(
            f"No other call of {example.tool.name} is left to show whether it is up, so call {example.number} is sent "
            f"again as a probe (#{number}). If that is answered, the failure of call {doubted.number} is its own."
        )
        return self.probe

    def _give_up(self, call: Call, count: int) -> None:
        assert isinstance(call.ending, ev.CallFailed)
        last = self._bus.history.strikes.last_error[call.identity]
        error = f"gave_up: it failed {count} times while {call.tool.name} answered other calls. {last}"
        self._bus.emit(ev.GaveUp(call=call.identity, number=call.number, tool=call.tool.name, error=error))
        call.ending = call.ending.given_up(error)
        call.result, call.error, call.backoff = call.tool.result_of(call.ending), None, None

    def _standing(self, count: int, *, in_doubt: bool) -> str:
        text = f"The call has {counted(count, 'failure')} towards give_up_after={self._give_up_after}."
        return text + " This one does not count yet, since the agent has answered no call sent after it." * in_doubt
