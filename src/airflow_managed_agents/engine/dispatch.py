"""The queues of calls to send, and the calls in flight."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from airflow_managed_agents.engine.budgets import Budget
from airflow_managed_agents.engine.bus import Bus
from airflow_managed_agents.engine.call import Call, Owner, State
from airflow_managed_agents.engine.pacing import Pace
from airflow_managed_agents.engine.queue import Queue
from airflow_managed_agents.engine.sender import Sender
from airflow_managed_agents.exceptions import Reached, TransientAgentError
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.tools.base import Tool
from airflow_managed_agents.toolsets.call import AgentCall


@dataclass
class _Lane:
    """One tool's calls."""

    pace: Pace
    queue: Queue = field(default_factory=Queue)


class Dispatcher:
    """Serves every script of one run."""

    def __init__(self, bus: Bus, budget: Budget, sender: Sender) -> None:
        self._bus, self._budget, self._sender = bus, budget, sender
        self._loop = asyncio.get_running_loop()
        self._lanes: dict[Tool, _Lane] = {}
        self._flights: dict[Call, tuple[asyncio.Task[None], AgentCall]] = {}
        self._closed: Exception | None = None
        self._backlog = False
        #: The calls that are queued or in flight, by identity.
        self.active: dict[str, Call] = {}

    def submit(self, call: Call) -> None:
        """Take a call that is ``QUEUED``. It can start at the next :meth:`pump`."""
        self.active[call.identity] = call
        call.ending = call.error = None
        if (lane := self._lanes.get(call.tool.origin)) is None:
            lane = self._lanes[call.tool.origin] = _Lane(Pace(call.tool.max_concurrency))
        call.continues = self._backlog if call.continues is None else call.continues
        lane.queue.push(call)

    def pump(self, due: float = 0.0) -> None:
        """Start as many calls as may leave. A timer gives the time that it was ``due``, since it can fire early."""
        now = max(self._loop.time(), due)
        while True:
            refusal = self._closed or self._budget.out_of_tokens()
            room = len(self._flights) < self._budget.options.max_concurrency
            lanes = [
                lane
                for lane in self._lanes.values()
                if lane.queue and (refusal or lane.pace.down or (room and lane.pace.allows(now)))
            ]
            if not lanes:
                self._backlog = any(lane.queue for lane in self._lanes.values())
                return
            for lane in lanes:
                lane.queue.pass_over()
            lane = min(lanes, key=lambda lane: lane.queue.rank())
            call = lane.queue.pop()
            if error := refusal or lane.pace.down:
                call.error = error
                self._hand_back(call)
            else:
                self._launch(call, lane.pace)

    def close(self, error: Exception) -> None:
        """Start no more calls: they land with ``error``."""
        self._closed = self._closed or error
        self.pump()

    def withdraw(self, owner: Owner) -> None:
        """Hand back this owner's calls that are still queued."""
        withdrawn = [call for lane in self._lanes.values() for call in lane.queue.remove(lambda c: c.owner is owner)]
        for call in withdrawn:
            self._hand_back(call)

    def left_behind(self, owner: Owner) -> list[Call]:
        """The calls in flight of an owner that has halted, less those that another script still waits for."""
        return [call for call in self._flights if owner in call.owners and not call.wanted]

    def abandon(self, call: Call, *, for_good: bool) -> None:
        """Stop waiting for a call. ``for_good`` also cancels a remote run that a later try could collect."""
        if call.state in (State.RECALLED, State.ABANDONED):  # A second cancellation would cut short the clean-up.
            return
        call.move(State.RECALLED if call.state is State.STARTING else State.ABANDONED)
        task, agent_call = self._flights[call]
        agent_call.durable = agent_call.durable and not for_good
        task.cancel()

    async def wait(self, calls: Collection[Call], timeout: float | None = None) -> None:
        if tasks := [self._flights[call][0] for call in calls if call in self._flights]:
            await asyncio.wait(tasks, timeout=timeout)

    def _launch(self, call: Call, pace: Pace) -> None:
        call.move(State.SENT if call.remote else State.STARTING)
        pace.in_flight += 1
        agent_call = self._sender.agent_call(call)
        agent_call.on_started = partial(self._on_started, call, agent_call)
        task = asyncio.create_task(self._sender.send(call, agent_call, pace))
        self._flights[call] = task, agent_call
        task.add_done_callback(partial(self._land, call, pace))

    def _on_started(self, call: Call, agent_call: AgentCall) -> None:
        """Called from any thread, when the vendor has named the call's run."""
        event = ev.RemoteRunStarted(call=call.identity, run_id=agent_call.run_id or "", served_by=agent_call.served_by)
        with suppress(RuntimeError):  # An abandoned thread can outlive the loop.
            self._loop.call_soon_threadsafe(self._announce, call, event)

    def _announce(self, call: Call, event: ev.RemoteRunStarted) -> None:
        if call in self._flights:
            self._bus.emit(event)

    def _land(self, call: Call, pace: Pace, task: asyncio.Task[None]) -> None:
        del self._flights[call]
        pace.in_flight -= 1
        if task.cancelled():
            call.error = TransientAgentError(f"The call of {call.tool.name} was cancelled.", reached=Reached.MAYBE)
        elif crash := task.exception():
            call.error = crash if isinstance(crash, Exception) else RuntimeError(repr(crash))
        if throttled := call.failed_as("throttled"):
            self._loop.call_at(pace.paused_until, self.pump, pace.paused_until)
        if throttled and call.state is State.SENT and call.wanted:
            call.move(State.QUEUED)
            self.submit(call)
        else:
            self._hand_back(call)
        self.pump()

    def _hand_back(self, call: Call) -> None:
        del self.active[call.identity]
        followers, call.followers = call.followers, None
        call.owner.landed(call)
        for follower in followers or ():
            follower.owner.rejoin(follower, call)
