"""A script's text and where it came from. Parsing one starts no sandbox, so it is safe in a Dag file."""

import ast
import codecs
import io
import json
import os
import re
import textwrap
import tokenize
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from airflow_managed_agents.exceptions import ScriptError
from airflow_managed_agents.masking import masked
from airflow_managed_agents.text import Quoting, composed, one_line

MAX_SCRIPT_BYTES = 2**20
#: Starts the script that is made of a decorated function.
MAIN = "async def _wf_main("
_EXCERPT = re.compile(r'(?:if True:  )?# Taken from ("(?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-f]{4})*"), line (\d{1,9})')


@dataclass(frozen=True)
class Script:
    """
    Source text with ``\\n`` line ends.

    :param filename: What errors call the script.
    :param first_line: The line of that file on which the script begins.
    :param inline: The script is a string inside that file.
    :param generated: How many lines at the end were added. Only those of an :func:`excerpt` are the author's.
    """

    source: str
    filename: str = "script"
    first_line: int = 1
    inline: bool = False
    generated: int = 0

    @classmethod
    def load(cls, text: str | None, path: str | os.PathLike[str] | None) -> "Script":
        if text is not None and path is None:
            return cls.from_text(text)
        if path is not None and text is None:
            return cls.from_file(path)
        raise ValueError("Give either script or script_file, and not both.")

    @classmethod
    def from_text(cls, text: str, filename: str = "script") -> "Script":
        if not isinstance(text, str):
            raise TypeError(f"script must be a string, not {type(text).__name__}. A path goes in script_file.")
        _check_size(len(text.encode("utf-8", "replace")), filename)
        source = _unix_lines(text)
        # Dedenting also empties blank lines inside strings, so it is done only where it is needed.
        if all(line[:1].isspace() for line in source.split("\n") if line):
            source = textwrap.dedent(source)
        return cls(source, filename).checked()

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> "Script":
        try:
            data = _read(path, MAX_SCRIPT_BYTES + 1)
        except OSError as error:
            raise ScriptError(
                f"Cannot read the script file {os.fspath(path)}: {error.strerror}. In a task, a relative "
                "script_file starts from the Dag file's folder."
            ) from None
        _check_size(len(data), os.fspath(path))
        try:
            text = data.decode(_encoding_of(data))
        except (SyntaxError, UnicodeError) as error:
            raise ScriptError(f"Cannot decode {os.fspath(path)} ({error}). Save it as UTF-8.") from None
        return cls.from_text(text, os.fspath(path))

    def checked(self) -> "Script":
        if not self.tree.body:
            raise ScriptError(f"{self.filename} is empty. Its last expression is the workflow's result.")
        return self

    @property
    def tree(self) -> ast.Module:
        """The syntax tree, which is shared: do not change it."""
        try:
            return _shared_tree(self.source)
        except SyntaxError as error:
            hint = " A script is never rendered with Jinja; pass data in inputs." if "{{" in self.source else ""
            raise self.error(f"{type(error).__name__}: {error.msg}.{hint}", error.lineno) from None
        except (ValueError, RecursionError, MemoryError) as error:
            cause = error if isinstance(error, ValueError) else "it is nested too deeply"
            raise self.error(f"SyntaxError: {cause}.", None) from None

    def located_in(self, path: str) -> "Script":
        """Point errors at the place in a Dag file where this script is written, if it has exactly one."""
        try:
            lines = [line.strip() for line in _unix_lines(_read(path).decode("utf-8", "replace")).split("\n")]
        except OSError:
            return self
        own = [line.strip() for line in self.source.split("\n")]
        # The first and last lines share theirs with the quotes, and an escape changes a line.
        starts = [
            start
            for start in range(len(lines) - len(own) + 1)
            if all(text in lines[start + i] or "\\" in lines[start + i] for i, text in enumerate(own))
            and any(text and text in lines[start + i] for i, text in enumerate(own))
        ]
        return replace(self, filename=path, first_line=starts[0] + 1, inline=True) if len(starts) == 1 else self

    def is_authors(self, line: int) -> bool:
        return 0 < line <= self.source.count("\n") + 1 - self.generated or line in excerpted_lines(self.source)

    def place(self, line: int | None) -> tuple[str, int]:
        """The file that a line is from, and its number there. A line that is not the author's counts as the first."""
        own = line if line and self.is_authors(line) else 1
        return place_of(own, self.source, self.filename, self.first_line)

    def where(self, line: int | None) -> str:
        if not line or not self.is_authors(line):
            return self.filename
        place = "{}, line {}".format(*self.place(line))
        return f"{place} (line {line} of the script)" if self.inline else place

    def quote(self, line: int | None) -> str:
        """The place and the text of a line, for the end of a message."""
        lines = self.source.split("\n")
        text = f": {one_line(masked(lines[line - 1]).strip(), 160)}" if line and self.is_authors(line) else ""
        place = f"\n  at {self.where(line)}"
        return Quoting(place + text, place)

    def error(self, message: str, line: int | None) -> ScriptError:
        said = message if isinstance(message, Quoting) else Quoting(message)
        error = ScriptError(composed(said, self.quote(line)), line)
        error.script, error.problem = self, message
        return error


