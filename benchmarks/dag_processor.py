"""
Times the parse of one Dag file with the Dag processor's own functions: ``python -m benchmarks.dag_processor FILE``.

Like the processor, it forks for each parse. So a file pays for its imports every time, but for those that start
with ``airflow.``, which the processor does once beforehand.
"""

import gc
import json
import multiprocessing
import runpy
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import airflow.dag_processing.manager  # noqa: F401  What the real parent has loaded.
import structlog
from airflow.dag_processing.processor import DagFileParseRequest, _parse_file, _pre_import_airflow_modules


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


def _typical(file: Path) -> float:
    """The median of up to five parses: a short one is easily disturbed."""
    times = [_forked_parse(file)]
    while len(times) < 5 and sum(times) < 500:
        times.append(_forked_parse(file))
    return statistics.median(times)


def main(file: Path) -> None:
    sample = {"parse_cold": _typical(file)}
    _pre_import_airflow_modules(str(file), structlog.get_logger())
    sample["parse"] = _typical(file)
    runpy.run_path(str(file))
    sample["parse_warm"] = _typical(file)
    file.with_suffix(".json").write_text(json.dumps(sample))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
