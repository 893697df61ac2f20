"""Whether a recorded at-most-once call that the script has not asked for holds back a new one."""

import pytest

from airflow_managed_agents.replay.holds import Unmatched
from tests.replay.story import record_after

SAME, OTHER = {"prompt": "refund 1"}, {"prompt": "refund 2"}


@pytest.mark.parametrize("recorded_key", [None, "old"])
@pytest.mark.parametrize(
    ("tools", "new", "held"),
    [
        (["ask"], ("ask", SAME, "new"), True),
        (["ask"], ("ask", OTHER, "new"), False),
        (["ask"], ("ask", OTHER, None), True),
        (["ask", "pay"], ("pay", SAME, "new"), False),
        (["ask", "pay"], ("pay", OTHER, None), True),
        (["pay"], ("pay", OTHER, "new"), True),
    ],
)
def test_it_holds_what_it_could_be_until_it_is_asked_for(recorded_key, tools, new, held):
    unmatched = Unmatched([record_after(arguments=SAME, key=recorded_key, at_most_once=True)], {t: t for t in tools})
    holding = unmatched.holding(*new)
    assert bool(holding) == held
    assert set(holding) <= set(unmatched.match("c", SAME))
    assert unmatched.holding(*new) == []
