"""Names a table's files for OpenLineage, as Airflow's own providers name them. It asks no store."""

import os
import posixpath
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from airflow_managed_agents.stores import LOCAL
from airflow_managed_agents.tables.formats import format_of
from airflow_managed_agents.tables.place import is_path, text_of

if TYPE_CHECKING:
    from airflow.providers.openlineage.extractors import OperatorLineage

_SCHEMES = {"s3a": "s3", "s3n": "s3", "gcs": "gs"}


def lineage_of(rows: Any, outputs: Iterable[Any]) -> "OperatorLineage[Any, Any]":
    from airflow.providers.openlineage.extractors import OperatorLineage

    inputs = rows if isinstance(rows, list | tuple) else [rows]
    return OperatorLineage(inputs=_datasets(inputs, globs=True), outputs=_datasets(outputs, globs=False))


def _datasets(values: Iterable[Any], *, globs: bool) -> list[Any]:
    from openlineage.client.event_v2 import Dataset

    texts = (text_of(value) for value in values if is_path(value))
    # Any other text is refused when the task runs, and may be a cell's.
    names = dict.fromkeys(_name(text, globs) for text in texts if format_of(text) or text.endswith(("*", "*.gz")))
    return [Dataset(namespace=namespace, name=name) for namespace, name in names]


def _name(uri: str, is_glob: bool) -> tuple[str, str]:
    """A glob is named for the folder in which it starts."""
    scheme, _, rest = uri.partition("://") if "://" in uri else ("", "", uri)
    if is_glob and (magic := re.search(r"[*?[]", rest)):
        rest = posixpath.dirname(rest[: magic.start()])
    if scheme in LOCAL:
        return "file", os.path.abspath(os.path.expanduser(rest))
    host, _, key = rest.partition("/")
    return f"{_SCHEMES.get(scheme, scheme)}://{host.rpartition('@')[2]}", key or "/"