def excerpt(text: str, filename: str, line: int, *, indented: bool = False) -> str:
    """
    Head a statement with the place that it is from, to go between a decorated function and its call.

    The place is in the script's text so that every reader of a journal has it.
    """
    # The indentation is kept, since dedenting would change multi-line strings.
    return f"{'if True:  ' * indented}# Taken from {json.dumps(filename)}, line {line}\n{text}"


@lru_cache(maxsize=16)
def excerpted_lines(source: str) -> Mapping[int, tuple[str, int]]:
    """The file and the line that each line of an excerpt is from."""
    places, origin = {}, None
    for number, text in enumerate(source.split("\n")[:-1] if source.startswith(MAIN) else (), 1):
        if heading := _EXCERPT.fullmatch(text):
            origin = json.loads(heading[1], strict=False), int(heading[2]) - number - 1
        elif origin:
            places[number] = origin[0], origin[1] + number
    return places


def place_of(line: int, source: str, filename: str, first_line: int) -> tuple[str, int]:
    return excerpted_lines(source).get(line, (filename, line + first_line - 1))


def python_text(path: str) -> str:
    """Return the source of a module."""
    data = _read(path)
    return _unix_lines(data.decode(_encoding_of(data)))


def _read(path: str | os.PathLike[str], most: int = -1) -> bytes:
    """Read a file, which may be inside a zipped Dag's archive."""
    try:
        with open(path, "rb") as file:
            return file.read(most)
    except NotADirectoryError:
        whole = Path(os.path.normpath(path))
        archive = next((parent for parent in whole.parents if parent.is_file()), None)
    if archive is None:  # The path leaves the archive again, by "..".
        with open(whole, "rb") as file:
            return file.read(most)
    try:
        with zipfile.ZipFile(archive) as files, files.open(whole.relative_to(archive).as_posix()) as member:
            return member.read(most)
    except KeyError:
        raise OSError(0, f"{archive.name} holds no such file") from None
    except (zipfile.BadZipFile, RuntimeError):
        raise OSError(0, f"{archive.name} is neither a folder nor a zip archive that can be read") from None


def _check_size(size: int, filename: str) -> None:
    if size > MAX_SCRIPT_BYTES:
        raise ScriptError(f"{filename} is larger than the limit of 1 MB. Pass data in inputs, not in the script.")


def _unix_lines(text: str) -> str:
    # DOS editors end a file with Ctrl-Z.
    return text.removeprefix("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _encoding_of(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return tokenize.detect_encoding(io.BytesIO(data).readline)[0]


def parse(source: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Such as for "\d" in a string, which would be blamed on the Dag file.
        return ast.parse(source)


_shared_tree = lru_cache(maxsize=16)(parse)
