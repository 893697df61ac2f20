"""Collecting what would reach a task's log, before any masking."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout

from structlog.testing import capture_logs


@contextmanager
def captured_logs(module: str) -> Iterator[list[str]]:
    """
    Yield a list that, on exit, holds the lines logged or printed meanwhile.

    Debug lines count only from ``module``'s package and from this one: some SDKs dump whole requests there.
    """
    text = io.StringIO()
    handler = logging.StreamHandler(text)
    root = logging.getLogger()
    wanted = {logging.getLogger(name.partition(".")[0]): logging.DEBUG for name in (module, __name__)}
    wanted[root] = logging.INFO
    before = {logger: logger.level for logger in wanted}
    lines: list[str] = []
    # First in line, since a masking filter on another handler rewrites the record for those after it.
    root.handlers.insert(0, handler)
    try:
        for logger, level in wanted.items():
            logger.setLevel(level)
        with capture_logs() as events, redirect_stdout(text), redirect_stderr(text):
            yield lines
    finally:
        root.removeHandler(handler)
        for logger, level in before.items():
            logger.setLevel(level)
    lines += [*text.getvalue().splitlines(), *map(repr, events)]
