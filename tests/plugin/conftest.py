"""Headless Chromium, and a second API server over the shared Airflow's database."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, closing, suppress

import httpx
import pytest
from cryptography.fernet import Fernet
from playwright.sync_api import expect, sync_playwright

from airflow_managed_agents._rig.airflow_client import AirflowClient, wait_until

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


# Not for the session: while Playwright is open, its event loop keeps other tests from starting theirs.
@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "These tests drive Chromium. Install it so that `chromium` is on PATH."
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[*QUIET, "--disable-sync", "--no-first-run"])


@pytest.fixture
def tab(browser):
    """``tab(client)`` is a new tab, logged in as that client's user. The run page may not raise or break its CSP."""
    faults = []

    def open_tab(client=None, **options):
        context = contexts.enter_context(browser.new_context(viewport={"width": 1500, "height": 1100}, **options))
        if client:
            context.add_cookies([{"name": "_token", "value": client.token, "domain": "127.0.0.1", "path": "/"}])
        page = context.new_page()
        page.on("pageerror", lambda error: "/managed-agents/" in (error.stack or "") and faults.append(error.stack))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        return page

    with ExitStack() as contexts:
        yield open_tab
    assert faults == []


@pytest.fixture(scope="package")
def private(tmp_path_factory):
    """The ``[managed_agents]`` section of the ``prefixed`` server, as variables."""
    return {
        "AIRFLOW__MANAGED_AGENTS__JOURNAL_PATH": tmp_path_factory.mktemp("objects").as_uri(),
        "AIRFLOW__MANAGED_AGENTS__ENCRYPTION_KEYS": Fernet.generate_key().decode(),
    }


@pytest.fixture(scope="package")
def prefixed_folder(tmp_path_factory):
    """What the ``prefixed`` server prints is in its file ``out``."""
    return tmp_path_factory.mktemp("prefixed")


@pytest.fixture(scope="package")
def prefixed(airflow, prefixed_folder, private):
    """Clients, by user, of an API server under ``/team/airflow`` that has permissions per Dag, keys and a path."""
    yield from api_server(airflow, prefixed_folder, **private)


@pytest.fixture
def custom_backend(airflow, tmp_path, monkeypatch):
    """The admin's client of an API server that keeps task state in a folder."""
    (state := tmp_path / "state").mkdir()
    monkeypatch.setenv("STATE_FOLDER", str(state))
    backend = "tests.support.folder_backend.FolderBackend"
    for clients in api_server(airflow, tmp_path, AIRFLOW__STATE_STORE__BACKEND=backend, STATE_FOLDER=str(state)):
        yield clients["admin"]


def api_server(airflow, folder, **settings):
    users = {"admin": "admin", "outsider": "user"}
    (folder / "passwords.json").write_text(json.dumps(dict.fromkeys(users, "dummy")))
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
    url = f"http://127.0.0.1:{port}/team/airflow"
    env = airflow.env | {
        **settings,
        "AIRFLOW__API__PORT": str(port),
        "AIRFLOW__API__BASE_URL": url,
        "AIRFLOW__CORE__AUTH_MANAGER": "tests.support.per_dag_auth.PerDagAuthManager",
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": ",".join(map(":".join, users.items())),
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(folder / "passwords.json"),
    }

    def answers():
        assert server.poll() is None, (folder / "out").read_text()
        with suppress(httpx.TransportError):
            return http.get(f"{url}/api/v2/version").is_success

    with ExitStack() as stack:
        http = stack.enter_context(httpx.Client(trust_env=False))
        out = stack.enter_context((folder / "out").open("w"))
        command = [sys.executable, "-m", "airflow", "api-server", "--apps", "core"]
        server = stack.enter_context(subprocess.Popen(command, env=env, stdout=out, stderr=out, start_new_session=True))
        stack.callback(lambda: server.poll() is None and os.killpg(server.pid, signal.SIGKILL))
        wait_until(answers, "the second API server to start")
        yield {user: stack.enter_context(closing(AirflowClient(url, user, "dummy"))) for user in users}
