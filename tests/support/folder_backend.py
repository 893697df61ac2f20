"""A ``[state_store] backend`` that keeps nothing in Airflow's database."""

import os
from pathlib import Path
from urllib.parse import quote

from airflow.state import BaseStoreBackend


class FolderBackend(BaseStoreBackend):
    """Holds one task instance's keys, as files in ``$STATE_FOLDER``."""

    def get(self, scope, key, *, session=None):
        return path_of(key).read_text() if path_of(key).exists() else None

    def set(self, scope, key, value, *, expires_at=None, session=None):
        path_of(key).write_text(value)

    def delete(self, scope, key, *, session=None):
        path_of(key).unlink(missing_ok=True)

    clear = aget = aset = adelete = aclear = None


def path_of(key):
    return Path(os.environ["STATE_FOLDER"], quote(key, safe=""))
