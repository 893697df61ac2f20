"""A text file's lines."""

import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from airflow_managed_agents.tables.errors import refusal, said
from airflow_managed_agents.tables.formats import is_zipped

_LINE_END = re.compile(r"\r\n?|\n")
_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive. Save it as CSV",
    b"\xd0\xcf\x11\xe0": "a workbook. Save it as CSV",
    b"\x1f\x8b": "compressed. End its name with .gz",
    b"PAR1\x15": "Parquet. End its name with .parquet",
}


def check_encoding(encoding: Any, raising: Callable[[str], Exception] = refusal) -> None:
    try:
        b"text".decode(encoding, "replace")  # ``codecs`` also knows some that are for no file, such as hex and idna.
    except (LookupError, TypeError, ValueError):
        raise raising(f'encoding={encoding!r} is unknown. Give one such as "utf-8" or "cp1252".') from None


def read_lines(file: io.BufferedReader, name: str, encoding: str) -> Iterator[str]:
    """Yield each line with its own line end, and without a byte-order mark."""
    stream: Any = gzip.GzipFile(fileobj=file) if is_zipped(name) else file
    done = 0
    try:
        start = stream.peek(8)
        if other := next((what for mark, what in _OTHER_FORMATS.items() if start.startswith(mark)), None):
            raise refusal(f"{name} is not text but {other}.")
        with io.TextIOWrapper(stream, encoding, newline="") as text:
            for done, line in enumerate(text, 1):
                # The first is how UTF-16 looks in a narrower encoding, and the second is UTF-8's mark in another.
                if done == 1 and ("\0" in line or line.startswith("ï»¿")):
                    raise _wrong_encoding(name, 1, encoding)
                yield line.removeprefix("\ufeff") if done == 1 else line
    except UnicodeError as error:
        # Text is decoded in blocks, so the fault can lie some lines ahead.
        ahead = error.object[: error.start].decode(encoding, "replace") if isinstance(error, UnicodeDecodeError) else ""
        raise _wrong_encoding(name, done + len(_LINE_END.findall(ahead)) + 1, encoding) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise refusal(f"{name}, line {done + 1}: it is cut off, damaged or not gzip (", said(error), ").") from None


def _wrong_encoding(name: str, line: int, encoding: str) -> Exception:
    return refusal(
        f"{name}, line {line}: this is not {encoding} text. Save the file as UTF-8, or name its encoding with "
        'encoding=, such as encoding="cp1252" or encoding="utf-16".'
    )
