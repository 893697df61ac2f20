"""A real Airflow that lives in a folder of its own, listens on loopback, and is gone afterwards."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

import httpx
import psutil

from airflow_managed_agents._rig.airflow_client import AirflowClient, LocalAirflowError, wait_until

#: For ``preload``: what an AgentCore or Cortex task would otherwise spend its first seconds importing.
PRELOAD = (
    "airflow_managed_agents.operators.agent_workflow",
    "airflow.providers.amazon.aws.hooks.base_aws",
    "airflow.providers.snowflake.hooks.snowflake",
)

_HOST = "127.0.0.1"

_SETTINGS = {
    "AIRFLOW__CORE__EXECUTOR": "LocalExecutor",
    "AIRFLOW__CORE__PARALLELISM": "4",
    "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
    "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "False",
    "AIRFLOW__CORE__HOSTNAME_CALLABLE": f"{__name__}.hostname",
    "AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT": "120",
    "AIRFLOW__API__HOST": _HOST,
    "AIRFLOW__API__WORKERS": "1",
    "AIRFLOW__SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "0.5",
    # Each file is parsed once: parsing is most of what an idle Airflow does.
    "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "86400",
    "AIRFLOW__DAG_PROCESSOR__DAG_FILE_PROCESSOR_TIMEOUT": "120",
}

# Airflow's own entry point, after the imports that its first argument names.
_MAIN = """
import importlib, sys
for module in sys.argv.pop(1).split():
    importlib.import_module(module)
from airflow.__main__ import main
main()
"""


def hostname() -> str:
    """What workers call their machine. Airflow's default asks the DNS."""
    return _HOST


