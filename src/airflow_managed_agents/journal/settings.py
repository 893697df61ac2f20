"""The ``[managed_agents]`` section of Airflow's configuration, which workers and the API server must share."""

from importlib.util import find_spec

from airflow.sdk import ObjectStoragePath
from airflow.sdk.configuration import conf
from airflow.sdk.io import has_fs
from cryptography.fernet import Fernet, MultiFernet

from airflow_managed_agents.exceptions import WorkflowError
from airflow_managed_agents.journal.object_storage import LOCAL, ObjectFolder
from airflow_managed_agents.journal.shelf import Shelf
from airflow_managed_agents.journal.store import TaskInstanceKey

#: By scheme: the file system's module, and what installs it along with the provider that signs it in.
_NEEDS = {
    **dict.fromkeys(("s3", "s3a", "s3n"), ("s3fs", "apache-airflow-providers-amazon[s3fs]")),
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "apache-airflow-providers-google")),
    **dict.fromkeys(("abfs", "abfss", "adl"), ("adlfs", "apache-airflow-providers-microsoft-azure")),
}


def encrypts() -> bool:
    return bool(_setting("encryption_keys"))


def shelf_for(task: TaskInstanceKey) -> Shelf:
    """Raises ``WorkflowError`` for a setting that is wrong."""
    return Shelf(ObjectFolder(_root(path), task) if (path := _setting("journal_path")) else None, _cipher())


def _setting(name: str) -> str:
    return (conf.get("managed_agents", name, fallback=None) or "").strip()


def _check_installed(scheme: str) -> None:
    """Airflow would find out at the first large write, when calls have been paid for."""
    module, package = _NEEDS.get(scheme, (None, None))
    if module and not (find_spec(module) and has_fs(scheme)):
        raise WorkflowError(
            f"[managed_agents] journal_path is on {scheme}://, which needs {module} and its Airflow provider. "
            f"On the workers and the API server, run: pip install '{package}'"
        )


def _root(text: str) -> ObjectStoragePath:
    _check_installed(text.partition("://")[0])
    try:
        root = ObjectStoragePath(text)
        if root.protocol in LOCAL and not root.path.startswith("/"):
            raise ValueError("it is relative, and each process has a working folder of its own")
    except (ValueError, ImportError) as error:
        raise WorkflowError(
            f"[managed_agents] journal_path cannot be used: {error}. Give a URI such as s3://conn_id@bucket/journals "
            "or file:///mnt/journals, and install its file system."
        ) from None
    return root


def _cipher() -> MultiFernet | None:
    if not (text := _setting("encryption_keys")):
        return None
    try:
        return MultiFernet([Fernet(key) for key in text.replace(",", " ").split()])
    except ValueError:
        raise WorkflowError(
            "[managed_agents] encryption_keys must be Fernet keys, with commas between them. "
            "cryptography.fernet.Fernet.generate_key() makes one."
        ) from None
