"""Which tool takes over a gone tool's keys. Each try is written as its tools, such as ``"pay=bank"``."""

import pytest

from airflow_managed_agents.replay.renames import Renames


@pytest.mark.parametrize(
    ("tries", "heir"),
    [
        (["old=bank", "new=bank"], "new"),
        (["old=bank", "mid=bank", "new=bank"], "new"),
        (["old=bank", "", "new=bank"], "new"),
        (["old=bank", "new=bank", "old=bank"], "old"),
        (["old=bank", "new=desk"], "old"),
        (["old=bank", "old=bank new=bank"], "old"),
        (["old=bank new=bank", "new=bank"], "old"),
        (["old=bank new=bank", "old=bank", "new=bank"], "old"),
        (["old=bank", "new=bank other=bank"], "old"),
        (["old=bank other=bank", "new=bank"], "old"),
        (["old=bank other=bank", "new=bank other=bank"], "new"),
    ],
)
def test_a_tool_is_renamed_only_if_there_is_one_reading(tries, heir):
    renames = Renames()
    for tools in tries:
        pairs = (tool.split("=") for tool in tools.split())
        renames.begin_try({name: {"platform": "p", "agent": agent, "mode": "at_most_once"} for name, agent in pairs})
    assert renames.current("old") == heir
