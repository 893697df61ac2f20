"""What becomes of a call whose send has failed, and of a lane whose agent is down. Nothing here does I/O."""

from collections.abc import Callable, Collection

from airflow_managed_agents.engine.bus import Bus
from airflow_managed_agents.engine.call import Call, State
from airflow_managed_agents.engine.lane import Lane
from airflow_managed_agents.engine.sender import Sender
from airflow_managed_agents.options import Options
from airflow_managed_agents.replay import events as ev

#: A call that is throttled this often, or by the agent itself, may be too large for the quota. The others go first.
_STARTS_AT_THE_FRONT = 3


class Recovery:
    """A part of the dispatcher, which hands in its ``lanes`` and its ways to queue a call and to hand one back."""

    def __init__(
        self,
        bus: Bus,
        options: Options,
        sender: Sender,
        lanes: Collection[Lane],
        submit: Callable[[Call], None],
        hand_back: Callable[[Call], None],
    ) -> None:
        self._bus, self._options, self._sender, self._lanes = bus, options, sender, lanes
        self._submit, self._hand_back = submit, hand_back

    def landed(self, call: Call, lane: Lane, now: float) -> None:
        """Take a call that was sent and is still wanted."""
        ending = call.ending
        if isinstance(ending, ev.CallFailed) and ending.outcome == "throttled":
            if (ending.reached != "no" or call.starts >= _STARTS_AT_THE_FRONT) and not (call.parent or call.probe):
                call.setbacks += 1
            self._queue_again(call)
            self._submit(call)
        elif call.probe:
            self._hand_back(call)
            self._judge(lane, now, every=True)
        elif isinstance(ending, ev.CallFailed):
            self._failed(call, ending, lane, now)
        else:
            self._hand_back(call)

    def tend(self, lane: Lane, now: float, *, closing: bool) -> None:
        """Move on whatever waits in a lane. With ``closing``, no more calls leave, so nothing is worth waiting for."""
        if lane.loses_patience(now):
            self._bus.tell(f"{lane.tool.name} asks to wait {lane.retry_at - now:,.0f} s.", warning=True)
        doubts = lane.doubts
        self._judge(lane, now, every=closing or lane.closed is not None)
        at_its_end = lane.health.spent and not lane.in_flight and not self._has_other_work(lane, now)
        if doubts.calls and not doubts.probe and (at_its_end or (lane.is_still(now) and not lane.queue)):
            if not lane.asks_too_long(now) and (probe := doubts.new_probe()):
                self._submit(probe)
            else:
                self._judge(lane, now, every=True)
        if at_its_end and lane.has_calls_to_send and not doubts.probe:
            lane.closed = lane.closed or lane.health.down
        lane.wake(now, every=closing or lane.closed is not None)

    def is_spoilt(self, call: Call) -> bool:
        """Whether it is a turn that may have arrived. The replay rules decide what becomes of its conversation."""
        record = self._bus.history.records.get(call.identity) if call.parent and not call.remote else None
        return record is not None and call.starts > 0 and not record.never_arrived

    def _failed(self, call: Call, ending: ev.CallFailed, lane: Lane, now: float) -> None:
        outage = ending.outcome == "transient"
        strikes = self._bus.history.strikes.at_most(call.identity) if self._sender.resending.may_give_up(call) else 0
        doubted = strikes > 0 and (ending.outcome == "lost" or (outage and not ending.throttle))
        if outage or doubted:
            for each in (call, *(call.followers or ())):
                each.owner.delayed(each)
        if doubted and not self._live_run(call):
            call.move(State.DOUBTED)
            call.was_kept = True
            lane.doubts.calls.append(call)
            return
        # A run that may still be going is not given up. Collecting it tells, and is no send, so it takes no retry.
        if doubted and call.backoff is None and not call.remote and strikes >= (self._options.give_up_after or 0):
            call.backoff = 0.0
        self._resend_or_hand_back(call, lane, now)

    def _has_other_work(self, lane: Lane, now: float) -> bool:
        others = (other for other in self._lanes if other is not lane and not other.health.spent)
        return any(other.has_calls_to_send or not other.is_still(now) for other in others)

    def _judge(self, lane: Lane, now: float, *, every: bool) -> None:
        for call in lane.doubts.judged(every=every):
            self._resend_or_hand_back(call, lane, now)

    def _resend_or_hand_back(self, call: Call, lane: Lane, now: float) -> None:
        if call.backoff is None:
            self._hand_back(call)
        else:
            self._queue_again(call)
            lane.rest(call, now + call.backoff)

    def _queue_again(self, call: Call) -> None:
        """If the call's run may still be going, it is collected before anything is sent."""
        call.remote, call.was_kept = self._live_run(call), True
        call.move(State.QUEUED)

    def _live_run(self, call: Call) -> ev.RemoteRunStarted | None:
        record = self._bus.history.records.get(call.identity)
        return record.remote if record and self._sender.durable and not record.finished else None
