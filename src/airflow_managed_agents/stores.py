"""What all users of an ``ObjectStoragePath`` need."""

import os
from importlib.util import find_spec
from typing import Any

from airflow.sdk import ObjectStoragePath
from airflow.sdk.io import has_fs

from airflow_managed_agents.exceptions import WorkflowError
from airflow_managed_agents.text import composed
from airflow_managed_agents.threads import supervisor_lock

LOCAL = ("", "file", "local")

#: By scheme: the file system's module, and what installs it along with the provider that signs it in.
_NEEDS = {
    **dict.fromkeys(("s3", "s3a", "s3n"), ("s3fs", "apache-airflow-providers-amazon[s3fs]")),
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "apache-airflow-providers-google")),
    **dict.fromkeys(("abfs", "abfss", "adl"), ("adlfs", "apache-airflow-providers-microsoft-azure")),
}


def check_installed(uri: str, setting: str, machines: str) -> None:
    """Airflow would find out at the first write, when calls have been paid for."""
    scheme = uri.partition("://")[0]
    module, package = _NEEDS.get(scheme, (None, None))
    if module and not (find_spec(module) and has_fs(scheme)):
        raise WorkflowError(
            composed(
                f"{setting} is on {scheme}://, which needs {module} and its Airflow provider. "
                f"On {machines}, run: pip install '{package}'"
            )
        )


def usual_scheme(scheme: str) -> str:
    """Such as ``s3`` for ``s3a``, which leads to the same objects."""
    return next((usual for usual, needs in _NEEDS.items() if needs == _NEEDS.get(scheme)), scheme)


def file_system(path: ObjectStoragePath) -> Any:
    with supervisor_lock:  # It looks up a connection.
        return path.fs


def look_for_connections_everywhere() -> None:
    """For a command. Outside a task, this is what lets Airflow look in its database too."""
    os.environ.setdefault("_AIRFLOW_PROCESS_CONTEXT", "server")
