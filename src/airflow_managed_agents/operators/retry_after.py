"""Has Airflow's retry wait for an agent's Retry-After."""

from datetime import timedelta

from airflow.sdk import BaseOperator, Context, RetryAction, RetryDecision, RetryPolicy

#: A header is anybody's word. Airflow's own backoff stops at a day too.
_LONGEST = timedelta(days=1).total_seconds()


class NoSoonerThan(RetryPolicy):
    """Stands around the task's own policy, which still decides whether to retry, and may wait longer."""

    def __init__(self, seconds: float, task: BaseOperator) -> None:
        self._seconds, self._own, self._task = min(seconds, _LONGEST), task.retry_policy, task

    def evaluate(
        self, exception: BaseException, try_number: int, max_tries: int, context: Context | None = None
    ) -> RetryDecision:
        decision = RetryDecision.default()
        if self._own:
            decision = self._own.evaluate(
                exception=exception, try_number=try_number, max_tries=max_tries, context=context
            )
        chosen = decision.retry_delay if decision.action is RetryAction.RETRY else None
        planned = self._usual_delay(try_number) if chosen is None else chosen.total_seconds()
        if decision.action is RetryAction.FAIL or planned >= self._seconds:
            return decision
        reason = f"An agent asks to wait {self._seconds:,.0f} s. {decision.reason or ''}".strip()
        return RetryDecision.retry(delay=timedelta(seconds=self._seconds), reason=reason)

    def _usual_delay(self, try_number: int) -> float:
        """The least that the scheduler would wait."""
        task = self._task
        seconds = task.retry_delay.total_seconds()
        if task.retry_exponential_backoff in (0, 1):
            return seconds
        seconds *= float(task.retry_exponential_backoff) ** min(try_number - 1, 50)
        longest = task.max_retry_delay
        return min(seconds, longest.total_seconds() if isinstance(longest, timedelta) else longest or seconds)
