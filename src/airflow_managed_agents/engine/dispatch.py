"""Sends each tool's calls as its lane allows, and hands them back once they have landed."""

import asyncio
import math
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from airflow_managed_agents.engine.budgets import Budget
from airflow_managed_agents.engine.bus import Bus
from airflow_managed_agents.engine.call import Call, Owner, State
from airflow_managed_agents.engine.doubts import Doubts
from airflow_managed_agents.engine.lane import Lane
from airflow_managed_agents.engine.pacing import Ration
from airflow_managed_agents.engine.recovery import Recovery
from airflow_managed_agents.engine.sender import Sender
from airflow_managed_agents.exceptions import Reached, TransientAgentError
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.sharing.found import Found
from airflow_managed_agents.tools.base import Tool
from airflow_managed_agents.toolsets.call import AgentCall
from airflow_managed_agents.toolsets.rates import RateLimit


class Flight(NamedTuple):
    task: asyncio.Task[None]
    agent_call: AgentCall
    began: float

    @property
    def deadline(self) -> float:
        return self.began + (self.agent_call.seconds_left or math.inf)


class Dispatcher:
    """Serves every script of one run."""

    def __init__(self, bus: Bus, budget: Budget, sender: Sender, chance: Callable[[], float]) -> None:
        self._bus, self._budget, self._sender, self._chance = bus, budget, sender, chance
        self._options, self._lookups = budget.options, sender.lookups
        self._loop = asyncio.get_running_loop()
        self._lanes: dict[Tool, Lane] = {}
        self._recovery = Recovery(bus, self._options, sender, self._lanes.values(), self.submit, self._hand_back)
        self._rations: dict[RateLimit, Ration] = {}
        self.flights: dict[Call, Flight] = {}
        #: After a waking, the runs that are yet to be re-attached. They have the first claim on the room.
        self._awaited: set[str] = set()
        self._detached = False
        self._closed: Exception | None = None
        self._backlog = False
        self._downtime, self._down_since = 0.0, math.inf
        self._timer: asyncio.TimerHandle | None = None
        #: The calls that have yet to land, by identity.
        self.active: dict[str, Call] = {}
        #: Set whenever queues may have become shorter.
        self.moved = asyncio.Event()

    def submit(self, call: Call) -> None:
        """Take a call that is ``QUEUED``. It can start at the next :meth:`pump`."""
        self.active[call.identity] = call
        call.ending = call.error = None
        call.continues = self._backlog if call.continues is None else call.continues
        (lane := self._lane(call.tool.origin)).queue.push(call)
        lane.starts_branches |= not (call.continues or call.probe)

    def resume(self, call: Call) -> None:
        """Take a call that is ``QUEUED``, and was in flight when the try deferred. It waits for nothing."""
        self.active[call.identity] = call
        self._awaited.discard(call.identity)
        self._launch(call, self._lane(call.tool.origin), self._loop.time())

    def look_up(self, call: Call) -> None:
        """Take a call that is ``LOOKING``. It is queued unless its cache or ledger has something for it."""
        self.active[call.identity] = call
        call.ending = call.error = None
        self._lookups.add(call, self._looked)

    def _looked(self, call: Call, found: Found | Exception | None) -> None:
        call.in_doubt = False
        if found is None and not call.owner.halted:
            call.move(State.QUEUED)
            self.submit(call)
        else:
            if isinstance(found, Found):
                call.found = found._replace(said=None, is_unknown=found.said is None or found.said.masked)
                self._sender.take(call, found)
            else:
                call.error = found
            self._hand_back(call)
        self.pump()

    def note_answer(self, call: Call) -> None:
        """The script has the call's answer, from its agent or from the journal."""
        if self._sender.resending.may_give_up(call) and call.parent is None:
            self._lane(call.tool.origin).doubts.note_answer(call)

    def pump(self, due: float = 0.0) -> None:
        """Start as many calls as may leave. A timer gives the time that it was ``due``, since it can fire early."""
        now = max(self._loop.time(), due)
        while not self._detached:
            refusal = self._closed or self._budget.out_of_tokens()
            for lane in list(self._lanes.values()):
                if lane.troubled:
                    self._recovery.tend(lane, now, closing=refusal is not None)
            room = len(self.flights) < self._options.max_concurrency and not self._awaited
            lanes = [
                lane
                for lane in self._lanes.values()
                if lane.queue and (refusal or lane.closed or (room and lane.ready_at(now) <= now))
            ]
            if not lanes:
                break
            for lane in lanes:
                lane.queue.pass_over()
            lane = min(lanes, key=lambda lane: lane.queue.rank())
            call = lane.queue.pop()
            if refusal or lane.closed:
                call.error = refusal or call.error or lane.closed
                call.advice = "" if refusal else call.advice or lane.advice
                self._hand_back(call)
            elif self._recovery.is_spoilt(call):
                call.ending = call.error = None
                self._hand_back(call)
            else:
                self._launch(call, lane, now)
        self._backlog = any(lane.queue for lane in self._lanes.values())
        self._look_ahead(now)
        self.moved.set()

    def close(self, error: Exception) -> None:
        """Start no more calls: they land with ``error``."""
        self._closed = self._closed or error
        self.pump()

    def withdraw(self, owner: Owner) -> None:
        """Hand back this owner's calls that are not in flight. One whose last send met an outage keeps that error."""
        self._take_out(lambda call: call.owner is owner and not call.in_doubt)

    def cancel(self, calls: list[Call]) -> None:
        """End calls that are marked ``cancelled``, and their remote runs."""
        for call in calls:
            if call in self.flights:
                self.abandon(call, for_good=True)
        if any(call.state in (State.QUEUED, State.LOOKING) for call in calls):
            self._take_out(lambda call: call.cancelled)

    def _take_out(self, unwanted: Callable[[Call], bool]) -> None:
        queued = [call for lane in self._lanes.values() for call in lane.remove(unwanted)]
        for call in [*queued, *self._lookups.remove(unwanted)]:
            self._hand_back(call)
        self._look_ahead(self._loop.time())

    def left_behind(self, owner: Owner) -> list[Call]:
        """The calls in flight of an owner that has halted, less those that another script still waits for."""
        return [call for call in self.flights if owner in call.owners and not call.wanted]

    def abandon(self, call: Call, *, for_good: bool) -> None:
        """Stop waiting for a call. ``for_good`` also cancels a remote run that a later try could collect."""
        if call.state in (State.RECALLED, State.ABANDONED):  # A second cancellation would cut short the clean-up.
            return
        call.move(State.RECALLED if call.state is State.STARTING else State.ABANDONED)
        task, agent_call, _ = self.flights[call]
        agent_call.durable = agent_call.durable and not for_good
        task.cancel()

    async def wait(self, calls: Collection[Call], timeout: float | None = None) -> None:
        if tasks := [self.flights[call].task for call in calls if call in self.flights]:
            await asyncio.wait(tasks, timeout=timeout)

    async def outwait_doubts(self, owner: Owner) -> None:
        while any(call.in_doubt and call.owner is owner for call in self._lookups.calls):
            self.moved.clear()
            await self.moved.wait()

    @property
    def is_probing(self) -> bool:
        return any(lane.doubts.probe for lane in self._lanes.values())

    @property
    def branches_wanted(self) -> int:
        """How many queued calls an agent that branches start with is short of."""
        queued = (len(lane.queue) for lane in self._lanes.values() if lane.starts_branches and not lane.closed)
        return 0 if self._lookups.are_behind else self._options.max_concurrency + 1 - min(queued, default=0)

    @property
    def refusal(self) -> Exception | None:
        """The error that a new branch would meet, if no agent that branches start with takes calls any more."""
        errors = [lane.closed for lane in self._lanes.values() if lane.starts_branches]
        return self._closed or (errors[0] if errors and all(errors) else None)

    @property
    def downtime(self) -> float:
        """The seconds so far in which calls have waited for an agent that was down."""
        return self._downtime + max(self._loop.time() - self._down_since, 0.0)

    @property
    def in_suspense(self) -> bool:
        """Whether calls wait for an agent that is down, or that may turn out to be."""
        now = self._loop.time()
        return self._down_since < math.inf or any(lane.is_starved(now) for lane in self._lanes.values())

    @property
    def retry_after(self) -> float | None:
        """The seconds that are left of the longest wait that an agent has asked for."""
        left = max((lane.retry_at for lane in self._lanes.values()), default=-math.inf) - self._loop.time()
        return round(left, 3) if left > 0 else None

    # Across a deferral.

    def next_send(self, now: float, patience: float) -> float:
        """When time alone lets the next call leave. That is ``now`` if any waits for more than room or a quota."""
        lanes = self._lanes.values()
        if self._closed or self._lookups.calls or any(lane.troubled and lane.has_calls_to_send for lane in lanes):
            return now
        if any(lane.doubts.calls for lane in lanes):
            return now
        has_room = len(self.flights) < self._options.max_concurrency
        return min((lane.next_send(now, patience) for lane in lanes if lane.queue and has_room), default=math.inf)

    def quotas(self, now: float, to_wall: float) -> dict[str, ev.QuotaState]:
        return {tool.name: quota for tool, lane in self._lanes.items() if (quota := lane.quota(now, to_wall))}

    def detach(self) -> None:
        """Send nothing more, and stop waiting for the calls in flight. Their runs go on."""
        self._detached = True
        for call, (task, agent_call, _) in self.flights.items():
            call.move(State.DETACHED)
            agent_call.durable = True
            task.cancel()

    def take_over(self, deferred: ev.Deferred, tools: Iterable[Tool]) -> None:
        for tool in tools:
            if quota := (deferred.quotas or {}).get(tool.name):
                self._lane(tool).take_over(quota, self._bus.now() - self._loop.time())
        for call, (_, resends, _) in (deferred.sends or {}).items():
            self._sender.resending.resends[call] = resends
        self.await_runs(deferred.runs)

    def await_runs(self, calls: Iterable[str]) -> None:
        self._awaited = set(calls)
        self.pump()

    @property
    def awaits_runs(self) -> bool:
        return bool(self._awaited)

    def _lane(self, tool: Tool) -> Lane:
        if tool not in self._lanes:
            rate = tool.rate
            ration = self._rations.setdefault(rate, Ration(rate.calls, rate.seconds)) if rate else None
            doubts = Doubts(self._bus, self._options.give_up_after, self._chance)
            self._lanes[tool] = Lane(tool, self._options, ration, doubts, self._chance)
        return self._lanes[tool]

    def _look_ahead(self, now: float) -> None:
        """Note whether calls now wait for an agent that is down, and set the timer for the next thing that can move."""
        lanes = self._lanes.values()
        self._downtime = self.downtime
        self._down_since = now if any(lane.health.down and lane.keeps_calls for lane in lanes) else math.inf
        moments = [lane.next_change(now) for lane in lanes]
        if any(lane.doubts.calls or (lane.health.down and lane.has_calls_to_send) for lane in lanes):
            moments += [lane.lull_ends for lane in lanes if lane.lull_ends > now]
        due = min(moments, default=math.inf)
        if self._timer and (self._timer.when() > due or due == math.inf):
            self._timer.cancel()
            self._timer = None
        if self._timer is None and due < math.inf:
            self._timer = self._loop.call_at(due, self._on_timer, due)

    def _on_timer(self, due: float) -> None:
        self._timer = None
        self.pump(due)

    def _launch(self, call: Call, lane: Lane, now: float) -> None:
        call.move(State.SENT if call.remote else State.STARTING)
        call.ending = call.error = None
        lane.launch(call, now)
        agent_call = self._sender.agent_call(call)
        agent_call.on_started = partial(self._on_started, call, agent_call)
        task = asyncio.create_task(self._sender.send(call, agent_call, lane))
        self.flights[call] = Flight(task, agent_call, now)
        task.add_done_callback(partial(self._land, call, lane))

    def _on_started(self, call: Call, agent_call: AgentCall) -> None:
        """Called from any thread, when the vendor has named the call's run."""
        event = ev.RemoteRunStarted(call=call.identity, run_id=agent_call.run_id or "", served_by=agent_call.served_by)
        with suppress(RuntimeError):  # An abandoned thread can outlive the loop.
            self._loop.call_soon_threadsafe(self._announce, call, event)

    def _announce(self, call: Call, event: ev.RemoteRunStarted) -> None:
        if call in self.flights:
            self._bus.emit(event)

    def _land(self, call: Call, lane: Lane, task: asyncio.Task[None]) -> None:
        del self.flights[call]
        if call.state is State.DETACHED:
            return
        call.waited, call.look = 0.0, None
        lane.land(call, now := self._loop.time())
        if task.cancelled():
            call.error = TransientAgentError(f"The call of {call.tool.name} was cancelled.", reached=Reached.MAYBE)
        elif crash := task.exception():
            call.error = crash if isinstance(crash, Exception) else RuntimeError(repr(crash))
        if call.state is not State.SENT or not call.wanted:
            self._hand_back(call)
        else:
            self._recovery.landed(call, lane, now)
        self.pump()

    def _hand_back(self, call: Call) -> None:
        del self.active[call.identity]
        if call.probe:
            self._lanes[call.tool.origin].doubts.probe = None
            return
        self._lookups.landed(call)
        followers, call.followers = call.followers, None
        call.owner.landed(call)
        for follower in followers or ():
            follower.owner.rejoin(follower, call)
