"""
A test that takes ``scene`` spends most of its time waiting for Airflow, so those of one module run side by side.

Each runs on a thread from the moment that the module's first begins, and pytest collects its outcome in turn.
Besides ``scene`` it may take parameters, but no other fixture.
"""

import inspect
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from tests.airflow.scene import Scene

# A few more than Airflow's four slots, so that none idles while a scene looks at its results.
SIDE_BY_SIDE = 6


@pytest.fixture(scope="module")
def writing(airflow):
    """A lock that each write through the API takes. On SQLite, two at once deadlock the server for five seconds."""
    lock, send = threading.Lock(), airflow.api.send

    def send_in_turn(method, path, **options):
        with nullcontext() if method == "GET" else lock:
            return send(method, path, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(airflow.api, "send", send_in_turn)
        yield lock


@pytest.fixture(scope="module")
def outcomes(request, airflow, writing):
    abandoned = threading.Event()

    def play(item):
        with Scene(airflow, writing, abandoned) as scene:
            names = inspect.signature(item.obj).parameters
            item.obj(**{name: scene if name == "scene" else item.callspec.params[name] for name in names})

    items = [item for item in request.session.items if item.path == request.path and "scene" in item.fixturenames]
    with ThreadPoolExecutor(SIDE_BY_SIDE) as threads:
        yield {item: threads.submit(play, item) for item in items}
        abandoned.set()
        threads.shutdown(cancel_futures=True)


@pytest.fixture
def scene(request, outcomes):
    return outcomes[request.node]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "scene" not in pyfuncitem.funcargs:
        return None
    pyfuncitem.funcargs["scene"].result()
    return True
