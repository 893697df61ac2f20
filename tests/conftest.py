"""Keeps the suite on loopback and out of the user's own Airflow. Runs before anything imports Airflow."""

import atexit
import gc
import json
import os
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import trustme
from hypothesis import settings

from tests.support import botocore_data

GUARD = Path(__file__).parent / "support" / "guard"
runpy.run_path(str(GUARD / "sitecustomize.py"))

for name in [name for name in os.environ if name.startswith(("AIRFLOW", "AWS_", "AZURE_", "GOOGLE_"))]:
    del os.environ[name]
HOME = tempfile.mkdtemp(prefix="managed-agents-tests-")
atexit.register(shutil.rmtree, HOME, ignore_errors=True)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Loading the public authorities takes each new client 50 ms, and none of them vouches for loopback.
trustme.CA().cert_pem.write_to_path(AUTHORITIES := os.path.join(HOME, "authorities.pem"))
os.environ.update(
    SSL_CERT_FILE=AUTHORITIES,
    REQUESTS_CA_BUNDLE=AUTHORITIES,
    PYTHONPATH=os.pathsep.join([str(GUARD), str(Path(__file__).parent.parent)]),
    AIRFLOW_HOME=HOME,
    AIRFLOW__CORE__LOAD_EXAMPLES="False",
    AIRFLOW__CORE__HOSTNAME_CALLABLE="socket.gethostname",
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    AZURE_TOKEN_CREDENTIALS="EnvironmentCredential",
    AGENTSERVER_STATE_ROOT=os.path.join(HOME, "agentserver"),
)

botocore_data.parse_once()
pytest_plugins = ["tests.support.airflow"]

settings.register_profile("seeded", derandomize=True, max_examples=100, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the tests import is near a million objects that stay. Each full garbage collection would visit them all."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


def loaded_maskers():
    """The Task SDK and Airflow's core each have one."""
    names = (f"{package}._shared.secrets_masker.secrets_masker" for package in ("airflow.sdk", "airflow"))
    return [sys.modules[name]._secrets_masker() for name in names if name in sys.modules]


@pytest.fixture(autouse=True)
def _forget_secrets():
    """Airflow keeps each secret for the life of the process, and compiles them all again whenever it learns one."""
    before = {masker: (set(masker.patterns), masker.replacer) for masker in loaded_maskers()}
    yield
    for masker in loaded_maskers():
        masker.patterns, masker.replacer = before.get(masker, (set(), None))


@pytest.fixture
def add_connection(monkeypatch):
    """Define an Airflow connection for one test: ``add_connection("id", conn_type="aws", ...)``."""

    def add(conn_id, **fields):
        monkeypatch.setenv(f"AIRFLOW_CONN_{conn_id.upper()}", json.dumps(fields))
        return conn_id

    return add


@pytest.fixture
def no_shared_sandboxes():
    """For a test that counts Monty's processes: ends those that tests in virtual time keep for each other."""
    from tests.support.virtual import close_shared_pool

    close_shared_pool()


@pytest.fixture
def secret():
    """Tell Airflow of a secret for one test: ``secret("hunter2")``."""
    from airflow.sdk._shared.secrets_masker import _secrets_masker

    def add(text):
        _secrets_masker().add_mask(text)
        return text

    return add
