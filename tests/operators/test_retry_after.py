"""What Airflow's runner is told when a try ends on a Retry-After."""

from datetime import timedelta

import pytest
from airflow.sdk import ExceptionRetryPolicy, RetryAction, RetryRule

from airflow_managed_agents import AgentWorkflowOperator
from airflow_managed_agents.exceptions import Reached, TransientAgentError
from airflow_managed_agents.testing import FakeAgent


def policy(**rule):
    return {"retry_policy": ExceptionRetryPolicy(rules=[RetryRule(exception=TransientAgentError, **rule)])}


@pytest.mark.parametrize(
    ("asked", "options", "action", "delay"),
    [
        (900, {}, RetryAction.RETRY, 900),
        (120, {}, RetryAction.DEFAULT, None),  # Airflow's own five minutes are longer.
        (10**9, {}, RetryAction.RETRY, 86400),
        (900, {"retry_exponential_backoff": 2}, RetryAction.DEFAULT, None),
        (900, {"retry_exponential_backoff": 2, "max_retry_delay": timedelta(minutes=6)}, RetryAction.RETRY, 900),
        (900, policy(action=RetryAction.FAIL), RetryAction.FAIL, None),
        (120, policy(retry_delay=timedelta(seconds=5)), RetryAction.RETRY, 120),
        (900, policy(retry_delay=timedelta(hours=1)), RetryAction.RETRY, 3600),
    ],
)
@pytest.mark.parametrize("throttled", [True, False])
def test_the_third_trys_delay(asked, options, action, delay, throttled):
    error = TransientAgentError("busy", reached=Reached.NO, throttled=throttled, retry_after=asked)
    task = AgentWorkflowOperator(task_id="t", script="await ask('a')", toolsets=[FakeAgent("ask", error)], **options)
    with pytest.raises(TransientAgentError):
        task.execute({})
    decision = task.retry_policy.evaluate(exception=error, try_number=3, max_tries=5)
    assert decision.action is action
    assert (decision.retry_delay and decision.retry_delay.total_seconds()) == (delay and pytest.approx(delay, abs=5))


def test_with_no_retry_after_the_policy_is_left_alone():
    task = AgentWorkflowOperator(task_id="t", script="await ask('a')", toolsets=[FakeAgent("ask", OSError())])
    with pytest.raises(OSError, match="ask"):
        task.execute({})
    assert task.retry_policy is None
