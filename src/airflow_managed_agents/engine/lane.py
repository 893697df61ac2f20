"""One tool's calls between their broker and their agent, and when the next may leave. Nothing here does I/O."""

import heapq
import math
from collections.abc import Callable

from airflow_managed_agents.engine.call import Call
from airflow_managed_agents.engine.doubts import Doubts
from airflow_managed_agents.engine.health import OUTAGES_IN_A_ROW, Health
from airflow_managed_agents.engine.pacing import Pace, Ration
from airflow_managed_agents.engine.queue import Queue
from airflow_managed_agents.engine.resending import can_repeat, longest_wait
from airflow_managed_agents.exceptions import Reached
from airflow_managed_agents.options import Options
from airflow_managed_agents.replay import events as ev
from airflow_managed_agents.tools.base import Tool
from airflow_managed_agents.toolsets.failures import Failure

#: A lane counts as busy for this long after a call has landed, since the script may be about to ask for the next.
_LULL = 1.0
#: The probes that an agent which is down gets even when the try has nothing else to do.
_LEAST_PROBES = 2


class Lane:
    """A call in it is queued, resting before a resend, in doubt, or in flight. Times are the loop's."""

    def __init__(
        self, tool: Tool, options: Options, ration: Ration | None, doubts: Doubts, chance: Callable[[], float]
    ) -> None:
        self.tool, self._options, self.ration, self.doubts = tool, options, ration, doubts
        self.pace, self.health, self.queue = Pace(chance), Health(chance), Queue()
        self._resting: list[tuple[float, int, Call]] = []
        self.in_flight = 0
        #: It has been given a branch's first call.
        self.starts_branches = False
        #: Those of the calls in flight that have been throttled, and are about to land.
        self._refused: set[Call] = set()
        self.lull_ends = self._launched_at = self._not_before = -math.inf
        #: The end of the longest Retry-After, and when the latest came.
        self.retry_at = self._asked_at = -math.inf
        self._asked_long_by: str | None = None
        #: The error with which its calls are left for the next try, and the advice for its latest failure.
        self.closed: Exception | None = None
        self.advice = ""
        #: The latest throttle, while its Retry-After is beyond ``throttle_wait``, and when that option runs out.
        self._throttle: Exception | None = None
        self._patient_until: float | None = None

    # What waits.

    @property
    def troubled(self) -> bool:
        """Whether it needs more looking after than the sending of its queue."""
        return bool(self._resting or self.doubts.calls or self.health.down or self._throttle)

    @property
    def has_calls_to_send(self) -> bool:
        return bool(self.queue or self._resting)

    @property
    def keeps_calls(self) -> bool:
        return bool(self.has_calls_to_send or self.doubts.calls or self.in_flight)

    def is_starved(self, now: float) -> bool:
        """Whether it has accepted nothing since a throttle. A request that lasts ``throttle_wait`` was accepted."""
        if self.in_flight:
            return self._patient_until is not None and now < self._launched_at + self._options.throttle_wait
        return self.has_calls_to_send and (self._patient_until is not None or self.pace.stalled)

    def is_still(self, now: float) -> bool:
        return not self.in_flight and now >= self.lull_ends

    def rest(self, call: Call, until: float) -> None:
        heapq.heappush(self._resting, (until, call.number, call))

    def wake(self, now: float, *, every: bool) -> None:
        """Queue the calls that have rested, or ``every`` one. A call that has yet to fail is the better probe."""
        while self._resting and (every or (self._resting[0][0] <= now and not (self.health.down and self.queue))):
            self.queue.push(heapq.heappop(self._resting)[2])

    def remove(self, unwanted: Callable[[Call], bool]) -> list[Call]:
        removed = [call for call in (*(entry[2] for entry in self._resting), *self.doubts.calls) if unwanted(call)]
        self._resting = sorted(entry for entry in self._resting if not unwanted(entry[2]))
        kept = [call for call in self.doubts.calls if not unwanted(call)]
        self.doubts.calls.clear()
        self.doubts.calls.extend(kept)
        removed += self.queue.remove(unwanted)
        if not self.keeps_calls:  # Time in which nothing asks is no time in which the agent refuses.
            self._patient_until = None
        return removed

    # When a call may leave.

    def ready_at(self, now: float) -> float:
        """When the next queued call may leave. Infinite if one must land first."""
        if self.tool.max_concurrency is not None and self.in_flight >= self.tool.max_concurrency:
            return math.inf
        rationed = self.ration.starts.ready_at if self.ration else now
        return max(self.pace.ready_at(now), self.health.probe_at, rationed, self._not_before)

    def asks_too_long(self, now: float) -> bool:
        """Whether its Retry-After is left to Airflow."""
        return self.retry_at - now > longest_wait(self._options)

    def next_change(self, now: float) -> float:
        """The next moment at which time alone lets something in it move."""
        moments = (self._resting[0][0] if self._resting else now, self.ready_at(now) if self.queue else now)
        return min((moment for moment in moments if moment > now), default=math.inf)

    def launch(self, call: Call, now: float) -> None:
        self.in_flight += 1
        self._launched_at = now
        if self.health.down:
            self.health.probed(now)
        if call.remote is None:  # Collecting a run takes nothing from the quota for new ones.
            call.send = self.pace.sent(now)
            if self.ration:
                self.ration.starts.take(now)

    def land(self, call: Call, now: float) -> None:
        self.in_flight -= 1
        self._refused.discard(call)
        self.lull_ends = now + _LULL
        if call.send:
            self.pace.ended(call.send, now)
            call.send = self._patient_until = None

    # Across a deferral. ``to_wall`` is how far the wall clock is ahead of the loop's.

    def next_send(self, now: float, patience: float) -> float:
        """An agent that has refused all requests for ``patience`` seconds is taken to be full until a run ends."""
        ready_at = self.ready_at(now)
        return math.inf if self.in_flight and self.pace.stalled_for(now) > patience > ready_at - now else ready_at

    def quota(self, now: float, to_wall: float) -> ev.QuotaState | None:
        """What the next worker must know of the agent's quota, if anything. It finds the pace anew."""
        paced = self.pace.ready_at(now)
        not_before = max(paced if paced < math.inf else now, self.pace.asked_until, self._not_before)
        left = self.ration.departures.counted(now) if self.ration else []
        if not (left or not_before > now or self._patient_until):
            return None
        patient_until = self._patient_until and self._patient_until + to_wall
        return {
            "left": [at + to_wall for at in left],
            "not_before": not_before + to_wall,
            "patient_until": patient_until,
        }

    def take_over(self, quota: ev.QuotaState, to_wall: float) -> None:
        if self.ration:
            self.ration.take_over([at - to_wall for at in quota["left"]])
        self._not_before = quota["not_before"] - to_wall
        self._patient_until = quota["patient_until"] and quota["patient_until"] - to_wall

    # What an ending shows of the agent.

    def responded(self, call: Call) -> None:
        """The agent itself answered, refused the prompt or crashed on it."""
        self.health.responded()
        self.closed = None
        if call.send and call.send.at > self._asked_at:
            self.retry_at, self._asked_long_by = -math.inf, None

    def _note_retry_after(self, seconds: float, now: float) -> None:
        if seconds:
            self.retry_at, self._asked_at = max(self.retry_at, now + seconds), now

    def waits_out(self, call: Call, failure: Failure, error: Exception, now: float) -> bool:
        """Slow down for a throttle, and return whether the call is sent again for it."""
        wait, asked = self._options.throttle_wait, failure.retry_after or 0.0
        self._note_retry_after(asked, now)
        if asked > wait and failure.reached is not Reached.NO and self._asked_long_by in (None, call.identity):
            # The agent's own words may only quote this row. They stop the others once a second call is told the same.
            self._asked_long_by = call.identity
            return False
        self._refused.add(call)
        alone = self.in_flight == len(self._refused)
        if alone and self._patient_until is None:
            self._patient_until = now + wait
        deadline = math.inf if self._patient_until is None else self._patient_until
        self.pace.refused(call.send or self.pace.sent(now), now, asked, deadline)
        call.send, self._throttle = None, error
        if not (can_repeat(call, failure) and call.wanted):
            return False
        if wait and not (alone and (now >= deadline or now + asked > deadline)):
            return True
        if not self.health.down:
            self.health.go_down(error, now, self._options.call_retries)
        return False

    def met_outage(self, call: Call, failure: Failure, error: Exception, now: float) -> bool:
        """Return whether this is the outage with which the agent is taken to be down."""
        health, asked = self.health, failure.retry_after or 0.0
        self._note_retry_after(asked, now)
        health.outages += 1
        if goes_down := health.outages >= OUTAGES_IN_A_ROW and not health.down:
            health.go_down(error, now, max(_LEAST_PROBES, self._options.call_retries))
        if health.down and call.at_most_once and failure.reached is not Reached.NO:
            health.put_off(math.inf)  # Each probe would be one more unknown outcome to settle.
        elif health.down and asked > longest_wait(self._options):
            health.put_off(now + asked)
        elif health.down:
            health.probe_at = max(health.probe_at, now + asked)
        return goes_down

    def loses_patience(self, now: float) -> bool:
        """Take the agent to be down if a Retry-After outlasts the calls that were in flight when it came."""
        if self.pace.asked_until - now <= self._options.throttle_wait:
            self._throttle = None
        elif self._throttle and not (self.in_flight or self.health.down):
            self.health.go_down(self._throttle, now, 0)
            return True
        return False
