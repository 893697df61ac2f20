"""When a tool's next call may leave."""

import pytest

from airflow_managed_agents.engine.pacing import Pace


@pytest.mark.parametrize(
    ("earlier", "retry_after", "jitter", "deadline", "pause"),
    [
        (0, None, 0, 60, 0.25),
        (0, None, 1, 60, 0.5),
        (3, None, 1, 60, 4),
        (30, None, 1, 60, 20),
        (30, None, 1, 7, 7),
        (0, 30, 1, 60, 30),
        (0, 61, 1, 60, None),
        (0, None, 1, 0, None),
    ],
)
def test_the_pause_after_a_throttle(earlier, retry_after, jitter, deadline, pause):
    pace = Pace()
    assert pace.throttled(0, deadline, earlier, retry_after, jitter) == (pause is not None)
    assert pace.allows(pause or 0)
    assert pace.allows((pause or 0) - 0.01) == (pause is None)


def test_an_agent_is_down_after_five_outages_with_no_response_between():
    pace, error = Pace(), OSError()
    assert not any(pace.met_outage(error) for _ in range(4))
    pace.responded()
    assert [pace.met_outage(error) for _ in range(6)] == [False] * 4 + [True, False]
    assert pace.down is error