class LocalAirflow:
    """
    Inside ``with``, a scheduler, a Dag processor and an API server run on SQLite and the ``LocalExecutor``.

    Nothing of the caller's own Airflow is used: ``AIRFLOW*`` variables are not passed on. Leaving the block
    kills every process that was started and deletes the folder. In the main thread, SIGTERM and SIGHUP raise
    ``KeyboardInterrupt``, so they do that too; only SIGKILL leaves Airflow behind.

    :param dag_folders: Each becomes a Dag bundle.
    :param env: Variables for every process, over the defaults; ``None`` removes one. Of
        ``AIRFLOW__API__BASE_URL`` only the path counts, since the port is not known beforehand.
    :param connections: The fields of each connection, by its id.
    :param users: The simple auth manager's role for each user. Their :attr:`passwords` are random.
    :param preload: Modules to import once, before tasks and Dag parses are forked, instead of in each.
    :param triggerer: Whether to start one too. :meth:`start_triggerer` can do that later.
    """

    #: Airflow's home. What each process prints is in ``<command>.out``.
    home: Path
    #: The base URL, without a closing slash.
    url: str
    #: A client for the first user.
    api: AirflowClient
    #: The whole environment of Airflow's processes.
    env: dict[str, str]

    def __init__(
        self,
        *dag_folders: Path,
        env: Mapping[str, str | None] | None = None,
        connections: Mapping[str, Mapping[str, Any]] | None = None,
        users: Mapping[str, str] | None = None,
        preload: Sequence[str] = (),
        triggerer: bool = False,
    ) -> None:
        self._dag_folders = dag_folders
        self._overrides = dict(env or {})
        self._connections = connections or {}
        self._users = users or {"admin": "admin"}
        self._preload = preload
        self._with_triggerer = triggerer
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._cleanup = ExitStack()
        self.passwords = {user: secrets.token_hex(8) for user in self._users}

    def __enter__(self) -> Self:
        try:
            self._boot()
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._cleanup.close()

    def client(self, user: str) -> AirflowClient:
        """A client that logs in on first use."""
        client = AirflowClient(self.url, user, self.passwords[user], check=self.check)
        self._cleanup.callback(client.close)
        return client

    @property
    def pids(self) -> list[int]:
        """Those of the processes that were started. All others of this Airflow descend from them."""
        return [process.pid for process in self._processes.values()]

    def kill(self, pid: int) -> None:
        """Send SIGKILL to one of this Airflow's own processes, such as a task's."""
        for member in _members(set(self.pids)):
            if member.pid == pid:
                member.kill()
                return
        raise LocalAirflowError(f"Process {pid} has ended, or is not one of this Airflow's.")

    def start_triggerer(self) -> None:
        self._spawn(["triggerer", "--skip-serve-logs"])

    def stop_triggerer(self, *, gracefully: bool = False) -> None:
        """SIGKILL it, as when its machine is lost, or first let it shut down, as in a deployment."""
        process = self._processes.pop("triggerer")
        try:
            if gracefully:
                os.kill(process.pid, signal.SIGTERM)
                wait_until(lambda: _has_ended(process), "the triggerer to shut down")
        finally:
            _kill_all([process])

    def check(self) -> None:
        """Raise if a process that should be running has ended."""
        for command, process in list(self._processes.items()):
            if _has_ended(process):
                raise self._ended(command)

    def _boot(self) -> None:
        self._cleanup.enter_context(_interrupt_on_signals())
        folder = tempfile.TemporaryDirectory(prefix="managed-agents-airflow-", ignore_cleanup_errors=True)
        self.home = Path(self._cleanup.enter_context(folder))
        self._cleanup.callback(self._stop)
        (self.home / "passwords.json").write_text(json.dumps(self.passwords))
        # The API server asks a worker's log server for a running task's log before it reads the file. That
        # server would listen on every interface, so its port is one that is held here and answers nobody.
        log_port = self._cleanup.enter_context(_held_port())
        with _held_port() as port:
            prefix = urlsplit(self._overrides.get("AIRFLOW__API__BASE_URL") or "").path.rstrip("/")
            self.url = f"http://{_HOST}:{port}{prefix}"
            self.env = self._environment(port, log_port)
            failed = self._spawn(["db", "migrate"]).wait()
            del self._processes["db"]
        if failed:
            raise self._ended("db")
        probes = self._start_api_servers()
        self._spawn(["dag-processor"], self._preload)
        self._spawn(["scheduler", "--skip-serve-logs"], self._preload)
        if self._with_triggerer:
            self.start_triggerer()
        wait_until(lambda: all(map(_answers, probes)), "Airflow's API server to start", check=self.check)
        self.api = self.client(next(iter(self._users)))

    def _start_api_servers(self) -> list[str]:
        """Return the URLs that answer once they are up."""
        self._spawn(["api-server", "--apps=all"])
        return [f"{self.url}/api/v2/version"]

    def _environment(self, port: int, log_port: int) -> dict[str, str]:
        bundle_class = "airflow.dag_processing.bundles.local.LocalDagBundle"
        bundles = [
            {"name": f"{folder.name}-{number}", "classpath": bundle_class, "kwargs": {"path": str(folder.resolve())}}
            for number, folder in enumerate(self._dag_folders, 1)
        ]
        env = {
            **{name: value for name, value in os.environ.items() if not name.startswith(("AIRFLOW", "_AIRFLOW"))},
            **_SETTINGS,
            "PYTHONDONTWRITEBYTECODE": None,  # If this is set, every process compiles Airflow anew.
            **dict.fromkeys(("NO_PROXY", "no_proxy"), f"{_HOST},localhost"),
            "AIRFLOW__DAG_PROCESSOR__DAG_BUNDLE_CONFIG_LIST": json.dumps(bundles),
            "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": ",".join(map(":".join, self._users.items())),
            "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(self.home / "passwords.json"),
            "AIRFLOW__API_AUTH__JWT_SECRET": secrets.token_hex(32),
            "AIRFLOW__LOGGING__WORKER_LOG_SERVER_PORT": str(log_port),
            "AIRFLOW__LOGGING__TRIGGER_LOG_SERVER_PORT": str(log_port),
            **{f"AIRFLOW_CONN_{name.upper()}": json.dumps(fields) for name, fields in self._connections.items()},
            **self._overrides,
            "AIRFLOW_HOME": str(self.home),
            "AIRFLOW__API__PORT": str(port),
            "AIRFLOW__API__BASE_URL": self.url,
        }
        return {name: value for name, value in env.items() if value is not None}

    def _spawn(self, arguments: Sequence[str], preload: Sequence[str] = (), name: str = "") -> subprocess.Popen[bytes]:
        command = name or arguments[0]
        if command in self._processes:
            raise LocalAirflowError(f"`airflow {command}` is already running.")
        with (self.home / f"{command}.out").open("wb") as output:
            self._processes[command] = subprocess.Popen(
                [sys.executable, "-c", _MAIN, " ".join(preload), *arguments],
                env=self.env,
                cwd=self.home,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        return self._processes[command]

    def _output(self, command: str) -> str:
        return (self.home / f"{command}.out").read_text(errors="replace")

    def _ended(self, command: str) -> LocalAirflowError:
        tail = "\n".join(self._output(command).splitlines()[-30:])
        return LocalAirflowError(f"`airflow {command}` ended unexpectedly. Its last lines:\n{tail}")

    def _stop(self) -> None:
        # Nothing is asked to shut down in good order, since the folder goes too.
        _kill_all(list(self._processes.values()))
        self._processes.clear()


def _has_ended(process: subprocess.Popen[bytes]) -> bool:
    # process.poll() would reap it and free its id, by which _kill_all could then kill a stranger's processes.
    with suppress(psutil.NoSuchProcess):
        return bool(psutil.Process(process.pid).status() == psutil.STATUS_ZOMBIE)
    return False


def _kill_all(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    # Tasks leave their parent's process group, and orphans its tree, but both stay in its session.
    while members := _members({process.pid for process in processes}):
        for member in members:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    for process in processes:
        process.wait()


def _answers(url: str) -> bool:
    try:
        # It is plain HTTP. Loading the authorities anyway would take each probe 50 ms.
        return httpx.get(url, trust_env=False, verify=False).is_success
    except httpx.TransportError:
        return False


def _members(sessions: set[int]) -> list[psutil.Process]:
    members = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(process.pid) in sessions and process.status() != psutil.STATUS_ZOMBIE:
                members.append(process)
    return members


@contextmanager
def _held_port() -> Iterator[int]:
    with socket.socket() as holder:
        holder.bind((_HOST, 0))
        yield holder.getsockname()[1]


@contextmanager
def _interrupt_on_signals() -> Iterator[None]:
    """Treat SIGTERM and SIGHUP as Ctrl-C. By default they end Python without running any ``finally``."""
    with ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) == signal.SIG_DFL:
                    signal.signal(number, signal.default_int_handler)
                    handlers.callback(signal.signal, number, signal.SIG_DFL)
        yield
