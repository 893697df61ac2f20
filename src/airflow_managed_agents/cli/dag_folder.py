"""
Checks the Dag files of a folder or a zip archive, each in a process of its own, as Airflow parses them.

So a file that crashes, hangs or changes a module affects no other, and two archives may use one module name.
"""

import multiprocessing
import signal
import warnings
import zipfile
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

from airflow import settings
from airflow.configuration import conf
from airflow.utils.file import list_py_file_paths, might_contain_dag

from airflow_managed_agents.cli.checker import Problem, check_dag_file, from_error
from airflow_managed_agents.cli.dag_file import DagFile


def is_archive(path: Path) -> bool:
    return path.suffix != ".py" and zipfile.is_zipfile(path)


def check_folder(path: Path, *, connections: bool) -> Iterator[list[Problem]]:
    """Yield the problems of each Dag file. ``path`` may be one archive."""
    for file in _dag_files(path):
        yield [file] if isinstance(file, Problem) else _check_apart(file, connections)


def _dag_files(path: Path) -> Iterator[DagFile | Problem]:
    safe_mode = conf.getboolean("core", "dag_discovery_safe_mode")
    root = path if path.is_dir() else path.parent
    try:
        # Reading an .airflowignore makes Airflow warn about its own dependency, in among the findings.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            files = sorted(map(Path, list_py_file_paths(path, safe_mode)))
    except Exception as error:
        yield from_error(error, path)
        return
    for file in files:
        try:
            yield from _members(file, root, safe_mode) if is_archive(file) else [DagFile(file, root)]
        except Exception as error:
            yield from_error(error, file)


def _members(path: Path, root: Path, safe_mode: bool) -> list[DagFile]:
    """Airflow imports the modules at an archive's top. Where one is there twice, its source gives better findings."""
    with zipfile.ZipFile(path) as archive:
        names = sorted(name for name in archive.namelist() if "/" not in name and name.endswith((".py", ".pyc")))
        modules = {Path(name).stem: name for name in reversed(names) if might_contain_dag(name, safe_mode, archive)}
    return [DagFile(path / name, root, zipped=True) for name in sorted(modules.values())]


def _check_apart(file: DagFile, connections: bool) -> list[Problem]:
    # The server imports Airflow once for all files. A plain fork would hang if this process had run a sandbox.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([__name__])
    limit = max(0, settings.get_dagbag_import_timeout(str(file.path)))
    receiver, sender = processes.Pipe(duplex=False)
    process = processes.Process(target=_work, args=(file, connections, limit, sender))
    process.start()
    sender.close()
    try:
        problems: list[Problem] = receiver.recv()
        return problems
    except EOFError:
        process.join()
        message = f"The process that imported it ended with status {process.exitcode}. Run the file to see why."
        if process.exitcode == -signal.SIGALRM:
            message = (
                f"Its import took more than the {limit:g} s of [core] dagbag_import_timeout. Move the slow work "
                "into a task."
            )
        return [Problem(str(file.path), 1, message)]
    finally:
        receiver.close()
        process.kill()  # A thread that the file started would keep it alive.
        process.join()


def _work(file: DagFile, connections: bool, limit: float, sender: Connection) -> None:
    # With no handler the alarm ends the process, which the file can neither catch nor delay.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, limit)
    sender.send(check_dag_file(file, connections, on_imported=lambda: signal.setitimer(signal.ITIMER_REAL, 0)))
