"""Which format a file has, by its name alone."""

from importlib.util import find_spec
from typing import Literal

from airflow_managed_agents.tables.errors import refusal

Format = Literal["jsonl", "csv", "tsv", "parquet"]

_SUFFIXES: dict[str, Format] = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "tsv"}


def format_of(name: str) -> Format | None:
    if name.lower().endswith(".parquet"):
        return "parquet"
    return next((kind for end, kind in _SUFFIXES.items() if name.lower().endswith((end, f"{end}.gz"))), None)


def is_zipped(name: str) -> bool:
    return name.lower().endswith(".gz")


def need_pyarrow(option: str) -> None:
    if not find_spec("pyarrow"):
        raise refusal(
            f"{option} names a Parquet file, which needs pyarrow. On the workers, run: "
            "pip install 'airflow-provider-managed-agents[parquet]'"
        )
