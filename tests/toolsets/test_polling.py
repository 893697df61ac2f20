"""The poller, on a clock that only its own pauses move."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from airflow_managed_agents.toolsets._http import polling
from airflow_managed_agents.toolsets._http.polling import Pace, Poll, RunState, poll_until_ended

ENDED, RUNNING, ADVANCING = Poll(RunState.ENDED), Poll(RunState.RUNNING), Poll(RunState.ADVANCING)
SILENT, DOWN = Poll(RunState.UNKNOWN), Poll(RunState.UNKNOWN, OSError("down"))
PACE = Pace(shortest_pause=1, longest_pause=5, patience=10)


@pytest.fixture
def pauses(monkeypatch):
    taken = []

    async def sleep(seconds):
        taken.append(seconds)

    monkeypatch.setattr(polling, "asyncio", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr(polling, "time", SimpleNamespace(monotonic=lambda: sum(taken)))
    return taken


def follow(*polls, deadline=float("inf"), **pace):
    remaining = iter(polls)

    async def ask():
        if isinstance(poll := next(remaining), Exception):
            raise poll
        return poll

    return asyncio.run(poll_until_ended(ask, replace(PACE, **pace), deadline=deadline))


@pytest.mark.parametrize(("pause_first", "expected"), [(False, []), (True, [1])])
def test_no_pause_follows_the_end(pauses, pause_first, expected):
    assert (follow(ENDED, pause_first=pause_first), pauses) == (ENDED, expected)


def test_pauses_grow_to_the_longest_and_start_over_on_news(pauses):
    follow(*[RUNNING] * 5, ADVANCING, RUNNING, ENDED, growth=2)
    assert pauses == [1, 2, 4, 5, 5, 1, 2]


def test_pauses_can_follow_the_time_waited(pauses):
    follow(*[RUNNING] * 8, ENDED, share_of_wait=0.5)
    assert pauses == [1, 1, 1, 1.5, 2.25, 3.375, 5, 5]


def test_jitter_only_shortens_a_pause(pauses):
    follow(*[RUNNING] * 100, ENDED, jitter=0.5)
    assert 0.5 <= min(pauses) < max(pauses) <= 1


@pytest.mark.parametrize("poll", [DOWN, SILENT])
def test_patience_runs_out(pauses, poll):
    assert (follow(*[poll] * 20, ENDED), sum(pauses)) == (poll, 11)


@pytest.mark.parametrize("sign", [RUNNING, ADVANCING])
def test_a_sign_of_the_run_renews_patience(pauses, sign):
    assert follow(*[DOWN] * 9, sign, *[DOWN] * 9, ENDED) == ENDED


def test_retry_after_is_waited_once_and_outranks_the_longest_pause(pauses):
    follow(replace(DOWN, retry_after=7), DOWN, ENDED)
    assert pauses == [7, 1]


def test_a_retry_after_that_outlasts_patience_is_not_waited(pauses):
    throttled = replace(DOWN, retry_after=11)
    assert (follow(throttled, ENDED), pauses) == (throttled, [])


def test_only_an_outage_is_given_up_before_the_deadline(pauses):
    assert (follow(*[DOWN] * 9, ENDED, deadline=4), sum(pauses)) == (DOWN, 3)
    assert follow(*[SILENT] * 9, ENDED, deadline=4) == ENDED


def test_an_error_that_cannot_pass_is_raised_at_once(pauses):
    with pytest.raises(PermissionError):
        follow(RUNNING, PermissionError(), ENDED)
    assert pauses == [1]
