"""What a person is shown of resends, throttles, probes and a try's pace, as the real engine recorded them."""

import pytest

from airflow_managed_agents.exceptions import Reached, TransientAgentError
from airflow_managed_agents.inspection.tries import Totals
from airflow_managed_agents.testing.fake_agent import Fail
from tests.engine.cast import agent, fails
from tests.support.recorded import BATCH, outage, paced_until_killed, seen, with_bad_rows
from tests.support.tries import Killed
from tests.support.tries import VirtualTask as Task


def throttle(reached, retry_after=30):
    return TransientAgentError("quota exceeded", reached=reached, throttled=True, retry_after=retry_after)


def test_each_earlier_send_is_kept_but_a_plain_throttle_is_only_counted():
    faults = [Fail.OUTAGE, Fail.THROTTLED, Fail.UNREACHABLE, throttle(Reached.YES)]
    task = Task("await ask('a')", [agent(faults={"a": faults})], call_retries=2)
    task.run()
    (row,) = seen(task, "success").tries[0].calls
    assert (row.status, row.error, row.throttles, row.strikes) == ("sent", None, 2, None)
    assert [(send.outcome, send.reached) for send in row.earlier_sends] == [
        ("transient", "maybe"),
        ("transient", "no"),
        ("throttled", "yes"),
    ]
    assert "503 from ask" in row.earlier_sends[0].error
    assert row.ended_at == task.of("call_answered")[0].at


@pytest.mark.parametrize(
    ("faults", "status"),
    [
        ([throttle(Reached.NO)], "not_sent"),
        ([throttle(Reached.YES)], "throttled"),
        ([outage(), throttle(Reached.NO)], "throttled"),
    ],
)
def test_only_a_call_of_which_no_send_arrived_is_not_sent(faults, status):
    task = Task("await ask('a')", [agent(faults={"a": faults})], call_retries=1)
    with pytest.raises(Killed):
        task.run(kill_when=lambda: len(task.of("call_failed")) == len(faults))
    assert seen(task).tries[0].calls[0].status == status


def test_a_call_has_its_failures_counted_until_it_is_given_up_and_a_probe_is_none_of_the_scripts():
    task, _ = with_bad_rows(prompts := ["a", "bad"], give_up_after=2)
    assert [row.strikes for row in seen(task).tries[0].calls] == [None, 1, None]
    task.run({"prompts": prompts})
    first, second = seen(task, "success").tries
    assert [row.status for row in first.calls] == ["sent", "failed", "probe"]
    assert [row.status for row in second.calls] == ["replayed", "gave_up", "probe"]
    assert second.calls[1].error.startswith("gave_up: it failed 2 times")
    assert (Totals.of(first.calls).sent, Totals.of(second.calls).failed) == (1, 1)


def test_a_retry_after_that_outlasts_the_try_is_shown():
    task = Task(BATCH, [agent(faults={"a": throttle(Reached.NO, 900)})])
    fails(task, TransientAgentError, {"prompts": ["a"]})
    assert seen(task).tries[0].wait_in_words.endswith("no call in the next 900 s.")


def test_the_latest_progress_is_shown_only_while_its_try_runs():
    task = paced_until_killed()
    assert seen(task, "running").tries[0].progress == task.of("progress")[-1] != task.of("progress")[0]
    assert seen(task, "failed").tries[0].progress is None
