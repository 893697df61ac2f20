"""What ``call_retries`` and ``give_up_after`` make of one failure. Nothing here does I/O."""

from collections import Counter
from collections.abc import Callable

from airflow_managed_agents.engine.call import Call
from airflow_managed_agents.engine.health import LONGEST_BACKOFF, backoff
from airflow_managed_agents.exceptions import Reached
from airflow_managed_agents.options import Options
from airflow_managed_agents.text import counted
from airflow_managed_agents.toolsets.failures import Bucket, Failure


def can_repeat(call: Call, failure: Failure) -> bool:
    """Whether another send is certain to do no harm."""
    return failure.reached is Reached.NO or call.tool.mode == "replayable"


def longest_wait(options: Options) -> float:
    """A longer Retry-After is left to Airflow."""
    return max(options.throttle_wait, LONGEST_BACKOFF)


class Resending:
    """Counts the resends of one try. A call keeps its count when its script starts over."""

    def __init__(self, options: Options, chance: Callable[[], float]) -> None:
        self._options, self._chance = options, chance
        self.resends: Counter[str] = Counter()

    def may_give_up(self, call: Call) -> bool:
        return self._options.give_up_after is not None and call.tool.mode == "replayable"

    def backoff(self, call: Call, failure: Failure) -> float | None:
        """Take one of the call's retries, and return the seconds to wait before it. ``None`` means that it has none."""
        earlier, asked = self.resends[call.identity], failure.retry_after or 0.0
        if failure.bucket is not Bucket.TRANSIENT or not can_repeat(call, failure) or call.probe:
            return None
        if earlier >= self._options.call_retries or asked > longest_wait(self._options):
            return None
        self.resends[call.identity] += 1
        return max(backoff(earlier, self._chance()), asked)

    def advice(self, call: Call, failure: Failure) -> str:
        """Which option would have kept this outage from ending the try."""
        options = self._options
        if not can_repeat(call, failure):
            if call.at_most_once:
                return "call_retries does not apply, since the request may have arrived and the agent is at_most_once."
            option = "throttle_wait" if failure.throttled else "call_retries"
            return f"The request may have arrived, so {option} applies only if the agent is marked replayable=True."
        if failure.throttled or (failure.retry_after or 0) > longest_wait(options):
            asked = f" It asks to wait {failure.retry_after:,.0f} s." if failure.retry_after else ""
            return f"The agent accepts no call within throttle_wait={options.throttle_wait:g} s.{asked}"
        if not options.call_retries:
            return "To send such a call again within the try, set call_retries."
        resends = counted(self.resends[call.identity], "resend")
        return f"The call was allowed {resends} within the try, by call_retries={options.call_retries}."
