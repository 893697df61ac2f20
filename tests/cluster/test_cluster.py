"""
Mapped durable workflows on two Celery workers, while parts of the cluster fail.

Each test ends with the same audit: every task is green with the result that the agents' own records give, each
claim has one ticket and one notice, and no call was paid for after its answer was stored.
"""

import psutil
import pytest
import trustme

from airflow_managed_agents.replay import events as ev
from tests.cluster.cluster import Cluster, each
from tests.cluster.services import Postgres, Redis
from tests.cluster.trial import Trial
from tests.support.airflow import survivors

pytestmark = [pytest.mark.slow, pytest.mark.timeout(480)]

AUTHORITY = trustme.CA()


@pytest.fixture(scope="module")
def cluster():
    with (
        AUTHORITY.cert_pem.tempfile() as bundle,
        Postgres() as postgres,
        Redis() as redis,
        Cluster(postgres, redis, REQUESTS_CA_BUNDLE=bundle) as cluster,
    ):
        yield cluster
        started = psutil.Process().children(recursive=True)
    assert survivors(started) == []


@pytest.fixture
def trial(cluster):
    with Trial(cluster, AUTHORITY) as trial:
        trial.begin()
        yield trial


def assert_resumed_elsewhere(trial, worker):
    batches = trial.batches_of(worker)
    assert batches
    for batch in batches:
        assert set(trial.analyst.callers[batch]) - {worker}
        task = trial.tasks[batch]
        events = [event for number in range(2, task.get()["try_number"] + 1) for event in task.journal(number)]
        assert any(isinstance(event, ev.CallReplayed) for event in events)


def test_workers_are_killed(cluster, trial):
    first = cluster.workers[0]
    batch = trial.batches_of(first)[0]
    cluster.kill_worker(first)
    cluster.add_worker()
    trial.release()

    # The worker that takes over is lost too, at whatever point it has reached.
    second = trial.until(lambda: set(trial.analyst.callers[batch]) - {first}, "another worker to take over").pop()
    cluster.kill_worker(second)
    cluster.add_worker()

    trial.finish()
    trial.audit()
    assert_resumed_elsewhere(trial, first)
    assert set(trial.settled) == {"answer", "resend"}


def test_a_frozen_worker_goes_on_after_airflow_gave_up_on_it(cluster, trial):
    worker = cluster.workers[0]
    pids = [trial.tasks[batch].get()["pid"] for batch in trial.batches_of(worker)]
    frozen = cluster.freeze(worker)
    try:
        trial.release()
        trial.run.wait(240)
    finally:
        each(frozen, psutil.Process.resume)
    # It wakes up to the answers that it was waiting for, with calls still queued that another worker has made.
    old_tries = [process for process in frozen if process.pid in pids]
    assert old_tries
    trial.until(lambda: not survivors(old_tries), "the old tries to end")

    trial.finish()
    trial.audit()
    assert_resumed_elsewhere(trial, worker)


def test_the_api_server_is_down_when_the_answers_come(cluster, trial):
    cluster.kill_api_server()
    trial.release()
    cluster.start_api_server()

    trial.finish()
    trial.audit()


def test_the_database_is_down_when_the_answers_come(cluster, trial):
    def failed_writes():
        return sum("/execution/store/" in line and "status_code=500" in line for line in cluster.api_log())

    before = failed_writes()
    cluster.postgres.crash()
    try:
        trial.release()
        trial.until(lambda: failed_writes() > before, "a write to a journal to fail")
    finally:
        cluster.postgres.start()

    trial.finish()
    trial.audit()
