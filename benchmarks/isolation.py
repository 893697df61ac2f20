"""Keeps a run on loopback, and out of the user's own Airflow and cloud accounts."""

import logging
import os
import runpy
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import structlog

ROOT = Path(__file__).parents[1]
_GUARD = ROOT / "tests" / "support" / "guard"


@contextmanager
def isolated() -> Iterator[Path]:
    """Guard this process and its children, and yield a scratch folder. Enter it before Airflow is imported."""
    runpy.run_path(str(_GUARD / "sitecustomize.py"))
    for name in [name for name in os.environ if name.startswith(("AIRFLOW", "AWS_", "DBOS", "TEMPORAL"))]:
        del os.environ[name]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory(prefix="managed-agents-bench-", ignore_cleanup_errors=True) as scratch:
        os.environ.update(
            PYTHONPATH=os.pathsep.join([str(_GUARD), str(ROOT)]),
            AIRFLOW_HOME=os.path.join(scratch, "home"),
            AIRFLOW__CORE__LOAD_EXAMPLES="False",
            AIRFLOW__CORE__HOSTNAME_CALLABLE="socket.gethostname",
            AWS_EC2_METADATA_DISABLED="true",
            NO_PROXY="127.0.0.1,localhost",
            no_proxy="127.0.0.1,localhost",
        )
        yield Path(scratch)


def silence() -> None:
    """Turn this process's logging off."""
    logging.disable()
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.CRITICAL))
