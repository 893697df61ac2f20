"""The token cache, on a clock that the test moves."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from airflow_managed_agents import toolsets
from airflow_managed_agents.threads import supervisor_lock
from airflow_managed_agents.toolsets._http import tokens
from airflow_managed_agents.toolsets._http.tokens import SignIn, Token, TokenCache

A, B = (Token(secret, {"Authorization": secret}) for secret in ("hush-a", "hush-b"))


def is_locked():
    """Whether another thread would have to wait for Airflow's supervisor."""

    def attempt():
        if free := supervisor_lock.acquire(blocking=False):
            supervisor_lock.release()
        return not free

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(attempt).result()


@pytest.fixture(autouse=True)
def masked(monkeypatch):
    secrets = []
    monkeypatch.setattr(tokens, "mask_secret", lambda secret: secrets.append((secret, is_locked())))
    return secrets


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(tokens, "time", clock)
    return clock


def test_each_request_fetches_and_each_new_token_is_masked_once_under_the_lock(clock, masked):
    cache = TokenCache(Mock(side_effect=[A, A, B]))
    assert [cache.get() for _ in range(3)] == [A, A, B]
    assert masked == [("hush-a", True), ("hush-b", True)]


def test_a_token_is_kept_for_as_long_as_asked(clock):
    cache = TokenCache(Mock(side_effect=[A, B]), keep_for=60)
    for seconds, expected in [(0, A), (60, A), (61, B), (121, B)]:
        clock.monotonic = Mock(return_value=seconds)
        assert cache.get() == expected


@pytest.mark.parametrize("reads_connection", [False, True])
def test_only_a_fetch_that_reads_a_connection_holds_the_supervisors_lock(reads_connection):
    cache = TokenCache(lambda: A if is_locked() else B, reads_connection=reads_connection)
    assert cache.get() == (A if reads_connection else B)


def test_those_that_waited_share_a_failure_and_a_later_call_tries_again(clock):
    ticks, all_have_asked = itertools.count(1), threading.Event()

    def monotonic():
        if (now := next(ticks)) == 5:
            all_have_asked.set()
        return now

    def fetch():
        assert all_have_asked.wait(30)
        return outcomes()

    clock.monotonic, outcomes = monotonic, Mock(side_effect=[down := OSError("down"), A])
    cache = TokenCache(fetch)
    with ThreadPoolExecutor(5) as pool:
        calls = [pool.submit(cache.get) for _ in range(5)]
    assert [call.exception() for call in calls] == [down] * 5
    assert cache.get() == A


def test_calls_that_are_refused_together_read_the_connection_once_more_under_the_lock():
    readings = itertools.count()
    sign_in = SignIn(lambda: (next(readings), is_locked()))
    refused = sign_in.current
    assert [refused, sign_in.anew(refused), sign_in.anew(refused)] == [(0, True), (1, True), (1, True)]


def test_a_token_does_not_show_its_secret():
    assert "hush" not in repr(A)


def test_no_vendor_needs_the_supervisors_lock():
    files = list(Path(toolsets.__file__).parent.glob("[!_]*/**/*.py"))
    assert {"cortex", "foundry", "vertex"} <= {file.parent.name for file in files}
    assert [str(file) for file in files if "supervisor_lock" in file.read_text()] == []
