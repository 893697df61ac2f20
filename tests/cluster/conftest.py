"""These tests need PostgreSQL, Redis and Celery, so they run only when asked for by path: ``make test-cluster``."""

import shutil
from pathlib import Path

import psutil
import pytest

HERE = Path(__file__).parent
DAG_FILES = [HERE.parents[1] / "example_dags" / "nightly_tickets.py", HERE / "dags" / "upgraded.py"]


def pytest_ignore_collect(config):
    asked = (config.invocation_params.dir / argument.partition("::")[0] for argument in config.args)
    return None if any(path.resolve().is_relative_to(HERE.resolve()) for path in asked) else True


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    # Every test run loads this file, so it imports little.
    from tests.cluster.cluster import Cluster
    from tests.cluster.services import Bucket, Postgres, Redis
    from tests.support.airflow import survivors

    dags = tmp_path_factory.mktemp("dags")
    for file in DAG_FILES:
        shutil.copy(file, dags)
    others = set(psutil.Process().children(recursive=True))
    with (
        Cluster.authority.cert_pem.tempfile() as bundle,
        Postgres() as postgres,
        Redis() as redis,
        Bucket() as bucket,
        Cluster(dags, postgres, redis, bucket, REQUESTS_CA_BUNDLE=bundle) as cluster,
    ):
        yield cluster
        started = set(psutil.Process().children(recursive=True)) - others
    assert survivors(started) == []
