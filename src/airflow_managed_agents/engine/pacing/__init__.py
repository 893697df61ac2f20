"""
When a tool's next call may leave. Nothing here does I/O or reads a clock: times, in seconds, and chance are handed in.

Until its first throttle, a tool is not paced. A throttle begins a *stall*: nothing leaves but one probe at a time, with
growing pauses. A probe that is accepted ends the stall, and shows which kind of quota caused it.

- If it got in only because a call had just ended, the quota is on calls in flight, and ``Slots`` holds them down.
- Otherwise the quota is on requests over time, and ``Rate`` spaces them out.

Either one is cut at each stall and grows between stalls, ever faster, so a quota that lifts is found again. Tasks that
share a quota need no coordination, since the one that sends most is cut most and the one that sends least grows most.

The constants were fitted together, over the quotas of ``tests/engine/test_pacing.py``. Run that after any change.
"""

from airflow_managed_agents.engine.pacing.pace import Pace, Send
from airflow_managed_agents.engine.pacing.ration import Ration

__all__ = ["Pace", "Ration", "Send"]
