"""
Times the parse of Dag files with the Dag processor's own functions: ``python -m benchmarks.dag_processor FILE...``.

Like the processor, it forks for each parse. So a file pays for its imports every time, but for those that the
processor does once beforehand: its plugins', and the file's own that start with ``airflow.``.
"""

import gc
import json
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import airflow.dag_processing.manager  # noqa: F401  What the real parent has loaded.
import structlog
from airflow.dag_processing.processor import DagFileParseRequest, _parse_file, _pre_import_airflow_modules
from airflow.listeners.listener import get_listener_manager


def _parse(file: Path) -> float:
    request = DagFileParseRequest(file=str(file), bundle_path=file.parent, bundle_name="bench")
    began = time.perf_counter()
    result = _parse_file(request, structlog.get_logger())
    seconds = time.perf_counter() - began
    if result.import_errors or len(result.serialized_dags) != 1:
        raise RuntimeError(f"The file did not parse: {result.import_errors}")
    return seconds


def _forked_parse(file: Path) -> float:
    gc.freeze()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(_parse, file).result() * 1000


def _typical(files: list[Path], rounds: int) -> list[float]:
    """The median for each file. They take turns, since a short parse is easily disturbed."""
    times = [[_forked_parse(file) for file in files] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def main(files: list[Path]) -> None:
    cold = _typical(files, 1)
    sys.argv[1:] = ["dag-processor"]
    get_listener_manager()  # The processor's job asks for it as it starts, and that loads the plugins.
    for file in files:
        _pre_import_airflow_modules(str(file), structlog.get_logger())
    for file, without, default in zip(files, cold, _typical(files, 25), strict=True):
        file.with_suffix(".json").write_text(json.dumps({"parse": default, "parse_cold": without}))


if __name__ == "__main__":
    main(list(map(Path, sys.argv[1:])))
