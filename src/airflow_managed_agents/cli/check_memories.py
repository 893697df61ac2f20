"""What ``managed-agents check`` can tell of a task's caches and ledgers, without touching their paths."""

import re
from collections.abc import Iterator, Sequence
from urllib.parse import urlsplit

from airflow.sdk import BaseHook

from airflow_managed_agents.exceptions import WorkflowError
from airflow_managed_agents.options import WorkflowTool
from airflow_managed_agents.sharing.folders import check_path

_TEMPLATE = re.compile(r"\{[{%].*", re.DOTALL)


def wrong_paths(entries: Sequence[WorkflowTool], connections: bool) -> Iterator[str]:
    """It blocks. Of a template, only the folders before it are known."""
    for entry in entries:
        if entry.memory is None or not isinstance(path := entry.memory.path, str):
            continue
        what = f"{entry.known_name or type(entry.tool).__name__}'s {type(entry.memory).__name__.lower()}"
        known = _TEMPLATE.sub("", path)
        if known != path and "/" not in known.removeprefix("file://"):
            continue
        try:
            check_path(path, what, known=known if known == path else f"{known}x")
        except WorkflowError as error:
            yield str(error)
            continue
        if connections and (conn_id := urlsplit(known).netloc.rpartition("@")[0]):
            try:
                BaseHook.get_connection(conn_id)
            except Exception as error:
                yield f"The connection of {what} cannot be used: {error}"
