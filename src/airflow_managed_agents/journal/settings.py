"""The ``[managed_agents]`` section of Airflow's configuration, which workers and the API server must share."""

from airflow.sdk import ObjectStoragePath
from airflow.sdk.configuration import conf
from cryptography.fernet import Fernet, MultiFernet

from airflow_managed_agents.exceptions import WorkflowError
from airflow_managed_agents.journal.object_storage import ObjectFolder
from airflow_managed_agents.journal.shelf import Shelf
from airflow_managed_agents.journal.store import TaskInstanceKey
from airflow_managed_agents.stores import LOCAL, check_installed


def encrypts() -> bool:
    return bool(_setting("encryption_keys"))


def shelf_for(task: TaskInstanceKey) -> Shelf:
    """Raises ``WorkflowError`` for a setting that is wrong."""
    return Shelf(ObjectFolder(_root(path), task) if (path := _setting("journal_path")) else None, cipher())


def _setting(name: str) -> str:
    return (conf.get("managed_agents", name, fallback=None) or "").strip()


def _root(text: str) -> ObjectStoragePath:
    check_installed(text, "[managed_agents] journal_path", "the workers and the API server")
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


def cipher() -> MultiFernet | None:
    if not (text := _setting("encryption_keys")):
        return None
    try:
        return MultiFernet([Fernet(key) for key in text.replace(",", " ").split()])
    except ValueError:
        raise WorkflowError(
            "[managed_agents] encryption_keys must be Fernet keys, with commas between them. "
            "cryptography.fernet.Fernet.generate_key() makes one."
        ) from None
